//! The stall detector of a long wait. It cannot read the control segments of other nodes, so it asks their processes.

use super::Members;
use super::network::{ASKING_INTERVAL, Network};
use crate::set::Set;
use ignis_sys::os::clock::Instant;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A control message may overtake the data that a process sent before it left or failed.
const LAG: Duration = Duration::from_millis(100);
const FIRST_QUESTION: Duration = Duration::from_millis(100);
/// A process that takes longer than this to answer counts as stopped.
const SURVEY: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct StallDetector {
    troubled_since: Option<Instant>,
    asked_at: Option<Instant>,
    surveyed_at: Option<Instant>,
}

impl StallDetector {
    /// Whether the wait has known of a loss or an error for long enough to give up.
    pub fn has_lagged(&mut self) -> bool {
        self.troubled_since.get_or_insert_with(Instant::now).elapsed() > LAG
    }

    pub fn enquire(&mut self, network: &Network, late: Set, waited: Duration) {
        if late.any() && waited > FIRST_QUESTION && self.asked_at.is_none_or(|last| last.elapsed() >= ASKING_INTERVAL) {
            let due = self.asked_at.map(|last| last + ASKING_INTERVAL).filter(|due| due.elapsed() < ASKING_INTERVAL);
            self.asked_at = Some(due.unwrap_or_else(Instant::now));
            network.ask(late, true);
        }
    }

    /// The processes to blame for a timeout. `None` until all have had the time to say what they are doing.
    pub fn culprits(&mut self, members: &Members, network: &Network, mut late: Set) -> Option<Set> {
        let others = members.any_where(|_| true) & !network.gone();
        let since =
            *self.surveyed_at.insert(self.surveyed_at.filter(|at| at.elapsed() < 4 * SURVEY).unwrap_or_else(|| {
                let now = Instant::now();
                network.ask(others, false);
                now
            }));
        let state = network.state();
        let status = |process| state.answers.get(&process).filter(|(_, at)| *at >= since).map(|(status, _)| status);
        if since.elapsed() < SURVEY && others.iter().any(|process| status(process).is_none()) {
            return None;
        }
        if network.activity.is_agreeing.load(Relaxed) {
            let round = network.activity.round.load(Relaxed);
            late |= others & members.any_where(|process| status(process).is_none_or(|status| status.round < round));
        }
        Some(
            members
                .follow(late, |process| status(process).map_or(Set::NONE, |status| status.awaits & !Set::of(process))),
        )
    }
}
