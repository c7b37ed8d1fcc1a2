//! Compute Engine's metadata server: a preemption, and maintenance that stops the machine.

use anyhow::ensure;
use unmoor_core::model::Fate;
use unmoor_core::trigger::notice::{Announcement, Reading, Start};

use super::http::{Call, Http};
use super::reading;

const FLAVOR: (&str, &str) = ("Metadata-Flavor", "Google");

/// A key of the instance, with the value that announces a stop and those that do not.
struct Key {
    name: &'static str,
    stops: &'static str,
    harmless: &'static [&'static str],
    what: &'static str,
}

const PREEMPTED: Key = Key {
    name: "preempted",
    stops: "TRUE",
    harmless: &["FALSE"],
    what: "Compute Engine is preempting this machine",
};
const MAINTENANCE: Key = Key {
    name: "maintenance-event",
    stops: "TERMINATE_ON_HOST_MAINTENANCE",
    harmless: &["NONE", "MIGRATE_ON_HOST_MAINTENANCE"],
    what: "Compute Engine will stop this machine for maintenance",
};

pub async fn read(http: &Http) -> Reading {
    let (preempted, maintenance) = tokio::join!(ask(http, PREEMPTED), ask(http, MAINTENANCE));
    reading(preempted).and(reading(maintenance))
}

async fn ask(http: &Http, key: Key) -> anyhow::Result<Option<Announcement>> {
    let path = format!("/computeMetadata/v1/instance/{}", key.name);
    let answer = http.send(Call::get(&path, FLAVOR)).await?;
    let value = answer.text()?;
    let is_googles = answer.response.headers().get(FLAVOR.0).is_some_and(|it| it == FLAVOR.1);
    ensure!(is_googles, "{}: the answer is not Compute Engine's", answer.to);
    if value != key.stops {
        return if key.harmless.contains(&value) { Ok(None) } else { Err(answer.nonsense(value)) };
    }
    // Neither says when, nor whether the machine is deleted afterwards.
    let (id, what) = (key.name.to_owned(), key.what.to_owned());
    Ok(Some(Announcement {
        id,
        what,
        fate: Fate::PowerOff,
        start: Start::Unstated,
        may_be_hastened: false,
    }))
}
