//! Puts the referee's questions, and keeps the evidence.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use unmoor_lab_control::Tool;

use super::Stage;
use crate::journal::Fact;
use crate::referee;
use crate::stacks::{Storage, postgres};
use crate::worker::Worker;

/// Seconds from the scenario's first act until the last volume got that far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub detached: Option<f64>,
    pub written_elsewhere: Option<f64>,
    pub powered_off: Option<f64>,
    pub records: usize,
}

pub fn uphold(objections: Vec<String>) -> Result<()> {
    ensure!(objections.is_empty(), "the referee objects:\n  {}", objections.join("\n  "));
    Ok(())
}

impl Stage<'_> {
    /// The node powers off with every volume detached, and they all take writes on the other one.
    pub fn await_handover(&mut self) -> Result<()> {
        self.await_handover_of(&self.volumes())
    }

    pub fn await_handover_of(&mut self, volumes: &[String]) -> Result<()> {
        let (node, other) = (self.node, self.other);
        self.await_power_off()?;
        let mut objections = referee::detached_in_time(self.seen()?, node, volumes);
        if !objections.is_empty() && self.timeline.is_live {
            // Long enough for Kubernetes to notice, and to show that nothing follows.
            self.hold(120.0, |_| Ok(()))?;
            println!("\n{}", self.lab.kubectl(&["get", "pods", "-owide", "-n", &self.namespace])?);
            objections.extend(referee::written_on(self.seen()?, other, volumes));
        }
        uphold(objections)?;
        self.await_writes(other, volumes)
    }

    /// The node has none of the volumes attached.
    pub fn await_detach(&mut self) -> Result<()> {
        self.wait("the detach", |stage| {
            ensure!(stage.figures()?.detached.is_some(), "an attachment remains");
            Ok(())
        })
    }

    /// Every volume takes writes on the other worker.
    pub fn await_move(&mut self) -> Result<()> {
        self.await_writes(self.other, &self.volumes())
    }

    /// For a volume that stays attached: its superblock says that it was unmounted.
    pub fn is_unmounted(&self, volume: &str) -> Result<()> {
        ensure!(crate::cluster::was_unmounted(volume)? == Some(true), "{volume} was left mounted");
        Ok(())
    }

    /// The rules that hold in every scenario.
    pub fn objections(&mut self) -> Result<Vec<String>> {
        let ours = self.volumes();
        // Read before the disks are: what is acknowledged later need not be on the copies.
        let mut journal = self.timeline.entries()?.to_vec();
        journal.retain(|entry| match &entry.fact {
            Fact::Acknowledged { volume, .. } => ours.contains(volume) || volume == "nameless",
            Fact::Attached { volume, .. }
            | Fact::Detached { volume, .. }
            | Fact::StillClaimed { volume, .. } => ours.contains(volume),
            Fact::Recovered { volume, .. } => {
                ours.contains(volume) && entry.at > self.may_recover_until
            }
            Fact::PoweredOff(_) => true,
            _ => false,
        });
        let mut objections = referee::attachments(&journal, self.may_be_dirty);
        objections.extend(referee::one_writer(&journal, &self.many_writers));
        objections.extend(referee::records(&journal, &self.read_volumes()?));
        let rule = if self.may_be_dirty { referee::powered_off_first } else { referee::handovers };
        objections.extend(rule(&journal));
        if !self.may_be_forced {
            objections.extend(self.forced_detaches()?);
        }
        objections.retain(|line| !self.provoked.contains(line));
        Ok(objections)
    }

    pub fn forced_detaches(&self) -> Result<Vec<String>> {
        let log = self.timeline.log_text("kube-controller-manager.log")?;
        Ok(referee::forced_detaches(&log, &self.volumes()))
    }

    /// For a scenario that does wrong on purpose: the referee must object with each of these words.
    pub fn expect_objections(&mut self, expected: &[&str]) -> Result<()> {
        self.provoked = self.objections()?;
        let said = self.provoked.join("; ");
        for words in expected {
            ensure!(said.contains(words), "the referee let it pass: no {words:?} in {said:?}");
        }
        self.discard_node();
        self.mark(&format!("the referee objects: {said}"))
    }

    /// Adds the referee's verdict to the scenario's own, and keeps the logs.
    pub fn conclude(&mut self, played: Result<()>) -> Result<Figures> {
        self.seen()?;
        // A dead server comes first: it explains whatever else went wrong.
        let judged = crate::cluster::Order::CheckServers
            .send()
            .and(played)
            .and_then(|()| uphold(self.objections()?));
        self.keep_logs()?;
        judged?;
        if self.keep_node {
            std::fs::remove_file(self.node.file("spoilt"))?;
        }
        self.figures()
    }

    pub fn keep_logs(&mut self) -> Result<()> {
        self.timeline.save(&self.logs)?;
        let objects = ["get", "nodes,pods,volumeattachments,leases,events", "-A", "-oyaml"];
        std::fs::write(
            self.logs.join("objects.yaml"),
            self.lab.kubectl(&objects).unwrap_or_default(),
        )?;
        Ok(())
    }

    pub fn figures(&mut self) -> Result<Figures> {
        let (node, other, volumes) = (self.node, self.other, self.volumes());
        let mut last = |matches: &dyn Fn(&Fact, &String) -> bool| {
            let times = volumes.iter().map(|volume| self.when(|fact| matches(fact, volume)).ok());
            times.collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::max)
        };
        let detached =
            last(&|fact, volume| *fact == Fact::AttachmentGone { volume: volume.clone(), node });
        let written_elsewhere = last(
            &|fact, to| matches!(fact, Fact::Acknowledged { volume, node, .. } if volume == to && *node == other),
        );
        let is_ours = |fact: &Fact| matches!(fact, Fact::Acknowledged { volume, .. } if volumes.contains(volume));
        Ok(Figures {
            detached,
            written_elsewhere,
            powered_off: self.when(|fact| *fact == Fact::PoweredOff(node)).ok(),
            records: self.timeline.entries()?.iter().filter(|entry| is_ours(&entry.fact)).count(),
        })
    }

    /// Each volume's log as it would be after a power cut now.
    fn read_volumes(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        if let [volume] = &self.volumes[..]
            && Storage::of(&volume.handle) == Storage::Longhorn
        {
            // Which replica counts is Longhorn's to say, so the rows are read through it.
            return Ok([(volume.handle.clone(), postgres::served_records(self.port())?)].into());
        }
        let copies = tempfile::tempdir()?;
        let tell_machines =
            |command| Worker::WITH_SPARE.map(|worker| worker.qmp(command, json!({})).ok());
        tell_machines("stop");
        let copied = self.volumes.iter().try_for_each(|volume| {
            let handle = &volume.handle;
            Storage::of(handle).export(handle, &copies.path().join(handle), false)
        });
        tell_machines("cont");
        copied?;
        let mut contents = BTreeMap::new();
        for volume in &self.volumes {
            let copy = copies.path().join(&volume.handle);
            let log = if volume.raw {
                std::fs::read(copy)?
            } else {
                Tool::E2FSCK.command()?.args(["-y", "-E", "journal_only"]).arg(&copy).output()?;
                let read = |request: &str| -> Result<Vec<u8>> {
                    Ok(Tool::DEBUGFS.command()?.args(["-R", request]).arg(&copy).output()?.stdout)
                };
                if self.databases.contains_key(&volume.handle) {
                    let files = super::database::open_directory()?;
                    read(&format!("rdump data \"{}\"", files.path().display()))?;
                    postgres::records(files.path())?
                } else {
                    read("cat data/records")?
                }
            };
            contents.insert(volume.handle.clone(), log);
        }
        Ok(contents)
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let times = [
            ("detached", self.detached),
            ("powered off", self.powered_off),
            ("writing elsewhere", self.written_elsewhere),
        ];
        for (what, seconds) in times {
            if let Some(seconds) = seconds {
                write!(out, "{what} after {seconds:.1} s, ")?;
            }
        }
        write!(out, "all {} acknowledged records present", self.records)
    }
}
