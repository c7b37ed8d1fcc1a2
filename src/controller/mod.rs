//! `unmoor controller`: an optional Deployment for what no agent can do. It has two parts, power
//! control and Cluster API's hook, and runs with either.
//!
//! Every replica watches. Only the leader acts. A deposed leader stands by, and keeps its caches.

mod cluster_api;
mod coverage;
mod fence;
mod fleet;
mod leader;
mod node_client;
mod readings;

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use kube::Client;
use tokio::time::timeout;
use tracing::{info, warn};

use self::fence::{Call, Credentials};
use self::fleet::Fleet;
use crate::cluster::Target;
use crate::cluster::lease::election::Election;
use crate::config::ControllerConfig;
use crate::config::machines::option_name;
use crate::host::system::{self, SIGINT, SIGTERM, Signals};
use crate::telemetry::{ControllerMetrics, Health, LogOnce, Webhook, http, logging, warn_of};

const LAST_WORDS: Duration = Duration::from_secs(3);

/// What the parts of one replica share.
pub(crate) struct Replica {
    client: Client,
    namespace: String,
    identity: String,
    /// The node that this replica runs on.
    node: Option<String>,
    config: ControllerConfig,
    health: Health,
    metrics: ControllerMetrics,
    webhook: Webhook,
}

/// To be called on a `LocalSet`.
pub(crate) async fn run(
    config: ControllerConfig,
    target: &Target,
    namespace: String,
    node: Option<String>,
) -> anyhow::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot handle signals")?;
    let _log = logging::init(config.shared.log_format);
    check(&config).await?;
    let replica = Rc::new(Replica {
        client: target.connect().await?,
        identity: format!("{}-{}", system::host_name().unwrap_or_default(), unique_word()),
        health: Health::new(&["election"]),
        metrics: ControllerMetrics::default(),
        webhook: Webhook::from_env("")?,
        namespace,
        node,
        config,
    });
    let Replica { client, namespace, identity, config, health, metrics, webhook, .. } = &*replica;
    let page = metrics.clone();
    http::spawn_with(config.shared.listen, health.clone(), move || page.render())?;
    health.note("dry-run", config.rules.dry_run.then(|| "nothing is powered or moved".into()));
    info!(version = env!("CARGO_PKG_VERSION"), identity, "controller starting");

    let (fleet, has_power) = (Fleet::new(replica.clone()), !config.machines.is_empty());
    let unheard = || if has_power { fleet.count_unheard() } else { 0 };
    let mut election = Election::new(client.clone(), namespace, identity.clone(), &unheard);
    let lead = async {
        let mut problem_log = LogOnce::default();
        loop {
            let tell = |tried: Result<(), _>| {
                health.set("election", tried.as_ref().map_err(ToString::to_string).copied());
                problem_log.note(tried);
            };
            election.win(tell).await;
            info!("this replica leads");
            metrics.set_leader(true);
            let why = tokio::select! {
                why = election.lost() => why,
                never = fleet.lead(), if has_power => never,
                never = cluster_api::lead(&replica) => never,
            };
            warn!("this replica no longer leads: {why}");
            metrics.set_leader(false);
        }
    };
    tokio::select! {
        never = lead => never,
        never = fleet.watch(), if has_power => never,
        _ = signals.next() => {}
    }
    let (resigned, ()) =
        tokio::join!(timeout(LAST_WORDS, election.resign()), webhook.flush(LAST_WORDS));
    warn_of(resigned.unwrap_or(Ok(())));
    Ok(())
}

/// Validates the entries against their fence agents' metadata, without contacting any machine. A
/// fence agent itself would only warn of an unknown option.
pub(crate) async fn check(config: &ControllerConfig) -> anyhow::Result<()> {
    if config.machines.is_empty() && !config.hooks.enabled {
        bail!(
            "machines: there is no entry, so the controller has nothing to do; add one, or set clusterApi"
        );
    }
    let mut known = std::collections::BTreeMap::new();
    for (index, entry) in config.machines.iter().enumerate() {
        let (mapping, agent) = (&entry.template, &entry.template.agent);
        if !known.contains_key(agent) {
            let call = Call {
                mapping,
                credentials: &Credentials::default(),
                limit: Duration::from_secs(60),
            };
            known.insert(
                agent,
                call.options().await.with_context(|| format!("machines[{index}].agent"))?,
            );
        }
        if let Some(key) =
            mapping.options.keys().find(|key| !known[agent].contains(&option_name(key)))
        {
            let key = key.escape_debug();
            bail!(
                "machines[{index}].options.{key}: {agent} has no such option; `{agent} -o metadata` lists them"
            );
        }
    }
    Ok(())
}

/// A random token that no node can guess.
pub(crate) fn unique_word() -> String {
    format!("{:016x}", RandomState::new().hash_one(0))
}
