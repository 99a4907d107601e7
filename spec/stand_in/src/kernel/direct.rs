//! The direct algorithm. Follows direct.cuh.

use super::abi::{BYTES, DETAIL, PLACES};
use super::fold::fold;
use super::frame::Frame;
use crate::report::{Result, violation};

pub fn move_tile(frame: &Frame, tile: u64) -> Result {
    let (call, (row, tile)) = (frame.call, frame.find_rows(1, tile)?);
    let offset = tile * u64::from(call.tile_bytes);
    let bytes = (frame.word(row + BYTES)? - offset).min(call.tile_bytes.into()) as usize;
    if bytes == 0 {
        return Ok(());
    }
    let width = frame.word(row + DETAIL)?;
    let place = |column| {
        let address = frame.word(row + PLACES + column)? + offset;
        if !address.is_multiple_of(width) {
            violation!(IllegalAddress, "{address:#x} is misaligned for accesses of {width} bytes");
        }
        frame.touch(address);
        Ok(address)
    };
    let sources: Vec<_> = (0..call.sources).map(|i| frame.view.read(place(i)?, bytes)).collect::<Result<_>>()?;
    let result = fold(frame.element, call, true, &sources)?;
    (0..call.targets).try_for_each(|i| frame.view.write(place(call.first_target + i)?, &result))
}
