//! The command line of each control-plane component. Whatever decides how Kubernetes behaves
//! (grace periods, the forced detach, admission) keeps its default.

use std::net::IpAddr;
use std::path::Path;

use crate::{Component, Options};

/// Where one control plane keeps its files and listens.
pub struct Layout<'a> {
    pub dir: &'a Path,
    pub etcd_data: &'a Path,
    pub bind: IpAddr,
    pub ports: Ports,
}

#[derive(Clone, Copy)]
pub struct Ports {
    pub api: u16,
    pub etcd: u16,
    pub etcd_peer: u16,
}

pub fn of(component: Component, layout: &Layout, options: &Options) -> Vec<String> {
    let dir = layout.dir.display();
    let etcd = format!("http://127.0.0.1:{}", layout.ports.etcd);
    let peer = format!("http://127.0.0.1:{}", layout.ports.etcd_peer);
    let mut flags = match component {
        Component::Etcd => vec![
            format!("--data-dir={}/etcd", layout.etcd_data.display()),
            format!("--listen-client-urls={etcd}"),
            format!("--advertise-client-urls={etcd}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
            "--logger=zap".into(),
        ],
        Component::ApiServer => vec![
            format!("--etcd-servers={etcd}"),
            format!("--bind-address={}", layout.bind),
            format!("--secure-port={}", layout.ports.api),
            format!("--advertise-address={}", options.address.unwrap_or(layout.bind)),
            "--endpoint-reconciler-type=none".into(),
            "--service-cluster-ip-range=10.96.0.0/16".into(),
            format!("--client-ca-file={dir}/pki/ca.crt"),
            format!("--tls-cert-file={dir}/pki/apiserver.crt"),
            format!("--tls-private-key-file={dir}/pki/apiserver.key"),
            format!("--kubelet-client-certificate={dir}/pki/admin.crt"),
            format!("--kubelet-client-key={dir}/pki/admin.key"),
            "--kubelet-preferred-address-types=InternalIP".into(),
            format!("--service-account-key-file={dir}/pki/tokens.key"),
            format!("--service-account-signing-key-file={dir}/pki/tokens.key"),
            "--service-account-issuer=https://kubernetes.default.svc".into(),
            "--authorization-mode=Node,RBAC".into(),
            "--enable-admission-plugins=NodeRestriction".into(),
            "--allow-privileged".into(),
        ],
        Component::ControllerManager => vec![
            format!("--service-account-private-key-file={dir}/pki/tokens.key"),
            format!("--root-ca-file={dir}/pki/ca.crt"),
            // The level at which the attach/detach controller says what it does.
            "--v=2".into(),
        ],
        Component::Scheduler => vec![],
    };
    if matches!(component, Component::ControllerManager | Component::Scheduler) {
        flags.push(format!("--kubeconfig={dir}/admin.kubeconfig"));
        flags.extend(["--leader-elect=false".into(), "--secure-port=0".into()]);
    }
    if component == Component::ApiServer && options.audit {
        flags.push(format!("--audit-policy-file={dir}/audit-policy.json"));
        flags.push(format!("--audit-log-path={dir}/audit.log"));
        // Its readers count on one file.
        flags.push("--audit-log-maxsize=100000".into());
    }
    let extra = options.extra_flags.iter().filter(|(owner, _)| *owner == component);
    flags.extend(extra.map(|(_, flag)| flag.clone()));
    flags
}
