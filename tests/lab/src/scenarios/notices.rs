//! A cloud's notice that it will stop the machine.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use unmoor_lab_control::metadata::{EVENTS, MACHINE, Page, SPOT};

use super::shutdown::await_prompt_power_off;
use super::ways_down::KILL_AGENT;
use super::{Scenario, scenario};
use crate::cluster::{Backend, Order};
use crate::stage::Stage;
use crate::stage::cloud::SPOT_NOTICE;

pub const ALL: &[Scenario] = &[
    scenario("spot-notice", spot_notice, "EC2 gives two minutes, and then detaches nothing"),
    scenario(
        "notice-withdrawn",
        withdrawn,
        "the service fails, the agent dies, and the notice goes",
    ),
    scenario("notice-noise", noise, "errors, a hang, a flood, a freeze and a neighbour's stop"),
];

/// Several of the agent's looks at the service.
const A_WHILE: f64 = 5.0;

fn spot_notice(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    let server = stage.metadata_server()?;
    stage.ready_on("ec2", &server, &[])?;
    Order::SetBackend(Backend::Deferring).send()?;
    stage.give_spot_notice(&server)?;
    stage.await_move()?;
    let is_in_time = |seconds| seconds < SPOT_NOTICE.as_secs_f64();
    ensure!(stage.figures()?.written_elsewhere.is_some_and(is_in_time), "the stop came first");
    let record = stage.await_record(&[("trigger", "notice"), ("outcome", "released")])?;
    ensure!(
        record["volumes"][3]["state"] == "detached",
        "a later pass replaced the record: {record}"
    );
    ensure!(stage.is_closed(stage.node)?, "the node is open");
    ensure!(stage.node.ask_agent("/metrics")?.1.contains("unmoor_notice 1"), "no metric shows it");
    stage.stop_machine()?;
    await_prompt_power_off(stage)
}

fn withdrawn(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    let server = stage.metadata_server()?;
    stage.ready_on("ec2", &server, &[])?;
    stage.give_spot_notice(&server)?;
    stage.await_record(&[("trigger", "notice"), ("outcome", "released")])?;
    stage.await_clean_kubelet()?;
    server.set(SPOT, Page::Status(500));
    stage.act(KILL_AGENT)?;
    await_health(stage, Some("500"))?;
    stage.hold(3.0 * A_WHILE, |stage| {
        ensure!(stage.is_closed(stage.node)?, "an error was taken for a withdrawal");
        Ok(())
    })?;
    stage.mark("the notice is withdrawn")?;
    server.reset();
    stage.await_event("NoticeWithdrawn")?;
    stage.await_no_leftovers()?;
    stage.await_move()
}

/// It ends with a real notice, which shows that the agent was listening.
fn noise(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    let server = stage.metadata_server()?;
    stage.ready_on("azure", &server, &["config.notices.acknowledge=true"])?;
    stage.mark("the noise begins")?;
    let soon = Duration::from_secs(600);
    for (page, trouble) in [
        (Page::Status(500), Some("500")),
        (Page::Hang, Some("no answer within")),
        (Page::Flood, Some("length limit")),
        (Page::text("<html>"), Some("not understood")),
        (Page::events(&[("Freeze", &[MACHINE]), ("Terminate", &["another"])], soon), None),
    ] {
        server.set(EVENTS, page);
        await_health(stage, trouble)?;
    }
    stage.hold(A_WHILE, Stage::is_undisturbed)?;
    ensure!(!stage.is_closed(stage.node)? && server.posted().is_empty(), "noise was acted on");

    stage.mark("Azure gives notice")?;
    server.set(EVENTS, Page::events(&[("Redeploy", &[MACHINE])], soon));
    stage.wait("the acknowledgement", |_| {
        ensure!(!server.posted().is_empty());
        Ok(())
    })?;
    ensure!(stage.figures()?.detached.is_some(), "it came before the detach");
    stage.await_move()?;
    let once = [json!({"StartRequests": [{"EventId": "Redeploy"}]})];
    ensure!(server.posted() == once, "it sent {:?}", server.posted());
    server.reset();
    stage.await_no_leftovers()
}

/// The agent is ready, and its health check has these words about notices, or none.
fn await_health(stage: &mut Stage, words: Option<&str>) -> Result<()> {
    stage.wait("the health check", |stage| {
        let (is_ready, page) = stage.node.ask_agent("/readyz?verbose")?;
        let line = page.lines().find(|line| line.starts_with("[!]notices:"));
        let is_shown =
            words.map_or(line.is_none(), |words| line.is_some_and(|it| it.contains(words)));
        ensure!(is_ready && is_shown, "{page}");
        Ok(())
    })
}
