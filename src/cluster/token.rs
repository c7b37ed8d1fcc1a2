//! Asks for a token that is bound to a Node, and so outlives the agent's pod.

use std::fmt;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::{Api, Client};

use super::{ApiError, call};

const FIRST_MINOR_VERSION: u32 = 31;

#[derive(Clone)]
pub struct Token {
    pub value: String,
    /// What the server granted, which may be less than was asked for.
    pub lifetime: Duration,
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("lifetime", &self.lifetime).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    /// Asking again will not help.
    #[error("this API server cannot bind a token to a Node; Kubernetes 1.31 and later can")]
    Unsupported,
    #[error(transparent)]
    Failed(#[from] ApiError),
}

pub async fn for_node(
    client: &Client,
    namespace: &str,
    service_account: &str,
    node: &str,
    lifetime: Duration,
) -> Result<Token, TokenError> {
    let (api_version, kind, name) = (Some("v1".into()), Some("Node".into()), Some(node.into()));
    let mut request = TokenRequest::default();
    request.spec.bound_object_ref =
        Some(BoundObjectReference { api_version, kind, name, uid: None });
    request.spec.expiration_seconds = i64::try_from(lifetime.as_secs()).ok();
    let doing = format!("get a token of {namespace}/{service_account} for node {node}");
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let answer = call(&doing, async {
        let params = PostParams::default();
        match accounts.create_token_request(service_account, &params, &request).await {
            // The server does not support binding to a Node, or the feature gate is off.
            Err(kube::Error::Api(status)) if status.message.contains("cannot bind token") => {
                Ok(None)
            }
            other => other.map(Some),
        }
    });
    let answer = match answer.await {
        // The chart omits this permission on a cluster that is too old to use it.
        Err(error) if error.is_forbidden() && is_too_old(client).await => None,
        answer => answer?,
    };
    let answer = answer.ok_or(TokenError::Unsupported)?;
    let value = answer.status.map(|status| status.token).filter(|token| !token.is_empty());
    let value = value.ok_or_else(|| ApiError::other(doing, "none was sent"))?;
    let granted = answer.spec.expiration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
    Ok(Token { value, lifetime: granted.map_or(lifetime, Duration::from_secs) })
}

async fn is_too_old(client: &Client) -> bool {
    let version = call("read the server's version", client.apiserver_version()).await.ok();
    let minor = version.and_then(|version| version.minor.trim_end_matches('+').parse::<u32>().ok());
    minor.is_some_and(|minor| minor < FIRST_MINOR_VERSION)
}
