//! Reads the launcher's record of exits. The layout is that of Ruby's `ExitRecord`.

/// From here on, 64 bits a rank mark the ranks because of which its last start failed.
const LOSSES: usize = 512;

/// The ranks to name for a start that cannot succeed, if some rank has exited.
pub fn causes(path: &str, me: usize, world_size: usize) -> Option<Vec<usize>> {
    let record = std::fs::read(path).ok()?;
    let (places, losses) = (record.get(..world_size)?, record.get(LOSSES..)?);
    let lost_by = |rank: usize| {
        let bits = u64::from_le_bytes(*losses.get(8 * rank..)?.first_chunk()?);
        Some(Vec::from_iter((0..world_size).filter(|lost| bits >> lost & 1 == 1))).filter(|lost| !lost.is_empty())
    };
    let first = (0..world_size).filter(|&rank| places[rank] != 0).min_by_key(|&rank| places[rank])?;
    // A process that is trying again knows of that loss, and the lost ranks may be trying again too.
    let is_retry = lost_by(me).is_some();
    Some(lost_by(first).filter(|_| !is_retry).unwrap_or_else(|| vec![first]))
}
