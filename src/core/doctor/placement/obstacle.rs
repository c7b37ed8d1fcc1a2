//! What stands between a pod and the other nodes, in words.

use std::collections::BTreeMap;
use std::fmt;

/// Why a node cannot take a pod. In the order of the checks, so a greater one was a nearer miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Obstacle<'a> {
    #[display("outside the pod's node selector or affinity")]
    Affinity,
    #[display("outside the topology of volume {volume}")]
    Topology { volume: &'a str },
    #[display("with the untolerated taint {key}")]
    Taint { key: &'a str },
    #[display("not Ready")]
    NotReady,
    #[display("cordoned")]
    Cordoned,
    #[display("without a pod network")]
    Network,
    #[display("without the driver {driver}")]
    Driver { driver: &'a str },
    #[display("silent")]
    Silent,
    #[display("with a disk that refuses writes")]
    ReadOnly,
    #[display("with no free attach slot for {driver}")]
    AttachLimit { driver: &'a str },
    #[display("with host port {port} taken")]
    HostPort { port: i32 },
    #[display("short of {name}")]
    Resource { name: &'a str },
    #[display("outside the pod's affinity to other pods")]
    PodAffinity,
    #[display("barred by anti-affinity on {key}")]
    AntiAffinity { key: &'a str },
    #[display("barred by the topology spread on {key}")]
    Spread { key: &'a str },
}

/// How many of the other nodes each obstacle rules out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stranded<'a>(pub(super) BTreeMap<Obstacle<'a>, usize>);

impl Stranded<'_> {
    /// What rules out the node that came nearest. `None` when there is no other node.
    pub fn nearest(&self) -> Option<&Obstacle<'_>> {
        self.0.keys().next_back()
    }
}

impl fmt::Display for Stranded<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        if self.0.is_empty() {
            return f.write_str("there is no other node");
        }
        f.write_str("no other node fits")?;
        for (index, (obstacle, count)) in self.0.iter().rev().take(SHOWN).enumerate() {
            write!(f, "{} {count} {obstacle}", if index == 0 { ":" } else { "," })?;
        }
        match self.0.values().rev().skip(SHOWN).sum::<usize>() {
            0 => Ok(()),
            rest => write!(f, ", {rest} for other reasons"),
        }
    }
}
