//! Machines that Cluster API would destroy with their disks mounted.

use super::{Check, Finding};
use crate::objects::capi::{Machine, OPT_IN};

pub fn hard_power_off(Machine { key, cluster, node, .. }: &Machine) -> Finding {
    let object = format!("node/{}", node.as_deref().unwrap_or_default());
    let message = format!(
        "Cluster API will cut the power of its Machine {key} with no shutdown, and unmoor has no hook on it"
    );
    let remedy = format!(
        "set controller.clusterApi and label Cluster {cluster} {OPT_IN}=true, or set powerOffMode: trySoft"
    );
    Check::HardPowerOff.warns(object, &message, &remedy)
}
