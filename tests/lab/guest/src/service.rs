//! The lab's way into a guest. It works without logind and without a writable disk, until the
//! network goes.
//!
//! A client sends a script as one JSON string on one line, then the script's input. It gets back
//! the script's output, a zero byte, and the exit code.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

pub fn run() -> Result<()> {
    std::thread::spawn(follow_agent_logs);
    for connection in TcpListener::bind("0.0.0.0:7001")?.incoming().flatten() {
        std::thread::spawn(|| serve(connection).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(())
}

fn serve(mut connection: TcpStream) -> Result<()> {
    // Unbuffered, because what follows the line belongs to the script.
    let (mut line, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" {
        connection.read_exact(&mut byte)?;
        line.extend(byte);
    }
    let script: String = serde_json::from_slice(&line)?;
    let stream = || connection.try_clone().map(OwnedFd::from);
    let status = Command::new("/bin/sh")
        .args(["-ec", &script])
        .stdin(stream()?)
        .stdout(stream()?)
        .stderr(stream()?)
        .status()?;
    write!(connection, "\0{}", status.code().unwrap_or(-1))?;
    Ok(connection.shutdown(std::net::Shutdown::Both)?)
}

/// Copies the agent's log to the journal, which the lab can read with the kubelet dead.
fn follow_agent_logs() {
    let mut open: HashMap<PathBuf, File> = HashMap::new();
    // Logs of an earlier boot were copied then.
    let stale = agent_logs();
    for round in 0_u64.. {
        if round % 8 == 0 {
            let current = agent_logs();
            open.retain(|path, _| current.contains(path));
            for path in current.into_iter().filter(|path| !stale.contains(path)) {
                if !open.contains_key(&path) {
                    open.extend(File::open(&path).map(|file| (path, file)));
                }
            }
        }
        for file in open.values_mut() {
            let mut text = String::new();
            let _ = file.read_to_string(&mut text);
            // Each line begins with the runtime's time, stream and tag.
            for line in text.lines() {
                println!("agent: {}", line.splitn(4, ' ').last().unwrap_or_default());
            }
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

fn agent_logs() -> Vec<PathBuf> {
    let list = |dir: &Path| dir.read_dir().into_iter().flatten().flatten().map(|e| e.path());
    list(Path::new("/var/log/pods"))
        .filter(|pod| pod.to_string_lossy().starts_with("/var/log/pods/unmoor_"))
        .flat_map(|pod| list(&pod))
        .flat_map(|container| list(&container))
        .collect()
}
