//! Parses the command line, wires the parts together and prints.
//!
//! Exit 0: fine. 1: a finding, or the work fell short. 2: the command could not run.

mod agent;
mod config;
mod controller;
mod doctor;
mod drill;
mod guard;
pub(crate) mod output;
mod plan;
mod release;
mod restore;
mod status;
mod sweep;
mod uninstall;
mod volumes;
mod why;

use std::process::ExitCode;

use anyhow::Context;
use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};
use kube::Client;
use tokio::time::Instant;

use self::output::Output;
use crate::cluster::{Target, with_retries};

const EXAMPLES: &str = "\
Examples:
  unmoor status                 Which nodes are armed
  unmoor plan worker-1          What a shutdown of worker-1 would do
  unmoor doctor worker-1        Whether its volumes can land elsewhere
  unmoor why db-0 -n shop       What a pod's volumes are waiting for
  unmoor release worker-1       Empty it before you delete the machine

Exit codes: 0 fine; 1 a finding, or the work fell short; 2 could not run.";

/// Gives a Kubernetes node's volumes back before the node shuts down or breaks
#[derive(Parser)]
#[command(name = "unmoor", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show which nodes are armed, and their last release
    Status(status::Args),
    /// Show what a release of a node would do
    Plan(plan::Args),
    /// Check that a node's volumes can land elsewhere
    Doctor(doctor::Args),
    /// Say why a pod waits for its volume, or list all that do
    Why(why::Args),
    /// Empty a node, and wait until its machine is safe to delete
    Release(release::Args),
    /// Undo a release
    Restore(restore::Args),
    /// Find attachments whose Node no longer exists
    Sweep(sweep::Args),
    /// Prove that the controller's entry for a node is that node's machine
    Drill(drill::Args),
    /// On a node: show each volume's mounts and holders
    Volumes(volumes::Args),
    /// Validate and print the effective configuration
    Config(config::Args),
    /// On a node: hold the shutdown lock, watch for faults and release
    Agent(agent::Args),
    /// On a node: stand in for a dead agent (the agent installs it)
    Guard(guard::Args),
    /// In the cluster: move the volumes of machines that are off
    Controller(controller::Args),
    /// Clean every node before the chart is removed (Helm runs it)
    Uninstall(uninstall::Args),
    /// Print shell completions
    #[command(after_help = "Example:\n  source <(unmoor completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// The outcome of a command that was able to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    FellShort,
}

pub fn main() -> ExitCode {
    let result = match Cli::try_parse().unwrap_or_else(|error| suggest_safely(error).exit()).command
    {
        Command::Status(args) => status::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Why(args) => why::run(args),
        Command::Release(args) => release::run(args),
        Command::Restore(args) => restore::run(args),
        Command::Sweep(args) => sweep::run(args),
        Command::Drill(args) => drill::run(args),
        Command::Controller(args) => controller::run(args),
        Command::Volumes(args) => volumes::run(args),
        Command::Config(args) => config::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Guard(args) => guard::run(args),
        Command::Uninstall(args) => uninstall::run(args),
        Command::Completions { shell } => completions(shell),
    };
    match result {
        Ok(Verdict::Fine) => ExitCode::SUCCESS,
        Ok(Verdict::FellShort) => ExitCode::from(1),
        Err(error) => {
            output::progress(&format!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

/// Keeps clap from suggesting `drill`, which takes a node down, for a word like kubectl's `drain`.
fn suggest_safely(mut error: clap::Error) -> clap::Error {
    let Some(ContextValue::String(typed)) = error.get(ContextKind::InvalidSubcommand) else {
        return error;
    };
    let mut similar = match (&*typed.to_lowercase(), error.get(ContextKind::SuggestedSubcommand)) {
        ("drain" | "cordon" | "evict", _) => vec!["release".to_owned()],
        ("uncordon" | "undrain", _) => vec!["restore".to_owned()],
        (_, Some(ContextValue::Strings(similar))) => similar.clone(),
        _ => return error,
    };
    similar.retain(|command| command != "drill");
    if similar.is_empty() {
        similar.push("release".to_owned());
    }
    error.insert(ContextKind::SuggestedSubcommand, ContextValue::Strings(similar));
    error
}

/// Runs `work` on this thread, and does not wait for whatever it left blocked.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the async runtime")?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    result
}

/// The flags of every operator's command.
#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Common {
    /// Runs `work` against the cluster. No request is repeated after `deadline`.
    fn with_cluster<T, E>(
        &self,
        deadline: Option<Instant>,
        work: impl AsyncFnOnce(&Client) -> Result<T, E>,
    ) -> anyhow::Result<T>
    where
        anyhow::Error: From<E>,
    {
        block_on(async { Ok(with_retries(self.target.connect().await?, deadline, work).await?) })
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<Verdict> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "unmoor", &mut script);
    output::write_stdout(&String::from_utf8_lossy(&script))?;
    Ok(Verdict::Fine)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_tree_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn no_slip_of_the_hand_leads_to_a_drill() {
        for (typed, meant) in [
            ("drain", "release"),
            ("Drain", "release"),
            ("drian", "release"),
            ("kill", "release"),
            ("uncordon", "restore"),
            ("docter", "doctor"),
        ] {
            let error = Cli::try_parse_from(["unmoor", typed, "worker-1"]).err().unwrap();
            let said = suggest_safely(error).to_string();
            assert!(said.contains(meant) && !said.contains("drill"), "{said}");
        }
    }
}
