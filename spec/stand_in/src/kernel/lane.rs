//! One block of a plan's launch, an instruction at a time. Follows lanes.cuh and packets.cu.

use super::abi::{BYTES, DETAIL, IN_PACKETS, Instruction, NO_PART, Operand, Program};
use super::fold::fold;
use super::frame::Frame;
use crate::report::Result;
use crate::schedule::Progress;
use std::ops::Range;

#[derive(Clone)]
pub struct Lane {
    program: Program,
    instructions: Range<u32>,
    instance: u64,
    instances: u64,
    /// Where `epoch` is kept between launches.
    counter: u64,
    epoch: i64,
    tile: u64,
    next: u32,
}

/// The part of each chunk that an instruction moves.
struct Piece {
    row: u32,
    offset: u64,
    bytes: usize,
}

impl Piece {
    /// Even an empty piece sends a pack of four.
    fn packets(&self) -> usize {
        4 * self.bytes.div_ceil(16).max(1)
    }
}

impl Lane {
    pub fn new(frame: &Frame, block: u32) -> Result<Self> {
        let program: Program = frame.view.load(frame.call.program, 0)?;
        let (lane, instance) = (u64::from(block % program.lanes), u64::from(block / program.lanes));
        let instructions = frame.view.load(program.starts, lane)?..frame.view.load(program.starts, lane + 1)?;
        let (instances, counter) = ((frame.blocks / program.lanes).into(), program.epochs + 8 * u64::from(block));
        let (epoch, next) = (frame.view.load(counter, 0)?, instructions.start);
        Ok(Self { program, instructions, instance, instances, counter, epoch, tile: instance, next })
    }

    pub fn advance(&mut self, frame: &Frame) -> Result<Progress> {
        if self.tile >= frame.call.tiles {
            frame.view.store(self.counter, self.epoch as u64)?;
            return Ok(Progress::Done);
        }
        if self.next == self.instructions.end {
            (self.next, self.tile, self.epoch) = (self.instructions.start, self.tile + self.instances, self.epoch + 1);
        } else if self.execute(frame, frame.view.load(self.program.instructions, self.next.into())?)? {
            self.next += 1;
        } else {
            return Ok(Progress::Stalled);
        }
        Ok(Progress::Moved)
    }

    /// Returns false, having written nothing, if a flag or a packet has not arrived.
    fn execute(&self, frame: &Frame, step: Instruction) -> Result<bool> {
        let mut indices = u64::from(step.first_operand)..;
        let mut take = |count: u16| -> Result<Vec<Operand>> {
            indices.by_ref().take(count.into()).map(|index| frame.view.load(self.program.operands, index)).collect()
        };
        let (waits, sources, targets) = (take(step.waits)?, take(step.sources)?, take(step.targets)?);
        let flag = |flag: Operand| flag.at + self.instance * u64::from(self.program.channels) * 8;
        let count = |flag: Operand| self.epoch * i64::from(flag.per_tile) + i64::from(flag.index);
        for wait in waits {
            if (frame.poll(flag(wait), wait.peer.into())? as i64) < count(wait) {
                return Ok(false);
            }
        }
        let piece = self.piece(frame, step)?;
        // One look at each sender spares a stalled block from reading all that the others have sent.
        for &source in sources.iter().filter(|source| source.index == IN_PACKETS) {
            if frame.poll(self.address(frame, source, &piece)?, source.peer.into())? >> 32 != self.packet_flag().into()
            {
                return Ok(false);
            }
        }
        let read = sources.iter().map(|&source| self.read(frame, source, &piece));
        let Some(mut inputs) = read.collect::<Result<Option<Vec<_>>>>()? else { return Ok(false) };
        if inputs.len() > 1 {
            inputs[0] = fold(frame.element, frame.call, step.completes != 0, &inputs)?;
        }
        targets.into_iter().try_for_each(|target| self.write(frame, target, &piece, &inputs[0]))?;
        take(step.signals)?.into_iter().try_for_each(|signal| frame.view.store(flag(signal), count(signal) as u64))?;
        Ok(true)
    }

    fn piece(&self, frame: &Frame, step: Instruction) -> Result<Piece> {
        let ((rows, tile), tile_bytes) = (frame.find_rows(self.program.parts, self.tile)?, frame.call.tile_bytes);
        if step.part == NO_PART {
            return Ok(Piece { row: rows, offset: 0, bytes: tile_bytes as usize });
        }
        let row = rows + step.part * frame.call.row_words;
        let chunk_bytes = frame.word(row + DETAIL)?;
        let start = u64::from(step.chunk) * chunk_bytes;
        let (end, offset) = ((start + chunk_bytes).min(frame.word(row + BYTES)?), start + tile * u64::from(tile_bytes));
        Ok(Piece { row, offset, bytes: end.saturating_sub(offset).min(tile_bytes.into()) as usize })
    }

    fn address(&self, frame: &Frame, place: Operand, piece: &Piece) -> Result<u64> {
        let call = frame.call;
        let address = match place.index {
            IN_PACKETS => place.at + (2 * self.instance + (self.epoch & 1) as u64) * self.program.packet_stride,
            ..0 => frame.word(piece.row + place.at as u32)? + piece.offset,
            chunk => {
                let scratch = frame.word(call.rows * call.row_words + place.at as u32)?;
                scratch + (chunk as u64 * self.instances + self.instance) * u64::from(call.tile_bytes)
            }
        };
        frame.touch(address);
        Ok(address)
    }

    fn packet_flag(&self) -> u32 {
        (self.epoch + 1) as u32
    }

    fn read(&self, frame: &Frame, place: Operand, piece: &Piece) -> Result<Option<Vec<u8>>> {
        let address = self.address(frame, place, piece)?;
        if place.index != IN_PACKETS {
            return frame.view.read(address, piece.bytes).map(Some);
        }
        let packets = frame.view.read(address, 8 * piece.packets())?;
        let (pairs, flag) = (packets.as_chunks::<4>().0.chunks(2), self.packet_flag().to_le_bytes());
        let words: Option<Vec<_>> = pairs.map(|pair| (pair[1] == flag).then_some(pair[0])).collect();
        Ok(words.map(|words| words.as_flattened()[..piece.bytes].to_vec()))
    }

    fn write(&self, frame: &Frame, place: Operand, piece: &Piece, data: &[u8]) -> Result {
        let address = self.address(frame, place, piece)?;
        if place.index != IN_PACKETS {
            return frame.view.write(address, data);
        }
        let mut padded = data.to_vec();
        padded.resize(4 * piece.packets(), 0);
        let flag = self.packet_flag().to_le_bytes();
        let packets: Vec<_> = padded.as_chunks::<4>().0.iter().flat_map(|&word| [word, flag]).collect();
        frame.view.write(address, packets.as_flattened())
    }
}
