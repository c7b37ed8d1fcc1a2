//! The workload. It reports a record to the referee only once the record is durable.
//!
//! A file or raw device is a row of 64-byte slots. Slot 0 names the volume, so a writer that was
//! started on a bare directory has no name to report.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

const SLOT: usize = 64;
const REFEREE: &str = "10.77.0.1:7000";

pub fn run(options: &[&str]) -> Result<()> {
    let paths = match options {
        ["--stubborn", paths @ ..] => crate::termination().map(|_| paths)?,
        paths => crate::exit_on_termination().map(|()| paths)?,
    };
    let node = std::env::var("NODE_NAME").context("NODE_NAME")?;
    let mut logs = paths.iter().map(|path| Log::open(path)).collect::<Result<Vec<_>>>()?;
    let mut referee = TcpStream::connect(REFEREE).context("the referee")?;
    loop {
        for log in &mut logs {
            let record = format!("{node} {}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
            let slot = log.append(&record)?;
            referee.write_all(format!("{} {slot} {record}\n", log.volume).as_bytes())?;
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

struct Log {
    file: File,
    volume: String,
    next: u64,
}

impl Log {
    fn open(path: &str) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| path.to_owned())?;
        let volume = read_slot(&file, 0)?.unwrap_or_else(|| "nameless".to_owned());
        Ok(Self { file, volume, next: 1 })
    }

    /// Two pods on one node may share a log.
    fn append(&mut self, record: &str) -> Result<u64> {
        self.file.lock()?;
        while read_slot(&self.file, self.next)?.is_some() {
            self.next += 1;
        }
        self.file.write_all_at(format!("{record:SLOT$}").as_bytes(), self.next * SLOT as u64)?;
        self.file.sync_data()?;
        self.file.unlock()?;
        Ok(self.next)
    }
}

fn read_slot(file: &File, slot: u64) -> Result<Option<String>> {
    let mut bytes = [0; SLOT];
    file.read_at(&mut bytes, slot * SLOT as u64)?;
    Ok((bytes[0] != 0).then(|| String::from_utf8_lossy(&bytes).trim_end().to_owned()))
}
