use std::time::Duration;

use super::PodAction::{Ignore, Keep, Release};
use super::*;
use crate::model::Controller;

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
    for (pod, by_default, at_widest) in cases {
        let snapshot = snapshot(vec![pod.clone()]);
        let action = |rules| Plan::new(&snapshot, rules).pods[0].action;
        assert_eq!(
            (action(PodRules::default()), action(widest)),
            (by_default, at_widest),
            "{pod:?}"
        );
    }
}

#[test]
fn a_volume_moves_only_if_all_its_pods_do() {
    let pods = vec![managed("a", &["own", "shared", "local"]), pod("bare", None, &["shared"])];
    let plan = Plan::new(&snapshot(pods), PodRules::default());
    assert_eq!(released(&plan), ["own"]);
    assert!(plan.volumes[2].reason.contains("/bare is kept"), "{:?}", plan.volumes[2]);
}

#[test]
fn a_volume_in_use_moves_without_a_pod_and_a_finished_job_leaves_no_work() {
    let job = |name, volume| Pod { finished: true, ..pod(name, Some("Job"), &[volume]) };
    let mut snapshot = snapshot(vec![job("old", "long-gone"), job("new", "still-mounted")]);
    snapshot.in_use = [id("staged"), id("still-mounted")].into();
    assert_eq!(released(&Plan::new(&snapshot, PodRules::default())), ["staged", "still-mounted"]);
}

#[test]
fn a_storage_pod_and_its_volume_go_last() {
    let server = Pod { serves_storage: true, ..managed("server", &["backing"]) };
    let plan =
        Plan::new(&snapshot(vec![server, managed("client", &["share"])]), PodRules::default());
    let waves: Vec<_> = plan.volumes.iter().map(|volume| (volume.name(), volume.wave)).collect();
    assert_eq!(waves, [("backing", Wave::Last), ("share", Wave::First)]);
}

#[test]
fn a_hold_spreads_along_shared_volumes_only_when_asked() {
    let pods = [("a", &["1"][..]), ("b", &["1", "2"]), ("c", &["2", "3"]), ("d", &["4"])];
    let snapshot = snapshot(pods.iter().map(|(name, volumes)| managed(name, volumes)).collect());
    let plan = |spread| {
        let holds = Holds { reasons: [(PodUid("a".into()), "held".into())].into(), spread };
        Plan::with_holds(&snapshot, PodRules::default(), &holds)
    };
    assert_eq!(released(&plan(false)), ["2", "3", "4"]);
    assert_eq!(released(&plan(true)), ["4"]);
}
