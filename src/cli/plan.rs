//! `unmoor plan NODE`: prints the very plan that a release would run, and changes nothing.

use std::collections::BTreeMap;

use kube::Client;
use serde::Serialize;
use unmoor_core::doctor::survey::Overrides;
use unmoor_core::model::longhorn::uses_longhorn;
use unmoor_core::model::{Fate, Pod, Trigger, Volume};
use unmoor_core::plan::{
    Holds, Observed, Occasion, Plan, PodAction, PodPlan, Policy, Stage, StagedPlan, VolumePlan,
    Wave, keeping,
};
use unmoor_core::trigger::brakes::Question;

use super::doctor::RuleArgs;
use super::output::{table, warn_of};
use super::{Common, Verdict};
use crate::cluster::survey::{holds, landing};
use crate::cluster::{ApiError, longhorn, node, snapshot};
use crate::ops::release;

const EXAMPLES: &str = "\
Examples:
  unmoor plan worker-1                    What a reboot of worker-1 would do
  unmoor plan worker-1 --power-off        What a power-off would do
  unmoor plan worker-1 --scope all        The same, if pods.scope were all
  unmoor plan worker-1 --trigger request  What an operator's release would do
  unmoor plan worker-1 -o json            For a program";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node's name
    node: String,
    /// What starts the release
    #[arg(long, value_enum, default_value_t = Trigger::Shutdown)]
    trigger: Trigger,
    /// Show a shutdown or a notice after which the machine may not come back, in place of a reboot
    #[arg(long)]
    power_off: bool,
    /// With --trigger notice, show one after which the machine is deleted
    #[arg(long, conflicts_with = "power_off")]
    termination: bool,
    #[command(flatten)]
    rules: RuleArgs,
    #[command(flatten)]
    common: Common,
}

/// The pods and volumes that go at the same time.
#[derive(Default, Serialize)]
struct StageRow {
    action: &'static str,
    pods: Vec<String>,
    volumes: Vec<String>,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    plan: Plan,
    trigger: Trigger,
    reboot: bool,
    stages: Vec<StageRow>,
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let Args { node, trigger, power_off, termination, rules, common } = args;
    anyhow::ensure!(
        !power_off || Policy::of(trigger).occasion.goes_down(),
        "--power-off is a kind of shutdown; leave it out, or leave out --trigger {trigger}"
    );
    anyhow::ensure!(
        !termination || trigger == Trigger::Notice,
        "only a notice announces a termination; add --trigger notice"
    );
    let fate = match (termination, power_off) {
        (true, _) => Fate::Termination,
        (_, true) => Fate::PowerOff,
        _ => Fate::Reboot,
    };
    let policy = Policy::of(trigger).with_fate(fate);
    let read = async |client: &Client| read(client, &node, trigger, policy, rules.into()).await;
    let staged = common.with_cluster(None, read)?;
    let reboot = policy.occasion == Occasion::Reboot;
    let shown = Shown { stages: stages(&staged, policy), trigger, reboot, plan: staged.plan };
    common.output.print(&shown, || text(&shown))?;
    Ok(Verdict::Fine)
}

async fn read(
    client: &Client,
    name: &str,
    trigger: Trigger,
    policy: Policy,
    overrides: Overrides,
) -> Result<StagedPlan, ApiError> {
    let node = node::get(client, name).await?;
    warn_of(&node::unreadable_marks(&node));
    if trigger == Trigger::Request {
        return release::plan(client, name, overrides).await;
    }
    let (rules, mut snapshot) =
        (overrides.rules_for(&node), snapshot::read_cached(client, &node).await?);
    // A real release sees these volumes mounted. The Node lists only the attached ones.
    let running = snapshot.pods.iter().filter(|pod| !pod.finished);
    snapshot.in_use.extend(running.flat_map(|pod| pod.volumes.clone()));
    let mut holds = BTreeMap::new();
    if trigger.is_fault() {
        let question = Question { trigger, snapshot: &snapshot, rules, unresponsive: None };
        holds = holds::in_a_fault(client, &question).await?;
    }
    // Where a read fails, assume the more cautious answer, as a release would.
    let has_stake = |pod: &Pod| keeping::depends_on_placement(pod, policy);
    let unheld = Plan::new(&snapshot, Occasion::PowerOff, rules, Holds::new());
    let is_released = |pod: &&Pod| unheld.released_pods().any(|it| it.uid == pod.uid);
    if snapshot.pods.iter().filter(is_released).any(has_stake) {
        let stranded = landing::nowhere_to_go(client, name).await.map_err(|it| it.to_string());
        let stranded = stranded.as_ref().map_err(String::as_str);
        holds.extend(keeping::for_placement(&snapshot.pods, policy, stranded));
    }
    if policy.reports_risks && snapshot.pods.iter().any(uses_longhorn) {
        let replicas = longhorn::replicas(client, name).await.unwrap_or_default();
        holds.extend(keeping::for_last_replicas(&snapshot.pods, &replicas));
    }
    let longhorn_drops_attachments = snapshot.volumes.values().any(Volume::is_longhorns)
        && longhorn::drops_attachments(client).await.unwrap_or(true);
    let observed = Observed { longhorn_drops_attachments, ..Observed::default() };
    Ok(StagedPlan::new(&snapshot, rules, policy, holds, &observed))
}

fn stages(staged: &StagedPlan, policy: Policy) -> Vec<StageRow> {
    // The key's flag marks the row that deletes pods after their stage has stopped them.
    let mut rows = BTreeMap::<(Stage, bool), StageRow>::new();
    for pod in &staged.plan.pods {
        let Some(it) = staged.pods.get(&pod.uid) else { continue };
        rows.entry((it.stage, false)).or_default().pods.push(pod.to_string());
        if it.stops_first {
            rows.entry((it.stage, true)).or_default().pods.push(pod.to_string());
        }
    }
    for volume in &staged.volumes {
        rows.entry((volume.stage, false)).or_default().volumes.push(volume.plan.name().to_owned());
    }
    let removal = if policy.deletes_pods { "delete" } else { "evict" };
    let action =
        |(stage, follows): (Stage, bool)| if stage.stays && !follows { "stop" } else { removal };
    rows.into_iter().map(|(key, row)| StageRow { action: action(key), ..row }).collect()
}

fn text(Shown { plan, stages, reboot, .. }: &Shown) -> String {
    let mut parts = Vec::new();
    if !plan.pods.is_empty() {
        parts.push(table(&["POD", "ACTION", "REASON"], plan.pods.iter().map(pod_row)));
    }
    if !plan.volumes.is_empty() {
        let rows = plan.volumes.iter().map(volume_row);
        parts.push(table(&["VOLUME", "DRIVER", "ACTION", "REASON"], rows));
    }
    if !stages.is_empty() {
        let rows = stages.iter().zip(1..).map(|(StageRow { action, pods, volumes }, number)| {
            vec![format!("{number}"), (*action).to_owned(), pods.join(", "), volumes.join(", ")]
        });
        parts.push(table(&["STAGE", "ACTION", "PODS", "UNMOUNTS"], rows));
    }
    parts.push(format!(
        "A release of {} would remove {} of {} pods and give back {} of {} volumes.\n",
        plan.node,
        plan.released_pods().count(),
        plan.pods.len(),
        plan.released_volumes().count(),
        plan.volumes.len(),
    ));
    if *reboot && plan.kept_pods().next().is_some() {
        parts.push(
            "That is for a reboot. Add --power-off to see what a power-off would do.\n".into(),
        );
    }
    parts.join("\n")
}

fn pod_row(pod: &PodPlan) -> Vec<String> {
    let action = match (pod.action, pod.wave) {
        (PodAction::Release, Wave::Last) => "release last",
        (PodAction::Release, Wave::Critical) => "release later",
        (action, _) => action.as_str(),
    };
    vec![pod.to_string(), action.to_owned(), pod.reason.clone()]
}

fn volume_row(volume: &VolumePlan) -> Vec<String> {
    let cells = [volume.name(), &volume.id.driver, volume.action.as_str(), &volume.reason];
    cells.map(str::to_owned).into()
}
