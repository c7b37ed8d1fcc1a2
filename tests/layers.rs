//! Imports between modules run one way, as `docs/architecture.md` draws them, and never in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A module imports only from earlier lines, so those on one line never import each other.
type Layers = &'static [&'static [&'static str]];

const CORE: Layers = &[
    &["model"],
    &["objects", "plan"],
    &["safety", "doctor", "hook"],
    &["engine", "trigger"],
    &["fencing"],
    &["lib"],
];
const PROGRAM: Layers = &[
    &["config", "cluster", "host"],
    &["telemetry", "ops", "metadata"],
    &["brakes"],
    &["node", "controller"],
    &["cli"],
    &["lib", "main"],
];

fn sources(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

/// A module's path from its crate's root, or a path to something in it.
type Module = Vec<String>;

/// Each path in `use a::{b, c::{d, e}}`, written out.
fn expand(tree: &str) -> Vec<String> {
    let (mut prefixes, mut paths) = (vec![String::new()], Vec::new());
    for part in tree.split_inclusive(['{', ',', '}']) {
        let words = part.trim_end_matches(['{', ',', '}']).split_whitespace().next();
        let path = format!("{}{}", prefixes.last().unwrap(), words.unwrap_or_default());
        match part.chars().last() {
            Some('{') => prefixes.push(path),
            end => {
                paths.extend(words.map(|_| path));
                prefixes.truncate(prefixes.len() - usize::from(end == Some('}')));
            }
        }
    }
    paths
}

/// What the module's product code names in its own crate, in a `use` or in place.
fn imports(module: &[String], source: &str) -> Vec<Module> {
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = Vec::from_iter(product.lines().filter_map(|it| it.split("//").next())).join("\n");
    let used = code.split("use ").skip(1).filter_map(|it| it.split_once(';')).map(|it| it.0);
    let used = used.filter(|it| ["crate::", "super::"].iter().any(|root| it.starts_with(root)));
    let in_place = code.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    let resolve = |path: String| {
        let segments = Vec::from_iter(path.split("::").map(str::to_owned));
        let up = segments.iter().take_while(|it| *it == "super").count();
        match up {
            0 => (segments[0] == "crate").then(|| segments[1..].to_vec()),
            _ => Some([&module[..module.len().checked_sub(up)?], &segments[up..]].concat()),
        }
    };
    used.flat_map(expand).chain(in_place.map(str::to_owned)).filter_map(resolve).collect()
}

/// Each module of a crate, with the others of that crate that it imports.
fn graph(files: impl IntoIterator<Item = (String, String)>) -> BTreeMap<Module, BTreeSet<Module>> {
    let module = |path: &str| -> Module {
        let path = path.trim_end_matches(".rs").trim_end_matches("/mod");
        path.split('/').map(str::to_owned).collect()
    };
    let files = BTreeMap::from_iter(files.into_iter().map(|(path, text)| (module(&path), text)));
    let owner = |path: Module| {
        (1..=path.len()).rev().map(|end| path[..end].to_vec()).find(|it| files.contains_key(it))
    };
    let imported = |(module, text): (&Module, &String)| {
        (module.clone(), imports(module, text).into_iter().filter_map(owner).collect())
    };
    files.iter().map(imported).collect()
}

/// The imports that go up the layers, or that lead back to their own module. A folder's `mod.rs`
/// and the files below it may import each other.
fn faults(layers: Layers, files: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
    let mut graph = graph(files);
    for (from, all) in &mut graph {
        all.retain(|to| !to.starts_with(from) && !from.starts_with(to));
    }
    let layer = |module: &Module| {
        let found = layers.iter().position(|layer| layer.contains(&&*module[0]));
        found.unwrap_or_else(|| panic!("give {} its layer", module[0]))
    };
    let reaches = |start: &Module, goal: &Module| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
        while let Some(module) = next.pop() {
            next.extend(graph[module].iter().filter(|it| seen.insert(*it)));
        }
        seen.contains(goal)
    };
    let edges = graph.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to)));
    let is_upward = |from: &Module, to: &Module| from[0] != to[0] && layer(to) >= layer(from);
    let wrong = edges.filter(|(from, to)| is_upward(from, to) || reaches(to, from));
    wrong.map(|(from, to)| format!("{} imports {}", from.join("/"), to.join("/"))).collect()
}

#[test]
fn imports_run_one_way() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (layers, root) in [(CORE, src.join("core")), (PROGRAM, src)] {
        let read = |file: PathBuf| {
            let path = file.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
            (path, std::fs::read_to_string(&file).unwrap())
        };
        let files = sources(&root).into_iter().map(read);
        let product =
            files.filter(|(path, _)| !path.starts_with("core/") && !path.contains("/tests"));
        assert_eq!(faults(layers, product), [""; 0]);
    }
}

#[test]
fn each_way_to_write_a_wrong_import_is_noticed() {
    let faults_with = |source: &str| {
        let files = [
            ("cli/mod.rs", ""),
            ("node/pass.rs", source),
            ("node/state.rs", "use super::wiring;"),
            ("node/wiring.rs", "use super::pass::ReleasePass;"),
        ];
        faults(PROGRAM, files.map(|(path, text)| (path.to_owned(), text.to_owned())))
    };
    for upward in [
        "use crate::cli::Args;",
        "use crate::{\n    host::{files, Machine},\n    cli::Args,\n};",
        "use super::super::cli as command;",
        "fn run() { crate::cli::main() }",
    ] {
        assert_eq!(faults_with(upward), ["node/pass imports cli"], "{upward}");
    }
    assert_eq!(faults_with("use super::{publish, state::Context};").len(), 3);
    assert_eq!(faults_with("// use super::state;"), [""; 0]);
}
