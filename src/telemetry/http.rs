//! `/healthz`, `/readyz` and `/metrics`: read-only, and open to anyone who can reach the node.
//!
//! Connections, header size and time are bounded. At the connection limit, the peer with the most
//! connections loses one, so a client that hoards them cannot keep the kubelet's probe out.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::{Health, Metrics};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEADER_BYTES: usize = 16 * 1024;
/// The limit for a whole connection, which carries one request.
const TIME_LIMIT: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Binds before it returns, so a port that is taken is an error. Returns the address bound.
pub fn spawn(listen: SocketAddr, health: Health, metrics: Metrics) -> anyhow::Result<SocketAddr> {
    spawn_with(listen, health, move || metrics.render())
}

pub(crate) fn spawn_with(
    listen: SocketAddr,
    health: Health,
    metrics: impl Fn() -> String + Send + Sync + 'static,
) -> anyhow::Result<SocketAddr> {
    Server { health, metrics: Arc::new(metrics), time_limit: TIME_LIMIT }.spawn(listen)
}

#[derive(Clone)]
struct Server {
    health: Health,
    metrics: Arc<dyn Fn() -> String + Send + Sync>,
    time_limit: Duration,
}

impl Server {
    fn spawn(self, listen: SocketAddr) -> anyhow::Result<SocketAddr> {
        let listener = std::net::TcpListener::bind(listen).with_context(|| {
            format!("cannot listen on {listen}; stop what uses it, or change the setting `listen`")
        })?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = super::runtime()?;
        let listener = {
            let _inside = runtime.enter();
            TcpListener::from_std(listener)?
        };
        super::thread("http").spawn(move || runtime.block_on(self.accept(listener)))?;
        Ok(address)
    }

    async fn accept(self, listener: TcpListener) {
        let mut open: Vec<(IpAddr, JoinHandle<()>)> = Vec::new();
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                // Most likely out of file descriptors, which an immediate retry would not fix.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|(_, task)| !task.is_finished());
            if open.len() >= MAX_CONNECTIONS {
                let peers: Vec<_> = open.iter().map(|(peer, _)| *peer).collect();
                open.remove(oldest_of_the_greediest(&peers)).1.abort();
            }
            open.push((peer.ip(), tokio::spawn(self.clone().serve(stream))));
            // Answer a request that has already arrived before a new connection can displace it.
            tokio::task::yield_now().await;
        }
    }

    async fn serve(self, stream: TcpStream) {
        let service = hyper::service::service_fn(|request| {
            std::future::ready(Ok::<_, Infallible>(self.answer(&request)))
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .header_read_timeout(None)
            .max_buf_size(MAX_HEADER_BYTES)
            .max_header_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        // Not logged: a stranger could fill the log.
        let _ = tokio::time::timeout(self.time_limit, connection).await;
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut response = page(StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n".into());
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        match request.uri().path().trim_end_matches('/') {
            "/healthz" => page(StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => {
                let mut query = request.uri().query().unwrap_or_default().split('&');
                let verbose = query.any(|pair| pair.split('=').next() == Some("verbose"));
                match self.health.report(verbose) {
                    (true, text) => page(StatusCode::OK, TEXT, text),
                    (false, text) => page(StatusCode::SERVICE_UNAVAILABLE, TEXT, text),
                }
            }
            "/metrics" => page(StatusCode::OK, PROMETHEUS, (self.metrics)()),
            _ => page(StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz or /metrics\n".into()),
        }
    }
}

fn page(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// `peers` is in the order of arrival.
fn oldest_of_the_greediest(peers: &[IpAddr]) -> usize {
    let held = |peer| peers.iter().filter(|other| *other == peer).count();
    let greediest = peers.iter().enumerate().min_by_key(|(_, peer)| std::cmp::Reverse(held(*peer)));
    greediest.map_or(0, |(index, _)| index)
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read, Write};
    use std::net::TcpStream;

    use super::*;

    const NEVER: Duration = Duration::from_secs(3600);

    fn start(time_limit: Duration) -> (SocketAddr, Health) {
        let health = Health::new(&["lock"]);
        let server = Server {
            health: health.clone(),
            metrics: Arc::new(|| Metrics::default().render()),
            time_limit,
        };
        (server.spawn("127.0.0.1:0".parse().unwrap()).unwrap(), health)
    }

    fn send(address: SocketAddr, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    /// All that arrives before the server closes the connection, which it must.
    fn rest(mut stream: TcpStream) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = stream.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        String::from_utf8(bytes).unwrap()
    }

    fn ask(address: SocketAddr, request: &str) -> (u16, String) {
        let answer = rest(send(address, &format!("{request} HTTP/1.1\r\nHost: node\r\n\r\n")));
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[test]
    fn it_is_alive_at_once_and_ready_when_armed() {
        let (address, health) = start(NEVER);
        assert_eq!(ask(address, "GET /healthz"), (200, "ok\n".into()));
        assert_eq!(ask(address, "GET /readyz").0, 503);
        health.set("lock", Ok(()));
        assert_eq!(ask(address, "GET /readyz"), (200, "ok\n".into()));
        assert_eq!(ask(address, "HEAD /readyz"), (200, String::new()));
        assert_eq!(ask(address, "GET /readyz?verbose").1, "[+]lock ok\nreadyz check passed\n");
        assert!(ask(address, "GET /metrics").1.contains("\nunmoor_armed 0\n"));
        assert_eq!(ask(address, "POST /readyz").0, 405);
        assert_eq!(ask(address, "GET /release").0, 404);
    }

    #[test]
    fn a_port_that_is_taken_is_named() {
        let (address, health) = start(NEVER);
        let error = spawn(address, health, Metrics::default()).unwrap_err().to_string();
        assert!(error.contains(&address.to_string()) && error.contains("`listen`"), "{error}");
    }

    #[test]
    fn slow_clients_are_displaced_and_a_probe_is_answered() {
        let (address, _) = start(NEVER);
        let mut slow: Vec<_> = (0..2 * MAX_CONNECTIONS).map(|_| send(address, "GET /")).collect();
        assert_eq!(ask(address, "GET /healthz").0, 200);
        for displaced in slow.drain(..=MAX_CONNECTIONS) {
            assert_eq!(rest(displaced), "");
        }
    }

    #[test]
    fn the_peer_with_most_connections_makes_room() {
        let (kubelet, hoarder) = ([10, 0, 0, 1].into(), [10, 0, 0, 2].into());
        assert_eq!(oldest_of_the_greediest(&[kubelet, hoarder, hoarder]), 1);
    }

    #[test]
    fn a_request_that_never_ends_is_cut_off() {
        let (address, _) = start(Duration::from_millis(50));
        assert_eq!(rest(send(address, "GET /healthz HTTP/1.1\r\n")), "");
    }

    #[test]
    fn large_headers_are_refused() {
        let (address, _) = start(NEVER);
        let request =
            format!("GET /healthz HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(MAX_HEADER_BYTES));
        assert!(rest(send(address, &request)).starts_with("HTTP/1.1 431"));
    }
}
