//! `unmoor doctor`: read the cluster once, and print the findings.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use unmoor_core::doctor::machines::hard_power_off;
use unmoor_core::doctor::suggestions::{Suggestion, suggestions};
use unmoor_core::doctor::survey::Overrides;
use unmoor_core::doctor::{self, Finding, Intent};
use unmoor_core::model::{Scope, Unmanaged};

use super::controller::{Place, coverage_lines};
use super::output::{printable, warn_of};
use super::{Common, Verdict};
use crate::cluster::{capi, survey};

const EXAMPLES: &str = "\
Examples:
  unmoor doctor
      Check every node, each as if it alone were to leave
  unmoor doctor worker-1 --permanent
      Check that the cluster can do without worker-1 for good
  unmoor doctor -o json | jq '.findings[] | select(.severity == \"error\")'
      Only what would make `release` refuse";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node to check [default: every node]
    node: Option<String>,
    /// The node will not come back, so its Longhorn replicas need room elsewhere
    #[arg(long)]
    permanent: bool,
    #[command(flatten)]
    rules: RuleArgs,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, clap::Args)]
pub struct RuleArgs {
    /// Which pods leave [default: all for an operator's release; otherwise as the node's agent is set, or volumes]
    #[arg(long, value_enum)]
    scope: Option<Scope>,
    /// Pods with a volume and no controller [default: as the node's agent is set, or keep]
    #[arg(long, value_enum)]
    unmanaged: Option<Unmanaged>,
}

impl From<RuleArgs> for Overrides {
    fn from(RuleArgs { scope, unmanaged }: RuleArgs) -> Self {
        Self { scope, unmanaged }
    }
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let (only, overrides) = (args.node.as_deref(), args.rules.into());
    let read = async |client: &_| {
        let survey = survey::read(client, only, overrides).await?;
        let cut = capi::cut_without_hook(client, &survey.machines).await?;
        anyhow::Ok((survey, args.place.coverage(client).await, cut))
    };
    let (survey, published, cut) = args.common.with_cluster(None, read)?;
    let power: Option<BTreeMap<_, _>> =
        published.map(|it| survey.uids.iter().map(|(name, uid)| (&**name, it.of(uid))).collect());
    warn_of(&survey.unreadable_marks);
    let intent = Intent { permanent: args.permanent, accept_local_data: false };
    let mut findings = doctor::examine(&survey, intent, Timestamp::now());
    findings.extend(cut.iter().map(hard_power_off));
    let suggestions = suggestions(&survey);
    let is_healthy = findings.is_empty();
    let text = || {
        let found = if is_healthy {
            "No findings.\n".into()
        } else {
            String::from_iter(findings.iter().map(render))
        };
        let power = coverage_lines(power.iter().flatten().map(|(name, it)| (*name, it)));
        let power = power.iter().map(|line| format!("note: {}\n", printable(line)));
        found + &String::from_iter(suggestions.iter().map(suggest).chain(power))
    };
    let mut json = json!({"findings": findings});
    if !suggestions.is_empty() {
        json["suggestions"] = json!(suggestions);
    }
    if let Some(power) = &power {
        json["power"] = json!(power);
    }
    args.common.output.print(&json, text)?;
    Ok(if is_healthy { Verdict::Fine } else { Verdict::FellShort })
}

fn render(finding: &Finding) -> String {
    format!("{}\n  remedy: {}\n", printable(&finding.headline()), printable(&finding.remedy))
}

fn suggest(Suggestion { objects, message, change, .. }: &Suggestion) -> String {
    let Some((first, others)) = objects.split_first() else { return String::new() };
    let more =
        if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    format!("suggestion: {}{more}: {message}\n  to move sooner: {change}\n", printable(first))
}
