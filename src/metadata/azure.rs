//! Azure's Scheduled Events. The list has the neighbours' events too.

use std::time::Duration;

use http::Method;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use serde::Deserialize;
use serde_json::json;
use unmoor_core::model::Fate;
use unmoor_core::trigger::notice::{Announcement, Reading, Start};

use super::http::{Answer, Call, Http, TIME_LIMIT};
use super::reading;

const EVENTS: &str = "/metadata/scheduledevents?api-version=2020-07-01";
const NAME: &str = "/metadata/instance/compute/name?api-version=2021-02-01&format=text";
const HEADER: (&str, &str) = ("Metadata", "true");
/// The first call switches the service on, which may take two minutes.
const FIRST_LIMIT: Duration = Duration::from_secs(130);

#[derive(Default)]
pub struct Azure {
    /// This machine's name in an event's `Resources`.
    name: Option<String>,
    has_asked: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Document {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    event_id: String,
    event_type: String,
    resources: Vec<String>,
    event_status: String,
    /// Empty once it has started.
    #[serde(default)]
    not_before: String,
}

impl Azure {
    pub async fn read(&mut self, http: &Http) -> Reading {
        self.try_to_read(http).await.unwrap_or_else(Reading::failed)
    }

    async fn try_to_read(&mut self, http: &Http) -> anyhow::Result<Reading> {
        let name = match &mut self.name {
            Some(name) => name,
            unknown => unknown.insert(own_name(http).await?),
        };
        let limit =
            if std::mem::replace(&mut self.has_asked, true) { TIME_LIMIT } else { FIRST_LIMIT };
        let answer = http.send(Call { limit, ..Call::get(EVENTS, HEADER) }).await?;
        let Document { events } = answer.json()?;
        let is_ours =
            |event: &Event| event.resources.iter().any(|it| it.eq_ignore_ascii_case(name));
        let each = events.into_iter().filter(is_ours).map(|it| reading(announcement(it, &answer)));
        Ok(each.fold(Reading::default(), Reading::and))
    }
}

async fn own_name(http: &Http) -> anyhow::Result<String> {
    let answer = http.send(Call::get(NAME, HEADER)).await?;
    let name = answer.text()?;
    // It is kept, so a wrong one would hide every event.
    let is_name =
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    if is_name { Ok(name.to_owned()) } else { Err(answer.nonsense(name)) }
}

fn announcement(event: Event, answer: &Answer) -> anyhow::Result<Option<Announcement>> {
    let (fate, verb) = match &*event.event_type {
        // A pause of seconds, as in a live migration.
        "Freeze" => return Ok(None),
        "Reboot" => (Fate::Reboot, "reboot"),
        "Redeploy" => (Fate::PowerOff, "redeploy"),
        // By its eviction policy, a spot machine may keep its disks.
        "Preempt" => (Fate::PowerOff, "evict"),
        "Terminate" => (Fate::Termination, "delete"),
        other => return Err(answer.nonsense(other)),
    };
    let start = match &*event.event_status {
        "Started" => Start::Begun,
        "Scheduled" => DateTimeParser::new()
            .parse_timestamp(&event.not_before)
            .map(Start::NotBefore)
            .map_err(|_| answer.nonsense(&event.not_before))?,
        other => return Err(answer.nonsense(other)),
    };
    let may_be_hastened = event.resources.len() == 1 && start != Start::Begun;
    let what = format!("Azure will {verb} this machine");
    Ok(Some(Announcement { id: event.event_id, what, fate, start, may_be_hastened }))
}

/// This starts the event for every machine that it names.
pub async fn start_event(http: &Http, id: &str) -> anyhow::Result<()> {
    let body = json!({"StartRequests": [{"EventId": id}]}).to_string();
    let call = Call { method: Method::POST, body, ..Call::get(EVENTS, HEADER) };
    http.send(call).await?.text().map(drop)
}
