//! Staging that takes a storage client. As many real drivers do, the plugin runs the node's own
//! programs for it, from the scripts in `tests/lab/backends`.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};

use crate::grpc::Aborted;

const NAMES: [&str; 3] = ["rbd", "iscsi", "slow"];

/// The volumes that a call is working on.
static BUSY: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub struct Backend(&'static str);

impl Backend {
    pub fn of(handle: &str) -> Option<Self> {
        let (_, suffix) = handle.rsplit_once('-')?;
        NAMES.into_iter().find(|name| *name == suffix).map(Self)
    }

    /// The volume is mounted at `staging/handle`, and its details are kept beside that.
    pub fn run(&self, verb: &str, handle: &str, staging: &str) -> Result<()> {
        let busy = || BUSY.lock().unwrap_or_else(PoisonError::into_inner);
        if !busy().insert(handle.to_owned()) {
            return Err(anyhow!(Aborted));
        }
        let script =
            format!(r#"exec sh -eu /usr/local/lib/lab/{}.sh {verb} "$HANDLE" "$STAGING""#, self.0);
        let mut on_host = Command::new("/pause");
        on_host.args(["on-host", &script]).env("HANDLE", handle).env("STAGING", staging);
        let output = on_host.output();
        busy().remove(handle);
        let output = output?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}
