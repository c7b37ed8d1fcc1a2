//! Carries every request on one HTTP/2 connection, which the watches keep open and pings keep
//! honest. So a release begins with no TLS handshake, on a connection that is known to work.
//!
//! Nothing is retried here: the callers' deadlines rule.

use std::sync::Arc;
use std::time::Duration;

use http::header::{HeaderValue, USER_AGENT};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use rustls::pki_types::ServerName;
use tower::{BoxError, ServiceBuilder};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const PING_AFTER: Duration = Duration::from_secs(10);
const PING_LIMIT: Duration = Duration::from_secs(10);

pub fn client(mut config: Config) -> Result<Client, BoxError> {
    let agent = HeaderValue::from_static(concat!("unmoor/", env!("CARGO_PKG_VERSION")));
    config.headers.push((USER_AGENT, agent));
    if config.proxy_url.is_some() {
        // A proxy must never be passed by. kube's own client uses it, or says why it cannot.
        config.default_retry = false;
        return Ok(Client::try_from(config)?);
    }
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_LIMIT)
        .http2_keep_alive_while_idle(true)
        // The pool takes a connection that carries only watches for idle.
        .pool_idle_timeout(None::<Duration>)
        .build::<_, Body>(connector(&config)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

fn connector(config: &Config) -> Result<HttpsConnector<HttpConnector>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_LIMIT));
    let mut tls = config.rustls_client_config()?;
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(match config.tls_server_name.clone() {
        Some(name) => {
            let name = FixedServerNameResolver::new(ServerName::try_from(name)?);
            HttpsConnector::new(tcp, tls, false, Arc::new(name))
        }
        None => HttpsConnector::from((tcp, tls)),
    })
}
