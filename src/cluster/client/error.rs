//! A failed request is one line: what was tried, why it failed, and what to do about it.

use std::error::Error;
use std::fmt::Display;
use std::time::Duration;

use unmoor_core::engine::Failure;

/// No single request may take longer. Callers with a deadline set their own, shorter limit.
pub(in crate::cluster) const REQUEST_LIMIT: Duration = Duration::from_secs(30);
/// Causes are truncated, because an admission webhook's message can be of any length.
const MAX_CAUSE_BYTES: usize = 500;

/// A substring of a cause, and the remedy to append. In these cases the API server is not at fault.
const REMEDIES: [(&str, &str); 7] = [
    ("failed calling webhook", "; repair that admission webhook, or remove it"),
    (
        "CaUsedAsEndEntity",
        "; the server's certificate is its own CA, which unmoor's TLS library refuses: \
         give the server one that a CA has signed, or go through `kubectl proxy`",
    ),
    (
        "UnsupportedCertVersion",
        "; unmoor's TLS library refuses a server certificate of version 1: \
         issue one of version 3, or go through `kubectl proxy`",
    ),
    ("UnsupportedSignatureAlgorithm", UNSUPPORTED_KEY),
    ("HandshakeFailure", UNSUPPORTED_KEY),
    ("SignedKxWithWrongAlgorithm", UNSUPPORTED_KEY),
    ("invalid peer certificate", "; check the kubeconfig's server and certificate-authority"),
];
const UNSUPPORTED_KEY: &str = "; the server or its CA may have a key that unmoor's TLS library \
    lacks, such as P-521: use RSA, P-256 or P-384, or go through `kubectl proxy`";

tokio::task_local! {
    /// Replaces `REQUEST_LIMIT` for the retrying client, which times out each attempt itself.
    pub(in crate::cluster) static LIMIT: Duration;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line}")]
pub struct ApiError {
    kind: ErrorKind,
    line: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No usable kubeconfig or service account.
    NoCluster,
    /// No answer, or the server is overloaded or broken.
    Unreachable,
    /// The credential was not accepted.
    Unauthorized,
    Forbidden,
    NotFound,
    /// Someone else wrote first, or the object already exists.
    Conflict,
    /// Refused by validation, by an admission policy or by a JSON patch's `test`.
    Invalid,
    /// The resource version is too old.
    Expired,
    /// The server has answered, with an object that unmoor's types refuse.
    Undecodable,
    Other,
}

impl ApiError {
    /// `doing` completes "cannot ...", as in "list pods".
    pub fn new(doing: impl Display, error: &kube::Error) -> Self {
        use ErrorKind::*;
        let (kind, cause) = match error {
            kube::Error::Api(status) => {
                let kind = match status.code {
                    401 => Unauthorized,
                    403 => Forbidden,
                    404 => NotFound,
                    409 => Conflict,
                    410 => Expired,
                    400 | 422 => Invalid,
                    429 | 500.. => Unreachable,
                    _ => Other,
                };
                // kube puts the whole body in the message if the reply is not an API `Status`.
                let is_foreign = status.reason == "Failed to parse error data";
                let code = http::StatusCode::from_u16(status.code).unwrap_or_default();
                (
                    kind,
                    if is_foreign {
                        format!("the answer was {code}")
                    } else {
                        status.message.clone()
                    },
                )
            }
            // serde's own message quotes the value.
            kube::Error::SerdeError(error) if error.is_data() => (
                Undecodable,
                "it cannot be decoded; look in it for a time outside the years 1 to 9998".into(),
            ),
            kube::Error::Auth(error) => (Unauthorized, error.to_string()),
            kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_) => {
                // The layers above the root cause only say "client error".
                (Unreachable, causes(error).last().unwrap_or(error).to_string())
            }
            other => (Other, other.to_string()),
        };
        Self::because(kind, doing, cause)
    }

    pub fn because(kind: ErrorKind, doing: impl Display, cause: impl Display) -> Self {
        let mut cause = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        let particular = REMEDIES.iter().find(|(part, _)| cause.contains(part));
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        let remedy = match (particular, kind) {
            (Some((_, remedy)), _) => remedy,
            (_, ErrorKind::NoCluster) => "; set KUBECONFIG, or pass --kubeconfig and --context",
            (_, ErrorKind::Unreachable) => "; check that the API server is up and can be reached",
            (_, ErrorKind::Unauthorized) => "; log in again, or renew the credential",
            (_, ErrorKind::Forbidden) => "; use a credential that is granted this access",
            _ => "",
        };
        Self { kind, line: format!("cannot {doing}: {cause}{remedy}") }
    }

    /// A failure that no caller handles by its kind.
    pub(crate) fn other(doing: impl Display, cause: impl Display) -> Self {
        Self::because(ErrorKind::Other, doing, cause)
    }

    pub(crate) fn undecodable(doing: impl Display, object: &crate::cluster::Undecodable) -> Self {
        Self::because(ErrorKind::Undecodable, doing, object)
    }

    pub fn unknown_node(name: &str) -> Self {
        let line = format!("there is no node {name:?}; `kubectl get nodes` lists the names");
        Self { kind: ErrorKind::NotFound, line }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn is_not_found(&self) -> bool {
        self.kind == ErrorKind::NotFound
    }

    pub fn is_conflict(&self) -> bool {
        self.kind == ErrorKind::Conflict
    }

    pub fn is_forbidden(&self) -> bool {
        self.kind == ErrorKind::Forbidden
    }

    pub(crate) fn is_unreachable(&self) -> bool {
        self.kind == ErrorKind::Unreachable
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error.line)
    }
}

/// Runs one request under the time limit. `doing` completes "cannot ...".
pub async fn call<T>(
    doing: impl Display,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let limit = LIMIT.try_with(|limit| *limit).unwrap_or(REQUEST_LIMIT);
    let result = tokio::time::timeout(limit, request).await.map_err(|_| {
        ApiError::because(
            ErrorKind::Unreachable,
            &doing,
            format!("no answer in {} s", limit.as_secs()),
        )
    })?;
    result.map_err(|error| ApiError::new(doing, &error))
}

/// Turns "forbidden" into `None`.
pub(crate) fn permitted<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    if result.as_ref().is_err_and(ApiError::is_forbidden) { Ok(None) } else { result.map(Some) }
}

/// Turns "not found" into `None`.
pub fn optional<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    if result.as_ref().is_err_and(ApiError::is_not_found) { Ok(None) } else { result.map(Some) }
}

type Cause = dyn Error + 'static;

pub(in crate::cluster) fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(error), |error| (*error).source()).take(16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answered(code: u16, message: &str) -> ApiError {
        let status = kube::core::Status::failure(message, "").with_code(code);
        ApiError::new("list pods", &kube::Error::Api(status.boxed()))
    }

    #[test]
    fn a_refusal_names_the_request_the_cause_and_the_remedy() {
        let error = answered(403, "pods is forbidden");
        assert!(error.is_forbidden());
        assert_eq!(
            error.to_string(),
            "cannot list pods: pods is forbidden; use a credential that is granted this access"
        );
    }

    #[test]
    fn no_body_of_a_reply_is_quoted() {
        let page = kube::core::Status::failure("Tr0ub4dor", "Failed to parse error data");
        let odd = serde_json::from_str::<u32>(r#""Tr0ub4dor""#).unwrap_err();
        for (error, words) in [
            (kube::Error::Api(page.with_code(502).boxed()), "502 Bad Gateway"),
            (kube::Error::SerdeError(odd), "cannot be decoded"),
        ] {
            let line = ApiError::new("list pods", &error).to_string();
            assert!(line.contains(words) && !line.contains("Tr0ub4dor"), "{line}");
        }
    }

    #[test]
    fn a_long_message_becomes_one_short_line() {
        let error = answered(502, &"<p>é</p>\r\n".repeat(10_000));
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(!error.to_string().contains('\n') && error.to_string().len() < 600);
    }
}
