//! Everything that the lab sees, in order and on one clock. The referee judges from this.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::paths;
use crate::worker::Worker;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Seconds since 1970.
    pub at: f64,
    pub fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    /// What a scenario did.
    Did(String),
    PoweredOn(Worker),
    PoweredOff(Worker),
    Ready(Worker, bool),
    Attached {
        volume: String,
        node: Worker,
    },
    /// `clean` is what the superblock says; a raw volume has none.
    Detached {
        volume: String,
        node: Worker,
        clean: Option<bool>,
    },
    /// The attacher has written this error to the attachment.
    DetachFailed {
        volume: String,
        node: Worker,
        failure: DetachFailure,
    },
    /// At its detach, the server still listed this watcher or lock of the node's.
    StillClaimed {
        volume: String,
        node: Worker,
        claim: String,
    },
    /// The slow driver has finished its teardown.
    Unstaged {
        volume: String,
        node: Worker,
    },
    /// The database's log says that it has run crash recovery.
    Recovered {
        volume: String,
        node: Worker,
    },
    /// The superblock of the scenario's last volume has just said so.
    AllUnmounted,
    /// Seconds by process, since just before the scenario first acted.
    ProcessorTime(BTreeMap<String, f64>),
    AttachmentGone {
        volume: String,
        node: Worker,
    },
    Acknowledged {
        volume: String,
        slot: usize,
        node: Worker,
        /// Tells a node's writers apart. A pod that comes back to a node is a new one.
        writer: usize,
        record: String,
    },
    Pod {
        name: String,
        node: Worker,
        state: PodState,
    },
    /// The new state of one of Longhorn's objects.
    Longhorn(String),
    /// An Event that unmoor posted. The referee takes its word for nothing.
    Said {
        node: Worker,
        reason: String,
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DetachFailure {
    /// The backend said no.
    Refused,
    /// The attacher stopped waiting for the answer. The backend may still be at work.
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PodState {
    Running,
    Stopped,
    Deleting,
    /// Its `status.observedGeneration` has caught up with its deletion.
    Acknowledged,
    Gone,
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Appends in one write, so that threads and processes can share the file.
pub fn note(fact: Fact) {
    let append = || -> Result<()> {
        let line = serde_json::to_string(&Entry { at: now(), fact })? + "\n";
        let mut file = File::options().create(true).append(true).open(paths::cluster("journal"))?;
        Ok(file.write_all(line.as_bytes())?)
    };
    if let Err(error) = append() {
        eprintln!("cannot write the journal: {error:#}");
    }
}

/// Follows the journal from the moment it is opened.
pub struct Reader {
    file: BufReader<File>,
    line: String,
    entries: Vec<Entry>,
}

impl Reader {
    pub fn open() -> Result<Self> {
        let mut file = BufReader::new(File::open(paths::cluster("journal"))?);
        file.seek(SeekFrom::End(0))?;
        Ok(Self { file, line: String::new(), entries: Vec::new() })
    }

    pub fn entries(&mut self) -> Result<&[Entry]> {
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            self.entries.push(serde_json::from_str(&std::mem::take(&mut self.line))?);
        }
        Ok(&self.entries)
    }

    /// How many entries have been read.
    pub fn known(&self) -> usize {
        self.entries.len()
    }

    pub fn since(&self, index: usize) -> &[Entry] {
        &self.entries[index..]
    }
}

impl fmt::Display for Fact {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (who, what) = match self {
            Self::Did(what) => ("lab", what.clone()),
            Self::PoweredOn(node) => ("machine", format!("{node} powered on")),
            Self::PoweredOff(node) => ("machine", format!("{node} powered off")),
            Self::Ready(node, true) => ("cluster", format!("{node} is Ready")),
            Self::Ready(node, false) => ("cluster", format!("{node} is not Ready")),
            Self::Attached { volume, node } => ("storage", format!("{volume} attached to {node}")),
            Self::Detached { volume, node, clean } => {
                let state = match clean {
                    Some(true) => ", cleanly unmounted",
                    Some(false) => ", STILL MOUNTED",
                    None => "",
                };
                ("storage", format!("{volume} detached from {node}{state}"))
            }
            Self::DetachFailed { volume, node, failure } => {
                let what = match failure {
                    DetachFailure::Refused => "is refused",
                    DetachFailure::TimedOut => "times out",
                };
                ("storage", format!("the detach of {volume} from {node} {what}"))
            }
            Self::StillClaimed { volume, node, claim } => {
                ("storage", format!("{volume} STILL HAS {claim} of {node}"))
            }
            Self::Unstaged { volume, node } => {
                ("driver", format!("{volume} is unstaged on {node}"))
            }
            Self::Recovered { volume, node } => {
                ("workload", format!("{volume} needed CRASH RECOVERY on {node}"))
            }
            Self::AllUnmounted => ("storage", "every volume is unmounted".to_owned()),
            Self::ProcessorTime(seconds) => ("machine", format!("processor time: {seconds:.2?}")),
            Self::AttachmentGone { volume, node } => {
                ("cluster", format!("attachment of {volume} to {node} is gone"))
            }
            Self::Acknowledged { volume, node, .. } => {
                ("workload", format!("{volume} takes writes on {node}"))
            }
            Self::Pod { name, node, state } => (
                "cluster",
                format!("pod {name} on {node}: {}", format!("{state:?}").to_lowercase()),
            ),
            Self::Longhorn(state) => ("longhorn", state.clone()),
            Self::Said { reason, message, .. } => ("unmoor", format!("{reason}: {message}")),
        };
        write!(out, "{who:9} {what}")
    }
}
