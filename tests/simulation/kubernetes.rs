//! What goes on without unmoor: processes, the scheduler and the kubelet, each taking
//! one small step per tick.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;
use unmoor_core::model::Attachment;

use crate::world::{KubeletState, OwnShutdown, SimPod, World, seconds};

pub const TICK: Duration = Duration::from_millis(200);

impl World {
    pub fn tick(&mut self) {
        self.run_processes();
        if !self.broken.api {
            self.schedule();
            self.attach_and_detach();
            self.run_longhorn();
            self.replace_pods();
        }
        if self.kubelet.state == KubeletState::Running {
            self.run_kubelet();
        }
        self.require_one_writer();
    }

    pub fn power_off(&mut self) {
        self.say("the machine is off");
        self.is_off = true;
        self.kill_kubelet();
        self.pods.iter_mut().for_each(|pod| (pod.writes, pod.sandbox) = (false, false));
        for volume in &mut self.volumes {
            (volume.staged, volume.outsider, volume.is_claimed) = (false, None, false);
            volume.published.clear();
        }
    }

    pub fn terminate(&mut self, pod: usize) {
        self.pods[pod].signalled.get_or_insert(Instant::now());
    }

    pub fn kill_kubelet(&mut self) {
        self.kubelet.state = KubeletState::Dead;
        self.kubelet.wanted = None;
        self.kubelet.trusted.clear();
        self.kubelet.desired.clear();
        self.starts += 1;
        self.kubelet.started = self.starts;
    }

    pub fn start_kubelet(&mut self) {
        let kubelet = &mut self.kubelet;
        kubelet.returns += u32::from(kubelet.unit_stopped && kubelet.state == KubeletState::Dead);
        kubelet.state = KubeletState::Running;
    }

    /// Fails, as `umount` does, under a process in the host's namespace.
    pub fn unstage(&mut self, volume: usize) -> bool {
        let volume = &mut self.volumes[volume];
        if volume.staged && volume.outsider.is_none_or(|outsider| outsider.hidden) {
            (volume.staged, volume.is_mapped) = (false, false);
            volume.writes_back_until = Some(Instant::now() + self.broken.write_back_takes);
        }
        !volume.staged
    }

    /// A second caller waits for the work that the first began.
    pub fn driver_has_unstaged(&mut self, volume: usize) -> bool {
        let began = self.volumes[volume].unstage_began.get_or_insert_with(Instant::now);
        began.elapsed() >= self.broken.unstage_takes
    }

    fn run_processes(&mut self) {
        let now = Instant::now();
        for pod in &mut self.pods {
            let exits =
                pod.signalled.zip(pod.exits_after).is_some_and(|(at, time)| now >= at + time);
            pod.writes &= !exits;
        }
        for volume in &mut self.volumes {
            volume.outsider.take_if(|it| it.pod.is_some_and(|pod| !self.pods[pod].writes));
        }
    }

    fn schedule(&mut self) {
        let (elapsed, is_open) = (self.start.elapsed(), self.tainted.is_none());
        for pod in &mut self.pods {
            pod.in_api |= pod.arrives.take_if(|at| elapsed >= *at).is_some() && is_open;
        }
    }

    fn run_kubelet(&mut self) {
        let is_connected = !self.broken.api && !self.kubelet.cut_off;
        if is_connected {
            self.hear_from_api();
            self.kubelet.heartbeat = Some(Instant::now());
        }
        if self.kubelet.own_shutdown != OwnShutdown::Off {
            self.shut_pods_down();
        }
        let Some(wanted) = self.kubelet.wanted.clone() else { return };
        for pod in 0..self.pods.len() {
            if wanted.contains(&pod) {
                self.start_pod(pod, is_connected);
            } else {
                self.mount_what_is_pending(pod, is_connected);
                self.end_pod(pod, is_connected);
            }
        }
        for volume in 0..self.volumes.len() {
            let is_wanted = self.users(volume).any(|(pod, _)| self.kubelet.desired.contains(&pod));
            let is_unpublished = self.volumes[volume].published.is_empty();
            if !is_wanted
                && is_unpublished
                && !self.broken.driver
                && !self.broken.disk
                && self.driver_has_unstaged(volume)
                && self.unstage(volume)
            {
                self.volumes[volume].stage_dir = false;
            }
            if is_connected && self.start.elapsed() >= self.kubelet.next_status {
                let volume = &mut self.volumes[volume];
                volume.in_use = volume.attaches && (is_wanted || volume.stage_dir);
            }
        }
        if self.start.elapsed() >= self.kubelet.next_status {
            self.kubelet.next_status = self.start.elapsed() + seconds(10);
        }
    }

    fn shut_pods_down(&mut self) {
        // Critical pods run on until all others have stopped.
        let others_run = self.pods.iter().any(|pod| pod.writes && !pod.object.is_critical);
        let is_spared = |pod: &SimPod| others_run && pod.object.is_critical;
        self.kubelet.wanted.get_or_insert_default().retain(|pod| is_spared(&self.pods[*pod]));
        for pod in self.pods.iter_mut().filter(|pod| !is_spared(pod)) {
            pod.kill_at.get_or_insert(Instant::now() + pod.object.grace);
        }
        if self.pods.iter().all(|pod| !pod.writes && !pod.sandbox) {
            self.kubelet.own_shutdown = OwnShutdown::Over;
        }
    }

    fn hear_from_api(&mut self) {
        let (kubelet, now) = (&mut self.kubelet, Instant::now());
        let (before, mut wanted) = (kubelet.wanted.take(), BTreeSet::new());
        for (index, pod) in self.pods.iter_mut().enumerate() {
            if !self.broken.runtime {
                pod.is_reported_running = pod.writes;
            }
            let is_listed = pod.in_api && !pod.object.finished;
            let was_wanted = before.as_ref().is_some_and(|before| before.contains(&index));
            let heard = pod.object.deleting.map(|_| *pod.deletion_heard.get_or_insert(now));
            let is_syncing = was_wanted && heard.is_some_and(|at| now < at + kubelet.sync_takes);
            if let Some(grace) = pod.object.deleting.filter(|_| !is_syncing) {
                pod.kill_at = Some(pod.kill_at.map_or(now + grace, |it| it.min(now + grace)));
                pod.acknowledged = true;
                pod.was_listed_anew |= is_listed && before.is_none();
                // Its last sync has asked for these to be published again.
                for volume in pod.volumes.iter().filter(|it| self.volumes[**it].republishes) {
                    kubelet.trusted.retain(|it| !was_wanted || *it != (*volume, index));
                }
            } else if is_listed {
                wanted.insert(index);
            }
            if wanted.contains(&index) || (is_listed && before.is_none()) {
                kubelet.desired.insert(index);
            }
        }
        kubelet.wanted = Some(wanted);
    }

    pub fn mount(&mut self, index: usize, pod: usize, is_connected: bool) {
        let volume = &mut self.volumes[index];
        let is_attached = volume.in_use && volume.attachment == Attachment::Attached;
        if is_connected
            && !self.broken.driver
            && !self.broken.disk
            && (is_attached || !volume.attaches)
        {
            (volume.staged, volume.stage_dir, volume.is_mapped) = (true, true, true);
            volume.offered = false;
            volume.published.insert(pod, true);
            self.kubelet.trusted.insert((index, pod));
        }
    }

    fn mount_what_is_pending(&mut self, pod: usize, is_connected: bool) {
        for volume in self.pods[pod].volumes.clone() {
            if self.has_pending_mount(volume, pod) && self.rng.u8(..16) == 0 {
                self.say(format!("the kubelet tries to mount v{volume} for p{pod}, which it ends"));
                self.mount(volume, pod, is_connected);
            }
        }
    }

    fn start_pod(&mut self, pod: usize, is_connected: bool) {
        let volumes = self.pods[pod].volumes.clone();
        if let Some(&index) = volumes.iter().find(|v| !self.kubelet.trusted.contains(&(**v, pod))) {
            self.mount(index, pod, is_connected);
        } else if !self.pods[pod].writes && !self.broken.runtime && !self.broken.disk {
            let is_mounted =
                |volume: &usize| self.volumes[*volume].published.get(&pod) == Some(&true);
            let is_safe = volumes.iter().all(is_mounted) || self.pods[pod].lost_its_mount;
            self.say(format!("the kubelet starts p{pod}"));
            self.require(is_safe, 3, || format!("p{pod} was started on a bare directory"));
            let pod = &mut self.pods[pod];
            if !pod.sandbox {
                self.starts += 1;
                pod.sandbox_started = self.starts;
            }
            (pod.writes, pod.sandbox, pod.signalled) = (true, true, None);
            pod.restarts += 1;
        }
    }

    fn end_pod(&mut self, index: usize, is_connected: bool) {
        if self.broken.runtime {
            return;
        }
        if self.pods[index].writes {
            self.terminate(index);
            let pod = &mut self.pods[index];
            pod.writes = pod.kill_at.is_some_and(|at| Instant::now() < at);
            (pod.hook_ran, pod.was_killed) = (true, !pod.writes);
            return;
        }
        if self.broken.disk {
            return;
        }
        let pod = &mut self.pods[index];
        if pod.sandbox {
            let began = pod.sandbox_stop_began.get_or_insert_with(Instant::now);
            pod.sandbox = began.elapsed() < pod.sandbox_stops_after;
            return;
        }
        self.kubelet.desired.remove(&index);
        let is_deleted = pod.object.deleting.is_some();
        let is_for_good = is_deleted || self.kubelet.own_shutdown != OwnShutdown::Off;
        pod.object.finished |= is_connected && pod.in_api && is_for_good;
        let published =
            self.volumes.iter().position(|volume| volume.published.contains_key(&index));
        match published {
            Some(volume) if !self.broken.driver => {
                self.volumes[volume].published.remove(&index);
                self.kubelet.trusted.remove(&(volume, index));
            }
            Some(_) => {}
            None => pod.in_api &= !(is_connected && is_deleted && pod.object.finished),
        }
    }
}
