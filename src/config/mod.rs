//! Settings from a file, then `UNMOOR_*` variables, then flags; a later source wins.
//!
//! Every source goes through the one table of keys, so a [`Settings`] that was loaded is valid, and
//! a refusal names the key and where it was written.

mod args;
mod controller;
mod environment;
mod file;
mod keys;
pub(crate) mod machines;
#[cfg(test)]
mod tests;
mod value;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use unmoor_core::model::{PodRules, marks};

pub use args::ConfigArgs;
pub(crate) use controller::ControllerConfig;
pub use keys::{KEYS, Key};
pub(crate) use value::shown;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub dry_run: bool,
    pub listen: SocketAddr,
    pub log_format: LogFormat,
    /// Discovered when unset.
    pub kubelet_dir: Option<PathBuf>,
    /// Discovered when unset.
    pub runtime_socket: Option<PathBuf>,
    pub shutdown: Shutdown,
    pub pods: PodRules,
    pub faults: Faults,
    pub guard: Guard,
    pub notices: Notices,
    pub fast_path: bool,
    pub delay_scale_down: bool,
    /// `None` leaves it to the platform.
    #[serde(serialize_with = "value::write_or_auto")]
    pub detach_wait: Option<Duration>,
    pub controller_namespace: String,
    pub inventory_ignore: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Shutdown {
    #[serde(serialize_with = "value::write_duration")]
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Faults {
    pub read_only: bool,
    #[serde(serialize_with = "value::write_duration")]
    pub hung_after: Duration,
    /// `None` turns the trigger off.
    #[serde(serialize_with = "value::write_or_never")]
    pub kubelet_down_after: Option<Duration>,
    #[serde(serialize_with = "value::write_duration")]
    /// It has no effect, since a fault never breaches a budget. Older files still set it.
    pub budget_wait: Duration,
    pub max_concurrent: u32,
    pub max_per_hour: u32,
    pub storm_limit: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Guard {
    pub enabled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Notices {
    pub provider: Provider,
    pub address: SocketAddr,
    pub acknowledge: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    None,
    Ec2,
    Gce,
    Azure,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            dry_run: false,
            listen: (Ipv4Addr::UNSPECIFIED, 9847).into(),
            log_format: LogFormat::default(),
            kubelet_dir: None,
            runtime_socket: None,
            shutdown: Shutdown { timeout: Duration::from_secs(180) },
            pods: PodRules::default(),
            faults: Faults::default(),
            guard: Guard { enabled: true },
            notices: Notices {
                provider: Provider::None,
                address: (Ipv4Addr::new(169, 254, 169, 254), 80).into(),
                acknowledge: false,
            },
            fast_path: true,
            delay_scale_down: false,
            detach_wait: None,
            controller_namespace: marks::CONTROLLER_NAMESPACE.to_owned(),
            inventory_ignore: Vec::new(),
        }
    }
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            read_only: true,
            hung_after: Duration::from_secs(180),
            kubelet_down_after: Some(Duration::from_secs(60)),
            budget_wait: Duration::from_secs(60),
            max_concurrent: 1,
            max_per_hour: 3,
            storm_limit: 3,
        }
    }
}

impl Settings {
    /// The most that a shutdown waits for a detach, on the machine with this `spec.providerID`.
    pub fn detach_wait_on(&self, provider: Option<&str>) -> Option<Duration> {
        // EC2 accepts a detach from an instance that it is terminating, and carries it out only
        // once the instance has ended. From a running instance a detach takes seconds.
        const ON_EC2: Duration = Duration::from_secs(20);
        self.detach_wait.or(provider.is_some_and(|id| id.starts_with("aws:")).then_some(ON_EC2))
    }

    /// The settings of one file's text, whatever the environment holds.
    pub fn from_yaml(text: &str) -> anyhow::Result<Self> {
        let mut draft = Layers::default();
        file::apply(&mut draft, "configuration", text);
        draft.finish()
    }

    /// A configuration file that gives these settings back.
    pub fn to_yaml(&self) -> String {
        // Only a path that is not UTF-8 could fail, and no source lets one in.
        serde_saphyr::to_string(self).unwrap_or_default()
    }
}

/// Settings under construction, with every error so far, so that one run reports them all.
#[derive(Default)]
struct Layers {
    settings: Settings,
    problems: Vec<String>,
}

impl Layers {
    const MAX_PROBLEMS_SHOWN: usize = 10;

    fn set(&mut self, origin: &str, key: &Key, text: &str) {
        if let Err(problem) = (key.set)(&mut self.settings, text.trim()) {
            self.refuse(origin, format!("{}: {problem}", key.path));
        }
    }

    fn refuse(&mut self, origin: &str, problem: impl std::fmt::Display) {
        self.problems.push(format!("{origin}: {problem}"));
    }

    fn finish(mut self) -> anyhow::Result<Settings> {
        if self.problems.is_empty() {
            return Ok(self.settings);
        }
        let hidden = self.problems.len().saturating_sub(Self::MAX_PROBLEMS_SHOWN);
        if hidden > 0 {
            self.problems.truncate(Self::MAX_PROBLEMS_SHOWN);
            self.problems.push(format!("and {hidden} more"));
        }
        anyhow::bail!(self.problems.join(" | "))
    }
}
