//! The one table of settings. A key's variable and flag follow from its path.

use std::time::Duration;

use super::{Settings, value};

pub struct Key {
    /// As in the file, with a dot between the levels.
    pub path: &'static str,
    /// The kind of value, as `--help` shows it.
    pub kind: &'static str,
    pub help: &'static str,
    pub(super) set: fn(&mut Settings, &str) -> Result<(), String>,
}

pub(super) const SWITCH: &str = "BOOL";

const SECOND: Duration = Duration::from_secs(1);
/// Less leaves no time to stop a pod, unmount and detach.
const SHORTEST_RELEASE: Duration = Duration::from_secs(10);

pub const KEYS: &[Key] = &[
    Key {
        path: "dryRun",
        kind: SWITCH,
        help: "Record what a release would do, and release nothing",
        set: |to, text| value::switch(text).map(|on| to.dry_run = on),
    },
    Key {
        path: "listen",
        kind: "ADDRESS",
        help: "Where to serve health and metrics",
        set: |to, text| value::address(text).map(|address| to.listen = address),
    },
    Key {
        path: "logFormat",
        kind: "text|json",
        help: "The form of each log line",
        set: |to, text| value::choice(text).map(|format| to.log_format = format),
    },
    Key {
        path: "kubeletDir",
        kind: "PATH",
        help: "The kubelet's root directory on the host; discovered when unset",
        set: |to, text| value::path(text).map(|path| to.kubelet_dir = path),
    },
    Key {
        path: "runtimeSocket",
        kind: "PATH",
        help: "The container runtime's CRI socket on the host; discovered when unset",
        set: |to, text| value::socket(text).map(|path| to.runtime_socket = path),
    },
    Key {
        path: "shutdown.timeout",
        kind: "DURATION",
        help: "The longest that a release may hold up a shutdown",
        set: |to, text| {
            value::duration(text, SHORTEST_RELEASE).map(|time| to.shutdown.timeout = time)
        },
    },
    Key {
        path: "pods.scope",
        kind: "volumes|all",
        help: "Remove only the pods with a volume that can move, or all that have a controller",
        set: |to, text| value::choice(text).map(|scope| to.pods.scope = scope),
    },
    Key {
        path: "pods.unmanaged",
        kind: "keep|delete",
        help: "What to do with a pod that no controller would recreate",
        set: |to, text| value::choice(text).map(|rule| to.pods.unmanaged = rule),
    },
    Key {
        path: "faults.readOnly",
        kind: SWITCH,
        help: "Release when a filesystem of the kubelet or the runtime refuses writes or hangs",
        set: |to, text| value::switch(text).map(|on| to.faults.read_only = on),
    },
    Key {
        path: "faults.hungAfter",
        kind: "DURATION",
        help: "How long a write may hang before it counts as a fault",
        set: |to, text| value::duration(text, SECOND).map(|time| to.faults.hung_after = time),
    },
    Key {
        path: "faults.kubeletDownAfter",
        kind: "DURATION|never",
        help: "How long the kubelet may be down before it counts as a fault",
        set: |to, text| {
            value::duration_or_never(text, SECOND).map(|time| to.faults.kubelet_down_after = time)
        },
    },
    Key {
        path: "faults.budgetWait",
        kind: "DURATION",
        help: "How long a fault release waits for disruption budgets",
        set: |to, text| {
            value::duration(text, Duration::ZERO).map(|time| to.faults.budget_wait = time)
        },
    },
    Key {
        path: "faults.maxConcurrent",
        kind: "COUNT",
        help: "How many nodes of the cluster may run a fault release at once",
        set: |to, text| value::count(text).map(|count| to.faults.max_concurrent = count),
    },
    Key {
        path: "faults.maxPerHour",
        kind: "COUNT",
        help: "How many fault releases the cluster may start in an hour",
        set: |to, text| value::count(text).map(|count| to.faults.max_per_hour = count),
    },
    Key {
        path: "faults.stormLimit",
        kind: "COUNT",
        help: "How many nodes may be faulty or not Ready; with more, or a majority, none releases",
        set: |to, text| value::count(text).map(|count| to.faults.storm_limit = count),
    },
    Key {
        path: "guard.enabled",
        kind: SWITCH,
        help: "Install the host unit that takes over when the agent is dead or logind is bypassed",
        set: |to, text| value::switch(text).map(|on| to.guard.enabled = on),
    },
];

impl Key {
    /// Without the dashes: `faults-read-only`.
    pub fn flag(&self) -> String {
        let mut flag = String::new();
        for letter in self.path.chars() {
            if !letter.is_ascii_lowercase() {
                flag.push('-');
            }
            if letter != '.' {
                flag.push(letter.to_ascii_lowercase());
            }
        }
        flag
    }

    pub fn variable(&self) -> String {
        format!("UNMOOR_{}", self.flag().replace('-', "_").to_ascii_uppercase())
    }

    /// The default as a file would spell it; `None` where the value is discovered.
    pub fn default_text(&self) -> Option<String> {
        let defaults = serde_json::to_value(Settings::default()).ok()?;
        value::scalar(defaults.pointer(&format!("/{}", self.path.replace('.', "/")))?)
    }
}

/// The names one level below `section`; the empty section is the top.
pub(super) fn children(section: &str) -> Vec<&'static str> {
    let mut names: Vec<_> = KEYS
        .iter()
        .filter_map(|key| match section {
            "" => key.path.split('.').next(),
            _ => key.path.strip_prefix(section)?.strip_prefix('.'),
        })
        .collect();
    names.dedup();
    names
}

/// The path that `written` most likely meant: misspelt, in another case, or at the wrong level.
pub(super) fn nearest(written: &str, paths: &[&'static str]) -> Option<&'static str> {
    fn letters(text: &str) -> String {
        let letters = text.chars().filter(char::is_ascii_alphanumeric).take(64);
        letters.map(|letter| letter.to_ascii_lowercase()).collect()
    }
    fn leaf(path: &str) -> &str {
        path.rsplit('.').next().unwrap_or(path)
    }
    fn distance(written: &str, known: &str) -> Option<usize> {
        let (written, known) = (letters(written), letters(known));
        let edits = strsim::damerau_levenshtein(&written, &known);
        (edits <= (known.len() / 4).clamp(1, 3)).then_some(edits)
    }
    let best = |part: fn(&str) -> &str| {
        let scored = |path: &&'static str| Some((distance(part(written), part(path))?, *path));
        paths.iter().filter_map(scored).min().map(|(_, path)| path)
    };
    best(|path| path).or_else(|| best(leaf))
}
