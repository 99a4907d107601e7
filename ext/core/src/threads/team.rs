//! A few threads that work beside the caller's, on calls that take about as long as it takes to wake them. So they
//! stay awake for a moment afterwards, in case another call follows.

use ignis_error::Result;
use ignis_sys::os::process::{PerProcess, lock};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// The most threads of a team, with the caller's.
pub const LARGEST: usize = 8;
/// Waking a team takes about as long as it saves in copying this much from one core to another.
pub const WORTHWHILE_BYTES: usize = 512 << 10;
const AWAKE: Duration = Duration::from_micros(500);

#[derive(Default)]
struct Team {
    pool: OnceLock<Option<rayon::ThreadPool>>,
    last_used: Mutex<Option<Instant>>,
}

/// One of each size from 2 up, since a thread to spare would come to stay awake too.
static TEAMS: PerProcess<[Team; LARGEST - 1]> = PerProcess::new();

thread_local!(static IS_LINGERING: Cell<bool> = const { Cell::new(false) });

/// Does 2 to [`LARGEST`] items at once as far as the team is free, the first on this thread.
pub fn together(items: usize, work: impl Fn(usize) -> Result<()> + Send + Sync) -> Result<()> {
    let team = &TEAMS.get()[items - 2];
    let builder = || rayon::ThreadPoolBuilder::new().num_threads(items - 1).thread_name(|_| "ignis-pipeline".into());
    let start = || ignis_sys::os::process::without_signals(|| builder().build().ok());
    let Some(pool) = team.pool.get_or_init(start) else { return (0..items).try_for_each(work) };
    let (mut outcomes, work, unfinished) = (vec![Ok(()); items], &work, &AtomicUsize::new(items - 1));
    pool.in_place_scope(|scope| {
        let (first, others) = outcomes.split_at_mut(1);
        for (index, outcome) in (1..).zip(others) {
            scope.spawn(move |_| {
                *outcome = work(index);
                unfinished.fetch_sub(1, Release);
                *lock(&team.last_used) = Some(Instant::now());
                rayon::spawn(|| linger(team));
            });
        }
        first[0] = work(0);
        // The scope's own wait would sleep.
        let since = Instant::now();
        while unfinished.load(Acquire) > 0 && since.elapsed() < AWAKE {
            std::thread::yield_now();
        }
    });
    outcomes.into_iter().collect()
}

/// Takes the pool's work as it comes, until there has been none for a while.
fn linger(team: &Team) {
    if IS_LINGERING.replace(true) {
        return;
    }
    while lock(&team.last_used).is_some_and(|time| time.elapsed() < AWAKE) {
        for _ in 0..16 {
            if rayon::yield_now() != Some(rayon::Yield::Executed) {
                std::thread::yield_now();
            }
        }
    }
    IS_LINGERING.set(false);
}
