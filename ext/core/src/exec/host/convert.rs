//! float32 to and from bfloat16 in host memory.

use super::WAVE_TRAFFIC;
use crate::threads;
use ignis_error::Result;
use ignis_reduce::{Conversion, Direction};
use ignis_sys::Caller;

const TILE: usize = 64 << 10;
/// The bytes of an element in both forms.
const TRAFFIC: usize = 6;

/// # Safety
/// Every conversion's ranges must be valid, aligned and apart.
pub unsafe fn convert(direction: Direction, conversions: &[Conversion], caller: &mut dyn Caller) -> Result<()> {
    let cut = |&Conversion { wide, narrow, count }: &Conversion| {
        (0..count).step_by(TILE).map(move |at| Conversion {
            wide: wide + 4 * at as u64,
            narrow: narrow + 2 * at as u64,
            count: TILE.min(count - at),
        })
    };
    let tiles: Vec<Conversion> = conversions.iter().flat_map(cut).collect();
    let threads = threads::for_traffic(TRAFFIC * tiles.iter().map(|tile| tile.count).sum::<usize>());
    let mut waves = tiles.chunks(threads * WAVE_TRAFFIC / (TRAFFIC * TILE));
    caller.drive(&mut || {
        let wave = waves.next().unwrap_or_default();
        threads::each(threads, 0..wave.len(), |index| {
            // SAFETY: the caller's promise.
            unsafe { ignis_reduce::convert(direction, wave[index]) };
            Ok(())
        })?;
        Ok(waves.len() == 0)
    })
}
