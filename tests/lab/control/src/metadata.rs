//! A stand-in for the metadata services of EC2, Compute Engine and Azure, all at one address. It
//! refuses what each of them refuses.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::oneshot;

pub const TOKEN: &str = "/latest/api/token";
pub const SPOT: &str = "/latest/meta-data/spot/instance-action";
pub const GROUP: &str = "/latest/meta-data/autoscaling/target-lifecycle-state";
pub const PREEMPTED: &str = "/computeMetadata/v1/instance/preempted";
pub const MAINTENANCE: &str = "/computeMetadata/v1/instance/maintenance-event";
pub const NAME: &str = "/metadata/instance/compute/name";
pub const EVENTS: &str = "/metadata/scheduledevents";
/// Azure's name for the machine.
pub const MACHINE: &str = "pool_3";

#[derive(Clone, Debug)]
pub enum Page {
    Text(String),
    Status(u16),
    Hang,
    Flood,
}

pub struct MetadataServer {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _stop: oneshot::Sender<()>,
}

#[derive(Default)]
struct State {
    /// The one machine that the pages are for. Any other hears of no stop.
    machine: Option<IpAddr>,
    pages: BTreeMap<&'static str, Page>,
    tokens_issued: u32,
    /// Tokens up to this one have expired.
    expired: u32,
    posted: Vec<Value>,
}

impl Page {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn spot(action: &str, from_now: Duration) -> Self {
        let time = (Timestamp::now() + from_now).strftime("%FT%TZ").to_string();
        Self::text(json!({"action": action, "time": time}))
    }

    /// Azure's list, of each event's type and machines. An event's id is its type.
    pub fn events(events: &[(&str, &[&str])], from_now: Duration) -> Self {
        let time = (Timestamp::now() + from_now).strftime("%a, %d %b %Y %T GMT").to_string();
        let event = |(kind, machines): &(&str, &[&str])| {
            json!({"EventId": kind, "EventType": kind, "ResourceType": "VirtualMachine",
                "Resources": machines, "EventStatus": "Scheduled", "NotBefore": time,
                "Description": "", "EventSource": "Platform", "DurationInSeconds": -1})
        };
        let events = Vec::from_iter(events.iter().map(event));
        Self::text(json!({"DocumentIncarnation": 1, "Events": events}))
    }
}

impl MetadataServer {
    /// Listens on a free port of `host`, until it is dropped.
    pub fn start(host: IpAddr, machine: IpAddr) -> Result<Self> {
        let listener = TcpListener::bind((host, 0))?;
        listener.set_nonblocking(true)?;
        let state = Arc::new(Mutex::new(State { machine: Some(machine), ..State::default() }));
        let (address, shared, (stop, stopped)) =
            (listener.local_addr()?, state.clone(), oneshot::channel());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::spawn(move || {
            runtime.spawn(serve(listener, shared));
            runtime.block_on(stopped)
        });
        Ok(Self { address, state, _stop: stop })
    }

    pub fn set(&self, path: &'static str, page: Page) {
        lock(&self.state).pages.insert(path, page);
    }

    /// Every page is as on a machine that is left alone.
    pub fn reset(&self) {
        lock(&self.state).pages.clear();
    }

    pub fn expire_tokens(&self) {
        let state = &mut *lock(&self.state);
        state.expired = state.tokens_issued;
    }

    pub fn tokens_issued(&self) -> u32 {
        lock(&self.state).tokens_issued
    }

    /// Azure's acknowledgements.
    pub fn posted(&self) -> Vec<Value> {
        lock(&self.state).posted.clone()
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn serve(listener: TcpListener, state: Arc<Mutex<State>>) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let ((stream, from), state) = (listener.accept().await?, state.clone());
        let service = service_fn(move |request| answer(state.clone(), from.ip(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer(
    state: Arc<Mutex<State>>,
    from: IpAddr,
    request: Request<Incoming>,
) -> Result<Response<String>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let page = lock(&state).page(from, &head, &body);
    let (status, text) = match page {
        Page::Text(text) => (200, text),
        Page::Status(status) => (status, "<html>no</html>".to_owned()),
        Page::Hang => std::future::pending().await,
        Page::Flood => (200, " ".repeat(64 << 20)),
    };
    let mut response = Response::builder().status(status).header("Location", SPOT);
    if head.uri.path().starts_with("/computeMetadata/") {
        response = response.header("Metadata-Flavor", "Google");
    }
    Ok(response.body(text)?)
}

impl State {
    fn page(&mut self, from: IpAddr, head: &Parts, body: &[u8]) -> Page {
        let header = |name: &str| head.headers.get(name).and_then(|it| it.to_str().ok());
        let number = |name: &str| header(name).and_then(|it| it.parse::<u32>().ok());
        let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
        let refusal = match path {
            TOKEN => number("X-aws-ec2-metadata-token-ttl-seconds")
                .is_none_or(|it| it > 21_600)
                .then_some(400),
            SPOT | GROUP => number("X-aws-ec2-metadata-token")
                .is_none_or(|it| it <= self.expired)
                .then_some(401),
            PREEMPTED | MAINTENANCE => (header("Metadata-Flavor") != Some("Google")).then_some(403),
            NAME if !query.contains("format=text") => Some(400),
            NAME | EVENTS => (header("Metadata") != Some("true")
                || !query.contains("api-version="))
            .then_some(400),
            _ => Some(404),
        };
        let special = self.pages.get(path).filter(|_| self.machine == Some(from)).cloned();
        if let Some(page) = refusal.map(Page::Status).or(special.filter(|_| head.method != "POST"))
        {
            return page;
        }
        match (head.method.as_str(), path) {
            ("PUT", TOKEN) => {
                self.tokens_issued += 1;
                Page::text(self.tokens_issued)
            }
            ("GET", SPOT) => Page::Status(404),
            ("GET", GROUP) => Page::text("InService"),
            ("GET", PREEMPTED) => Page::text("FALSE"),
            ("GET", MAINTENANCE) => Page::text("NONE"),
            ("GET", NAME) => Page::text(MACHINE),
            ("GET", EVENTS) => Page::events(&[], Duration::ZERO),
            ("POST", EVENTS) => serde_json::from_slice(body).map_or(Page::Status(400), |request| {
                self.posted.push(request);
                Page::text("")
            }),
            _ => Page::Status(405),
        }
    }
}
