//! Longhorn as it behaves in the lab, and the stories about it. Its attachment goes first. Its
//! engine stops after that, and the next attach and mount need this node while the Node is Ready.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use unmoor_core::model::Trigger::{KubeletDown, Shutdown};
use unmoor_core::model::longhorn::{Copies, Handover};
use unmoor_core::model::record::{Outcome, Step, VolumeState};
use unmoor_core::model::{Attachment, Fate, Record, VolumeId};

use crate::schedule::{release, require_finished};
use crate::seams::Sim;
use crate::story::{TIME, after, all_move, is_single, on_nodes, said};
use crate::successors::Phase;
use crate::world::{Call, Kind, SimPod, World, seconds};

#[derive(Clone, Copy, Debug)]
pub struct SimLonghorn {
    pub handover: Handover,
    since: Instant,
    pub copies: Copies,
    /// The pod that serves it over NFS, if that is on this node.
    share_manager: Option<usize>,
}

impl World {
    /// Every volume is Longhorn's. For a world that the engine has not seen yet.
    pub fn use_longhorn(&mut self, has_deletion_policy: bool) {
        for id in self.pods.iter_mut().flat_map(|pod| &mut pod.object.volumes) {
            *id = VolumeId::longhorn(&id.handle);
        }
        for volume in &mut self.volumes {
            volume.id = VolumeId::longhorn(&volume.id.handle);
            volume.longhorn = volume.attaches.then(|| SimLonghorn {
                handover: if volume.in_use { Handover::WantedHere } else { Handover::Unclaimed },
                since: Instant::now(),
                copies: Copies::AlsoElsewhere,
                share_manager: None,
            });
        }
        self.has_longhorn_deletion_policy = has_deletion_policy;
    }

    pub fn run_longhorn(&mut self) {
        let is_held_up = self.broken.longhorn || (self.is_off && self.is_ready());
        for index in 0..self.volumes.len() {
            let Some(mut it) = self.volumes[index].longhorn else { continue };
            let is_wanted = match it.share_manager {
                Some(pod) => self.pods[pod].in_api,
                None => self.volumes[index].attachment != Attachment::Gone,
            };
            let is_claimed = self.successors.iter().any(|successor| {
                let uses_it = self.pods[successor.of].volumes.contains(&index);
                successor.phase != Phase::Pending
                    && (uses_it || it.share_manager == Some(successor.of))
            });
            let has_stepped = !is_held_up && it.since.elapsed() >= self.longhorn_takes;
            let next = match it.handover {
                _ if is_wanted => Handover::WantedHere,
                Handover::WantedHere => Handover::Stopping,
                Handover::Stopping if has_stepped => Handover::Unclaimed,
                Handover::Unclaimed if is_claimed && !is_held_up => Handover::Attaching,
                Handover::Attaching if has_stepped => Handover::Mounting,
                Handover::Mounting if has_stepped => Handover::Done,
                same => same,
            };
            if next != it.handover {
                (it.handover, it.since) = (next, Instant::now());
                self.volumes[index].longhorn = Some(it);
                self.say(format!("Longhorn has v{index} {next:?}"));
            }
        }
    }

    /// Whether this node still has the volume's engine, which keeps it from the next.
    pub fn has_engine(&self, volume: usize) -> bool {
        self.volumes[volume].longhorn.is_some_and(|it| it.handover <= Handover::Stopping)
    }
}

fn use_slow_longhorn(world: &mut World) {
    world.use_longhorn(false);
    world.longhorn_takes = seconds(12);
}

fn each_volume(world: &mut World) -> impl Iterator<Item = &mut SimLonghorn> {
    world.volumes.iter_mut().filter_map(|volume| volume.longhorn.as_mut())
}

/// The node goes off as soon as the release returns, and is still Ready five seconds later.
fn shutdown(prepare: impl Fn(&mut World)) -> impl AsyncFn(&Sim) -> Record {
    async move |sim| {
        let record = after(&prepare)(sim).await;
        sim.world.borrow_mut().power_off();
        sleep(seconds(5)).await;
        record
    }
}

fn are_mounted_elsewhere(world: &mut World) -> bool {
    each_volume(world).all(|it| it.handover == Handover::Done)
}

#[test]
fn a_shutdown_stays_until_the_volume_is_mounted_elsewhere() {
    on_nodes(Shutdown, all_move, shutdown(use_slow_longhorn), |world, record| {
        require_finished(world, record);
        assert!(are_mounted_elsewhere(world));
        assert!((0..world.pods.len()).all(|pod| world.runs_elsewhere(pod)));
    });
}

#[test]
fn a_run_that_finds_the_pods_gone_still_waits_for_longhorn() {
    let story = async |sim: &Sim| {
        use_slow_longhorn(&mut sim.world.borrow_mut());
        sim.world.borrow_mut().longhorn_takes = seconds(25);
        sim.world.borrow_mut().update_view();
        tokio::time::timeout(seconds(20), release(sim, TIME)).await.unwrap_err();
        shutdown(|_| ())(sim).await
    };
    on_nodes(Shutdown, is_single, story, |world, _| assert!(are_mounted_elsewhere(world)));
}

#[test]
fn a_shutdown_does_not_stay_for_an_attach_to_what_may_be_the_only_replica() {
    let story = after(|world| {
        use_slow_longhorn(world);
        world.broken.denied = Some(Call::CheckReplicas);
    });
    on_nodes(Shutdown, is_single, story, |world, record| {
        assert_eq!(record.volumes[0].state, VolumeState::Detached);
        assert!(each_volume(world).all(|it| it.handover <= Handover::Attaching));
    });
}

#[test]
fn a_node_that_stays_up_waits_for_the_engine_alone() {
    let story = after(|world| {
        use_slow_longhorn(world);
        world.kill_kubelet();
        world.longhorn_takes = seconds(5);
    });
    on_nodes(KubeletDown, is_single, story, |world, record| {
        require_finished(world, record);
        assert!(!world.has_engine(0) && !are_mounted_elsewhere(world));
    });
}

#[test]
fn a_volume_that_nobody_asks_for_holds_a_shutdown_only_briefly() {
    let story = after(|world| {
        world.use_longhorn(false);
        world.pods[0].own_by("DaemonSet");
    });
    on_nodes(Shutdown, is_single, story, |world, record| {
        require_finished(world, record);
        assert!(record.duration_ms < 15_000);
    });
}

#[test]
fn an_engine_that_is_not_seen_to_stop_is_named_and_not_released() {
    type Fault = fn(&mut World);
    let faults: [(Fault, &str); 2] = [
        (|world| world.broken.longhorn = true, "its engine may still run"),
        (|world| world.broken.denied = Some(Call::CheckHandovers), "not known whether"),
    ];
    for (fault, reason) in faults {
        let story = after(move |world| {
            world.use_longhorn(false);
            fault(world);
        });
        on_nodes(Shutdown, is_single, story, |world, record| {
            let volume = &record.volumes[0];
            assert_eq!(record.outcome, Outcome::Incomplete);
            assert_eq!((volume.state, volume.step), (VolumeState::Unmounted, Some(Step::Detach)));
            assert!(volume.reason.as_ref().unwrap().contains(reason));
            assert!(!said(world, "VolumeDetached") && record.duration_ms < 45_000);
        });
    }
}

/// When all workers go together, each is the last one to the others.
#[test]
fn longhorn_cluster_off() {
    for fate in [Fate::PowerOff, Fate::Reboot] {
        let story = shutdown(move |world| {
            world.use_longhorn(false);
            world.fate = fate;
            each_volume(world).for_each(|it| it.copies = Copies::OnlyHere);
        });
        on_nodes(Shutdown, all_move, story, |world, record| {
            assert_eq!(record.outcome, Outcome::Incomplete);
            assert!(world.pods.iter().all(|pod| pod.in_api && pod.object.deleting.is_none()));
            assert!(world.pods.iter().all(|pod| !pod.was_killed || pod.object.grace.is_zero()));
            assert!(said(world, "is unmounted and free"));
            for volume in &record.volumes {
                assert_eq!(volume.state, VolumeState::Kept);
                assert!(volume.reason.as_ref().unwrap().contains("only healthy replica"));
            }
        });
    }
}

/// The node's one pod becomes a client of a volume whose share manager is on the node too.
fn add_share_manager(world: &mut World) {
    use_slow_longhorn(world);
    let mut object = world.pods[0].object.clone();
    (object.name, object.uid.0) = ("p1".into(), "p1".into());
    (object.volumes, object.serves_storage) = (Vec::new(), true);
    object.labels =
        [("longhorn.io/component", "share-manager"), ("longhorn.io/share-manager", "v0")]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into();
    let mut pod = SimPod::new(Kind::Storage, object, Vec::new());
    (pod.in_api, pod.writes, pod.sandbox) = (true, true, true);
    pod.exits_after = Some(Duration::from_millis(300));
    world.pods.push(pod);
    world.kubelet.wanted.iter_mut().for_each(|wanted| _ = wanted.insert(1));
    each_volume(world).for_each(|it| it.share_manager = Some(1));
}

#[test]
fn longhorn_share() {
    on_nodes(Shutdown, is_single, shutdown(add_share_manager), |world, record| {
        assert_eq!(record.outcome, Outcome::Released);
        assert!(!world.pods[1].in_api && are_mounted_elsewhere(world));
        let line = |text: &str| world.log.iter().position(|line| line.contains(text)).unwrap();
        assert!(line("v0 is unmounted and free") < line("delete p1"), "its client lost its server");
    });
}

#[test]
fn a_share_manager_stays_if_it_could_not_start_elsewhere() {
    type Reason = fn(&mut World);
    let reasons: [Reason; 2] = [
        |world| each_volume(world).for_each(|it| it.copies = Copies::OnlyHere),
        |world| world.pods[1].object.tolerates_our_taint = true,
    ];
    for reason in reasons {
        let story = after(move |world| {
            add_share_manager(world);
            reason(world);
        });
        on_nodes(Shutdown, is_single, story, |world, record| {
            assert!(world.pods[1].writes && world.pods[1].object.deleting.is_none());
            assert!(record.duration_ms < 15_000 && record.outcome == Outcome::Incomplete);
        });
    }
}
