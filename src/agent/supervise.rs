//! The loop that agent and guard share: a shutdown displaces all else, and is seen through before
//! the process ends.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::context::{Complaint, Context, News, RELEASE_LOCK};
use super::{cgroups, shutdown};
use crate::host::Machine;
use crate::host::system::{self, KubeletNamespace};
use crate::model::Role;

const DISCOVERY_RETRY: Duration = Duration::from_secs(10);
const NAMESPACE_POLL: Duration = Duration::from_secs(30);

/// Runs `duties` whenever the node is not going down. `None` means that it is, and that the
/// process should end; anything else is what `duties` returned on a node that stays up.
pub async fn supervise<T>(context: &Context, mut duties: impl AsyncFnMut() -> T) -> Option<T> {
    loop {
        tokio::select! {
            biased;
            pending = context.watch.going_down() => {
                shutdown::see_through(context, pending).await;
                // systemd is waiting for the guard, whether or not its signal was seen.
                let stop_job = context.role == Role::Guard && pending.cap.is_none();
                tokio::select! {
                    biased;
                    () = context.watch.called_off(pending) => {}
                    () = context.until(News::NO_LIMIT, || stop_job || context.terminating.get()) => {
                        return None;
                    }
                }
            }
            result = duties() => {
                // A SIGTERM may be the first sign of a shutdown, or the only one.
                if context.watch.look().await.pending().is_none() {
                    leave_kubelet_running(context).await;
                    return Some(result);
                }
            }
        }
    }
}

/// With the kubelet stopped, no next agent could start.
async fn leave_kubelet_running(context: &Context) {
    if system::has_stopped_units(&context.run)
        && let Ok(Some(_lock)) = context.run.try_lock(RELEASE_LOCK)
        && let Err(error) = system::start_stopped_units(&context.run).await
    {
        warn!("{error:#}");
    }
}

/// Holds the delay lock and follows the host, for as long as it is polled.
pub async fn attend_host(context: &Context) -> ! {
    tokio::select! {
        never = context.watch.keep() => never,
        never = follow_machine(context) => never,
    }
}

async fn follow_machine(context: &Context) -> ! {
    let mut namespace =
        KubeletNamespace::new(context.run.clone(), context.settings.kubelet_dir.clone());
    let mut complaint = Complaint::default();
    loop {
        let found = discover(context, &mut namespace).await;
        let found = found.map(Rc::new).map_err(|error| format!("{error:#}"));
        context.machine.replace(Some(found.clone()));
        context.notify();
        complaint.note(found.as_ref().map(drop));
        let Ok(machine) = found else {
            sleep(DISCOVERY_RETRY).await;
            continue;
        };
        let (directory, unit) = (machine.kubelet_dir().display(), machine.kubelet_unit());
        info!(%directory, unit, "found the kubelet");
        tokio::select! {
            never = machine.keep_journal() => match never {},
            never = cgroups::follow(context, &machine) => never,
            () = kubelet_moved(context, &mut namespace) => {}
        }
    }
}

async fn discover(context: &Context, namespace: &mut KubeletNamespace) -> anyhow::Result<Machine> {
    if namespace.join().await? {
        info!("joined the kubelet's mount namespace");
    }
    let settings = &context.settings;
    let (dir, socket) = (settings.kubelet_dir.clone(), settings.runtime_socket.clone());
    Machine::discover(dir, socket, &context.run.path("")).await
}

/// Never resolves during a release, whose threads must all be in one namespace.
async fn kubelet_moved(context: &Context, namespace: &mut KubeletNamespace) {
    let mut complaint = Complaint::default();
    loop {
        complaint.note(namespace.remember());
        sleep(NAMESPACE_POLL).await;
        if namespace.has_moved().await
            && context.watch.phase().pending().is_none()
            && !context.run.is_locked(RELEASE_LOCK)
        {
            return;
        }
    }
}

/// A failure is worth a warning only: the process then works until its disk fails.
pub fn lock_memory() {
    if let Err(error) = system::lock_memory() {
        warn!("cannot lock the program in memory ({error:#}): it needs CAP_IPC_LOCK");
    }
}
