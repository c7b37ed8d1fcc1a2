//! `unmoor plan NODE`: prints the very plan that a release would run, and changes nothing.

use super::doctor::RuleArgs;
use super::output::{Output, table, warn_of};
use super::{Verdict, with_cluster};
use crate::cluster::{Target, node, snapshot};
use crate::doctor::survey::Overrides;
use crate::plan::{Plan, PodAction, PodPlan, VolumePlan, Wave};

const EXAMPLES: &str = "\
Examples:
  unmoor plan worker-1                   What a shutdown of worker-1 would do
  unmoor plan worker-1 --scope all       The same, if pods.scope were all
  unmoor plan worker-1 -o json           For a program";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node's name
    node: String,
    #[command(flatten)]
    rules: RuleArgs,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let plan = with_cluster(&args.target, None, async |client| {
        let node = node::get(client, &args.node).await?;
        warn_of(&node::unreadable_marks(&node));
        let rules = Overrides::from(args.rules).rules_for(&node);
        Ok(Plan::new(&snapshot::read_cached(client, &node).await?, rules))
    })?;
    args.output.print(&plan, || text(&plan))?;
    Ok(Verdict::Fine)
}

fn text(plan: &Plan) -> String {
    let mut parts = Vec::new();
    if !plan.pods.is_empty() {
        parts.push(table(&["POD", "ACTION", "REASON"], plan.pods.iter().map(pod_row)));
    }
    if !plan.volumes.is_empty() {
        let rows = plan.volumes.iter().map(volume_row);
        parts.push(table(&["VOLUME", "DRIVER", "ACTION", "REASON"], rows));
    }
    parts.push(format!(
        "A release of {} would remove {} of {} pods and give back {} of {} volumes.\n",
        plan.node,
        plan.released_pods().count(),
        plan.pods.len(),
        plan.released_volumes().count(),
        plan.volumes.len(),
    ));
    parts.join("\n")
}

fn pod_row(pod: &PodPlan) -> Vec<String> {
    let action = match (pod.action, pod.wave) {
        (PodAction::Release, Wave::Last) => "release last",
        (action, _) => action.as_str(),
    };
    vec![format!("{}/{}", pod.namespace, pod.name), action.to_owned(), pod.reason.clone()]
}

fn volume_row(volume: &VolumePlan) -> Vec<String> {
    [volume.name(), &volume.id.driver, volume.action.as_str(), &volume.reason]
        .map(str::to_owned)
        .into()
}
