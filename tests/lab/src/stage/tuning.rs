//! Changes to a worker's kubelet and to its shutdown, which last until it is reset.

use anyhow::Result;

use super::Stage;
use crate::worker::Worker;

impl Stage<'_> {
    /// Restarts the kubelet with these lines added to its configuration.
    pub fn configure_kubelet(&self, worker: Worker, lines: &str) -> Result<()> {
        self.lab.await_ready(worker)?;
        std::fs::write(worker.file("spoilt"), "")?;
        let restart = "cat /etc/kubernetes/kubelet.yaml - > /run/kubelet.yaml
            mount --bind /run/kubelet.yaml /etc/kubernetes/kubelet.yaml
            systemctl restart kubelet";
        worker.sh_with_input(restart, format!("{lines}\n").as_bytes()).map(drop)
    }

    /// Adds these lines to the `[Service]` section of the kubelet's unit.
    pub fn configure_kubelet_unit(&mut self, lines: &str) -> Result<()> {
        self.discard_node();
        let text = format!("[Service]\n{lines}\n");
        self.node.put("/run/systemd/system/kubelet.service.d/lab.conf", text.as_bytes())?;
        self.node.sh("systemctl daemon-reload").map(drop)
    }

    /// The next shutdown leaves the node as it is after the release, until [`Self::let_go_down`].
    pub fn delay_shutdown(&self) -> Result<()> {
        let hold = "systemd-inhibit --mode=delay --what=shutdown --who=lab-delay sleep infinity";
        self.node.sh(&format!("systemd-run --unit=lab-delay {hold}"))?;
        while !self.locks(self.node)?.contains("lab-delay") {
            self.node.sh("systemctl is-active lab-delay")?;
        }
        Ok(())
    }

    pub fn let_go_down(&self) -> Result<()> {
        self.node.sh("systemctl stop --no-block lab-delay </dev/null >/dev/hvc0 2>&1 &").map(drop)
    }
}
