//! Faults between the agent and the real API server.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::BoxFuture;
use http::Method;
use kube::Client;
use kube::client::Body;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// Runs `rival` just before the first request with this method and this end of its path, so that
/// the agent loses a race that it would otherwise lose only now and then.
pub fn preempted(
    client: Client,
    method: Method,
    path_end: &str,
    rival: impl Future<Output = ()> + Send + 'static,
) -> Client {
    let rival: Arc<Mutex<Option<BoxFuture<()>>>> = Arc::new(Mutex::new(Some(rival.boxed())));
    let path_end = path_end.to_owned();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let is_awaited = request.method() == method && request.uri().path().ends_with(&path_end);
        let (rival, client) = (rival.lock().unwrap().take_if(|_| is_awaited), client.clone());
        async move {
            if let Some(rival) = rival {
                tokio::spawn(rival).await.unwrap();
            }
            client.send(request).await
        }
    });
    Client::new(service, "default")
}

/// While the flag is set, each new request fails as if the connection were refused.
pub fn with_outage(client: Client) -> (Client, Arc<AtomicBool>) {
    let outage = Arc::new(AtomicBool::new(false));
    let flag = outage.clone();
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let (client, is_down) = (client.clone(), outage.load(Ordering::Relaxed));
        async move {
            if is_down {
                return Err(kube::Error::Service("connection refused".into()));
            }
            client.send(request).await
        }
    });
    (Client::new(service, "default"), flag)
}

/// A TCP relay to the API server.
pub struct Relay {
    pub server: String,
    cut: watch::Sender<()>,
    accepted: Arc<AtomicUsize>,
}

impl Relay {
    pub async fn to(server: &str) -> Self {
        let target = server.trim_start_matches("https://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("https://{}", listener.local_addr().unwrap());
        let cut = watch::Sender::new(());
        let accepted = Arc::new(AtomicUsize::new(0));
        let (cuts, count) = (cut.clone(), accepted.clone());
        tokio::spawn(async move {
            loop {
                let (mut near, _) = listener.accept().await.unwrap();
                count.fetch_add(1, Ordering::Relaxed);
                let (mut far, mut cut) =
                    (TcpStream::connect(&target).await.unwrap(), cuts.subscribe());
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = cut.changed() => std::future::pending().await,
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    }
                });
            }
        });
        Self { server, cut, accepted }
    }

    /// How many it has accepted so far.
    pub fn connections(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }

    /// Every open connection stays open and carries nothing more, as when a load balancer fails
    /// over. New ones work.
    pub fn go_silent(&self) {
        self.cut.send_replace(());
    }
}
