//! The manual's reference tables say what the code and the chart do.

use std::collections::BTreeSet;

use strum::VariantArray;
use unmoor::config::KEYS;
use unmoor_core::model::Event;

use super::*;

/// The rows of the table with this header, without code marks.
fn table(page: &str, header: &str) -> Vec<Vec<String>> {
    let page = read(page);
    let lines = page.lines().skip_while(|line| !line.starts_with(header)).skip(2);
    let cells = |line: &str| {
        let cells = line.trim_matches('|').split(" | ");
        cells.map(|cell| cell.trim().replace('`', "")).collect()
    };
    let rows: Vec<_> = lines.take_while(|line| line.starts_with('|')).map(cells).collect();
    assert!(!rows.is_empty(), "no table starts with {header}");
    rows
}

#[test]
fn the_settings_are_documented() {
    let row = |key: &unmoor::config::Key| {
        let default = key.default_text().unwrap_or_else(|| "unset".into());
        vec![key.path.into(), default, key.help.into()]
    };
    let rows: Vec<Vec<String>> = KEYS.iter().map(row).collect();
    assert_eq!(table("docs/configuration.md", "| Key | Default |"), rows);

    for row in table("docs/configuration.md", "| Key | Variable |") {
        let key = KEYS.iter().find(|key| key.path == row[0]).unwrap();
        assert_eq!(row[1..], [key.variable(), format!("--{}", key.flag())]);
    }
}

#[test]
fn the_values_of_the_chart_are_documented() {
    let text = read("daemonset/chart/values.yaml");
    let defaults: Value = serde_saphyr::from_str(&text).unwrap();
    let mut expected = Vec::new();
    let (mut section, mut meaning) = ("", None);
    for line in text.lines() {
        if let Some(comment) = line.trim_start().strip_prefix("# -- ") {
            meaning = Some(comment.replace('`', ""));
        } else if let Some((name, _)) = line.split_once(':') {
            let path = match name.strip_prefix("  ") {
                Some(name) => format!("{section}.{name}"),
                None => {
                    section = name;
                    name.to_owned()
                }
            };
            let default = match path.as_str() {
                "config" => "see above".to_owned(),
                _ => path.split('.').fold(&defaults, |at, name| &at[name]).to_string(),
            };
            expected.extend(meaning.take().map(|meaning| vec![path, default, meaning]));
        }
    }
    assert_eq!(table("docs/configuration.md", "| Value | Default |"), expected);
}

#[test]
fn the_distributions_are_documented() {
    let rows = table("docs/install.md", "| Distribution |");
    assert_eq!(rows.len(), fs::read_dir(source("daemonset/values")).unwrap().count());
    for row in rows {
        let text = read(&format!("daemonset/values/{}", row[1]));
        let values: Value = serde_saphyr::from_str(&text).unwrap();
        let config = &values["config"];
        let stated =
            ["kubeletDir", "runtimeSocket"].map(|key| config[key].as_str().unwrap_or("discovered"));
        assert_eq!(stated, [&row[2], &row[3]]);
        assert_eq!(text.contains("Not tested on"), row[4] == "no", "{}", row[0]);
    }
}

#[test]
fn the_metrics_are_documented_and_well_formed() {
    let metrics = unmoor::telemetry::Metrics::default();
    let record = r#"{"version":1,"trigger":"shutdown","by":"agent","outcome":"released",
        "startedAt":"2026-01-01T00:00:00Z","durationMs":2,"deadlineMs":3,
        "steps":[{"step":"close","atMs":1}]}"#;
    metrics.observe_release(&serde_json::from_str(record).unwrap());
    let controller = unmoor::telemetry::ControllerMetrics::default();
    controller.set_nodes("covered", 1);
    controller.set_machines("hooked", 1);
    let page = metrics.render() + &controller.render();
    let served = page.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let documented = table("docs/monitoring.md", "| Metric |");
    let documented = documented.iter().map(|row| format!("{} {}", row[0], row[1]));
    assert_eq!(documented.collect::<BTreeSet<_>>(), served.map(str::to_owned).collect());

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, page).unwrap();
    run(Tool::PROMTOOL.command().unwrap().args(["check", "metrics"]).stdin(file.reopen().unwrap()));
}

#[test]
fn the_alerts_are_documented() {
    let files = ["alerts", "controller-alerts"]
        .map(|file| read(&format!("daemonset/chart/files/{file}.yaml")));
    let files = files.map(|text| serde_saphyr::from_str::<Value>(&text).unwrap());
    let shipped =
        files.iter().flat_map(|it| it["groups"][0]["rules"].as_array().unwrap()).map(|rule| {
            let cells = [&rule["alert"], &rule["labels"]["severity"], &rule["for"]];
            cells.map(|cell| cell.as_str().unwrap_or("at once")).to_vec()
        });
    let rows = table("docs/monitoring.md", "| Alert |");
    assert_eq!(rows.iter().map(|row| &row[..3]).collect::<Vec<_>>(), shipped.collect::<Vec<_>>());
}

#[test]
fn each_permission_of_the_agent_has_its_reason() {
    let mut granted = BTreeSet::new();
    for role in render(EVERYTHING) {
        if !["unmoor", "unmoor-events"].iter().any(|name| role["metadata"]["name"] == *name) {
            continue;
        }
        let scope = role["metadata"]["namespace"].as_str().unwrap_or("cluster");
        for rule in role["rules"].as_array().into_iter().flatten() {
            let list = |key| serde_json::from_value::<Vec<String>>(rule[key].clone()).unwrap();
            granted.insert([list("resources").join(", "), list("verbs").join(", "), scope.into()]);
        }
    }
    let rows = table("docs/security.md", "| Resources | Verbs |");
    let documented = rows.iter().map(|row| [0, 1, 2].map(|column| row[column].clone()));
    assert_eq!(documented.collect::<BTreeSet<_>>(), granted);
}

#[test]
fn the_events_are_documented() {
    let tables = ["| Reasons |", "| The controller's reasons |"];
    let rows = tables.map(|header| table("docs/monitoring.md", header)).concat();
    let documented: BTreeSet<_> =
        rows.iter().flat_map(|row| row[0].split(", ")).map(str::to_owned).collect();
    assert_eq!(documented, Event::VARIANTS.iter().map(Event::to_string).collect());
}
