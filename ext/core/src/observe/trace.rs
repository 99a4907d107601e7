//! A trace in Chrome's JSON format, which Perfetto opens.
//!
//! All the processes of a job write one file. Each adds its events in batches, over the closing brackets, so the
//! file is whole JSON between any two batches. Locks on two of its bytes say who is writing and who has it open.

use ignis_error::{Error, Result};
use ignis_sys::os::clock;
use ignis_sys::os::file_lock::{self, Lock};
use ignis_sys::os::process::{PerProcess, Process, lock, spawn};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const HEAD: &str = "{\"traceEvents\":[\n";
const TAIL: &str = "\n]}\n";
const WRITING: i64 = 0;
const OPEN: i64 = 1;
const BATCH_BYTES: usize = 256 << 10;
/// What a process that is killed may lose.
const BATCH_AGE: Duration = Duration::from_secs(1);
/// A process that was stopped in mid-write must not hold up the others.
const TIMEOUT: Duration = Duration::from_millis(200);

static FILES: PerProcess<Mutex<Vec<Arc<TraceFile>>>> = PerProcess::new();

pub struct TraceFile {
    path: PathBuf,
    file: File,
    /// Events, each after a comma. `None` once writing has failed.
    batch: Mutex<Option<String>>,
    communicators: AtomicUsize,
    process: Process,
}

impl TraceFile {
    pub fn from_env() -> Result<Option<Arc<Self>>> {
        std::env::var_os("IGNIS_TRACE")
            .filter(|path| !path.is_empty())
            .map(|path| Self::open(path.as_ref()))
            .transpose()
    }

    /// Empties the file unless another process has it open. This one keeps it open for good.
    fn open(path: &Path) -> Result<Arc<Self>> {
        let refusal =
            |error: io::Error| Error::Argument(format!("IGNIS_TRACE is {path:?}, which cannot be written: {error}"));
        let (path, mut files) = (std::path::absolute(path).map_err(refusal)?, lock(FILES.get()));
        if let Some(known) = files.iter().find(|known| known.path == path && path.exists()) {
            return Ok(known.clone());
        }
        files.retain(|known| known.path != path);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path).map_err(refusal)?;
        let batch = Some(String::new()).into();
        let trace = Arc::new(Self { path, file, batch, communicators: 0.into(), process: Process::current() });
        trace.join().map_err(refusal)?;
        let known = Arc::downgrade(&trace);
        spawn("trace", move || {
            while known.upgrade().map(|trace| trace.flush(TIMEOUT)).is_some() {
                std::thread::sleep(BATCH_AGE);
            }
        })?;
        files.push(trace.clone());
        Ok(trace)
    }

    fn join(&self) -> io::Result<()> {
        if !self.file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let joined = self.writing(10 * TIMEOUT, || {
            if file_lock::try_set(&self.file, OPEN, Lock::Exclusive)? {
                self.file.set_len(0)?;
                self.file.write_all_at([HEAD, TAIL].concat().as_bytes(), 0)?;
            }
            file_lock::try_set(&self.file, OPEN, Lock::Shared).map(drop)
        })?;
        if joined { Ok(()) } else { Err(io::Error::other("another process keeps it locked")) }
    }

    /// Returns false if another process is still writing after `timeout`.
    fn writing(&self, timeout: Duration, write: impl FnOnce() -> io::Result<()>) -> io::Result<bool> {
        let start = Instant::now();
        while !file_lock::try_set(&self.file, WRITING, Lock::Exclusive)? {
            if start.elapsed() >= timeout {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        write().and(file_lock::try_set(&self.file, WRITING, Lock::Released))
    }

    fn append(&self, events: &str) -> io::Result<()> {
        let end = self.file.metadata()?.len().saturating_sub(TAIL.len() as u64);
        let (at, start, events) = if end > HEAD.len() as u64 { (end, "", events) } else { (0, HEAD, &events[2..]) };
        self.file.write_all_at([start, events, TAIL].concat().as_bytes(), at).inspect_err(|_| {
            _ = self.file.write_all_at([start, TAIL].concat().as_bytes(), at);
            _ = self.file.set_len(at + (start.len() + TAIL.len()) as u64);
        })
    }

    fn add(&self, event: &Value) {
        lock(&self.batch).iter_mut().for_each(|events| events.push_str(&format!(",\n{event}")));
    }

    fn is_full(&self) -> bool {
        lock(&self.batch).as_ref().is_some_and(|events| events.len() >= BATCH_BYTES)
    }

    /// The batch stays if another process is still writing after `timeout`.
    fn flush(&self, timeout: Duration) {
        let mut batch = lock(&self.batch);
        let Some(events) = batch.as_mut().filter(|events| !events.is_empty()) else { return };
        match self.writing(timeout, || self.append(events)) {
            Ok(true) => events.clear(),
            Ok(false) => {}
            Err(error) => {
                _ = writeln!(io::stderr(), "ignis-collective: the trace in {:?} ends early: {error}", self.path);
                *batch = None;
            }
        }
    }
}

/// For the process's exit.
pub fn flush_traces() {
    lock(FILES.get()).iter().for_each(|file| file.flush(TIMEOUT));
}

/// In microseconds, and the same in every process of a node.
fn now() -> f64 {
    clock::system_time().as_nanos() as f64 / 1e3
}

/// The parts of a call that were spent waiting, if it is traced.
#[derive(Default)]
pub struct Waits(Option<Vec<(&'static str, Range<f64>)>>);

impl Waits {
    pub fn new(is_traced: bool) -> Self {
        Self(is_traced.then(Vec::new))
    }

    #[inline]
    pub fn during<T>(&mut self, name: &'static str, wait: impl FnOnce() -> T) -> T {
        let start = self.0.is_some().then(now);
        let outcome = wait();
        self.0.iter_mut().zip(start).for_each(|(waits, start)| waits.push((name, start..now())));
        outcome
    }
}

/// A communicator's tracks: one for each of its ranks in this process.
pub struct Tracks {
    file: Arc<TraceFile>,
    /// The number of rank 0's track.
    first: usize,
}

impl Tracks {
    pub fn new(file: &Arc<TraceFile>, process: usize, ranks: Range<usize>, size: usize) -> Self {
        let (serial, pid) = (file.communicators.fetch_add(1, Ordering::Relaxed), std::process::id());
        let first = serial * ignis_plan::MAX_RANKS + 1;
        let describe = |tid: usize, name: &str, args: Value| {
            file.add(&json!({ "ph": "M", "pid": pid, "tid": tid, "name": name, "args": args }))
        };
        if serial == 0 {
            describe(first + ranks.start, "process_name", json!({ "name": format!("process {process}") }));
        }
        for rank in ranks {
            let which = if serial == 0 { String::new() } else { format!(" of {size}, communicator {}", serial + 1) };
            describe(first + rank, "thread_name", json!({ "name": format!("rank {rank}{which}") }));
        }
        Self { file: file.clone(), first }
    }

    pub fn now(&self) -> f64 {
        now()
    }

    /// Adds a call that ends now. One that has failed is written at once, since its process may be about to end.
    pub fn add(
        &self,
        ranks: impl Iterator<Item = usize>,
        name: &str,
        start: f64,
        args: &Value,
        waits: Option<&mut Waits>,
    ) {
        let (whole, pid) = (start..now(), std::process::id());
        let waits = waits.and_then(|waits| waits.0.as_mut()).map(std::mem::take).unwrap_or_default();
        for tid in ranks.map(|rank| self.first + rank) {
            let slice = |name: &str, time: &Range<f64>, args: &Value| {
                let duration = ((time.end - time.start) * 1e3).round() / 1e3;
                let event = json!({
                    "ph": "X", "pid": pid, "tid": tid, "name": name, "ts": time.start, "dur": duration, "args": args
                });
                self.file.add(&event)
            };
            slice(name, &whole, args);
            waits.iter().for_each(|(name, time)| slice(name, time, &json!({})));
        }
        if args.get("error").is_some() {
            self.file.flush(TIMEOUT);
        } else if self.file.is_full() {
            self.file.flush(Duration::ZERO);
        }
    }

    pub fn flush(&self) {
        if self.file.process.is_current() {
            self.file.flush(TIMEOUT);
        }
    }
}
