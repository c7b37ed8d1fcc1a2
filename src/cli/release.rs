//! `unmoor release`: live progress on a terminal, a line for each change in a pipe.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::doctor::RuleArgs;
use super::output::{Output, printable, progress};
use super::{Verdict, block_on};
use crate::cluster::Target;
use crate::doctor::Check;
use crate::retire::{self, Holdups, Mode, Order, Outcome, Progress, Report};

const EXAMPLES: &str = "\
Examples:
  unmoor release worker-1 --dry-run
      See what would happen
  unmoor release worker-1 --permanent --timeout 1h
      Before the machine is deleted
  unmoor release worker-1 --until-reboot --accept-local-data
      Before a reboot
  unmoor release worker-1 --powered-off
      After it has lost power

Exit 0 means that the machine is safe to delete. An interrupted release can be run again.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node to empty
    node: String,
    /// It will not come back: have all of its Longhorn replicas rebuilt elsewhere first
    #[arg(long, group = "mode")]
    permanent: bool,
    /// Its agent reopens it after the next boot, with no `restore`
    #[arg(long, group = "mode")]
    until_reboot: bool,
    /// You vouch that the machine is off: apply the out-of-service taint
    #[arg(long, group = "mode")]
    powered_off: bool,
    /// Exit 0 although some data lives only on this node
    #[arg(long)]
    accept_local_data: bool,
    /// Go on despite the errors of this check of `doctor`. May be repeated
    #[arg(long, value_name = "CHECK", value_enum, hide_possible_values = true)]
    ignore: Vec<Check>,
    /// Check and plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait in all
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    rules: RuleArgs,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let mode = match args {
        Args { permanent: true, .. } => Mode::Permanent,
        Args { until_reboot: true, .. } => Mode::UntilReboot,
        Args { powered_off: true, .. } => Mode::PoweredOff,
        _ => Mode::UntilRestore,
    };
    let Args { node, dry_run, timeout, accept_local_data, ignore, .. } = args;
    let overrides = args.rules.into();
    let order = Order { node, mode, dry_run, timeout, accept_local_data, ignore, overrides };
    let report = block_on(async {
        let client = args.target.connect().await?;
        retire::release(&client, &order, &mut Board::new(MultiProgress::new())).await
    })?;
    args.output.print(&report, || render(&report))?;
    Ok(if report.outcome == Outcome::Safe { Verdict::Fine } else { Verdict::FellShort })
}

fn render(report: &Report) -> String {
    let Report { node, outcome, dry_run, plan, .. } = report;
    let mut lines = Vec::new();
    if *dry_run && *outcome != Outcome::Refused {
        let pods = plan.released_pods();
        lines.extend(pods.map(|pod| format!("would evict pod/{}/{}", pod.namespace, pod.name)));
        lines.extend(
            plan.released_volumes().map(|one| format!("would release volume/{}", one.name())),
        );
    }
    lines.push(match outcome {
        Outcome::Safe if *dry_run => {
            format!("{node} would be safe to delete. Nothing was changed.")
        }
        Outcome::Safe => format!("{node} is safe to delete."),
        Outcome::NotSafe if *dry_run => format!("{node} would not be safe to delete:"),
        Outcome::NotSafe => format!("{node} is not safe to delete:"),
        Outcome::Refused => format!("{node} cannot be released, and nothing was changed:"),
        Outcome::TimedOut => {
            format!("{node} is not safe to delete yet; run this again to wait on for:")
        }
        Outcome::Withdrawn => format!("{node} is not safe to delete: it was restored meanwhile."),
    });
    lines.extend(report.remaining.iter().map(|left| format!("  {}: {}", left.object, left.reason)));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// A row for each thing that is waited for. Off a terminal the rows are hidden.
struct Board {
    rows: BTreeMap<String, ProgressBar>,
    screen: MultiProgress,
    started: Instant,
}

impl Board {
    fn new(screen: MultiProgress) -> Self {
        Self { rows: BTreeMap::new(), screen, started: Instant::now() }
    }

    fn new_row(&self) -> ProgressBar {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>4} {wide_msg}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_spinner());
        let row = self.screen.add(ProgressBar::new_spinner().with_style(style));
        row.enable_steady_tick(Duration::from_millis(200));
        row
    }

    fn stamp(&mut self, line: &str) {
        self.say(&format!("{:>6.1}s {line}", self.started.elapsed().as_secs_f64()));
    }
}

impl Progress for Board {
    fn say(&mut self, line: &str) {
        self.screen.suspend(|| progress(line));
    }

    fn waiting(&mut self, holdups: &Holdups) {
        let done: Vec<_> = self.rows.extract_if(.., |key, _| !holdups.contains_key(key)).collect();
        for (object, row) in done {
            row.finish_and_clear();
            self.stamp(&format!("{object}: done"));
        }
        for (object, state) in holdups {
            let line = printable(&format!("{object}: {state}"));
            let row = self.rows.remove(object).unwrap_or_else(|| self.new_row());
            if self.screen.is_hidden() && row.message() != line {
                self.stamp(&line);
            }
            row.set_message(line);
            self.rows.insert(object.clone(), row);
        }
    }
}
