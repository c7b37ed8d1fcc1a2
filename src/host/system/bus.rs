//! The system bus, with a time limit on connecting and on each call.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use zbus::Connection;

const ADDRESS: &str = "unix:path=/run/dbus/system_bus_socket";
pub const PROPERTIES: &str = "org.freedesktop.DBus.Properties";

pub async fn connect(limit: Duration) -> anyhow::Result<Connection> {
    // Talos imitates logind for one client, and a second would cost the kubelet its lock.
    if std::fs::read_to_string("/etc/os-release").is_ok_and(|text| names_talos(&text)) {
        bail!(
            "Talos has no systemd, so a shutdown cannot be delayed: \
             run `unmoor release NODE` before you shut this node down"
        );
    }
    let connecting = zbus::connection::Builder::address(ADDRESS)?.method_timeout(limit).build();
    tokio::time::timeout(limit, connecting)
        .await
        .context("the system bus does not answer")?
        .map_err(|error| {
            anyhow!(
                "cannot connect to the system bus ({error}): \
                 check that dbus runs on the node, and that a pod passes --enter-host"
            )
        })
}

fn names_talos(os_release: &str) -> bool {
    let id = os_release.lines().find_map(|line| line.trim().strip_prefix("ID="));
    id.is_some_and(|id| id.trim_matches(['"', '\'']) == "talos")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn talos_is_known_by_its_id_alone() {
        assert!(names_talos("NAME=\"Talos\"\nID=talos\nVERSION_ID=v1.9.0\n"));
        assert!(names_talos("ID=\"talos\""));
        assert!(!names_talos("VARIANT_ID=talos\nID=debian\n"));
    }
}
