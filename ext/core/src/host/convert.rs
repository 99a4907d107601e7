//! float32 to and from bfloat16 in host memory.

use super::elements::{Brain, Element};
use super::{WAVE_TRAFFIC, threads};
use crate::memory::{Conversion, Direction};
use crate::{Caller, Result};
use multiversion::multiversion;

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
            unsafe { convert_tile(direction, wave[index]) };
            Ok(())
        })?;
        Ok(waves.len() == 0)
    })
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
unsafe fn convert_tile(direction: Direction, tile: Conversion) {
    let (wide, narrow) = (tile.wide as *mut f32, tile.narrow as *mut u16);
    // SAFETY: the promise made to `convert`.
    unsafe {
        if direction == Direction::Narrow {
            for index in 0..tile.count {
                *narrow.add(index) = Brain::narrow(*wide.add(index));
            }
        } else {
            for index in 0..tile.count {
                *wide.add(index) = Brain::widen(*narrow.add(index));
            }
        }
    }
}
