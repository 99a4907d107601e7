//! The words in host memory that kernels share with the host: one through which spins give up and are told to, the
//! time, the ranks that have gone, and a receipt for each unit, or for each block of a small launch.

use crate::memory::{Allocation, Kind, Pool};
use crate::observe::{Call, Latest};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

const ABORTED: u64 = u64::MAX;
const TIME: usize = 1;
const GONE: usize = 2;
const HEARD: usize = 3;
/// The faults that kernels report, as in kernels/abi.cuh.
const UNIT_IS_LATE: u64 = 1;
const RANK_IS_LATE: u64 = 2;
const RANK_IS_GONE: u64 = 3;
const RANK_DIFFERS: u64 = 4;
/// The receipts start on a cache line of their own.
const FIRST_RECEIPT: usize = 8;

/// Has the last word on how the calls have gone, given what the kernels say.
pub type Judge = Box<dyn Fn(Result<()>) -> Result<()> + Send + Sync>;

/// Returns once the asynchronous calls so far are out of the way.
pub type Turn = Box<dyn Fn(&mut dyn Caller) -> Result<()> + Send + Sync>;

pub struct Status {
    memory: Arc<Allocation>,
    unit_of: Vec<usize>,
    pub timeout: Duration,
    pub judge: OnceLock<Judge>,
    /// Says where every rank is, if they are not all at `latest`.
    pub whereabouts: OnceLock<Box<dyn Fn() -> String + Send + Sync>>,
    /// Says how that rank's calls differ from this one's, where the hosts have not compared them.
    pub difference: OnceLock<Box<dyn Fn(usize) -> Option<String> + Send + Sync>>,
    /// Runs before a launch that has given up may end.
    pub before_abort: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// For the replays of graphs, which do not pass through the communicator.
    pub turn: OnceLock<Turn>,
    latest: AtomicU64,
    has_reported: AtomicBool,
    is_dismissed: AtomicBool,
}

impl Status {
    pub(super) fn new(device: usize, unit_of: &[usize], timeout: Duration) -> Result<Self> {
        let words = FIRST_RECEIPT + super::abi::RECEIPTS.max(unit_of.len());
        let status = Self {
            memory: Pool::of(Kind::Pinned(device))?.allocate(words * 8)?,
            unit_of: unit_of.to_vec(),
            timeout,
            judge: OnceLock::new(),
            whereabouts: OnceLock::new(),
            difference: OnceLock::new(),
            before_abort: OnceLock::new(),
            turn: OnceLock::new(),
            latest: 0.into(),
            has_reported: false.into(),
            is_dismissed: false.into(),
        };
        (0..words).for_each(|index| status.word(index).store(0, Ordering::Release));
        Ok(status)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index * 8 < self.memory.bytes());
        // SAFETY: the word is aligned host memory that lives as long as `self`, and is only used atomically.
        unsafe { AtomicU64::from_ptr((self.memory.address() as usize + index * 8) as *mut u64) }
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.address()
    }

    pub(super) fn timeout_ns(&self) -> u64 {
        self.timeout.as_nanos().min(i64::MAX as u128) as u64
    }

    pub(super) fn receipt(&self, index: usize) -> &AtomicU64 {
        self.word(FIRST_RECEIPT + index)
    }

    pub fn begin(&self, call: Option<Call>) {
        self.latest.store(Latest(self.latest.load(Ordering::Relaxed)).followed_by(call).0, Ordering::Relaxed);
    }

    /// From the first call on, spins go by this time instead of the GPU's, which runs on while the process is stopped.
    pub fn tell_time(&self) {
        self.word(TIME).store(ignis_sys::os::clock::running_time().as_nanos() as u64, Ordering::Release);
    }

    /// Ends the spins that wait for these ranks, a bit each.
    pub fn tell_gone(&self, ranks: u64) {
        self.word(GONE).store(ranks, Ordering::Release);
    }

    /// Whether a kernel has given up by itself.
    pub fn has_fault(&self) -> bool {
        !matches!(self.word(0).load(Ordering::Acquire), 0 | ABORTED)
    }

    /// Lets a launch that gives up end at once, where there is no other process to tell first.
    pub(super) fn hear_in_advance(&self) {
        self.word(HEARD).store(1, Ordering::Release);
    }

    /// Ends every spin, and lets a launch that has given up end.
    pub fn abort(&self) {
        self.before_abort.get().into_iter().for_each(|hook| hook());
        _ = self.word(0).compare_exchange(0, ABORTED, Ordering::AcqRel, Ordering::Acquire);
        self.word(HEARD).store(1, Ordering::Release);
    }

    pub fn check(&self) -> Result<()> {
        let outcome = match self.word(0).load(Ordering::Acquire) {
            0 => Ok(()),
            word => Err(self.error_of(word >> 32, word as u32 as usize)),
        };
        match self.judge.get() {
            Some(judge) => judge(outcome),
            None => outcome,
        }
    }

    #[cold]
    fn error_of(&self, fault: u64, peer: usize) -> Error {
        match fault {
            UNIT_IS_LATE => self.timed_out(self.timeout, |unit| unit == peer),
            RANK_IS_LATE => self.ranks_timed_out(self.timeout, vec![peer]),
            RANK_IS_GONE => Error::PeerLost { message: format!("Lost rank {peer}"), ranks: vec![peer] },
            RANK_DIFFERS => Error::Mismatch(self.difference.get().and_then(|ask| ask(peer)).unwrap_or_else(|| {
                format!(
                    "Rank {peer}'s GPU has run another call than its peers'. Every process must replay its graphs in the same \
                     order, also among its other calls. Call shrink to go on."
                )
            })),
            _ => Error::Communicator("A call was abandoned before it finished".into()),
        }
    }

    /// [`Self::check`], for raising what it finds.
    pub fn report(&self) -> Result<()> {
        self.check().inspect_err(|_| self.has_reported.store(true, Ordering::Relaxed))
    }

    pub fn has_reported(&self) -> bool {
        self.has_reported.load(Ordering::Relaxed)
    }

    /// For when the program has seen the failure, and has ended the communicator.
    pub fn dismiss(&self) {
        self.is_dismissed.store(true, Ordering::Relaxed);
    }

    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Ordering::Relaxed)
    }

    pub(super) fn timed_out(&self, timeout: Duration, is_late: impl Fn(usize) -> bool) -> Error {
        self.ranks_timed_out(timeout, (0..self.unit_of.len()).filter(|&rank| is_late(self.unit_of[rank])).collect())
    }

    fn ranks_timed_out(&self, timeout: Duration, ranks: Vec<usize>) -> Error {
        let together = || Latest::list(self.unit_of.iter().map(|_| Some(Latest(self.latest.load(Ordering::Relaxed)))));
        let message = format!(
            "Timed out after {} s: ranks {ranks:?} never arrived. Earlier work on their GPU or stream has not finished; raise timeout: if it is only slow. {}",
            timeout.as_secs_f64(),
            self.whereabouts.get().map_or_else(together, |ask| ask())
        );
        Error::Timeout { message, ranks }
    }
}
