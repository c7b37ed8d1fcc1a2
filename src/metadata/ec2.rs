//! EC2's instance metadata, version 2: a spot interruption, and an Auto Scaling group's termination.

use http::{HeaderValue, Method, StatusCode};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use unmoor_core::model::Fate;
use unmoor_core::trigger::notice::{Announcement, Reading, Start};

use super::http::{Answer, Call, Http};
use super::reading;

const SPOT: &str = "/latest/meta-data/spot/instance-action";
const GROUP: &str = "/latest/meta-data/autoscaling/target-lifecycle-state";

#[derive(Default)]
pub struct Ec2 {
    token: Option<String>,
}

impl Ec2 {
    pub async fn read(&mut self, http: &Http) -> Reading {
        // A token that was kept may have expired, which is no trouble. A new one gets one try.
        if let Some(token) = self.token.take() {
            let reading = self.read_with(http, token).await;
            if self.token.is_some() {
                return reading;
            }
        }
        match new_token(http).await {
            Ok(token) => self.read_with(http, token).await,
            Err(error) => Reading::failed(error),
        }
    }

    /// Keeps the token, unless it is refused.
    async fn read_with(&mut self, http: &Http, token: String) -> Reading {
        let get = |path| http.send(Call::get(path, ("X-aws-ec2-metadata-token", &token)));
        let (spot, group) = tokio::join!(get(SPOT), get(GROUP));
        let is_refused =
            spot.iter().chain(&group).any(|it| it.status() == StatusCode::UNAUTHORIZED);
        self.token = (!is_refused).then_some(token);
        let spot = reading(spot.and_then(|it| interruption(&it)));
        spot.and(reading(group.and_then(|it| termination(&it))))
    }
}

async fn new_token(http: &Http) -> anyhow::Result<String> {
    let call = Call::get("/latest/api/token", ("X-aws-ec2-metadata-token-ttl-seconds", "21600"));
    let answer = http.send(Call { method: Method::PUT, ..call }).await?;
    let token = answer.text()?;
    // Not shown, in case it is one after all.
    let is_usable = !token.is_empty() && HeaderValue::from_str(token).is_ok();
    anyhow::ensure!(is_usable, "{}: the answer is no token", answer.to);
    Ok(token.to_owned())
}

fn interruption(answer: &Answer) -> anyhow::Result<Option<Announcement>> {
    #[derive(Deserialize)]
    struct InstanceAction {
        action: String,
        time: Time,
    }

    if answer.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    let InstanceAction { action, time } = answer.json()?;
    let fate = match &*action {
        "terminate" => Fate::Termination,
        "stop" => Fate::PowerOff,
        // It begins at once, and would freeze a release halfway with the pods' volumes mounted.
        "hibernate" => return Ok(None),
        other => return Err(answer.nonsense(other)),
    };
    let (id, what) = ("spot".to_owned(), format!("EC2 will {action} this spot instance"));
    Ok(Some(Announcement {
        id,
        what,
        fate,
        start: Start::NotBefore(time.0),
        may_be_hastened: false,
    }))
}

fn termination(answer: &Answer) -> anyhow::Result<Option<Announcement>> {
    if answer.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    match answer.text()? {
        "Terminated" => Ok(Some(Announcement {
            id: "auto-scaling".to_owned(),
            what: "its Auto Scaling group will terminate this instance".to_owned(),
            fate: Fate::Termination,
            start: Start::Unstated,
            may_be_hastened: false,
        })),
        "InService" | "Detached" | "Standby" => Ok(None),
        // An instance that starts from a warm pool may still read as it did there.
        state if state.starts_with("Warmed:") => Ok(None),
        other => Err(answer.nonsense(other)),
    }
}
