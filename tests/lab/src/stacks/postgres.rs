//! PostgreSQL: a new database, a client that commits numbered rows, and the rows that survived.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use unmoor_lab_control::process::run;

use super::{program, program_in};
use crate::journal::{Fact, note};
use crate::progress::{PATIENCE, wait};
use crate::referee::SLOT;
use crate::worker::Worker;

const PAUSE: Duration = Duration::from_millis(500);
/// As bytes, since a crash can leave zeros in the log.
const RECOVERIES: &str =
    "SELECT regexp_count(encode(pg_read_binary_file('log'), 'escape'), 'not properly shut down');";

fn script(directory: &Path, verb: &str, name: &str) -> Result<String> {
    run(&mut program_in(directory, &["sh", "/opt/postgres.sh", verb, &format!("/lab/{name}")])?)
}

/// Fills `directory/root` with the files of its image.
pub fn image_files(directory: &Path) -> Result<()> {
    script(directory, "image", "root").map(drop)
}

/// Makes a database in `directory/data`.
pub fn create(directory: &Path) -> Result<()> {
    script(directory, "create", "data").map(drop)
}

/// The rows of the database in `directory/data`, laid out as a writer's log.
pub fn records(directory: &Path) -> Result<Vec<u8>> {
    as_log(&script(directory, "rows", "data")?)
}

/// The same, of the database that some worker serves on `port`.
pub fn served_records(port: u16) -> Result<Vec<u8>> {
    let ask = |worker: Worker| {
        drop(TcpStream::connect_timeout(&(worker.address(), port).into(), PAUSE)?);
        run(psql(worker, port)?.arg("--command=COPY records TO STDOUT"))
    };
    as_log(&wait("the database", PATIENCE, || ask(Worker::A).or_else(|_| ask(Worker::B)))?)
}

fn as_log(rows: &str) -> Result<Vec<u8>> {
    let mut log = Vec::new();
    for row in rows.lines() {
        let (slot, record) = row.split_once('\t').context("a row has two columns")?;
        let at = slot.parse::<usize>()? * SLOT;
        log.resize(log.len().max(at + SLOT), 0);
        log[at..at + SLOT].copy_from_slice(format!("{record:SLOT$}").as_bytes());
    }
    Ok(log)
}

pub fn psql(on: Worker, port: u16) -> Result<Command> {
    let server = format!(
        "host={} port={port} user=postgres connect_timeout=30 tcp_user_timeout=10000 keepalives_idle=5",
        on.address()
    );
    program(&["psql", "-XqAt", "--set=ON_ERROR_STOP=1", &server])
}

/// Keeps a session open on whichever worker serves `port`, until it is dropped.
pub struct Client {
    /// How many crash recoveries have been noted: the log has those of all earlier starts.
    _alive: Arc<AtomicUsize>,
}

impl Client {
    pub fn start(volume: &str, port: u16) -> Self {
        let alive = Arc::default();
        for worker in Worker::ALL {
            let (volume, alive) = (volume.to_owned(), Arc::downgrade(&alive));
            std::thread::spawn(move || {
                for number in (0..).take_while(|_| alive.strong_count() > 0) {
                    // Every session ends in an error: its server goes, or is not there yet.
                    let _ = session(&volume, worker, port, number, &alive);
                    std::thread::sleep(PAUSE);
                }
            });
        }
        Self { _alive: alive }
    }
}

fn session(
    volume: &str,
    node: Worker,
    port: u16,
    writer: usize,
    alive: &Weak<AtomicUsize>,
) -> Result<()> {
    drop(TcpStream::connect_timeout(&(node.address(), port).into(), PAUSE)?);
    let mut psql = psql(node, port)?;
    let mut psql =
        psql.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (mut input, output) = psql.stdin.take().zip(psql.stdout.take()).context("its pipes")?;
    let mut answers = BufReader::new(output).lines();
    let mut ask = move |statement: &str| -> Result<String> {
        writeln!(input, "{statement}")?;
        Ok(answers.next().context("the session ended")??)
    };
    let mut commit_rows = move || -> Result<()> {
        let recoveries = ask(RECOVERIES)?.parse()?;
        if alive
            .upgrade()
            .is_some_and(|noted| noted.swap(recoveries, Ordering::Relaxed) < recoveries)
        {
            note(Fact::Recovered { volume: volume.to_owned(), node });
        }
        while alive.strong_count() > 0 {
            let record = format!("{node} {}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
            let insert =
                format!("INSERT INTO records (record) VALUES ('{record}') RETURNING slot;");
            let slot = ask(&insert)?.parse()?;
            note(Fact::Acknowledged { volume: volume.to_owned(), slot, node, writer, record });
            std::thread::sleep(PAUSE);
        }
        Ok(())
    };
    let committed = commit_rows();
    psql.kill()?;
    psql.wait()?;
    committed
}
