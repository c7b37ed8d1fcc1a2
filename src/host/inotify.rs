//! An inotify instance to wait on. Its events are only hints, so nobody reads what they say.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::inotify::{InitFlags, Inotify};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The instance, for adding watches, and a copy of its descriptor, for [`next_events`].
pub fn open() -> io::Result<(Inotify, AsyncFd<OwnedFd>)> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let events = inotify.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    Ok((inotify, unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) }?))
}

pub async fn next_events(events: &AsyncFd<OwnedFd>) -> io::Result<usize> {
    let mut unread = [0; 4096];
    events.async_io(Interest::READABLE, |it| Ok(nix::unistd::read(it, &mut unread)?)).await
}
