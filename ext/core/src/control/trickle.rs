//! How a long call in the background waits for a slow link. It fetches the data after naps that the sockets' buffers outlast,
//! which takes a fraction of the processor time of polling, or of waking for each packet.

use std::time::Duration;

/// A link whose waits are shorter is fast, and naps would slow it.
const SLOW: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A longer wait is for a late process, and not for the link.
const STOPPED: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Trickle {
    /// How long the latest wait has lasted so far.
    waited: Duration,
    /// The longest of the recent waits. It fades with each new one.
    recent: Duration,
}

impl Trickle {
    /// `waited` is the time since a step last ended. A nap is short beside the waits, so naps alone cannot keep those long.
    pub fn nap(&mut self, waited: Duration) -> Option<Duration> {
        if waited < std::mem::replace(&mut self.waited, waited) {
            self.recent = self.recent * 3 / 4;
        }
        self.recent = self.recent.max(waited).min(4 * LONGEST_NAP);
        (self.recent > SLOW && waited < STOPPED).then(|| self.recent / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nap at the start of a wait that then lasts so long.
    fn wait(trickle: &mut Trickle, length: Duration) -> Option<Duration> {
        let first = trickle.nap(Duration::ZERO);
        trickle.nap(length);
        first
    }

    #[test]
    fn naps_only_while_the_link_is_slow() {
        let mut trickle = Trickle::default();
        assert!((0..9).all(|_| wait(&mut trickle, SLOW / 2).is_none()));
        wait(&mut trickle, STOPPED / 2);
        let mut nap = wait(&mut trickle, STOPPED / 2);
        assert!(nap.is_some_and(|nap| nap <= LONGEST_NAP));
        // The link has become fast, and a wait now lasts a nap of each end.
        for _ in 0..20 {
            nap = wait(&mut trickle, nap.map_or(SLOW / 2, |nap| 2 * nap));
        }
        assert_eq!(nap, None);
        assert_eq!(trickle.nap(STOPPED), None);
    }
}
