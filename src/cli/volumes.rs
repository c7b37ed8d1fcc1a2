//! `unmoor volumes`: what holds each volume on this machine. It changes nothing.

use std::path::PathBuf;

use super::output::{Output, printable, table, warn_of};
use super::{Verdict, block_on};
use crate::host::system::{KubeletNamespace, RunDir};
use crate::host::{Machine, VolumeReport};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo unmoor volumes -o json")]
pub struct Args {
    /// The kubelet's --root-dir [default: discovered]
    #[arg(long, env = "UNMOOR_KUBELET_DIR", value_name = "DIR")]
    kubelet_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let report = block_on(async {
        let run = RunDir::host();
        let joined = KubeletNamespace::new(run.clone(), args.kubelet_dir.clone()).join().await;
        let mut report = Machine::report(args.kubelet_dir, &run.path("")).await?;
        report.warnings.extend(joined.err().map(|error| format!("{error:#}")));
        Ok(report)
    })?;
    warn_of(&report.warnings);
    args.output.print(&report, || text(&report.volumes))?;
    Ok(Verdict::Fine)
}

fn text(volumes: &[VolumeReport]) -> String {
    if volumes.is_empty() {
        return "No volumes are set up on this node.".to_owned();
    }
    let name = |volume: &VolumeReport| {
        volume.persistent_volume.clone().unwrap_or_else(|| volume.handle.clone())
    };
    let row = |volume: &VolumeReport| {
        vec![
            name(volume),
            volume.driver.clone(),
            volume.device.clone().unwrap_or_else(|| "-".to_owned()),
            volume.mounts.len().to_string(),
            volume.holders.len().to_string(),
            if volume.free { "yes" } else { "no" }.to_owned(),
        ]
    };
    let header = ["VOLUME", "DRIVER", "DEVICE", "MOUNTS", "HOLDERS", "FREE"];
    let mut text = table(&header, volumes.iter().map(row));
    for volume in volumes.iter().filter(|volume| !volume.free) {
        let mounts = volume.mounts.iter().map(|mount| format!("mounted at {mount}"));
        let holders = volume.holders.iter().map(|holder| format!("held by {holder}"));
        let mut lines: Vec<String> = mounts.chain(holders).collect();
        if lines.is_empty() {
            lines.extend(volume.reason.clone());
        }
        text += &format!("\n{}:\n", printable(&name(volume)));
        text.extend(lines.iter().map(|line| format!("  {}\n", printable(line))));
    }
    text
}
