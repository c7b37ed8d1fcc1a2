//! The truth about one simulated node and its cluster, and the promises as checks on that truth.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;
use unmoor_core::model::{
    Access, Attachment, Controller, Fate, Pod, PodUid, Preference, Snapshot, Trigger, Volume,
    VolumeId,
};

use crate::attachments::{Backend, Detach};
use crate::longhorn::SimLonghorn;
use crate::successors::Successor;

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub struct World {
    pub rng: Rng,
    pub start: Instant,
    pub trigger: Trigger,
    pub pods: Vec<SimPod>,
    pub volumes: Vec<SimVolume>,
    pub kubelet: SimKubelet,
    pub broken: Broken,
    pub tainted: Option<Instant>,
    pub fate: Fate,
    pub detach_wait: Option<Duration>,
    pub is_off: bool,
    pub successors: Vec<Successor>,
    /// A successor lands on this node again wherever it may.
    pub scheduler_prefers_it: bool,
    pub backend: Backend,
    /// `node-down-pod-deletion-policy` is set, for every kind of pod.
    pub has_longhorn_deletion_policy: bool,
    /// How many pods a disruption budget over all of them lets go.
    pub budget: Option<usize>,
    /// How long Longhorn takes to stop an engine, and again to attach.
    pub longhorn_takes: Duration,
    /// A Longhorn volume that is attached elsewhere, and has its only replica here.
    pub data_at_risk: Option<VolumeId>,
    /// The gauge of blocked volumes, as last set.
    pub blocked: usize,
    /// The agent's cache, which may lag.
    pub view: Snapshot,
    pub attachments: BTreeMap<VolumeId, Attachment>,
    pub acknowledged: BTreeSet<PodUid>,
    /// Orders the starts of processes.
    pub starts: u64,
    /// The attach/detach controller looks only this often.
    pub controller_period: Duration,
    pub has_had_mishap: bool,
    /// The command of every outsider.
    pub holder: &'static str,
    /// Each call that unmoor has made, in milliseconds from the start.
    pub calls: Vec<(Call, u128)>,
    /// How often the engine has planned.
    pub rounds: usize,
    /// The volumes whose attachments it has asked after.
    pub watched: BTreeSet<VolumeId>,
    pub violations: Vec<String>,
    pub log: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Broken {
    pub api: bool,
    pub watch: bool,
    pub runtime: bool,
    /// The root is read-only. The kubelet can only signal, and would not start again.
    pub disk: bool,
    pub driver: bool,
    pub controller: bool,
    pub backend: bool,
    pub longhorn: bool,
    /// It ran on this node and has stopped, so that no detach ends.
    pub attacher: bool,
    pub unstage_takes: Duration,
    /// The teardowns ahead of the kubelet end this far apart, once every pod has stopped.
    pub teardowns_apart: Duration,
    /// Other mounts come and go without a pause.
    pub mounts_churn: bool,
    pub search_takes: Duration,
    /// A scan reads the host at its start, and answers this much later.
    pub scan_takes: Duration,
    /// How long a device still writes after its last unmount.
    pub write_back_takes: Duration,
    /// The share of calls that fail, hang or lose their reply.
    pub flakiness: f32,
    /// This call always fails, while the others work.
    pub denied: Option<Call>,
    /// This call never returns.
    pub hung: Option<Call>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Taint,
    Refresh,
    CheckAttacher,
    CheckBudgets,
    CheckReplicas,
    CheckHandovers,
    CheckMounts,
    Delete,
    ForceDelete,
    RemoveFromVolumesInUse,
    WatchAttachment,
    ReadHost,
    FindHolders,
    Scan,
    StopKubelet,
    EndHolders,
    StopThroughRuntime,
    Terminate,
    Kill,
    TearDown,
}

#[derive(Debug, Default)]
pub struct SimKubelet {
    pub state: KubeletState,
    /// It runs on what it last heard from the API server.
    pub cut_off: bool,
    pub unit_stopped: bool,
    /// How often someone has started that unit again, and how often by the engine's last reading.
    pub returns: u32,
    pub returns_seen: u32,
    /// The API server runs in its process, as on a k3s server.
    pub hosts_api: bool,
    pub own_shutdown: OwnShutdown,
    /// The pods that it means to run. None until it has first heard from the API server.
    pub wanted: Option<BTreeSet<usize>>,
    /// The publishes that it takes to be mounted, as (volume, pod).
    pub trusted: BTreeSet<(usize, usize)>,
    pub next_status: Duration,
    /// When it last renewed its Lease. None is long ago.
    pub heartbeat: Option<Instant>,
    pub started: u64,
    /// It writes `status.observedGeneration`.
    pub acknowledges: bool,
    /// A sync that is under way goes on this long after a deletion.
    pub sync_takes: Duration,
    /// The pods whose volumes it wants: each that it has listed, until its sandbox has stopped.
    pub desired: BTreeSet<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum KubeletState {
    #[default]
    Running,
    Hung,
    Dead,
}

/// The kubelet's graceful shutdown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OwnShutdown {
    #[default]
    Off,
    UnderWay,
    Over,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Managed,
    Storage,
    Bare,
    Pinned,
    NoVolume,
}

/// What unmoor could know of the node when it deleted a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    NodeReady,
    NodeDown,
    /// The kubelet that it held had been started again. See [`World::was_outrun`].
    Outrun,
}

#[derive(Debug, Default)]
pub struct SimPod {
    pub kind: Kind,
    pub object: Pod,
    pub volumes: Vec<usize>,
    pub in_api: bool,
    /// The scheduler is about to bind it.
    pub arrives: Option<Duration>,
    pub writes: bool,
    pub sandbox: bool,
    pub sandbox_started: u64,
    pub restarts: u32,
    pub sandbox_stops_after: Duration,
    pub sandbox_stop_began: Option<Instant>,
    /// When a kubelet first heard of its deletion.
    pub deletion_heard: Option<Instant>,
    pub acknowledged: bool,
    /// A kubelet that began after its deletion has listed it.
    pub was_listed_anew: bool,
    /// None ignores SIGTERM.
    pub exits_after: Option<Duration>,
    /// When unmoor first deleted it.
    pub deleted_at: Option<Instant>,
    pub signalled: Option<Instant>,
    pub kill_at: Option<Instant>,
    /// It was killed while it still wrote.
    pub was_killed: bool,
    pub hook_ran: bool,
    /// It has held a volume that it does not name.
    pub is_holder: bool,
    /// Its status in the API has a running container.
    pub is_reported_running: bool,
    pub ended_by_unmoor: Option<Ending>,
    pub was_replaced: bool,
    /// It is the successor of a pod of this node.
    pub came_back: bool,
    /// A teardown has hit it that the kubelet had outrun.
    pub lost_its_mount: bool,
}

#[derive(Debug, Default)]
pub struct SimVolume {
    pub id: VolumeId,
    pub access: Access,
    pub attaches: bool,
    pub attachment: Attachment,
    pub is_attached_elsewhere: bool,
    pub longhorn: Option<SimLonghorn>,
    /// Since when no pod holds it, as the attach/detach controller sees it.
    pub let_go: Option<Instant>,
    pub detach: Option<Detach>,
    pub in_use: bool,
    pub stage_dir: bool,
    pub staged: bool,
    /// The driver has a session or a lock, which an unmount alone leaves.
    pub is_mapped: bool,
    /// Its driver sets `requiresRepublish`.
    pub republishes: bool,
    /// When the driver was first asked to unstage it.
    pub unstage_began: Option<Instant>,
    /// Each pod's directory, and whether it is mounted.
    pub published: BTreeMap<usize, bool>,
    pub outsider: Option<Outsider>,
    pub writes_back_until: Option<Instant>,
    /// Something that no scan sees has the device open, so only its own test tells.
    pub is_claimed: bool,
    /// unmoor has let it move.
    pub offered: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Outsider {
    /// In another mount namespace, where it does not make the host's unmount fail.
    pub hidden: bool,
    pub from_the_start: bool,
    pub killable: bool,
    /// It is a process of this pod, and ends with it.
    pub pod: Option<usize>,
}

impl SimVolume {
    pub fn is_busy(&self) -> bool {
        self.is_claimed || self.writes_back_until.is_some_and(|until| Instant::now() < until)
    }

    pub fn mounts(&self) -> usize {
        usize::from(self.staged) + self.published.values().filter(|mounted| **mounted).count()
    }
}

impl SimPod {
    pub fn new(kind: Kind, object: Pod, volumes: Vec<usize>) -> Self {
        Self { kind, object, volumes, sandbox_started: 1, ..Self::default() }
    }

    pub fn own_by(&mut self, kind: &str) {
        self.object.controller.iter_mut().for_each(|it| it.kind = kind.to_owned());
    }

    /// The kubelet has ended it for good, although no one deleted it.
    fn has_run_out(&self) -> bool {
        self.object.finished && self.object.deleting.is_none() && !self.object.is_static
    }

    pub fn is_to_leave(&self) -> bool {
        matches!(self.kind, Kind::Managed | Kind::Storage) && !self.is_always_put_back()
    }

    pub fn is_always_put_back(&self) -> bool {
        self.object.is_owned_by("DaemonSet") && self.object.tolerates_our_taint
    }
}

impl World {
    pub fn generate(mut rng: Rng, trigger: Trigger) -> Self {
        let mut world = Self {
            rng: rng.fork(),
            start: Instant::now(),
            trigger,
            pods: Vec::new(),
            volumes: Vec::new(),
            kubelet: SimKubelet { next_status: seconds(rng.u64(..10)), ..SimKubelet::default() },
            broken: Broken::default(),
            tainted: None,
            fate: Fate::PowerOff,
            detach_wait: None,
            is_off: false,
            successors: Vec::new(),
            scheduler_prefers_it: false,
            backend: Backend::Prompt,
            has_longhorn_deletion_policy: false,
            budget: None,
            longhorn_takes: Duration::ZERO,
            data_at_risk: None,
            blocked: 0,
            view: Snapshot::default(),
            attachments: BTreeMap::new(),
            acknowledged: BTreeSet::new(),
            starts: 1,
            controller_period: Duration::ZERO,
            has_had_mishap: false,
            holder: "backup",
            calls: Vec::new(),
            rounds: 0,
            watched: BTreeSet::new(),
            violations: Vec::new(),
            log: Vec::new(),
        };
        world.kubelet.heartbeat = (trigger != Trigger::KubeletDown).then(Instant::now);
        let most_pods = if rng.u8(..16) == 0 { 24 } else { 4 };
        for _ in 0..rng.usize(..=most_pods) {
            world.add_pod(&mut rng);
        }
        if rng.u8(..8) == 0 {
            let staged_with_no_pod = world.add_volume(&mut rng);
            world.stage(staged_with_no_pod);
        }
        let running = world.pods.iter().enumerate().filter(|(_, pod)| pod.in_api);
        world.kubelet.desired = running.map(|(index, _)| index).collect();
        world.kubelet.wanted = Some(world.kubelet.desired.clone());
        world.update_view();
        world
    }

    fn add_volume(&mut self, rng: &mut Rng) -> usize {
        let id = VolumeId::new("sim", format!("v{}", self.volumes.len()));
        let (attaches, attachment) = (rng.u8(..6) > 0, Attachment::Gone);
        self.volumes.push(SimVolume { id, attaches, attachment, ..SimVolume::default() });
        self.volumes.len() - 1
    }

    fn stage(&mut self, volume: usize) {
        let volume = &mut self.volumes[volume];
        (volume.staged, volume.stage_dir, volume.in_use) = (true, true, volume.attaches);
        volume.is_mapped = true;
        volume.attachment = if volume.attaches { Attachment::Attached } else { Attachment::Gone };
    }

    fn add_pod(&mut self, rng: &mut Rng) {
        use Kind::{Bare, Managed, NoVolume, Pinned, Storage};
        let kind =
            rng.choice([Managed, Managed, Managed, Managed, Storage, Bare, Pinned, NoVolume]);
        let (kind, index) = (kind.unwrap(), self.pods.len());
        let mut volumes = BTreeSet::new();
        for _ in 0..if kind == NoVolume { 0 } else { rng.usize(1..3) } {
            let can_share = |pod: &&SimPod| (pod.kind == Storage) == (kind == Storage);
            let shareable: Vec<usize> =
                self.pods.iter().filter(can_share).flat_map(|pod| pod.volumes.clone()).collect();
            let shared = rng.choice(shareable).filter(|_| rng.u8(..5) == 0);
            volumes.insert(shared.unwrap_or_else(|| self.add_volume(rng)));
        }
        let name = format!("p{index}");
        let controller =
            Controller { kind: "StatefulSet".into(), name: name.clone(), uid: name.clone() };
        let object = Pod {
            uid: PodUid(name.clone()),
            name,
            controller: (kind != Bare).then_some(controller),
            preference: (kind == Pinned).then_some(Preference::Never),
            serves_storage: kind == Storage,
            ready: self.is_to_go_down(),
            grace: seconds(rng.choice([0, 2, 5, 10, 30]).unwrap()),
            volumes: volumes.iter().map(|volume| self.volumes[*volume].id.clone()).collect(),
            ..Pod::default()
        };
        let is_late = kind == Managed && rng.u8(..6) == 0;
        for volume in volumes.iter().filter(|_| !is_late) {
            self.stage(*volume);
            self.volumes[*volume].published.insert(index, true);
            self.kubelet.trusted.insert((*volume, index));
        }
        self.pods.push(SimPod {
            in_api: !is_late,
            arrives: is_late.then(|| Duration::from_millis(rng.u64(..600))),
            writes: !is_late,
            is_reported_running: !is_late,
            sandbox: !is_late,
            exits_after: (rng.u8(..5) > 0).then(|| Duration::from_millis(rng.u64(..3000))),
            ..SimPod::new(kind, object, volumes.into_iter().collect())
        });
    }

    /// As NFS is: mounted over the network, with nothing to attach.
    pub fn make_share(&mut self, volume: usize) {
        let volume = &mut self.volumes[volume];
        (volume.attaches, volume.in_use, volume.attachment) = (false, false, Attachment::Gone);
    }

    pub fn hold_by_pod(&mut self, volume: usize, pod: usize) {
        let outsider =
            Outsider { hidden: true, from_the_start: true, killable: false, pod: Some(pod) };
        self.volumes[volume].outsider = Some(outsider);
        self.pods[pod].is_holder = true;
    }

    /// A shutdown may stop it, and delete it if something will recreate it elsewhere.
    pub fn is_in_the_way(&self, pod: usize) -> bool {
        self.pods[pod].is_holder && self.trigger == Trigger::Shutdown
    }

    /// A line for each pod and each volume.
    pub fn describe(&self) -> String {
        let pods = self.pods.iter().map(|SimPod { kind, object, volumes, exits_after, .. }| {
            let owner = object.controller.as_ref().map_or("no one", |it| &it.kind);
            let Pod { uid, grace, tolerates_our_taint: tolerates, .. } = object;
            format!("{uid}: {kind:?}, of {owner}, on {volumes:?}, tolerates {tolerates}, ")
                + &format!("grace {grace:?}, exits after {exits_after:?}")
        });
        let volumes = self.volumes.iter().map(|SimVolume { id, access, attaches, .. }| {
            format!("{}: {access:?}, attaches {attaches}", id.handle)
        });
        Vec::from_iter(pods.chain(volumes)).join("\n")
    }

    pub fn say(&mut self, line: impl AsRef<str>) {
        self.log.push(format!("{:8.3} {}", self.start.elapsed().as_secs_f64(), line.as_ref()));
    }

    pub fn require(&mut self, holds: bool, promise: u8, what: impl FnOnce() -> String) {
        if !holds {
            let violation = format!("promise {promise}: {}", what());
            if !self.violations.contains(&violation) {
                self.say(&violation);
                self.violations.push(violation);
            }
        }
    }

    pub fn pod(&self, uid: &PodUid) -> usize {
        self.pods.iter().position(|pod| pod.object.uid == *uid).unwrap()
    }

    pub fn volume(&self, id: &VolumeId) -> usize {
        self.volumes.iter().position(|volume| volume.id == *id).unwrap()
    }

    pub fn users(&self, volume: usize) -> impl Iterator<Item = (usize, &SimPod)> {
        self.pods.iter().enumerate().filter(move |(_, pod)| pod.volumes.contains(&volume))
    }

    /// Now, or as soon as the kubelet acts on what it believes.
    pub fn can_run(&self, pod: usize) -> bool {
        let is_wanted = self.kubelet.wanted.as_ref().is_some_and(|wanted| wanted.contains(&pod));
        self.pods[pod].writes || is_wanted
    }

    /// The kubelet wants it for a pod that it is terminating, and does not take it for mounted.
    pub fn has_pending_mount(&self, volume: usize, pod: usize) -> bool {
        let own = &self.pods[pod];
        self.kubelet.desired.contains(&pod)
            && !self.kubelet.trusted.contains(&(volume, pod))
            && (own.sandbox || own.writes || (own.in_api && !own.object.finished))
    }

    pub fn can_write(&self, volume: usize) -> bool {
        self.volumes[volume].mounts() > 0
            || self.volumes[volume].is_busy()
            || self.users(volume).any(|(pod, _)| self.has_pending_mount(volume, pod))
            || self.has_writer(volume)
    }

    fn has_writer(&self, volume: usize) -> bool {
        self.volumes[volume].outsider.is_some()
            || self.users(volume).any(|(index, _)| self.can_run(index))
    }

    /// What `safety` assumes: a new kubelet may be quicker than any reading, and mounts with no
    /// container. Only `volumesInUse` can be held to more.
    pub fn is_live(&self, volume: usize) -> bool {
        let is_excused = self.users(volume).any(|(_, pod)| pod.was_listed_anew);
        if is_excused { self.has_writer(volume) } else { self.can_write(volume) }
    }

    /// What `safety` assumes: no kubelet that someone starts while it is held is quicker than a call
    /// made on the last reading. Here it may be, for a pod that it does not know to be deleted.
    pub fn was_outrun(&self, pod: usize, returns_seen: u32) -> bool {
        let is_wanted = self.pods[pod].object.deleting.is_none() && !self.pods[pod].object.finished;
        let is_wanted = is_wanted || self.kubelet.wanted.iter().any(|it| it.contains(&pod));
        let was_outrun = self.pods[pod].ended_by_unmoor == Some(Ending::Outrun);
        self.kubelet.returns > returns_seen && (is_wanted || was_outrun)
    }

    /// A pod that stays uses it, so it stays too.
    pub fn is_kept(&self, volume: usize) -> bool {
        self.users(volume)
            .any(|(index, pod)| pod.in_api && !pod.has_run_out() && self.must_stay(index))
    }

    /// A successor has it on this node again. The engine gives up on one that keeps coming back.
    pub fn is_wanted_back(&self, volume: usize) -> bool {
        self.users(volume).any(|(_, pod)| pod.came_back && pod.in_api)
    }

    /// A pod that shares this volume with one that stays must stay as well.
    fn ties_its_pods(&self, volume: usize) -> bool {
        let SimVolume { access, attaches, .. } = &self.volumes[volume];
        let is_power_off = self.is_to_go_down() && self.fate != Fate::Reboot;
        match access {
            _ if *attaches && self.has_longhorn_deletion_policy => true,
            Access::Shared => false,
            Access::Unenforced => true,
            Access::OneNode | Access::OnePod => !is_power_off || !attaches,
        }
    }

    pub fn is_to_go_down(&self) -> bool {
        matches!(self.trigger, Trigger::Shutdown | Trigger::Notice)
    }

    pub fn must_stay(&self, pod: usize) -> bool {
        let mut group = vec![pod];
        let mut next = 0;
        while let Some(member) = group.get(next).map(|index| &self.pods[*index]) {
            next += 1;
            let is_not_evicted =
                self.trigger == Trigger::Request && member.object.deleting.is_none();
            let may_return =
                member.object.is_owned_by("DaemonSet") || member.object.tolerates_our_taint;
            let is_spared = (self.trigger.is_fault() || self.trigger == Trigger::Notice)
                && may_return
                && member.object.deleting.is_none();
            if !member.is_to_leave() || is_not_evicted || is_spared {
                return true;
            }
            if member.object.deleting.is_none() {
                let ties = member.volumes.iter().filter(|volume| self.ties_its_pods(**volume));
                let sharers = ties.flat_map(|volume| self.users(*volume));
                let new = sharers.filter(|(index, pod)| pod.in_api && !group.contains(index));
                group.extend(new.map(|(index, _)| index).collect::<Vec<_>>());
            }
        }
        false
    }

    /// Most ticks change nothing, and must not pay for a copy.
    fn is_view_current(&self) -> bool {
        let listed = self.pods.iter().filter(|pod| pod.in_api).map(|pod| &pod.object);
        listed.eq(&self.view.pods)
            && self.pods.iter().filter(|pod| pod.acknowledged).count() == self.acknowledged.len()
            && self.volumes.iter().all(|volume| {
                self.view.in_use.contains(&volume.id) == volume.in_use
                    && self.view.volumes.get(&volume.id).is_none_or(|it| it.access == volume.access)
                    && self.attachments.get(&volume.id) == Some(&volume.attachment)
            })
            && self.view.is_not_ready != self.is_ready()
            && !self.view.node.is_empty()
    }

    pub fn update_view(&mut self) -> bool {
        if self.is_view_current() {
            return false;
        }
        let pods: Vec<Pod> =
            self.pods.iter().filter(|p| p.in_api).map(|p| p.object.clone()).collect();
        let in_use: BTreeSet<VolumeId> =
            self.volumes.iter().filter(|volume| volume.in_use).map(|v| v.id.clone()).collect();
        let known = pods.iter().flat_map(|pod| &pod.volumes).chain(&in_use);
        let volume = |id: &VolumeId| Volume {
            access: self.volumes[self.volume(id)].access,
            has_attachment: in_use.contains(id),
            ..Volume::bare(id.clone())
        };
        let volumes = known.map(|id| (id.clone(), volume(id))).collect();
        let view =
            Snapshot { node: "node".into(), is_not_ready: !self.is_ready(), pods, volumes, in_use };
        let attachments =
            self.volumes.iter().map(|v| (v.id.clone(), v.attachment.clone())).collect();
        let acknowledged = self.pods.iter().filter(|pod| pod.acknowledged);
        let acknowledged = acknowledged.map(|pod| pod.object.uid.clone()).collect();
        (self.view, self.attachments, self.acknowledged) = (view, attachments, acknowledged);
        true
    }
}
