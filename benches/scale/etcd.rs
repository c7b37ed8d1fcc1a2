//! The two calls to the benchmark's own etcd that loading needs.

use anyhow::{Context, Result};
use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};

pub struct Etcd(Grpc<Channel>);

#[derive(Message)]
struct Put {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Message)]
struct Operation {
    #[prost(message, tag = 2)]
    put: Option<Put>,
}

#[derive(Message)]
struct Transaction {
    #[prost(message, repeated, tag = 2)]
    success: Vec<Operation>,
}

#[derive(Message)]
struct Delete {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bool, tag = 3)]
    return_previous: bool,
}

#[derive(Message)]
struct Deleted {
    #[prost(message, repeated, tag = 3)]
    previous: Vec<Stored>,
}

#[derive(Message)]
struct Stored {
    #[prost(bytes, tag = 5)]
    value: Vec<u8>,
}

impl Etcd {
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self(Grpc::new(Endpoint::from_shared(url.to_owned())?.connect().await?)))
    }

    /// Removes a key, and returns its value.
    pub async fn take(&mut self, key: &str) -> Result<Vec<u8>> {
        let request = Delete { key: key.into(), return_previous: true };
        let mut deleted: Deleted = self.call("/etcdserverpb.KV/DeleteRange", request).await?;
        Ok(deleted.previous.pop().with_context(|| format!("etcd has no {key}"))?.value)
    }

    /// At most 128 at once.
    pub async fn put(&mut self, entries: Vec<(Vec<u8>, Vec<u8>)>) -> Result<()> {
        let put = |(key, value)| Operation { put: Some(Put { key, value }) };
        let success = entries.into_iter().map(put).collect();
        self.call("/etcdserverpb.KV/Txn", Transaction { success }).await
    }

    async fn call<Reply: Message + Default + 'static>(
        &mut self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> Result<Reply> {
        self.0.ready().await?;
        let (path, codec) = (PathAndQuery::from_static(method), tonic_prost::ProstCodec::default());
        Ok(self.0.unary(tonic::Request::new(request), path, codec).await?.into_inner())
    }
}
