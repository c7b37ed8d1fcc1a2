use std::time::Duration;

use tokio::time::Instant;

use crate::model::power::*;
use crate::model::{Controller, Pod, PodUid, Snapshot, VolumeId};
use crate::plan::{Holds, Occasion, Plan};
use crate::safety::power::*;

const SECOND: Duration = Duration::from_secs(1);

/// A tainted node that is off, with the pod `db` on volume `a`, and volume `b` that no pod uses.
struct Case {
    rules: PowerRules,
    mapping: Mapping,
    state: NodeState,
    sighting: Sighting,
    power: PowerReading,
    lease: LeaseReading,
    now: Instant,
}

type Flaw = fn(&mut Case);

fn volume(handle: &str) -> VolumeId {
    VolumeId::new("disk", handle)
}

fn case(agent: &str) -> Case {
    let at = Instant::now() + SECOND;
    let mapping = Mapping { agent: agent.into(), ..Mapping::default() };
    let controller = Controller { kind: "StatefulSet".into(), name: "db".into(), uid: "1".into() };
    let pod = Pod {
        uid: PodUid("db".into()),
        controller: Some(controller),
        volumes: vec![volume("a")],
        ..Pod::default()
    };
    let in_use = [volume("a"), volume("b")];
    let node = NodeView {
        boot_id: Some("boot".into()),
        is_closed: true,
        names_in_use: in_use.iter().map(VolumeId::unique_name).collect(),
        ..NodeView::default()
    };
    let snapshot = Snapshot { pods: vec![pod], in_use: in_use.into(), ..Snapshot::default() };
    Case {
        rules: PowerRules::default(),
        state: NodeState { drilled: Some(mapping.hash()), ..NodeState::default() },
        mapping,
        sighting: Sighting { node, snapshot, at },
        power: PowerReading { power: Power::Off, asked: at, answered: at + SECOND },
        lease: LeaseReading { version: Some("7".into()), asked: at + SECOND },
        now: at + SECOND + READING_IS_FRESH,
    }
}

impl Case {
    fn prove(&self) -> Result<PoweredOff<'_>, NotOff> {
        let Self { rules, mapping, state, sighting, power, lease, now } = self;
        let silent_lease = "7";
        let readings =
            PowerReadings { rules, mapping, state, silent_lease, sighting, power: *power, lease };
        PoweredOff::prove(&readings, *now)
    }

    fn plan(&self) -> Plan {
        Plan::new(&self.sighting.snapshot, Occasion::PowerOff, self.rules.pods, Holds::new())
    }

    /// The pods that may be deleted, and then the volumes that may leave `volumesInUse`.
    fn allows(&self) -> Vec<String> {
        let (proof, plan) = (self.prove().unwrap(), self.plan());
        let pods = proof.pods_released(&plan).into_iter().map(|it| it.pod().uid.0.clone());
        pods.chain(proof.released(&plan).iter().map(|it| it.volume().handle.clone())).collect()
    }

    fn allows_out_of_service(&self) -> bool {
        self.prove().unwrap().allows_out_of_service(&self.plan())
    }
}

#[test]
fn each_condition_of_the_proof_is_needed() {
    assert_eq!(case("fence_ipmilan").prove().unwrap().node().boot_id.as_deref(), Some("boot"));
    let retract: Flaw = |it| {
        it.state.retraction = Some(Retraction { mapping: it.mapping.hash(), boot_id: None });
    };
    let flaws: [(Flaw, NotOff); 10] = [
        (retract, Untrusted::Retracted.into()),
        (|it| it.power.power = Power::On, NotOff::On),
        (|it| it.lease.version = Some("8".into()), NotOff::Renewed),
        (|it| it.lease.version = None, NotOff::Renewed),
        (|it| it.now += SECOND, NotOff::Stale),
        (|it| it.power.asked -= SECOND, NotOff::Stale),
        (|it| it.lease.asked -= SECOND, NotOff::Stale),
        (|it| it.state.drilled = None, Untrusted::NotDrilled.into()),
        (|it| it.mapping.agent = "fence_redfish".into(), Untrusted::Changed.into()),
        (|it| it.state.refuted = it.state.drilled.clone(), Untrusted::Refuted.into()),
    ];
    for (spoil, expected) in flaws {
        let mut case = case("fence_ipmilan");
        spoil(&mut case);
        assert_eq!(case.prove().err(), Some(expected));
    }
}

#[test]
fn a_waiver_replaces_the_drill_but_not_a_refutation() {
    let mut case = case("fence_ipmilan");
    (case.rules.require_drill, case.state.drilled) = (false, None);
    assert!(case.prove().is_ok());
    case.state.refuted = Some(case.mapping.hash());
    assert_eq!(case.prove().err(), Some(Untrusted::Refuted.into()));
}

#[test]
fn a_volume_is_offered_only_once_its_pods_were_gone_from_a_closed_node() {
    let mut case = case("fence_ipmilan");
    assert_eq!(case.allows(), ["db", "b"]);
    case.sighting.snapshot.pods[0].finished = true;
    assert_eq!(case.allows(), ["db", "a", "b"]);
    case.sighting.snapshot.in_use.remove(&volume("a"));
    assert_eq!(case.allows(), ["db", "b"]);
    case.sighting.node.is_closed = false;
    assert_eq!(case.allows(), ["db"]);
}

#[test]
fn a_kept_pod_and_its_volume_stay() {
    let mut case = case("fence_ipmilan");
    case.sighting.snapshot.pods[0].controller = None;
    assert_eq!(case.allows(), ["b"]);
}

#[test]
fn a_machine_that_may_be_suspended_needs_our_own_power_off_or_a_revoking_driver() {
    let powered_off = |spoil: fn(&mut PowerOff)| {
        let mut case = case("fence_vmware_rest");
        let (boot_id, mapping, stage) =
            ("boot".into(), case.mapping.hash(), PowerOffStage::Confirmed);
        let mut power_off = PowerOff { boot_id, mapping, stage, attempts: 1, attempted_at: 0 };
        spoil(&mut power_off);
        case.state.power_off = Some(power_off);
        case.allows().len()
    };
    assert_eq!(powered_off(|_| ()), 2);
    assert_eq!(powered_off(|it| it.stage = PowerOffStage::Intended), 0);
    assert_eq!(powered_off(|it| it.boot_id = "earlier".into()), 0);
    assert_eq!(powered_off(|it| it.mapping = "other".into()), 0);

    let mut case = case("fence_vmware_rest");
    assert_eq!(case.allows(), [""; 0]);
    case.rules.revoking_drivers.push("disk".into());
    assert_eq!(case.allows(), ["db", "b"]);
    case.sighting.snapshot.pods[0].volumes.push(VolumeId::new("nfs", "c"));
    assert_eq!(case.allows(), ["b"]);
    case.sighting.snapshot.pods[0].volumes.clear();
    case.rules.pods.scope = crate::model::Scope::All;
    assert_eq!(case.allows(), ["a", "b"]);
}

#[test]
fn the_out_of_service_taint_needs_every_volume_to_be_released() {
    let emptied = |agent, spoil: fn(&mut Case)| {
        let mut case = case(agent);
        case.rules.revoking_drivers.push("disk".into());
        case.sighting.snapshot.pods[0].volumes.clear();
        spoil(&mut case);
        case.allows_out_of_service()
    };
    assert!(emptied("fence_ipmilan", |_| ()));
    assert!(emptied("fence_ipmilan", |it| {
        it.sighting.snapshot.in_use.pop_last();
        it.sighting.node.names_in_use.pop();
    }));
    assert!(!emptied("fence_virsh", |_| ()));
    let flaws: [Flaw; 4] = [
        |it| it.sighting.node.is_closed = false,
        |it| it.sighting.node.names_in_use.push("kubernetes.io/iscsi/x".into()),
        |it| it.sighting.snapshot.pods[0].volumes.push(volume("unmounted")),
        |it| {
            let pod = &mut it.sighting.snapshot.pods[0];
            (pod.controller, pod.volumes) = (None, vec![volume("unmounted")]);
        },
    ];
    assert!(flaws.into_iter().all(|flaw| !emptied("fence_ipmilan", flaw)));
}
