//! `unmoor restore`: undo a release.

use super::output::printable;
use super::{Common, Verdict};
use crate::ops::restore::restore;

const EXAMPLES: &str = "\
Examples:
  unmoor restore worker-1
      Reopen worker-1 to new pods, and put back Longhorn's settings";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node to reopen
    node: String,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let restored = args.common.with_cluster(None, async |it| restore(it, &args.node).await)?;
    args.common.output.print(&restored, || {
        let lines = restored.undone.iter().chain(&restored.remaining);
        let text: String =
            lines.map(|line| format!("{}: {}\n", args.node, printable(line))).collect();
        if text.is_empty() { format!("{}: nothing to undo", args.node) } else { text }
    })?;
    Ok(if restored.remaining.is_empty() { Verdict::Fine } else { Verdict::FellShort })
}
