//! A simulated BMC: OpenIPMI's `ipmi_sim`, with shell commands for its chassis.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::Tool;
use crate::process::Daemon;

/// Shell commands.
pub struct Chassis<'a> {
    pub is_on: &'a str,
    pub off: &'a str,
    pub on: &'a str,
}

pub struct Bmc {
    dir: PathBuf,
    _simulator: Daemon,
}

impl Bmc {
    pub const USER: &str = "unmoor";
    pub const PASSWORD: &str = "Tr0ub4dor'$x";

    /// The simulator, and what the controller needs to talk to it.
    pub fn install() -> Result<()> {
        [Tool::FENCE_AGENTS, Tool::IPMITOOL, Tool::IPMI_SIM]
            .iter()
            .try_for_each(|it| it.path().map(drop))
    }

    /// `launch` makes the command that runs a program, perhaps in another network namespace.
    pub fn start(
        dir: &Path,
        address: SocketAddr,
        chassis: &Chassis,
        launch: impl Fn(&Path) -> Command,
    ) -> Result<Self> {
        Self::install()?;
        std::fs::create_dir_all(dir)?;
        let (Chassis { is_on, off, on }, control) = (chassis, dir.join("chassis"));
        let script = format!(
            r#"#!/bin/sh
cd "$(dirname "$0")"
if [ -e hook ]; then . ./hook; fi
case "$*" in
    "get power") if {is_on}; then echo power:1; else echo power:0; fi ;;
    "set power 0") echo off >> orders; {off} ;;
    "set power 1") echo on >> orders; {on} ;;
    *) exit 1 ;;
esac
"#
        );
        std::fs::write(&control, script)?;
        std::fs::set_permissions(&control, PermissionsExt::from_mode(0o755))?;
        let (user, password, control) = (Self::USER, Self::PASSWORD, control.display());
        let (ip, port) = (address.ip(), address.port());
        let lan = format!(
            r#"name "lab"
set_working_mc 0x20
startlan 1
addr {ip} {port}
priv_limit admin
allowed_auths_admin md5
guid 00112233445566778899aabbccddeeff
endlan
chassis_control "sh {control}"
user 2 true "{user}" "{password}" admin 10 md5
"#
        );
        std::fs::write(dir.join("lan.conf"), lan)?;
        let board = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 1 1 1 0x9f 1 1\nmc_enable 0x20\n";
        std::fs::write(dir.join("board"), board)?;
        let mut simulator = launch(&Tool::IPMI_SIM.path()?);
        simulator.current_dir(dir).args(["-n", "-c", "lan.conf", "-f", "board", "-s", "."]);
        Ok(Self { _simulator: Daemon::spawn(simulator, &dir.join("log"))?, dir: dir.to_owned() })
    }

    /// The chart's values for the entry with this index.
    pub fn entry(index: usize, node: &str, address: SocketAddr) -> Vec<String> {
        let (node, ip) = (format!("nodes={node}"), format!("options.ip={}", address.ip()));
        let port = format!("options.ipport={}", address.port());
        let options = [&*ip, "options.lanplus=true", "options.cipher=3"];
        let fields =
            [&*node, &port, "agent=fence_ipmilan", "secret=bmc"].into_iter().chain(options);
        fields.map(|field| format!("controller.machines[{index}].{field}")).collect()
    }

    /// Runs `script` before each request from now on, with the request's words as its arguments.
    pub fn set_hook(&self, script: &str) -> Result<()> {
        Ok(std::fs::write(self.dir.join("hook"), script)?)
    }

    /// Each `off` and `on` that it was given.
    pub fn orders(&self) -> Vec<String> {
        let orders = std::fs::read_to_string(self.dir.join("orders")).unwrap_or_default();
        orders.lines().map(str::to_owned).collect()
    }
}
