//! Reads the launcher's record of exits. The layout is that of Ruby's `ExitRecord`.

/// From here on, a byte a rank holds one more than the rank because of which its last start failed.
const LOSSES: usize = 512;

/// The rank to name for a start that cannot succeed, if some rank has exited.
pub fn cause(path: &str, me: usize, world_size: usize) -> Option<usize> {
    let record = std::fs::read(path).ok()?;
    let (places, losses) = (record.get(..world_size)?, record.get(LOSSES..LOSSES + world_size)?);
    let lost_by = |rank: usize| usize::from(*losses.get(rank)?).checked_sub(1).filter(|&lost| lost < world_size);
    let first = (0..world_size).filter(|&rank| places[rank] != 0).min_by_key(|&rank| places[rank])?;
    // A process that is trying again knows of that loss, and the lost rank may be trying again too.
    let is_retry = lost_by(me).is_some();
    Some(lost_by(first).filter(|_| !is_retry).unwrap_or(first))
}
