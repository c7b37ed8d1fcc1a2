//! `unmoor uninstall`.

use std::time::Duration;

use super::{Verdict, block_on, output};
use crate::cluster::{Target, capi};
use crate::ops::uninstall::Uninstall;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  unmoor uninstall && kubectl delete -k daemonset/manifests")]
pub struct Args {
    /// unmoor's namespace
    #[arg(long, short, default_value = "unmoor", value_name = "NAME")]
    namespace: String,
    /// The DaemonSet to delete
    #[arg(long, default_value = "unmoor", value_name = "NAME")]
    daemonset: String,
    /// How long to wait for the nodes to clean up
    #[arg(long, default_value = "90s", value_name = "DURATION", value_parser = parse_wait)]
    timeout: Duration,
    /// Only remove unmoor's pre-terminate hook from Cluster API's Machines
    #[arg(long, conflicts_with_all = ["namespace", "daemonset", "timeout"])]
    hooks_only: bool,
    #[command(flatten)]
    target: Target,
}

fn parse_wait(text: &str) -> anyhow::Result<Duration> {
    let wait = humantime::parse_duration(text)?;
    anyhow::ensure!(wait <= Duration::from_secs(24 * 3600), "it may be 24h at most");
    Ok(wait)
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    block_on(async {
        let client = &args.target.connect().await?;
        let unhooked = capi::remove_hooks(client).await;
        match &unhooked {
            Ok(machines) if machines.is_empty() && !args.hooks_only => {}
            Ok(machines) => {
                output::progress(&format!(
                    "removed the hook from {} Machine(s); a controller that still runs with clusterApi puts it back on those that are not being deleted",
                    machines.len()
                ));
                for held in machines.iter().filter(|it| it.holds_data()) {
                    output::warn_of(&[format!(
                        "Machine {} was held for data that lives only on its node, and now goes",
                        held.key
                    )]);
                }
            }
            Err(error) if !args.hooks_only => {
                output::warn_of(&[format!("Machines may keep a hook: {error}")])
            }
            Err(_) => {}
        }
        if args.hooks_only {
            return Ok(unhooked.map(|_| Verdict::Fine)?);
        }
        let uninstall = Uninstall {
            client,
            namespace: &args.namespace,
            daemon_set: &args.daemonset,
            wait: args.timeout,
            progress: &output::progress,
        };
        // A node that is down must not fail the uninstall of a whole cluster.
        for node in uninstall.run().await? {
            output::progress(&format!(
                "warning: {node} did not confirm; its guard goes by itself, or with the next boot"
            ));
        }
        Ok(Verdict::Fine)
    })
}
