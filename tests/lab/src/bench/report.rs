//! The benchmark's results as Markdown tables. One with no rows is left out.

use super::profile::Profile;
use super::times::Times;
use super::{DETACHED, Results, WRITTEN, rows, targets};

pub fn tables(results: &Results) -> String {
    let tables = [
        times(results),
        targets(results),
        profiles(results),
        processor(results),
        footprint(results),
    ];
    tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Option<String> {
    let rows: String = rows.into_iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
    (!rows.is_empty())
        .then(|| format!("| {} |\n{}|\n{rows}", heading.join(" | "), "|---".repeat(N)))
}

fn times(results: &Results) -> Option<String> {
    let line = |row: &rows::Row| {
        let samples = || results.samples_of(row.name);
        let written = results.times(row.name, WRITTEN).filter(|_| row.awaits_writes());
        let verdict = match samples().filter(|sample| !sample.objections.is_empty()).count() {
            0 => "no objection".to_owned(),
            count => format!("objects to {count}"),
        };
        Some([
            format!("`{}`", row.name),
            samples().count().to_string(),
            results.times(row.name, DETACHED)?.to_string(),
            written.map(|times| times.to_string()).unwrap_or_default(),
            verdict,
        ])
    };
    let heading = ["Row", "Runs", "Last attachment gone", "First write elsewhere", "Referee"];
    table(heading, rows::ALL.iter().filter_map(line))
}

fn targets(results: &Results) -> Option<String> {
    let line = |target: &targets::Target| {
        let share = target.measured(results)?;
        Some([
            format!("`{}` to `{}`", target.row, target.against),
            target.figure.0.to_owned(),
            format!("{share:.3}"),
            format!("{:.3}", target.share),
            if share <= target.share { "met" } else { "missed" }.to_owned(),
        ])
    };
    table(
        ["Ratio of", "Until", "Measured", "At most", "Target"],
        targets::ALL.iter().filter_map(line),
    )
}

fn profiles(results: &Results) -> Option<String> {
    let line = |row: &rows::Row| {
        let part = |seconds: fn(Profile) -> Option<f64>| {
            let times = results.samples_of(row.name).filter_map(|sample| seconds(sample.profile?));
            Times::of(times.map(Some)).map(|times| format!("{times:.2}"))
        };
        Some([
            format!("`{}`", row.name),
            part(|it| Some(it.announce))?,
            part(|it| Some(it.delete))?,
            part(|it| Some(it.unmount))?,
            part(|it| Some(it.detach))?,
            part(|it| it.acknowledged).unwrap_or_default(),
            part(|it| it.stopped).unwrap_or_default(),
        ])
    };
    table(
        [
            "Row",
            "Announce",
            "Delete",
            "Stop and unmount",
            "Detach",
            "Acknowledged",
            "Reported stopped",
        ],
        rows::ALL.iter().filter_map(line),
    )
}

fn processor(results: &Results) -> Option<String> {
    let line = |row: &rows::Row| {
        let share = |processes: &[&str]| {
            let shares = results.samples_of(row.name).filter_map(|it| it.share_of(processes));
            Some(Times::of(shares.map(Some))?.median())
        };
        let percent = |processes: &[&str]| Some(format!("{:.1}%", share(processes)? * 100.0));
        let is_met = share(&["agent", "guard"])? <= targets::PROCESSOR_SHARE;
        Some([
            format!("`{}`", row.name),
            percent(&["kubelet", "containerd"])?,
            percent(&["agent"])?,
            percent(&["guard"])?,
            if is_met { "met" } else { "missed" }.to_owned(),
        ])
    };
    let target = format!("At most {:.0}% together", targets::PROCESSOR_SHARE * 100.0);
    let heading = ["Row", "Kubelet and containerd", "Agent", "Guard", &target];
    table(heading, rows::ALL.iter().filter_map(line))
}

fn footprint(results: &Results) -> Option<String> {
    let footprint = results.footprint.as_ref()?;
    let processes = footprint.processes.iter().map(|(name, process)| {
        let resident = process.resident_kib as f64 / 1024.0;
        [name.clone(), format!("{resident:.1} MiB"), format!("{:.2}%", process.cpu_percent)]
    });
    let requests = footprint.requests_per_minute.iter();
    let requests = requests.map(|(nodes, rate)| [nodes.to_string(), format!("{rate:.1}")]);
    Some(format!(
        "{}\n{}\nThe image is {:.1} MB.\n",
        table(["At rest", "Resident", "CPU"], processes)?,
        table(["Node objects", "One node's requests a minute"], requests)?,
        footprint.image_bytes as f64 / 1e6
    ))
}
