//! Each protocol, against a server of the test's own on loopback.

use std::net::Ipv4Addr;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use unmoor_core::model::Fate::{self, PowerOff, Reboot, Termination};
use unmoor_core::trigger::notice::{Notice, Now};
use unmoor_lab_control::metadata::*;

use super::Service;
use crate::config::Provider::{self, Azure, Ec2, Gce};

const SOON: Duration = Duration::from_secs(120);
const UNSTATED: Duration = Duration::from_secs(500);
const US: &[&str] = &[MACHINE];

fn start(provider: Provider) -> (MetadataServer, Service) {
    let server =
        MetadataServer::start(Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.into()).unwrap();
    let service = Service::new(provider, server.address).unwrap();
    (server, service)
}

/// The notice and the trouble, on a machine that has just booted.
async fn look(service: &mut Service) -> (Option<Notice>, Option<String>) {
    let reading = service.read().await;
    let now = Now { wall: Timestamp::now(), uptime: Duration::ZERO };
    (reading.follow(None, now, UNSTATED), reading.trouble)
}

fn event(kind: &str) -> Page {
    Page::events(&[(kind, US)], SOON)
}

#[test]
fn by_default_nothing_is_asked() {
    let provider = crate::config::Settings::default().notices.provider;
    assert!(Service::new(provider, (Ipv4Addr::LOCALHOST, 1).into()).is_none());
}

#[tokio::test]
async fn each_stop_is_a_notice_with_its_fate_and_its_time() {
    let stops: [(Provider, _, _, Fate, _); 10] = [
        (Ec2, SPOT, Page::spot("terminate", SOON), Termination, SOON),
        (Ec2, SPOT, Page::spot("stop", SOON), PowerOff, SOON),
        (Ec2, GROUP, Page::text("Terminated"), Termination, UNSTATED),
        (Gce, PREEMPTED, Page::text("TRUE\n"), PowerOff, UNSTATED),
        (Gce, MAINTENANCE, Page::text("TERMINATE_ON_HOST_MAINTENANCE"), PowerOff, UNSTATED),
        (Azure, EVENTS, event("Reboot"), Reboot, SOON),
        (Azure, EVENTS, event("Redeploy"), PowerOff, SOON),
        (Azure, EVENTS, event("Preempt"), PowerOff, SOON),
        (Azure, EVENTS, event("Terminate"), Termination, SOON),
        (Azure, EVENTS, Page::events(&[("Reboot", &["pool_2", "POOL_3"])], SOON), Reboot, SOON),
    ];
    for (provider, path, page, fate, time) in stops {
        let (server, mut service) = start(provider);
        assert_eq!(look(&mut service).await, (None, None));
        server.set(path, page.clone());
        let (Some(notice), None) = look(&mut service).await else { panic!("{page:?} was missed") };
        assert!(
            notice.fate == fate && time / 2 < notice.deadline && notice.deadline <= time,
            "{notice:?}"
        );
        server.reset();
        assert_eq!(look(&mut service).await, (None, None));
        assert!(server.posted().is_empty());
    }
}

#[tokio::test]
async fn what_stops_no_pod_here_is_no_notice() {
    for (provider, path, page) in [
        (Ec2, SPOT, Page::spot("hibernate", SOON)),
        (Ec2, GROUP, Page::Status(404)),
        (Ec2, GROUP, Page::text("Standby")),
        (Ec2, GROUP, Page::text("Warmed:Stopped")),
        (Gce, MAINTENANCE, Page::text("MIGRATE_ON_HOST_MAINTENANCE")),
        (Azure, EVENTS, event("Freeze")),
        (
            Azure,
            EVENTS,
            Page::events(&[("Terminate", &["pool_33", "pool"]), ("New", &["x"])], SOON),
        ),
        (Azure, EVENTS, Page::events(&[("Redeploy", US)], Duration::from_secs(7 * 86_400))),
    ] {
        let (server, mut service) = start(provider);
        server.set(path, page.clone());
        assert_eq!(look(&mut service).await, (None, None), "{page:?}");
    }
}

#[tokio::test]
async fn an_error_a_flood_or_nonsense_is_trouble_and_passes() {
    let timeless = json!({"Events": [{"EventId": "1", "EventType": "Reboot", "Resources": US,
        "EventStatus": "Scheduled", "NotBefore": "soon"}]});
    let mut cases = vec![
        (Ec2, SPOT, Page::spot("explode", SOON)),
        (Ec2, SPOT, Page::text(json!({"action": "stop", "time": "soon"}))),
        (Gce, PREEMPTED, Page::Status(404)),
        (Azure, EVENTS, event("Explode")),
        (Azure, EVENTS, Page::text(timeless)),
        (Azure, EVENTS, Page::text("{}")),
        (Azure, EVENTS, Page::text("[".repeat(100_000))),
    ];
    let keys = [
        (Ec2, TOKEN),
        (Ec2, SPOT),
        (Ec2, GROUP),
        (Gce, PREEMPTED),
        (Gce, MAINTENANCE),
        (Azure, NAME),
        (Azure, EVENTS),
    ];
    for (provider, path) in keys {
        let texts = ["", "<html>\nTerminated TRUE</html>"].map(Page::text);
        let pages =
            [302, 401, 429, 500].map(Page::Status).into_iter().chain(texts).chain([Page::Flood]);
        cases.extend(pages.map(|page| (provider, path, page)));
    }
    for (provider, path, page) in cases {
        let (server, mut service) = start(provider);
        server.set(path, page.clone());
        let (None, Some(why)) = look(&mut service).await else { panic!("{path} with {page:?}") };
        assert!(why.contains(path) && why.len() < 300 && !why.contains('\n'), "{why}");
        server.reset();
        assert_eq!(look(&mut service).await, (None, None), "after {path} with {page:?}");
    }
}

#[tokio::test]
async fn a_key_that_hangs_hides_no_notice_under_another() {
    let (server, mut service) = start(Ec2);
    server.set(GROUP, Page::Hang);
    server.set(SPOT, Page::spot("stop", SOON));
    let (notice, trouble) = look(&mut service).await;
    assert!(notice.is_some() && trouble.unwrap().contains("no answer within 3 s"));
}

#[tokio::test]
async fn a_token_is_kept_until_it_expires() {
    let (server, mut service) = start(Ec2);
    for issued in [1, 2] {
        for _ in 0..3 {
            assert_eq!(look(&mut service).await, (None, None));
        }
        assert_eq!(server.tokens_issued(), issued);
        server.expire_tokens();
    }
}

#[tokio::test]
async fn only_a_stop_of_this_machine_alone_is_acknowledged() {
    let (server, mut service) = start(Azure);
    for (machines, is_sent) in [(&[MACHINE, "pool_4"][..], false), (US, true)] {
        assert!(server.posted().is_empty());
        server.set(EVENTS, Page::events(&[("Reboot", machines)], SOON));
        let notice = look(&mut service).await.0.unwrap();
        assert_eq!(service.acknowledge(&notice).await.unwrap(), is_sent);
    }
    assert_eq!(server.posted(), [json!({"StartRequests": [{"EventId": "Reboot"}]})]);
}
