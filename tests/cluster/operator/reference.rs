//! The manual and `--help` say what the command line takes.

use std::collections::BTreeSet;

use clap::{CommandFactory, Parser};
use strum::VariantArray;
use unmoor::cli::Cli;
use unmoor_core::doctor::Check;

use crate::support::{run, source};

const COMMANDS: [&str; 9] =
    ["status", "plan", "doctor", "why", "release", "restore", "sweep", "drill", "volumes"];

fn page(name: &str) -> String {
    std::fs::read_to_string(source("docs").join(name)).unwrap()
}

/// The first cells of a table in a section of the reference.
fn first_cells(section: &str, header: &str) -> BTreeSet<String> {
    let page = page("cli.md");
    let text = page.split("\n## ").find(|text| text.lines().next() == Some(section)).unwrap();
    let rows = text.lines().skip_while(|line| !line.starts_with(header)).skip(2);
    rows.map_while(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0.to_owned())).collect()
}

#[test]
fn every_flag_and_check_is_documented() {
    let (cli, common) = (Cli::command(), first_cells("Common flags", "| Flag |"));
    for name in COMMANDS {
        let arguments = cli.find_subcommand(name).unwrap().get_arguments();
        let flags = arguments.filter_map(|flag| Some(format!("--{}", flag.get_long()?)));
        let own: BTreeSet<_> = flags.filter(|flag| !common.contains(flag)).collect();
        assert_eq!(first_cells(name, "| Flag |"), own, "{name}");
    }
    let checks = Check::VARIANTS.iter().map(Check::to_string).collect();
    assert_eq!(first_cells("doctor", "| Check |"), checks);
}

#[test]
fn every_example_parses() {
    let cli = Cli::command();
    let mut texts = vec![page("retiring-nodes.md").replace("{{ inventory_hostname }}", "NODE")];
    texts.extend(
        COMMANDS
            .map(|name| cli.find_subcommand(name).unwrap().get_after_help().unwrap().to_string()),
    );
    for text in texts {
        let examples = text.lines().filter_map(|line| Some(line.split_once("unmoor ")?.1));
        let mut count = 0;
        for example in examples.filter(|rest| COMMANDS.iter().any(|name| rest.starts_with(name))) {
            let command = example.split("  ").next().unwrap().split(['|', '`']).next().unwrap();
            let words = command.split_whitespace().map(|word| word.trim_matches('"'));
            let parsed = Cli::try_parse_from(["unmoor"].into_iter().chain(words));
            parsed.unwrap_or_else(|error| panic!("{command}: {error}"));
            count += 1;
        }
        assert!(count > 0, "no example in {text}");
    }
}

#[test]
fn bash_completes_a_flag() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(unmoor release --perm); COMP_CWORD=2
        _unmoor unmoor --perm release; echo "${COMPREPLY[@]}""#;
    let mut bash = std::process::Command::new("bash");
    assert_eq!(run(bash.args(["-c", script, env!("CARGO_BIN_EXE_unmoor")])).trim(), "--permanent");
}
