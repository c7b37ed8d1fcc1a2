//! Kubeconfig files that stand alone, so that they can be copied into a guest.

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use crate::pki::Pki;

pub fn certificate_user(pki: &Pki, name: &str) -> Result<Value> {
    Ok(json!({
        "client-certificate-data": embed(pki, &format!("{name}.crt"))?,
        "client-key-data": embed(pki, &format!("{name}.key"))?,
    }))
}

pub fn write(path: &Path, server: &str, pki: &Pki, user: Value) -> Result<()> {
    let cluster = json!({"server": server, "certificate-authority-data": embed(pki, "ca.crt")?});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    std::fs::write(path, serde_json::to_vec_pretty(&config)?)?;
    // Helm warns about a kubeconfig that others can read.
    Ok(std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?)
}

/// A client for the kubeconfig at `path`. It belongs to the Tokio runtime that calls this.
pub async fn client_from(path: &Path) -> Result<kube::Client> {
    let file = Kubeconfig::read_from(path).with_context(|| path.display().to_string())?;
    let mut config =
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.proxy_url = None;
    Ok(config.try_into()?)
}

fn embed(pki: &Pki, file: &str) -> Result<ByteString> {
    Ok(ByteString(std::fs::read(pki.file(file))?))
}
