//! Runs another program under a time limit, and leaves none of its processes behind.

use std::io;
use std::process::{Output, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// A program that is given up must not act later, through a child of its own either.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.0.map(|group| killpg(group, Signal::SIGKILL));
    }
}

/// Finds `name` on `PATH`, and gives it no arguments. Dropping the future kills it.
pub(crate) async fn run(name: &str, input: &str, hidden_variable: &str) -> io::Result<Output> {
    let mut command = Command::new(name);
    command.env_remove(hidden_variable).env("PYTHONWARNINGS", "ignore").process_group(0);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut group = ProcessGroup(child.id().and_then(|id| id.try_into().ok()).map(Pid::from_raw));
    if let Some(mut stdin) = child.stdin.take() {
        // One that exits unread says why in its output.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    // Its id is free for another process from here on.
    group.0 = None;
    Ok(output)
}
