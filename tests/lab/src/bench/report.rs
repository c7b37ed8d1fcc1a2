//! The benchmark's results as a table and as a chart.

use std::fmt::Write;

use anyhow::Result;

use super::rows::{self, CAP, Row};
use super::{Results, Sample};

/// Sorted, with a run that never got there as infinity.
struct Times(Vec<f64>);

impl Times {
    fn of(samples: &[&Sample], figure: fn(&Sample) -> Option<f64>) -> Self {
        let mut times: Vec<_> =
            samples.iter().map(|it| figure(it).unwrap_or(f64::INFINITY)).collect();
        times.sort_by(f64::total_cmp);
        Self(times)
    }

    fn median(&self) -> f64 {
        (self.0[self.0.len() / 2] + self.0[(self.0.len() - 1) / 2]) / 2.0
    }

    fn describe(&self) -> String {
        let show =
            |time: f64| if time.is_finite() { format!("{time:.1} s") } else { "stuck".into() };
        match self.0[..] {
            [least, .., most] => {
                format!("{} ({} to {})", show(self.median()), show(least), show(most))
            }
            _ => show(self.median()),
        }
    }
}

fn by_row(results: &Results) -> Vec<(&'static Row, Vec<&Sample>)> {
    let samples =
        |row: &Row| results.samples.iter().filter(|it| it.row == row.name).collect::<Vec<_>>();
    rows::ALL
        .iter()
        .map(|row| (row, samples(row)))
        .filter(|(_, samples)| !samples.is_empty())
        .collect()
}

/// The floor moves no pod.
fn has_pods(row: &Row) -> bool {
    !row.name.ends_with("/floor")
}

pub fn table(results: &Results) -> Result<String> {
    let mut out = String::new();
    if !results.samples.is_empty() {
        writeln!(out, "| Row | Runs | Last attachment gone | First write elsewhere | Referee |")?;
        writeln!(out, "|---|---|---|---|---|")?;
    }
    for (row, samples) in by_row(results) {
        let detached = Times::of(&samples, |it| it.figures.detached).describe();
        let written = Times::of(&samples, |it| it.figures.written_elsewhere).describe();
        let written = if has_pods(row) { &written } else { "" };
        let verdict = match samples.iter().filter(|it| !it.objections.is_empty()).count() {
            0 => "no objection".to_owned(),
            count => format!("objects to {count}"),
        };
        writeln!(
            out,
            "| `{}` | {} | {detached} | {written} | {verdict} |",
            row.name,
            samples.len()
        )?;
    }
    if let Some(footprint) = &results.footprint {
        writeln!(out, "\n| At rest | Resident | CPU |\n|---|---|---|")?;
        for (name, process) in &footprint.processes {
            let resident = process.resident_kib as f64 / 1024.0;
            writeln!(out, "| {name} | {resident:.1} MiB | {:.2}% |", process.cpu_percent)?;
        }
        let (image, requests) = (footprint.image_bytes as f64 / 1e6, footprint.requests_per_minute);
        writeln!(out, "\nImage: {image:.1} MB. API requests per node: {requests:.1} a minute.")?;
    }
    Ok(out)
}

pub fn chart(results: &Results) -> Result<String> {
    const LABELS: f64 = 190.0;
    const BARS: f64 = 480.0;
    const LINE: usize = 24;
    let mut rows = by_row(results);
    rows.retain(|(row, _)| has_pods(row) && !row.name.starts_with("growth"));
    let height = LINE * (rows.len() + 2);
    let mut out = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="8" y="20" font-weight="bold">From the event until all 4 volumes take writes on the other node (median)</text>
"#
    );
    let median = |samples| Times::of(samples, |it| it.figures.written_elsewhere).median();
    let longest = rows.iter().map(|(_, samples)| median(samples)).fold(1.0, f64::max);
    for (index, (row, samples)) in rows.iter().enumerate() {
        let median = median(samples);
        let width = BARS * (median / longest.min(CAP.as_secs_f64())).min(1.0);
        let label =
            if median.is_finite() { format!("{median:.0} s") } else { "stuck at 15 min".into() };
        let colour = if row.with_unmoor { "#1a7f64" } else { "#9aa3ad" };
        let (top, name) = (LINE * (index + 1) + 12, row.name);
        let (baseline, after) = (top + 13, LABELS + width + 6.0);
        writeln!(out, r#"<text x="8" y="{baseline}">{name}</text>"#)?;
        writeln!(
            out,
            r#"<rect x="{LABELS}" y="{top}" width="{width:.1}" height="17" fill="{colour}"/>"#
        )?;
        writeln!(out, r#"<text x="{after:.1}" y="{baseline}">{label}</text>"#)?;
    }
    Ok(out + "</svg>\n")
}

#[cfg(test)]
mod tests {
    use super::Times;

    #[test]
    fn a_stuck_run_counts_as_the_slowest() {
        assert_eq!(Times(vec![1.0, 3.0, f64::INFINITY]).describe(), "3.0 s (1.0 s to stuck)");
        assert_eq!(Times(vec![1.0, 2.0]).describe(), "1.5 s (1.0 s to 2.0 s)");
        assert_eq!(Times(vec![f64::INFINITY]).describe(), "stuck");
    }
}
