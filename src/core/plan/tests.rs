use std::time::Duration;

use super::PodAction::{Ignore, Keep, Release};
use super::*;
use crate::model::{Access, Controller, Fate, LocalData, Trigger};

fn id(handle: &str) -> VolumeId {
    VolumeId::new("csi.example.com", handle)
}

fn pod(name: &str, kind: Option<&str>, volumes: &[&str]) -> Pod {
    let controller =
        |kind: &str| Controller { kind: kind.into(), name: "c".into(), uid: "c".into() };
    Pod {
        name: name.into(),
        uid: PodUid(name.into()),
        controller: kind.map(controller),
        volumes: volumes.iter().map(|handle| id(handle)).collect(),
        ..Pod::default()
    }
}

fn managed(name: &str, volumes: &[&str]) -> Pod {
    pod(name, Some("StatefulSet"), volumes)
}

fn snapshot(pods: Vec<Pod>) -> Snapshot {
    let local = Volume { node_bound: true, ..Volume::bare(id("local")) };
    Snapshot {
        node: "n".into(),
        pods,
        volumes: [(id("local"), local)].into(),
        ..Snapshot::default()
    }
}

fn by_default(snapshot: &Snapshot, occasion: Occasion) -> Plan {
    Plan::new(snapshot, occasion, PodRules::default(), Holds::new())
}

fn released(plan: &Plan) -> Vec<&str> {
    plan.released_volumes().map(VolumePlan::name).collect()
}

#[test]
fn the_pod_table_holds_under_default_and_widest_rules() {
    let widest = PodRules { scope: Scope::All, unmanaged: Unmanaged::Delete };
    let with = || managed("p", &["v"]);
    let daemon = || pod("p", Some("DaemonSet"), &["v"]);
    let cases = [
        (with(), Release, Release),
        (managed("p", &[]), Ignore, Release),
        (managed("p", &["local"]), Ignore, Release),
        (pod("p", None, &[]), Ignore, Ignore),
        (pod("p", None, &["v"]), Keep, Release),
        (Pod { deleting: Some(Duration::ZERO), ..pod("p", None, &["v"]) }, Release, Release),
        (Pod { is_static: true, ..with() }, Keep, Keep),
        (Pod { preference: Some(Preference::Never), ..with() }, Keep, Keep),
        (Pod { preference: Some(Preference::Never), ..managed("p", &[]) }, Ignore, Ignore),
        (daemon(), Release, Release),
        (Pod { tolerates_our_taint: true, ..daemon() }, Keep, Keep),
        (pod("p", Some("DaemonSet"), &[]), Ignore, Ignore),
        (Pod { serves_storage: true, ..managed("p", &[]) }, Ignore, Ignore),
        (Pod { finished: true, ..pod("p", Some("Job"), &["v"]) }, Ignore, Ignore),
        (Pod { finished: true, ..with() }, Release, Release),
    ];
    for (pod, usual, at_widest) in cases {
        let snapshot = snapshot(vec![pod.clone()]);
        let action =
            |rules| Plan::new(&snapshot, Occasion::PowerOff, rules, Holds::new()).pods[0].action;
        assert_eq!((action(PodRules::default()), action(widest)), (usual, at_widest), "{pod:?}");
    }
}

#[test]
fn a_volume_moves_only_if_all_its_pods_do() {
    let pods = vec![managed("a", &["own", "shared", "local"]), pod("bare", None, &["shared"])];
    let plan = by_default(&snapshot(pods), Occasion::PowerOff);
    assert_eq!(released(&plan), ["own"]);
    assert!(plan.volumes[2].reason.contains("/bare is kept"), "{:?}", plan.volumes[2]);
}

#[test]
fn a_volume_in_use_moves_without_a_pod_and_a_finished_job_leaves_no_work() {
    let job = |name, volume| Pod { finished: true, ..pod(name, Some("Job"), &[volume]) };
    let mut snapshot = snapshot(vec![job("old", "long-gone"), job("new", "still-mounted")]);
    snapshot.in_use = [id("staged"), id("still-mounted")].into();
    assert_eq!(released(&by_default(&snapshot, Occasion::PowerOff)), ["staged", "still-mounted"]);
}

#[test]
fn a_storage_pod_and_its_volume_go_last() {
    let server = Pod { serves_storage: true, ..managed("server", &["backing"]) };
    let plan =
        by_default(&snapshot(vec![server, managed("client", &["share"])]), Occasion::PowerOff);
    let waves: Vec<_> = plan.volumes.iter().map(|volume| (volume.name(), volume.wave)).collect();
    assert_eq!(waves, [("backing", Wave::Last), ("share", Wave::First)]);
}

#[test]
fn a_hold_spreads_along_the_volumes_that_two_nodes_cannot_use() {
    let pods = [("a", &["1", "5"][..]), ("b", &["1", "2"]), ("c", &["2", "3"]), ("d", &["4", "5"])];
    let mut snapshot = snapshot(pods.iter().map(|(name, them)| managed(name, them)).collect());
    snapshot.volumes.extend(["1", "2", "3", "4"].map(|it| (id(it), attached(it))));
    snapshot.volumes.insert(id("5"), Volume { access: Access::Shared, ..Volume::bare(id("5")) });
    let holds = Holds::from([(PodUid("a".into()), "held".into())]);
    let plan =
        |occasion, node: &Snapshot| Plan::new(node, occasion, PodRules::default(), holds.clone());
    for occasion in [Occasion::Reboot, Occasion::ProvenOff, Occasion::Fault] {
        assert_eq!(released(&plan(occasion, &snapshot)), ["4"]);
    }
    assert_eq!(released(&plan(Occasion::PowerOff, &snapshot)), ["2", "3", "4"]);
    // With no attachment, the successor of b would write beside a once the machine is back.
    snapshot.volumes.insert(id("1"), Volume::bare(id("1")));
    assert_eq!(released(&plan(Occasion::PowerOff, &snapshot)), ["3", "4"]);
}

fn attached(handle: &str) -> Volume {
    Volume { has_attachment: true, ..Volume::bare(id(handle)) }
}

fn with_volumes(pods: Vec<Pod>, volumes: impl IntoIterator<Item = Volume>) -> Snapshot {
    let mut snapshot = snapshot(pods);
    snapshot.volumes.extend(volumes.into_iter().map(|volume| (volume.id.clone(), volume)));
    snapshot
}

fn staged(snapshot: &Snapshot, trigger: Trigger, observed: &Observed) -> StagedPlan {
    StagedPlan::new(snapshot, PodRules::default(), Policy::of(trigger), Holds::new(), observed)
}

#[test]
fn who_may_be_deleted_depends_on_what_becomes_of_the_node() {
    use Occasion::{Fault, PowerOff, ProvenOff, Reboot, Request};
    let with = |local, volumes| Pod { local, ..managed("p", volumes) };
    let on_host = LocalData { host_paths: vec!["/srv/db".into()], ..LocalData::default() };
    let scratch = LocalData { ephemeral_claims: vec!["p-tmp".into()], ..LocalData::default() };
    let ephemeral = Volume { is_ephemeral: true, ..attached("tmp") };
    for (pod, kept_on) in [
        (with(on_host.clone(), &["v"]), &[Reboot, PowerOff, ProvenOff, Fault][..]),
        (Pod { deleting: Some(Duration::ZERO), ..with(on_host, &["v"]) }, &[]),
        (with(scratch.clone(), &["tmp"]), &[Reboot, Fault]),
        (with(scratch.clone(), &["tmp", "local"]), &[Reboot, Fault]),
        (with(scratch, &["tmp", "v"]), &[]),
        (pod("p", Some("DaemonSet"), &["v"]), &[Fault]),
        (Pod { tolerates_our_taint: true, ..managed("p", &["v"]) }, &[Fault]),
    ] {
        let snapshot = with_volumes(vec![pod.clone()], [ephemeral.clone(), attached("v")]);
        let mut kept = vec![Reboot, PowerOff, ProvenOff, Fault, Request];
        kept.retain(|it| by_default(&snapshot, *it).pods[0].action == Keep);
        assert_eq!(kept, kept_on, "{pod:?}");
    }
}

#[test]
fn an_eviction_from_a_dead_node_does_not_give_up_a_pods_host_data() {
    let local = LocalData { host_paths: vec!["/srv/db".into()], ..LocalData::default() };
    let evicted = Pod { local, deleting: Some(Duration::from_secs(30)), ..managed("p", &["v"]) };
    let node = despite_evictions(&snapshot(vec![evicted]), PodRules::default());
    assert!(by_default(&node, Occasion::ProvenOff).releases_nothing());
}

#[test]
fn a_fault_still_keeps_a_pod_that_kubernetes_has_evicted_from_under_a_dead_kubelet() {
    let holds = Holds::from([(PodUid("p".into()), "nowhere to go".into())]);
    for (owner, is_evicted_by_taint, action) in [
        (Some("StatefulSet"), true, Keep),
        (None, true, Keep),
        (Some("StatefulSet"), false, Release),
        // Its successor exists, and waits for the volume.
        (Some("ReplicaSet"), true, Release),
    ] {
        let deleting = Some(Duration::from_secs(30));
        let node = snapshot(vec![Pod { deleting, is_evicted_by_taint, ..pod("p", owner, &["v"]) }]);
        let in_a_fault = Plan::new(&node, Occasion::Fault, PodRules::default(), holds.clone());
        assert_eq!(in_a_fault.pods[0].action, action);
        assert_eq!(by_default(&node, Occasion::PowerOff).pods[0].action, Release);
    }
}

#[test]
fn a_reboot_keeps_an_empty_dir_that_may_have_nowhere_to_go() {
    let local = LocalData { has_empty_dir: true, ..LocalData::default() };
    let pods = ["pinned", "free"].map(|it| Pod { local: local.clone(), ..managed(it, &["v"]) });
    let pods = [&pods[..], &[managed("plain", &["v"])]].concat();
    let stranded = ["pinned", "plain"].map(|it| (PodUid(it.into()), "nowhere".to_owned())).into();
    let held = |trigger, fate, stranded| {
        let held = keeping::for_placement(&pods, Policy::of(trigger).with_fate(fate), stranded);
        Vec::from_iter(held.into_keys().map(|it| it.0))
    };
    assert_eq!(held(Trigger::Shutdown, Fate::Reboot, Ok(&stranded)), ["pinned"]);
    assert_eq!(held(Trigger::Shutdown, Fate::Reboot, Err("no answer")), ["free", "pinned"]);
    assert_eq!(held(Trigger::Notice, Fate::Reboot, Ok(&stranded)), ["pinned", "plain"]);
    assert_eq!(held(Trigger::Notice, Fate::PowerOff, Ok(&stranded)), [""; 0]);
}

#[test]
fn a_pod_stops_first_where_nothing_else_keeps_its_successor_off() {
    use Access::{OneNode, OnePod, Shared, Unenforced};
    for (owner, access, has_attachment, stops_first) in [
        ("ReplicaSet", OneNode, false, true),
        ("Job", OneNode, false, true),
        ("CloneSet", OneNode, false, true),
        ("ReplicaSet", Unenforced, true, true),
        ("ReplicaSet", OneNode, true, false),
        ("ReplicaSet", OnePod, false, false),
        ("ReplicaSet", Shared, false, false),
        ("StatefulSet", OneNode, false, false),
    ] {
        let volume = Volume { access, has_attachment, ..Volume::bare(id("v")) };
        let node = with_volumes(vec![pod("p", Some(owner), &["v"])], [volume]);
        for trigger in [Trigger::Shutdown, Trigger::ReadOnly] {
            let staged = staged(&node, trigger, &Observed::default());
            let pod = &staged.pods[&PodUid("p".into())];
            let got = (pod.leaves, pod.stops_first, pod.stage.stays, staged.volumes[0].stage.stays);
            assert_eq!(got, (true, stops_first, stops_first, stops_first), "{owner} {access:?}");
        }
    }
    let sharers =
        with_volumes(vec![managed("a", &["v"]), managed("b", &["v"])], [Volume::bare(id("v"))]);
    let staged = staged(&sharers, Trigger::Shutdown, &Observed::default());
    assert!(staged.plan.pods.iter().all(|pod| pod.stops_first));
}

#[test]
fn a_pod_stops_first_where_its_deletion_could_have_its_volume_detached_under_it() {
    let longhorn = Volume { id: VolumeId::new("driver.longhorn.io", "v"), ..attached("v") };
    let share = Volume { access: Access::Shared, ..Volume::bare(id("v")) };
    let usual = Observed::default;
    let no_kubelet = || Observed { is_kubelet_out: true, ..usual() };
    let policy_set = || Observed { longhorn_drops_attachments: true, ..usual() };
    for (volume, trigger, observed, stops_first) in [
        (attached("v"), Trigger::KubeletDown, usual(), true),
        (attached("v"), Trigger::ReadOnly, no_kubelet(), true),
        (attached("v"), Trigger::Shutdown, no_kubelet(), true),
        (attached("v"), Trigger::Shutdown, policy_set(), false),
        (longhorn.clone(), Trigger::Shutdown, policy_set(), true),
        (longhorn, Trigger::Shutdown, usual(), false),
        (share, Trigger::KubeletDown, no_kubelet(), false),
    ] {
        let pod = Pod { volumes: vec![volume.id.clone()], ..managed("p", &[]) };
        let staged = staged(&with_volumes(vec![pod], [volume.clone()]), trigger, &observed);
        assert_eq!(staged.plan.pods[0].stops_first, stops_first, "{trigger} {volume:?}");
    }
}

#[test]
fn a_read_only_root_keeps_its_kubelet_for_a_pod_that_has_to_stay() {
    let bound = LocalData { has_bound_claim: true, ..LocalData::default() };
    for (neighbour, is_spared) in [
        (pod("neighbour", None, &["w"]), true),
        (Pod { local: bound, ..managed("neighbour", &["local"]) }, true),
        (managed("neighbour", &[]), false),
    ] {
        let pods = vec![pod("app", Some("ReplicaSet"), &["v"]), Pod { ready: true, ..neighbour }];
        let node = with_volumes(pods, [Volume::bare(id("v"))]);
        let read_only = staged(&node, Trigger::ReadOnly, &Observed::default());
        let app = if is_spared { Keep } else { Release };
        assert_eq!((read_only.spares_kubelet, read_only.plan.pods[0].action), (is_spared, app));
        let lost = Observed { is_kubelet_out: true, ..Observed::default() };
        assert_eq!(staged(&node, Trigger::ReadOnly, &lost).plan.pods[0].action, Release);
    }
}

#[test]
fn a_shutdown_takes_critical_pods_after_ordinary_ones_and_before_storage() {
    let critical = |name| Pod { is_critical: true, ..managed(name, &[name]) };
    let server = Pod { serves_storage: true, ..critical("server") };
    let node = snapshot(vec![managed("app", &["app"]), critical("dns"), server]);
    let waves = |trigger| {
        Vec::from_iter(
            staged(&node, trigger, &Observed::default()).plan.pods.iter().map(|it| it.wave),
        )
    };
    assert_eq!(waves(Trigger::Shutdown), [Wave::First, Wave::Critical, Wave::Last]);
    assert_eq!(waves(Trigger::ReadOnly), [Wave::First, Wave::First, Wave::Last]);
}
