//! The configuration file. Whatever it holds, reading it takes bounded time and memory.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::{Map, Value};

use super::{KEYS, Layers, keys, value};

const MAX_BYTES: usize = 1 << 20;
/// The limit on YAML nodes: far more than all the keys need.
const MAX_NODES: usize = 2000;

#[allow(clippy::disallowed_methods, reason = "reads the settings, not the host")]
pub fn read(path: &Path) -> anyhow::Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the configuration file {name}"))?;
    ensure!(bytes.len() <= MAX_BYTES, "{name} is over 1 MiB; is it the right file?");
    decode(&bytes).with_context(|| format!("{name} is not UTF-8 text; save it as UTF-8"))
}

/// UTF-8, or the UTF-16 that a redirection in PowerShell writes.
fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // A YAML parser takes a NUL for the end of the file, and would drop what follows.
    (!is_malformed && !text.contains('\0')).then(|| text.into_owned())
}

pub fn apply(draft: &mut Layers, origin: &str, text: &str) {
    let top = top_level(draft, origin, text, MAX_NODES);
    apply_keys(draft, origin, &top);
}

pub fn apply_keys(draft: &mut Layers, origin: &str, top: &Map<String, Value>) {
    KeyWalk { draft, origin, seen: BTreeSet::new() }.section("", top);
}

/// The file's top-level keys. Empty if the text is invalid, which is recorded in `draft`.
pub fn top_level(
    draft: &mut Layers,
    origin: &str,
    text: &str,
    max_nodes: usize,
) -> Map<String, Value> {
    match parse(text, max_nodes) {
        Ok(Value::Null) => {}
        Ok(Value::Object(top)) => return top,
        Ok(_) => draft.refuse(origin, "expected lines of `key: value`, as `unmoor config` prints"),
        Err(problem) => draft.refuse(origin, problem),
    }
    Map::new()
}

fn parse(text: &str, max_nodes: usize) -> Result<Value, String> {
    let mut options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: max_nodes,
            max_depth: 16,
            // The size limits stop a YAML bomb. Many aliases of one anchor are legitimate.
            enforce_alias_anchor_ratio: false,
            max_merge_keys: max_nodes,
            max_total_scalar_bytes: MAX_BYTES,
        },
        emit_comments: false,
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
    };
    options.alias_limits.max_total_replayed_events = max_nodes;
    let text = text.trim_start_matches('\u{feff}');
    let mut documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| explain(&error, text))?;
    documents.retain(|document| !document.is_null());
    match documents.len() {
        0 | 1 => Ok(documents.pop().unwrap_or_default()),
        count => Err(format!("holds {count} YAML documents; remove the `---` between them")),
    }
}

fn explain(error: &serde_saphyr::Error, text: &str) -> String {
    use serde_saphyr::Error;
    match error {
        Error::AliasError { error, .. } => explain(error, text),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            "is too large or too deep to be a configuration, with its aliases expanded".to_owned()
        }
        _ => {
            let said = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            said + &likely_cause(text).unwrap_or_default()
        }
    }
}

/// Finds artifacts of a paste from a web page or a chat, which the parser's error does not name.
fn likely_cause(text: &str) -> Option<String> {
    text.lines().zip(1..).find_map(|(line, number)| {
        let line = line.split('#').next()?;
        let cause = if line.starts_with("```") {
            "is a Markdown fence; remove it"
        } else if line.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
            "has a no-break or other special space; type a plain one"
        } else {
            return None;
        };
        Some(format!("; line {number} {cause}"))
    })
}

struct KeyWalk<'a> {
    draft: &'a mut Layers,
    origin: &'a str,
    /// The keys set so far. YAML does not see `a.b: 1` and `a: {b: 2}` as duplicates.
    seen: BTreeSet<&'static str>,
}

impl KeyWalk<'_> {
    fn section(&mut self, section: &str, entries: &Map<String, Value>) {
        for (name, entry) in entries {
            let path = if section.is_empty() { name.clone() } else { format!("{section}.{name}") };
            if let Err(problem) = self.entry(section, &path, entry) {
                self.draft.refuse(self.origin, problem);
            }
        }
    }

    fn entry(&mut self, section: &str, path: &str, entry: &Value) -> Result<(), String> {
        if let Some(key) = KEYS.iter().find(|key| key.path == path) {
            if !self.seen.insert(key.path) {
                return Err(format!("{path} is set twice; keep one"));
            }
            let list = || Some(value::list(entry)?.join(",")).filter(|_| key.kind == keys::LIST);
            match value::scalar(entry).or_else(list) {
                Some(text) => self.draft.set(self.origin, key, &text),
                None if entry.is_null() => {}
                None => return Err(format!("{path}: expected one value, not a list or more keys")),
            }
            return Ok(());
        }
        if !keys::children("").contains(&path) {
            return Err(unknown(section, path));
        }
        match entry {
            Value::Null => {}
            Value::Object(entries) => self.section(path, entries),
            _ => {
                let names = keys::children(path).join(", ");
                return Err(format!("{path} takes no value itself, but these keys: {names}"));
            }
        }
        Ok(())
    }
}

fn unknown(section: &str, path: &str) -> String {
    if path == "config" {
        let remedy = "this looks like the chart's values; give only what is under it";
        return format!("unknown key {path:?}; {remedy}");
    }
    let known: Vec<_> = KEYS.iter().map(|key| key.path).chain(keys::children("")).collect();
    keys::unknown(path, &known, &keys::children(section))
}
