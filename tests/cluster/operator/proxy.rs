//! Stands between the binary and the test's API server, to see its requests and fail some.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::world::World;
use crate::binary::{Ran, spawn};

pub struct Proxy {
    kubeconfig: NamedTempFile,
    pub task: JoinHandle<()>,
}

impl Proxy {
    /// `fails` sees the URI of each request, and may give a status code to answer with.
    pub async fn start(
        world: &World,
        fails: impl FnMut(&str) -> Option<u16> + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let kubeconfig = NamedTempFile::new().unwrap();
        let config = json!({
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": server}}],
        });
        std::fs::write(&kubeconfig, config.to_string()).unwrap();

        let (client, fails) = (world.api.0.clone(), Arc::new(Mutex::new(fails)));
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let failure = fails.lock().unwrap()(&request.uri().to_string());
            answer(client.clone(), request, failure)
        });
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let io = TokioIo::new(stream);
                tokio::spawn(http1::Builder::new().serve_connection(io, service.clone()));
            }
        });
        Self { kubeconfig, task }
    }

    pub async fn unmoor(&self, words: &str) -> Ran {
        Ran::from(spawn(self.kubeconfig.path(), words)).await
    }
}

async fn answer(
    client: kube::Client,
    request: Request<Incoming>,
    failure: Option<u16>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, body) = match failure {
        Some(code) => (code, Bytes::from("<html>\n\x1b[2Jupstream is away\n</html>")),
        None => {
            let (head, body) = request.into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            let reply = client.send(Request::from_parts(head, body.into())).await.unwrap();
            (reply.status().as_u16(), reply.into_body().collect_bytes().await.unwrap())
        }
    };
    Ok(Response::builder().status(status).body(Full::new(body)).unwrap())
}
