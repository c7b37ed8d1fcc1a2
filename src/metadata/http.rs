//! Plain HTTP to one address, with no proxy and no redirects, and limits on time and size.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;

pub const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Azure's is the longest answer: it names up to a hundred neighbours in each event.
const MOST_BYTES: usize = 256 * 1024;

pub struct Http {
    address: SocketAddr,
    client: Client<HttpConnector, String>,
}

pub struct Call<'a> {
    pub method: Method,
    pub path: &'a str,
    pub header: (&'a str, &'a str),
    pub body: String,
    pub limit: Duration,
}

pub struct Answer {
    /// The request, for an error.
    pub to: String,
    pub response: Response<String>,
}

impl<'a> Call<'a> {
    pub const fn get(path: &'a str, header: (&'a str, &'a str)) -> Self {
        Self { method: Method::GET, path, header, body: String::new(), limit: TIME_LIMIT }
    }
}

impl Http {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, client: Client::builder(TokioExecutor::new()).build_http() }
    }

    pub async fn send(&self, call: Call<'_>) -> anyhow::Result<Answer> {
        let Call { method, path, header: (name, value), body, limit } = call;
        let url = format!("http://{}{path}", self.address);
        let to = format!("{method} {url}");
        let exchange = async {
            let request = Request::builder().method(method).uri(url).header(name, value);
            let (head, body) = self.client.request(request.body(body)?).await?.into_parts();
            let body = Limited::new(body, MOST_BYTES).collect().await.map_err(|it| anyhow!(it))?;
            anyhow::Ok(Response::from_parts(head, String::from_utf8(body.to_bytes().into())?))
        };
        let late = |_| Err(anyhow!("no answer within {} s", limit.as_secs()));
        let response = tokio::time::timeout(limit, exchange).await.unwrap_or_else(late);
        Ok(Answer { response: response.with_context(|| to.clone())?, to })
    }
}

impl Answer {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    /// The body of a success.
    pub fn text(&self) -> anyhow::Result<&str> {
        ensure!(self.status() == StatusCode::OK, "{}: {}", self.to, self.status());
        Ok(self.response.body().trim())
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self) -> anyhow::Result<T> {
        let text = self.text()?;
        serde_json::from_str(text).map_err(|_| self.nonsense(text))
    }

    /// For a part of the body that the protocol does not have.
    pub fn nonsense(&self, part: &str) -> anyhow::Error {
        anyhow!("{}: {} is not understood", self.to, crate::config::shown(part))
    }
}
