//! `unmoor release`: live progress on a terminal, a line for each change in a pipe.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tokio::time::Instant;
use unmoor_core::doctor::Check;

use super::doctor::RuleArgs;
use super::output::{printable, progress};
use super::{Common, Verdict};
use crate::cluster::node::cordon;
use crate::host::system::{SIGINT, SIGTERM, Signals};
use crate::ops::release::{
    self, Blockers, Mode, Order, Outcome, OwnPod, Progress, Report, UNCORDON_LIMIT,
};

const EXAMPLES: &str = "\
Examples:
  unmoor release worker-1 --dry-run
      See what would happen
  unmoor release worker-1 --permanent --timeout 1h
      Before the machine is deleted
  unmoor release worker-1 --permanent --accept volume/pv-cache
      The same, giving up one local volume
  unmoor release worker-1 --until-reboot
      Before a reboot
  unmoor release worker-1 --powered-off
      After it has lost power

Exit 0 means that the machine is safe to delete, or with --until-reboot to reboot.
An interrupted release can be run again.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node to empty
    node: String,
    /// It will not come back: have all of its Longhorn replicas rebuilt elsewhere first
    #[arg(long, group = "mode")]
    permanent: bool,
    /// Its data will come back, and its agent reopens it after the next boot, with no `restore`
    #[arg(long, group = "mode")]
    until_reboot: bool,
    /// You vouch that the machine is off: apply the out-of-service taint, unless its kubelet or
    /// its agent shows life
    #[arg(long, group = "mode")]
    powered_off: bool,
    /// Exit 0 although some data lives only on this node
    #[arg(long)]
    accept_local_data: bool,
    /// The same for one object, as a report names it, such as volume/NAME, pod/NAMESPACE/NAME or
    /// device/NAME. It may end in *. May be repeated
    #[arg(long, value_name = "OBJECT", value_parser = accepted)]
    accept: Vec<String>,
    /// Do not cordon the node while an eviction is refused
    #[arg(long)]
    no_cordon: bool,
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
    common: Common,
}

fn accepted(text: &str) -> anyhow::Result<String> {
    const KINDS: [&str; 9] = [
        "volume",
        "backingimage",
        "device",
        "directory",
        "export",
        "target",
        "service",
        "etcd",
        "node",
    ];
    let is_whole = match text.trim().split_once('/') {
        Some(("pod", rest)) => {
            rest.split_once('/').is_some_and(|(_, name)| !name.is_empty() && !name.contains('/'))
        }
        Some((kind, name)) => KINDS.contains(&kind) && (!name.is_empty() || kind == "export"),
        None => false,
    };
    anyhow::ensure!(
        is_whole,
        "write volume/NAME, pod/NAMESPACE/NAME or another object as the report names it"
    );
    Ok(text.trim().to_owned())
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let mode = match args {
        Args { permanent: true, .. } => Mode::Permanent,
        Args { until_reboot: true, .. } => Mode::UntilReboot,
        Args { powered_off: true, .. } => Mode::PoweredOff,
        _ => Mode::UntilRestore,
    };
    let Args { node, dry_run, timeout, accept_local_data, ignore, no_cordon, accept, .. } = args;
    let overrides = release::emptying(args.rules.into());
    let order = Order {
        node,
        mode,
        dry_run,
        timeout,
        accept_local_data,
        ignore,
        overrides,
        no_cordon,
        accept,
        own_pod: OwnPod::find(),
    };
    let started = Instant::now();
    let report = args.common.with_cluster(started.checked_add(timeout), async |client| {
        let mut progress = ProgressLines::new();
        let release = release::release(client, &order, None, &mut progress);
        lifting_cordon_at_a_signal(client, &order, release).await
    })?;
    args.common.output.print(&report, || render(&report, mode))?;
    Ok(if report.outcome == Outcome::Safe { Verdict::Fine } else { Verdict::FellShort })
}

/// Runs `work`. With `--until-reboot`, SIGINT or SIGTERM first lifts unmoor's cordon: no agent may
/// lift one, so it would outlast the reboot.
pub(super) async fn lifting_cordon_at_a_signal<T>(
    client: &kube::Client,
    order: &Order,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let must_uncordon = order.mode == Mode::UntilReboot && !order.dry_run;
    let caught = [SIGINT, SIGTERM].into_iter().filter(|_| must_uncordon);
    let mut signals = Signals::new(caught).context("cannot handle signals")?;
    let signal = tokio::select! {
        result = work => return result,
        Some(signal) = signals.next() => signal,
    };
    let _ = tokio::time::timeout(UNCORDON_LIMIT, cordon::lift(client, &order.node)).await;
    crate::host::system::emulate_default_handler(signal)?;
    anyhow::bail!("interrupted")
}

fn render(report: &Report, mode: Mode) -> String {
    let Report { node, outcome, dry_run, plan, .. } = report;
    let safe = if mode == Mode::UntilReboot { "safe to reboot" } else { "safe to delete" };
    let mut lines = Vec::new();
    if *dry_run && *outcome != Outcome::Refused {
        lines.extend(plan.released_pods().map(|pod| format!("would evict pod/{pod}")));
        lines.extend(
            plan.released_volumes().map(|it| format!("would release volume/{}", it.name())),
        );
    }
    lines.push(match outcome {
        Outcome::Safe if *dry_run => format!("{node} would be {safe}. Nothing was changed."),
        Outcome::Safe => format!("{node} is {safe}."),
        Outcome::NotSafe if *dry_run => format!("{node} would not be {safe}:"),
        Outcome::NotSafe => format!("{node} is not {safe}:"),
        Outcome::Refused => format!("{node} cannot be released, and nothing was changed:"),
        Outcome::TimedOut => format!("{node} is not {safe} yet; run this again to wait on for:"),
        Outcome::Withdrawn => format!("{node} is not {safe}: it was restored meanwhile."),
    });
    lines.extend(report.remaining.iter().map(|left| format!("  {}: {}", left.object, left.reason)));
    if matches!(outcome, Outcome::Safe | Outcome::NotSafe) {
        lines.push(format!("Checked: {}.", report.checked.join("; ")));
        lines.extend(report.not_checked.iter().map(|what| format!("Not checked: {what}.")));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// A row for each thing that is waited for. Off a terminal the rows are hidden.
pub(super) struct ProgressLines {
    rows: BTreeMap<String, ProgressBar>,
    screen: MultiProgress,
    started: Instant,
}

impl ProgressLines {
    pub(super) fn new() -> Self {
        Self { rows: BTreeMap::new(), screen: MultiProgress::new(), started: Instant::now() }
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

impl Progress for ProgressLines {
    fn say(&mut self, line: &str) {
        self.screen.suspend(|| progress(line));
    }

    fn waiting(&mut self, blockers: &Blockers) {
        let done: Vec<_> = self.rows.extract_if(.., |key, _| !blockers.contains_key(key)).collect();
        for (object, row) in done {
            row.finish_and_clear();
            self.stamp(&format!("{object}: done"));
        }
        for (object, state) in blockers {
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
