//! Unary gRPC over a Unix socket.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;

/// From a method's name and its request to its reply; `None` means not implemented. It may block.
pub type Handler = Arc<dyn Fn(&str, &[u8]) -> Result<Option<Vec<u8>>> + Send + Sync>;

/// CSI's answer while another call works on the same volume.
#[derive(Debug)]
pub struct Aborted;

impl std::fmt::Display for Aborted {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("an operation on this volume is under way")
    }
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

pub fn listen(socket: &Path) -> Result<UnixListener> {
    let _ = std::fs::remove_file(socket);
    std::fs::create_dir_all(socket.parent().context("a socket needs a directory")?)?;
    Ok(UnixListener::bind(socket)?)
}

pub async fn serve(listener: UnixListener, handler: Handler) -> Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        let handler = handler.clone();
        let service = hyper::service::service_fn(move |request| call(handler.clone(), request));
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
    }
}

async fn call(
    handler: Handler,
    request: Request<Incoming>,
) -> Result<Response<impl Body<Data = Bytes, Error = Infallible>>> {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default().to_owned();
    let body = request.into_body().collect().await?.to_bytes();
    let work = move || handler(&method, body.get(5..).unwrap_or_default());

    let (mut frames, mut trailers) = (Vec::new(), HeaderMap::new());
    let status: u16 = match tokio::task::spawn_blocking(work).await? {
        Ok(Some(reply)) => {
            frames.push(Frame::data(Bytes::from(framed(&reply))));
            0
        }
        Ok(None) => 12,
        Err(error) => {
            let message = format!("{error:#}").replace(|c: char| !c.is_ascii_graphic(), " ");
            trailers.insert("grpc-message", message.parse()?);
            if error.is::<Aborted>() { 10 } else { 13 }
        }
    };
    trailers.insert("grpc-status", status.into());
    frames.push(Frame::trailers(trailers));
    let body = StreamBody::new(futures::stream::iter(frames.into_iter().map(Ok)));
    Ok(Response::builder().header("content-type", "application/grpc").body(body)?)
}
