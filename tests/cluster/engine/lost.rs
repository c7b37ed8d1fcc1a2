//! Releases that lose something on the way: their connection, their disk or their slot.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kube::Client;
use nix::sys::stat::Mode;
use serde_json::json;
use unmoor::brakes::Brakes;
use unmoor::cluster::{Credentials, node};
use unmoor_core::model::record::Outcome;
use unmoor_core::model::{PodRules, Trigger};
use unmoor_core::trigger::brakes::{Answer, Limits, Question};

use super::machine::{Agent, Machine};
use super::release::assert_released;
use super::stage::{LEASES, Stage, ensure, run, skip};
use super::wire::{Relay, with_outage};
use crate::objects;
use crate::support::{eventually, snapshot_of};

#[test]
fn api_failover() {
    run(async {
        let stage = Stage::shared().await;
        let relay = Relay::to(&stage.plane.server()).await;
        let credentials = stage.add_node("failover").await;
        let client = Credentials { server: relay.server.clone(), ..credentials }.connect().unwrap();
        stage.add_pod("failover-0", "failover", json!({})).await;
        let machine = Machine::boot(&stage, "failover", 1).await;
        let agent = Agent::start(client, "failover").await;

        relay.go_silent();
        assert_released(&machine.release_by(&agent, Trigger::Shutdown).await, 1);
    });
}

/// Opening a pipe that nobody writes to blocks as a read from a hung disk does.
#[test]
fn disk_hangs_reconnect() {
    run(async {
        let stage = Stage::shared().await;
        let relay = Relay::to(&stage.plane.server()).await;
        let mut credentials = stage.add_node("hung").await;
        let disk = tempfile::tempdir().unwrap();
        credentials.server = relay.server.replace("127.0.0.1", "localhost");
        credentials.ca_file = disk.path().join("ca.crt");
        std::fs::copy(stage.plane.ca_certificate(), &credentials.ca_file).unwrap();
        let client = credentials.connect().unwrap();
        node::get(&client, "hung").await.unwrap();

        for file in [&credentials.ca_file, &credentials.token_file] {
            std::fs::remove_file(file).unwrap();
            nix::unistd::mkfifo(file, Mode::S_IRWXU).unwrap();
        }
        let before = relay.connections();
        relay.go_silent();
        // Both files are due to be read again.
        skip(Duration::from_secs(61)).await;
        eventually(async || node::get(&client, "hung").await.map_err(|it| it.to_string())).await;
        assert!(relay.connections() > before);
    });
}

/// Brakes that have given a permit to `name`, which has a pod that could move.
async fn permitted(stage: &Stage, client: &Client, name: &str) -> Brakes {
    let refuge = format!("{name}-refuge");
    stage.api.create_all(&[objects::node(&refuge), objects::csi_node(&refuge, 16)]).await;
    stage.add_pod(name, name, json!({})).await;
    let limits = Limits { max_concurrent: 1, max_per_hour: 1, storm_limit: 3 };
    let mut brakes = Brakes::new(client.clone(), "unmoor", name, limits);
    let (snapshot, rules) = (&snapshot_of(client, name).await.unwrap(), PodRules::default());
    let question = Question { trigger: Trigger::ReadOnly, snapshot, rules, unresponsive: None };
    brakes.ask(&question).await;
    skip(Duration::from_secs(6)).await;
    assert_eq!(brakes.ask(&question).await, Answer::Permit { holds: [].into() });
    brakes
}

#[test]
fn slot_lost() {
    run(async {
        let stage = Stage::alone().await;
        let client = stage.add_agent("ousted").await;
        let mut brakes = permitted(&stage, &client, "ousted").await;
        let machine = Machine::boot(&stage, "ousted", 1).await;
        // This keeps the release going.
        machine.attacher_runs.set(false);
        let agent = Agent::start(client, "ousted").await;

        let (slot, noticed) = (format!("{LEASES}/unmoor-slot-0"), Cell::new(false));
        let cancel = async {
            let why = brakes.slot_lost().await;
            assert!(why.contains("another node has it"), "{why}");
            noticed.set(true);
        };
        let rival = async {
            eventually(async || ensure(!machine.is_mounted("ousted"), "mounted")).await;
            stage.api.patch(&slot, json!({"spec": {"holderIdentity": "rival"}})).await;
        };
        let (record, ()) =
            tokio::join!(machine.release_until(&agent, Trigger::ReadOnly, cancel), rival);
        assert!(noticed.get());
        assert_eq!(record.outcome, Outcome::Cancelled);
        brakes.give_back().await;
        assert_eq!(stage.api.get(&slot).await["spec"]["holderIdentity"], "rival");
    });
}

#[test]
fn slot_lost_when_it_cannot_be_renewed_is_noticed_before_it_lapses() {
    run(async {
        let stage = Stage::alone().await;
        let (client, outage) = with_outage(stage.add_agent("cut-off").await);
        let mut brakes = permitted(&stage, &client, "cut-off").await;
        let slot = stage.api.get(&format!("{LEASES}/unmoor-slot-0")).await;
        let life = Duration::from_secs(slot["spec"]["leaseDurationSeconds"].as_u64().unwrap());

        outage.store(true, Ordering::Relaxed);
        tokio::time::pause();
        let began = tokio::time::Instant::now();
        let why = tokio::time::timeout(life, brakes.slot_lost()).await.unwrap();
        assert!(why.contains("could not be renewed"), "{why}");
        assert!(began.elapsed() > life / 3, "a short outage must not end a release");
    });
}
