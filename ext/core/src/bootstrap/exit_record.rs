//! Reads the launcher's record of exits. The layout is that of Ruby's `ExitRecord`.

use ignis_plan::MAX_RANKS;
use std::os::unix::fs::FileExt;

/// From here on, each rank has a bit for every rank because of which its last start failed.
const LOSSES: usize = 2 * MAX_RANKS;
const LOSS_BYTES: usize = MAX_RANKS / 8;

/// The ranks to name for a start that cannot succeed, if some rank has exited.
pub fn causes(path: &str, me: usize, world_size: usize) -> Option<Vec<usize>> {
    let record = std::fs::File::open(path).ok()?;
    let mut places = vec![[0; 2]; world_size];
    record.read_exact_at(places.as_flattened_mut(), 0).ok()?;
    let lost_by = |rank: usize| {
        let mut bits = [0; LOSS_BYTES];
        record.read_exact_at(&mut bits, LOSS_BYTES.checked_mul(rank)?.checked_add(LOSSES)? as u64).ok()?;
        let lost = Vec::from_iter((0..world_size).filter(|lost| bits[lost / 8] >> (lost % 8) & 1 == 1));
        (!lost.is_empty()).then_some(lost)
    };
    let place = |rank: &usize| u16::from_le_bytes(places[*rank]);
    let first = (0..world_size).filter(|rank| place(rank) != 0).min_by_key(place)?;
    // A process that is trying again knows of that loss, and the lost ranks may be trying again too.
    let is_retry = lost_by(me).is_some();
    Some(lost_by(first).filter(|_| !is_retry).unwrap_or_else(|| vec![first]))
}
