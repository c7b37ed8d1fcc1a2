//! What a node's credential can and cannot do, asked of the API server with that credential.

mod cases;

use std::process::Command;

use http::Method;
use serde_json::Value;
use unmoor_lab_control::{ControlPlane, Options, client_from};

use crate::support::{eventually, install_chart, run, source, start};

/// One request, and how the API server must answer it.
struct Case {
    method: Method,
    path: String,
    body: Value,
    answer: Answer,
}

#[derive(Clone, Copy, Debug)]
enum Answer {
    Allowed,
    /// Refused by RBAC.
    Forbidden,
    /// Refused by one of the chart's policies, with this in the message.
    Denied(&'static str),
}

impl Case {
    /// Sends the request as a dry run: it is authorized and admitted as any other, and leaves the
    /// objects as the next case expects them.
    async fn check(&self, client: &kube::Client) -> Result<(), String> {
        let Self { method, path, body, answer } = self;
        let mut body = body.clone();
        if method == Method::PUT {
            let current = http::Request::get(path).body(Vec::new()).unwrap();
            let current: Value = client.request(current).await.map_err(|e| e.to_string())?;
            body["metadata"] = current["metadata"].clone();
        }
        let dry_run = if method == Method::GET { "" } else { "?dryRun=All" };
        let content_type = match (method, &body) {
            (&Method::PATCH, Value::Array(_)) => "application/json-patch+json",
            (&Method::PATCH, _) => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{path}{dry_run}"))
            .header("content-type", content_type)
            .body(if body.is_null() { Vec::new() } else { body.to_string().into_bytes() });
        let reply = client.request_text(request.unwrap()).await;
        let holds = match (answer, &reply) {
            (Answer::Allowed, Ok(_)) => true,
            // Longhorn is not installed, and authorization comes before that is noticed.
            (Answer::Allowed, Err(kube::Error::Api(status))) => {
                status.code == 404 && path.contains("longhorn.io")
            }
            (Answer::Forbidden, Err(kube::Error::Api(status))) => {
                status.code == 403 && status.message.contains("cannot")
            }
            (Answer::Denied(reason), Err(kube::Error::Api(status))) => {
                status.message.contains("ValidatingAdmissionPolicy 'unmoor-")
                    && status.message.contains(reason)
            }
            _ => false,
        };
        let got = reply.map_or_else(|error| error.to_string(), |_| "success".into());
        holds.then_some(()).ok_or_else(|| format!("{method} {path} {body}: {answer:?}, got {got}"))
    }
}

/// Waits for one pass in which every case holds, since new policies take a moment to apply.
async fn assert_all(who: &str, client: &kube::Client, cases: &[Case]) {
    eventually(async || {
        let mut wrong = Vec::new();
        for case in cases {
            wrong.extend(case.check(client).await.err());
        }
        wrong.is_empty().then_some(()).ok_or_else(|| format!("as {who}:\n{}", wrong.join("\n")))
    })
    .await;
}

fn token_request(mut kubectl: Command, binding: Option<(&str, &str)>) -> String {
    kubectl.args(["create", "token", "unmoor", "--namespace=unmoor"]);
    if let Some((kind, name)) = binding {
        kubectl.args(["--bound-object-kind", kind, "--bound-object-name", name]);
    }
    run(&mut kubectl).trim().to_owned()
}

fn pod_token(plane: &ControlPlane) -> String {
    token_request(plane.kubectl(), Some(("Pod", "agent-own")))
}

#[tokio::test]
async fn each_credential_is_held_to_its_own_node() {
    let plane = start(Options::default()).await;
    let minor = plane.kubernetes().minor();
    let audience = "confinement.tokenAudiences={https://kubernetes.default.svc}";
    let notes = install_chart(&plane, &["hostUnits.enabled=true", audience]);
    cases::create_objects(&plane);

    let pod_token = pod_token(&plane);
    let agent = plane.client_for_token(&pod_token).await.unwrap();
    assert_eq!(notes.contains("NOT CONFINED"), minor < 30, "{notes}");
    if minor < 30 {
        let mut cases = cases::all(minor);
        cases.retain(|case| !matches!(case.answer, Answer::Denied(_)));
        return assert_all("an unconfined agent", &agent, &cases).await;
    }

    let mut cases = cases::all(minor);
    cases.push(cases::foreign_audience());
    assert_all("the agent", &agent, &cases).await;

    if minor >= 31 {
        let mut as_agent = plane.kubectl();
        as_agent.env("KUBECONFIG", plane.kubeconfig_for_token(&pod_token).unwrap());
        let node_token = token_request(as_agent, Some(("Node", "own")));
        let guard = plane.client_for_token(&node_token).await.unwrap();
        assert_all("the guard", &guard, &cases).await;
    }

    let certificate = plane.kubeconfig_for_user("unmoor:node:own", &["unmoor:nodes"]).unwrap();
    assert_all("a host unit", &client_from(&certificate).await.unwrap(), &cases).await;

    // Whatever a node may write, a credential that names no node may not; the administrator may.
    cases.retain(|case| case.method != Method::GET && matches!(case.answer, Answer::Allowed));
    cases.iter_mut().for_each(|case| case.answer = Answer::Denied("bound to no node"));
    let unbound = plane.client_for_token(&token_request(plane.kubectl(), None)).await.unwrap();
    assert_all("an unbound token", &unbound, &cases).await;
    let misnamed = plane.kubeconfig_for_user("own", &["unmoor:nodes"]).unwrap();
    assert_all("a misnamed host unit", &client_from(&misnamed).await.unwrap(), &cases).await;
    assert_all("the administrator", &plane.client().await.unwrap(), &cases::unconfined()).await;
}

/// The control for the test above: the same writes are valid, and only the policies stop them.
#[tokio::test]
async fn without_the_policies_the_same_writes_succeed() {
    let plane = start(Options::default()).await;
    let notes = install_chart(&plane, &["confinement.enabled=false"]);
    assert!(notes.contains("NOT CONFINED"), "{notes}");
    cases::create_objects(&plane);

    let agent = plane.client_for_token(&pod_token(&plane)).await.unwrap();
    assert_all("an unconfined agent", &agent, &cases::unconfined()).await;
}

#[tokio::test]
async fn the_plain_manifests_confine_as_the_chart_does() {
    let plane = start(Options::default()).await;
    let minor = plane.kubernetes().minor();
    let mut apply = plane.kubectl();
    apply.args(["apply", "--kustomize"]).arg(source("daemonset/manifests"));
    if minor < 30 {
        // They fail aloud where they cannot confine.
        let output = apply.output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("ValidatingAdmissionPolicy"));
        return assert_eq!(output.status.code(), Some(1));
    }
    run(&mut apply);
    cases::create_objects(&plane);

    let agent = plane.client_for_token(&pod_token(&plane)).await.unwrap();
    assert_all("the agent", &agent, &cases::all(minor)).await;
}
