//! `unmoor doctor`: read the cluster once, and print the findings.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::output::{Output, printable, warn_of};
use super::{Verdict, with_cluster};
use crate::cluster::Target;
use crate::doctor::survey::{Overrides, Survey};
use crate::doctor::{self, Finding, Intent};
use crate::model::{Scope, Unmanaged};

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
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, clap::Args)]
pub struct RuleArgs {
    /// Which pods leave [default: as the node's agent is set, or volumes]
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
    let read = async |client: &_| Survey::read_in_detail(client, only, overrides).await;
    let (survey, details) = with_cluster(&args.target, None, read)?;
    warn_of(&details.unreadable_marks);
    let intent = Intent { permanent: args.permanent, accept_local_data: false };
    let findings = doctor::examine_in_detail(&survey, &details, intent, Timestamp::now());
    let text = || if findings.is_empty() { "No findings.".into() } else { render(&findings) };
    args.output.print(&json!({"findings": findings}), text)?;
    Ok(if findings.is_empty() { Verdict::Fine } else { Verdict::FellShort })
}

fn render(findings: &[Finding]) -> String {
    let two_lines = |finding: &Finding| {
        format!("{}\n  remedy: {}\n", printable(&finding.headline()), printable(&finding.remedy))
    };
    findings.iter().map(two_lines).collect()
}
