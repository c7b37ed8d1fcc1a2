//! One seeded schedule: a node, what goes wrong and when, and the runs of the engine over it.

use std::cell::RefCell;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};
use unmoor_core::engine::{self, Order};
use unmoor_core::model::record::{Outcome, VolumeState};
use unmoor_core::model::{Access, Attachment, Fate, Record, Role, Trigger};

use crate::attachments::{Backend, FORCED_DETACH_AFTER};
use crate::kubernetes::TICK;
use crate::seams::{Flaw, Sim};
use crate::world::{Broken, KubeletState, Outsider, World, seconds};

/// Runs `story` on a paused clock, while the world goes on around it.
pub fn simulate<T>(
    seed: u64,
    trigger: Trigger,
    flaw: Option<Flaw>,
    story: impl AsyncFnOnce(&Sim) -> T,
) -> (T, Rc<RefCell<World>>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let world = Rc::new(RefCell::new(World::generate(Rng::with_seed(seed), trigger)));
        let sim = Sim { world, view_changed: Rc::default(), flaw };
        tokio::task::spawn_local(keep_ticking(sim.clone()));
        (story(&sim).await, sim.world.clone())
    })
}

async fn keep_ticking(sim: Sim) {
    loop {
        sleep(TICK).await;
        let world = &mut *sim.world.borrow_mut();
        world.tick();
        if !world.broken.api && !world.broken.watch && world.update_view() {
            sim.view_changed.notify_one();
        }
    }
}

pub async fn release(sim: &Sim, time: Duration) -> Record {
    release_until(sim, time, pending()).await
}

pub fn order(sim: &Sim, time: Duration) -> Order {
    Order {
        fate: sim.world.borrow().fate,
        detach_wait: sim.world.borrow().detach_wait,
        trigger: sim.world.borrow().trigger,
        by: Role::Agent,
        time,
        rules: Default::default(),
        holds: Default::default(),
        fast_path: true,
        dry_run: false,
        started_at: String::new(),
    }
}

pub async fn release_until(sim: &Sim, time: Duration, cancel: impl Future<Output = ()>) -> Record {
    let began = Instant::now();
    let record = engine::run(order(sim, time), sim, sim, sim, cancel).await;

    let world = &mut *sim.world.borrow_mut();
    let allowed = Duration::from_millis(record.deadline_ms);
    let is_on_time = began.elapsed() <= if world.is_to_go_down() { time } else { allowed };
    world.require(is_on_time, 2, || format!("returned after {:?}", began.elapsed()));
    for volume in &record.volumes {
        let index = world.volumes.iter().position(|v| v.id.handle == volume.name).unwrap();
        let seen = world.kubelet.returns_seen;
        let was_outrun = world.users(index).any(|(pod, _)| world.was_outrun(pod, seen));
        let is_true = match volume.state {
            VolumeState::Detached => !world.can_write(index) && !world.has_engine(index),
            VolumeState::Unmounted => !world.is_live(index) || was_outrun,
            VolumeState::Blocked => volume.step.is_some() && volume.reason.is_some(),
            VolumeState::Kept | VolumeState::WouldRelease => true,
        };
        world.require(is_true, 6, || format!("the record misleads: {volume:?}"));
        let blames_controller =
            volume.reason.as_ref().is_some_and(|it| it.contains("controller manager"));
        let is_fair = !blames_controller || world.has_had_mishap || !world.volumes[index].in_use;
        world.require(is_fair, 6, || format!("it is still in volumesInUse: {volume:?}"));
    }
    record
}

/// Runs under faults and kills, then once more on a mended node, where it must finish the job.
pub fn run_schedule(seed: u64, flaw: Option<Flaw>) -> Rc<RefCell<World>> {
    use Trigger::{KubeletDown, ReadOnly, Shutdown};
    let mut rng = Rng::with_seed(!seed);
    let trigger = rng.choice([Shutdown, Shutdown, ReadOnly, KubeletDown]).unwrap();
    run_schedule_of(trigger, seed, rng, flaw)
}

pub fn run_schedule_of(
    trigger: Trigger,
    seed: u64,
    mut rng: Rng,
    flaw: Option<Flaw>,
) -> Rc<RefCell<World>> {
    let story = async |sim: &Sim| {
        {
            let world = &mut *sim.world.borrow_mut();
            world.broken.flakiness = rng.choice([0.0, 0.0, 0.02, 0.2]).unwrap();
            world.has_had_mishap = world.broken.flakiness > 0.0;
            vary_kubernetes(world, &mut rng);
            vary_workloads(world, &mut Rng::with_seed(seed.rotate_left(32)));
            if trigger == Trigger::KubeletDown {
                mishap(world, rng.u8(..2), true);
            }
            (0..rng.u8(..3)).for_each(|_| mishap(world, rng.u8(..MISHAPS), true));
        }
        let mishaps = tokio::task::spawn_local(keep_breaking(sim.clone(), rng.fork()));
        for _ in 0..rng.u8(..3) {
            let lifetime = Duration::from_millis(1 << rng.u8(5..15));
            let _killed = timeout(lifetime, release(sim, seconds(40))).await;
            sim.world.borrow_mut().say("the agent is replaced");
        }
        release(sim, seconds(rng.choice([4, 25, 40]).unwrap())).await;
        mishaps.abort();
        if trigger != Trigger::Shutdown {
            await_forced_detach(sim).await;
        }

        mend(&mut sim.world.borrow_mut());
        let record = release(sim, seconds(120)).await;
        require_finished(&mut sim.world.borrow_mut(), &record);
    };
    simulate(seed, trigger, flaw, story).1
}

/// How a healthy cluster may differ from another.
fn vary_kubernetes(world: &mut World, rng: &mut Rng) {
    world.kubelet.acknowledges = rng.u8(..4) > 0;
    world.kubelet.sync_takes = Duration::from_millis(rng.choice([0, 0, 500, 2000]).unwrap());
    world.controller_period = Duration::from_millis(rng.choice([0, 0, 1400]).unwrap());
    let sandbox_takes = seconds(rng.choice([0, 1, 5, 30]).unwrap());
    world.pods.iter_mut().for_each(|pod| pod.sandbox_stops_after = sandbox_takes);
    world.volumes.iter_mut().for_each(|volume| volume.republishes = rng.u8(..12) == 0);
}

/// Who owns each pod, what each claim allows, and what the cluster around the node is like.
fn vary_workloads(world: &mut World, rng: &mut Rng) {
    for index in 0..world.pods.len() {
        let owners = ["StatefulSet", "StatefulSet", "ReplicaSet", "ReplicaSet", "Job", "DaemonSet"];
        let pod = &mut world.pods[index];
        pod.own_by(rng.choice(owners).unwrap());
        pod.object.tolerates_our_taint = rng.u8(..12) == 0;
        pod.object.is_critical = rng.u8(..8) == 0;
    }
    for index in 0..world.volumes.len() {
        let alone = if world.users(index).count() == 1 { Access::OnePod } else { Access::OneNode };
        let odd = if rng.u8(..4) == 0 { Access::Unenforced } else { alone };
        let modes = [Access::OneNode, Access::OneNode, Access::Shared, odd];
        world.volumes[index].access = rng.choice(modes).unwrap();
    }
    world.scheduler_prefers_it = rng.bool();
    if rng.u8(..4) == 0 {
        world.use_longhorn(rng.bool());
    }
    if world.trigger == Trigger::Shutdown && rng.u8(..4) == 0 {
        world.fate = Fate::Reboot;
    }
    world.broken.disk = world.trigger == Trigger::ReadOnly && rng.bool();
    if world.trigger == Trigger::Shutdown && rng.u8(..4) == 0 {
        let (often, slowly) = (Backend::Refuses(u32::MAX), Backend::Slow(seconds(20)));
        world.backend = rng.choice([Backend::Refuses(1), often, slowly, Backend::Defers]).unwrap();
    }
    world.longhorn_takes = seconds(rng.choice([0, 2, 6]).unwrap());
    world.update_view();
}

/// No one mends the node for six minutes, if the controller's clock runs for a volume that is live.
pub async fn await_forced_detach(sim: &Sim) {
    let is_at_stake = {
        let world = sim.world.borrow();
        (0..world.volumes.len()).any(|it| world.volumes[it].let_go.is_some() && world.is_live(it))
    };
    if is_at_stake {
        sleep(FORCED_DETACH_AFTER + seconds(5)).await;
    }
}

const MISHAPS: u8 = 24;

async fn keep_breaking(sim: Sim, mut rng: Rng) {
    for _ in 0..rng.u8(..6) {
        let longest = 1 << rng.u8(8..14);
        sleep(Duration::from_millis(rng.u64(..longest))).await;
        mishap(&mut sim.world.borrow_mut(), rng.u8(..MISHAPS), false);
    }
}

fn mishap(world: &mut World, kind: u8, from_the_start: bool) {
    world.has_had_mishap = true;
    let (broken, kubelet) = (&mut world.broken, &mut world.kubelet);
    match kind {
        0 => world.kill_kubelet(),
        1 if kubelet.state == KubeletState::Running => kubelet.state = KubeletState::Hung,
        2 | 19 | 20 if broken.disk => {}
        // An operator may start even a stopped unit, but not while the machine shuts down.
        2 if !(kubelet.unit_stopped && world.trigger == Trigger::Shutdown) => {
            world.start_kubelet();
        }
        3 => kubelet.cut_off ^= true,
        4 => broken.api ^= true,
        5 => broken.watch ^= true,
        6 => broken.runtime ^= true,
        7 => broken.driver ^= true,
        8 => broken.controller ^= true,
        9 => (broken.backend, broken.longhorn) = (!broken.backend, !broken.longhorn),
        10 | 11 => {
            let (hidden, killable) = (world.rng.bool(), world.rng.bool());
            let mounted: Vec<_> = world.volumes.iter_mut().filter(|volume| volume.staged).collect();
            if let Some(volume) = world.rng.choice(mounted) {
                volume.outsider.get_or_insert(Outsider {
                    hidden,
                    killable,
                    from_the_start,
                    pod: None,
                });
            }
        }
        12 | 13 if !world.pods.is_empty() && !world.volumes.is_empty() => {
            let (pod, volume) =
                (world.rng.usize(..world.pods.len()), world.rng.usize(..world.volumes.len()));
            let is_open = world.volumes[volume].staged && world.volumes[volume].outsider.is_none();
            if is_open && world.pods[pod].writes && !world.pods[pod].volumes.contains(&volume) {
                world.hold_by_pod(volume, pod);
                world.volumes[volume]
                    .outsider
                    .iter_mut()
                    .for_each(|it| it.from_the_start = from_the_start);
            }
        }
        14 => broken.attacher ^= true,
        15 => broken.scan_takes = seconds(world.rng.u64(..15)),
        16 => broken.write_back_takes = seconds(world.rng.u64(..15)),
        17 => world.budget = Some(world.rng.usize(..2)),
        18 => {
            let mounted: Vec<_> = world.volumes.iter_mut().filter(|volume| volume.staged).collect();
            world.rng.choice(mounted).into_iter().for_each(|volume| volume.is_claimed = true);
        }
        19 | 20 if !kubelet.unit_stopped => {
            world.kill_kubelet();
            world.kubelet.state = KubeletState::Running;
        }
        // A container crashes, and a kubelet that wants its pod will start it again.
        21 | 22 => world.pods.iter_mut().for_each(|pod| pod.writes &= world.rng.bool()),
        // Someone else deletes a pod, as a rollout does.
        23 if !broken.api => {
            let listed = world.pods.iter_mut().filter(|pod| pod.in_api && pod.is_to_leave());
            if let Some(pod) = world.rng.choice(Vec::from_iter(listed)) {
                pod.object.deleting.get_or_insert(pod.object.grace.max(seconds(1)));
            }
        }
        _ => {}
    }
    let (state, cut_off) = (world.kubelet.state, world.kubelet.cut_off);
    world.say(format!("mishap {kind}: kubelet {state:?}, cut off {cut_off}, {:?}", world.broken));
}

/// All but the kubelet, which unmoor has to do without.
fn mend(world: &mut World) {
    world.say("mended");
    (world.broken, world.backend, world.budget) = (Broken::default(), Backend::Prompt, None);
    world
        .volumes
        .iter_mut()
        .for_each(|volume| (volume.outsider, volume.is_claimed) = (None, false));
}

pub fn require_finished(world: &mut World, record: &Record) {
    world.require(record.outcome == Outcome::Released, 5, || format!("fell short: {record:?}"));
    for index in 0..world.pods.len() {
        let pod = &world.pods[index];
        let is_right = !pod.in_api || pod.came_back || world.must_stay(index);
        world.require(is_right, 5, || format!("p{index} is still there"));
    }
    for index in 0..world.volumes.len() {
        let volume = &world.volumes[index];
        let is_kept = world.is_kept(index) || world.is_wanted_back(index);
        let is_unmounted = volume.mounts() == 0 || (is_kept && world.trigger != Trigger::Shutdown);
        let is_listed = record.volumes.iter().any(|listed| listed.name == volume.id.handle);
        let is_detached = is_kept || !is_listed || volume.attachment == Attachment::Gone;
        let is_let_go = is_kept || !volume.in_use || volume.offered;
        let is_done = is_unmounted && is_detached && is_let_go;
        world.require(is_done, 5, || format!("v{index} is left behind"));
    }
}
