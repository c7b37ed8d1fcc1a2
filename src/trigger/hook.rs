//! What is to be done about the pre-terminate hook of one Machine. Pure.

use crate::objects::capi::{Cluster, Machine};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Duty {
    Hook,
    Unhook(&'static str),
    /// With the objects whose data may go.
    Release(Vec<String>),
}

/// `cluster` is None if there is no such object.
pub fn duty(machine: &Machine, cluster: Option<&Cluster>, is_dry_run: bool) -> Option<Duty> {
    let unhook = |why| machine.has_hook.then_some(Duty::Unhook(why));
    match cluster {
        _ if machine.is_paused || cluster.is_some_and(|it| it.is_paused) => None,
        // A dry run must not be what destroys it.
        Some(cluster) if is_dry_run && machine.holds_data() && !cluster.is_deleting => None,
        _ if is_dry_run => unhook("the controller is in dry run"),
        None => unhook("its Cluster is gone"),
        Some(cluster) if !cluster.opts_in => unhook("its Cluster has not opted in"),
        Some(cluster) if cluster.is_deleting => unhook("its Cluster is being deleted"),
        // One that is being deleted may have been let go already.
        Some(_) if !machine.has_hook => (!machine.is_deleting).then_some(Duty::Hook),
        Some(_) if !machine.awaits_hooks => None,
        Some(_) if machine.node.is_none() => unhook("it has no Node"),
        Some(cluster) => {
            // Its control plane takes it out of etcd, in a hook that runs after all others.
            let etcd = machine.is_control_plane.then(|| "pod/kube-system/etcd-*".to_owned());
            let named = machine.accept.iter().chain(&cluster.accept).cloned();
            Some(Duty::Release(named.chain(etcd).collect()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Change = fn(&mut Machine, &mut Cluster);

    /// Of a Machine that waits for unmoor's hook, after this change.
    fn after(change: Change) -> Option<Duty> {
        let mut cluster = Cluster { opts_in: true, ..Cluster::default() };
        let mut machine = Machine { node: Some("a".into()), ..Machine::default() };
        (machine.has_hook, machine.is_deleting, machine.awaits_hooks) = (true, true, true);
        change(&mut machine, &mut cluster);
        duty(&machine, Some(&cluster), false)
    }

    #[test]
    fn only_a_machine_that_has_reached_the_stage_is_released() {
        assert_eq!(after(|_, _| ()), Some(Duty::Release(vec![])));
        assert_eq!(after(|it, _| it.awaits_hooks = false), None);
        assert_eq!(after(|it, _| it.has_hook = false), None);
        assert_eq!(after(|it, _| *it = Machine::default()), Some(Duty::Hook));
    }

    #[test]
    fn the_hook_is_never_a_trap() {
        let ends: [Change; 3] =
            [|_, it| it.opts_in = false, |_, it| it.is_deleting = true, |it, _| it.node = None];
        assert!(ends.into_iter().all(|change| matches!(after(change), Some(Duty::Unhook(_)))));
        let (hooked, cluster) = (
            Machine { has_hook: true, ..Machine::default() },
            Cluster { opts_in: true, ..Cluster::default() },
        );
        assert!(matches!(duty(&hooked, None, false), Some(Duty::Unhook(_))));
        assert!(matches!(duty(&hooked, Some(&cluster), true), Some(Duty::Unhook(_))));
        assert_eq!(duty(&Machine::default(), Some(&cluster), true), None);
    }

    #[test]
    fn a_dry_run_lets_no_data_go() {
        let status =
            Some(crate::objects::capi::HookStatus { holds_data: true, ..Default::default() });
        let held = Machine { has_hook: true, status, ..Machine::default() };
        assert_eq!(duty(&held, Some(&Cluster { opts_in: true, ..Cluster::default() }), true), None);
    }

    #[test]
    fn nothing_that_is_paused_is_touched() {
        assert_eq!(after(|it, _| it.is_paused = true), None);
        assert_eq!(after(|_, it| (it.is_paused, it.opts_in) = (true, false)), None);
        assert_eq!(
            after(|machine, it| (*machine, it.is_paused) = (Machine::default(), true)),
            None
        );
    }

    #[test]
    fn a_control_plane_machines_etcd_holds_nothing_up() {
        let duty = after(|it, cluster| {
            (it.is_control_plane, cluster.accept) = (true, vec!["volume/*".into()])
        });
        assert_eq!(
            duty,
            Some(Duty::Release(vec!["volume/*".into(), "pod/kube-system/etcd-*".into()]))
        );
    }
}
