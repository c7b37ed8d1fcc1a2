//! Which replica leads. Safety does not rest on it.
//!
//! The crates for this go by the wall clock, and go on leading while the API server is away. Here
//! each replica goes by its own clock, and each write names the version that it read.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{ApiError, call, read};

const NAME: &str = "unmoor-controller";
const LIFE: Duration = Duration::from_secs(15);
/// A leader that has not renewed for this long gives up, before another can begin.
const GIVE_UP: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);
/// For a reader, whose clock is another machine's.
const CURRENT_SECONDS: i64 = 60;

pub struct Election {
    api: Api<Lease>,
    identity: String,
    /// The version that another holds, and since when.
    seen: Option<(Option<String>, Instant)>,
}

impl Election {
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self { api: Api::namespaced(client, namespace), identity, seen: None }
    }

    /// Resolves once this replica leads. `tell` hears how each try went.
    pub async fn win(&mut self, mut tell: impl FnMut(Result<(), ApiError>)) {
        loop {
            let led = self.try_to_lead().await;
            tell(
                led.clone().map(drop).or_else(|it| if it.is_conflict() { Ok(()) } else { Err(it) }),
            );
            if led == Ok(true) {
                return;
            }
            sleep(PERIOD).await;
        }
    }

    /// Renews, and resolves with the reason once another may lead.
    pub async fn lost(&mut self) -> String {
        let (mut renewed, mut why) = (Instant::now(), "no answer".to_owned());
        loop {
            sleep(PERIOD).await;
            let began = Instant::now();
            match timeout_at(renewed + GIVE_UP, self.try_to_lead()).await {
                Ok(Ok(true)) => renewed = began,
                Ok(Ok(false)) => return "another replica has taken over".into(),
                Ok(Err(error)) if began < renewed + GIVE_UP => why = error.to_string(),
                _ => return why,
            }
        }
    }

    /// Spares the next leader its wait.
    pub async fn resign(&self) -> Result<(), ApiError> {
        let own =
            read(&self.api, "lease", NAME).await?.filter(|it| holder(it) == Some(&self.identity));
        let Some(lease) = own else { return Ok(()) };
        self.write(Lease { spec: Some(LeaseSpec::default()), ..lease }).await
    }

    async fn try_to_lead(&mut self) -> Result<bool, ApiError> {
        let mut lease = read(&self.api, "lease", NAME).await?.unwrap_or_default();
        if holder(&lease).is_some_and(|holder| holder != self.identity) {
            let version = lease.resource_version();
            let same = self.seen.take().filter(|(seen, _)| *seen == version);
            if self.seen.insert(same.unwrap_or((version, Instant::now()))).1.elapsed() < LIFE {
                return Ok(false);
            }
        }
        lease.metadata.name = Some(NAME.into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: LIFE.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        self.write(lease).await.map(|()| true)
    }

    async fn write(&self, lease: Lease) -> Result<(), ApiError> {
        let (doing, params) = (format!("write lease {NAME}"), PostParams::default());
        match lease.resource_version() {
            Some(_) => call(doing, self.api.replace(NAME, &params, &lease)).await.map(drop),
            None => call(doing, self.api.create(&params, &lease)).await.map(drop),
        }
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|it| !it.is_empty())
}

/// The replica that has renewed lately.
pub async fn leader(client: &Client, namespace: &str) -> Result<Option<String>, ApiError> {
    let lease = read(&Api::<Lease>::namespaced(client.clone(), namespace), "lease", NAME).await?;
    let is_current = |lease: &Lease| {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        renewed.is_some_and(|at| Timestamp::now().as_second() - at.0.as_second() < CURRENT_SECONDS)
    };
    Ok(lease.filter(is_current).as_ref().and_then(holder).map(str::to_owned))
}
