//! Reaches a workload cluster through its kubeconfig Secret.

use k8s_openapi::api::core::v1::Secret;
use kube::config::Kubeconfig;
use kube::core::PartialObjectMeta;
use kube::{Api, Client};
use unmoor_core::objects::capi::Key;

use super::{kubeconfig, transport};
use crate::cluster::{ApiError, permitted, read};

/// Builds a client for the workload cluster, without sending it a request.
pub async fn connect(client: &Client, cluster: &Key) -> Result<Client, ApiError> {
    let name = secret_name(cluster);
    let refuse = |cause: &dyn std::fmt::Display| {
        ApiError::other(format!("use Secret {}/{name}", cluster.namespace), cause)
    };
    let secret = crate::cluster::secret::data(client, &cluster.namespace, &name).await?;
    let text = String::from_utf8_lossy(secret.get("value").map_or(&[][..], Vec::as_slice));
    // The parser would quote the lines around a mistake.
    let file =
        Kubeconfig::from_yaml(&text).map_err(|_| refuse(&"its key value is not a kubeconfig"))?;
    if !is_self_contained(&file) {
        return Err(refuse(
            &"its kubeconfig runs a program or names a file; put the credential in it",
        ));
    }
    let config = kubeconfig::select(file, None).await.map_err(|error| refuse(&error))?;
    transport::client(config).map_err(|error| refuse(&error))
}

/// Whether the controller may read the cluster's kubeconfig Secret, which need not exist yet.
pub async fn may_connect(client: &Client, cluster: &Key) -> Result<bool, ApiError> {
    let api = Api::<PartialObjectMeta<Secret>>::namespaced(client.clone(), &cluster.namespace);
    Ok(permitted(read(&api, "Secret", &secret_name(cluster)).await)?.is_some())
}

fn secret_name(cluster: &Key) -> String {
    format!("{}-kubeconfig", cluster.name)
}

/// Whoever can write the Secret must not be able to read the controller's files or run commands.
fn is_self_contained(file: &Kubeconfig) -> bool {
    let mut users = file.auth_infos.iter().filter_map(|it| it.auth_info.as_ref());
    let mut clusters = file.clusters.iter().filter_map(|it| it.cluster.as_ref());
    clusters.all(|it| it.certificate_authority.is_none())
        && users.all(|it| {
            it.exec.is_none()
                && it.auth_provider.is_none()
                && [&it.token_file, &it.client_certificate, &it.client_key]
                    .iter()
                    .all(|it| it.is_none())
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubeconfig_may_hold_its_credential_and_refer_to_nothing() {
        let passes = |user: &str, cluster: &str| {
            let text = format!(
                "users: [{{name: u, user: {{{user}}}}}]\nclusters: [{{name: c, cluster: {{{cluster}}}}}]"
            );
            is_self_contained(&Kubeconfig::from_yaml(&text).unwrap())
        };
        assert!(passes("token: t, client-key-data: aw==", "certificate-authority-data: aw=="));
        assert!(!passes("token: t", "certificate-authority: /ca"));
        for user in [
            "exec: {command: aws}",
            "auth-provider: {name: gcp}",
            "tokenFile: /t",
            "client-key: /k",
            "client-certificate: /c",
        ] {
            assert!(!passes(user, ""), "{user}");
        }
    }
}
