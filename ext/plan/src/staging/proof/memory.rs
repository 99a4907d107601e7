//! What each range of staging memory holds, and who has last used it.

use super::tensors::Value;
use crate::job::{Memory, Place, Region};
use ignis_error::{Result, bail};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound::{Excluded, Unbounded};

#[derive(Clone, Copy, PartialEq)]
pub enum Actor {
    Process(usize),
    /// Ordered with nothing else in its epoch.
    Several,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub pipeline: usize,
    pub epoch: usize,
    pub actor: Actor,
    /// Its number in the actor's epoch. The transfers of one step may run at the same time.
    pub step: usize,
    /// Its number in the whole run.
    pub transfer: usize,
}

impl Access {
    fn precedes(self, later: Self) -> bool {
        let in_one_process = self.actor == later.actor && self.actor != Actor::Several;
        self.pipeline == later.pipeline && (self.epoch < later.epoch || (in_one_process && self.step < later.step))
    }
}

impl fmt::Display for Access {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.actor {
            Actor::Process(process) => write!(out, "process {process}")?,
            Actor::Several => write!(out, "work of several processes")?,
        }
        write!(out, " in epoch {} of pipeline {}", self.epoch, self.pipeline)
    }
}

/// A range of bytes that have been used alike.
#[derive(Clone, Copy, Default)]
struct Cell {
    /// Of its first byte. `None` is garbage, as in the padding between fused tensors.
    value: Option<Value>,
    written: Option<Access>,
    /// Stands for all reads since.
    read: Option<Access>,
}

pub struct StagingMemory<'a> {
    /// For each rank and memory, the cells by their starts. Each lasts until the next.
    cells: Vec<[BTreeMap<usize, Cell>; 2]>,
    capacity: &'a [[usize; 2]],
}

impl<'a> StagingMemory<'a> {
    pub fn new(capacity: &'a [[usize; 2]]) -> Self {
        Self { cells: vec![Default::default(); capacity.len()], capacity }
    }

    /// How many bytes from there on hold one value. A tensor sets no limit.
    pub fn run_at(&self, place: Place) -> usize {
        let Region::Staging(memory) = place.region else { return usize::MAX };
        let next = self.cells[place.rank][memory as usize].range((Excluded(place.offset), Unbounded)).next();
        next.map_or(usize::MAX, |(start, _)| start - place.offset)
    }

    /// `bytes` must be within [`Self::run_at`].
    pub fn read(&mut self, place: Place, memory: Memory, bytes: usize, access: Access) -> Result<Option<Value>> {
        let cell = self.cut(place, memory, bytes)?.entry(place.offset).or_default();
        if let Some(written) = cell.written.filter(|written| !written.precedes(access)) {
            bail!(Plan, "A race on {place}: {written} writes it, and {access} reads it");
        }
        cell.read = Some(match cell.read {
            Some(read) if read.pipeline != access.pipeline => bail!(Plan, "Two pipelines share {place}"),
            Some(read) if !read.precedes(access) => Access { actor: Actor::Several, transfer: 0, ..access },
            _ => access,
        });
        Ok(cell.value)
    }

    /// `is_in_place` says that the same transfer has just read those very bytes.
    pub fn write(
        &mut self,
        place: Place,
        memory: Memory,
        bytes: usize,
        access: Access,
        value: Option<Value>,
        is_in_place: bool,
    ) -> Result<()> {
        let cells = self.cut(place, memory, bytes)?;
        while let Some((&start, cell)) = cells.range(place.offset..place.offset + bytes).next() {
            let read = cell.read.filter(|read| !(is_in_place && read.transfer == access.transfer));
            if let Some(other) = cell.written.into_iter().chain(read).find(|other| !other.precedes(access)) {
                bail!(Plan, "A race on {place}: {access} writes it, and {other} uses it");
            }
            cells.remove(&start);
        }
        cells.insert(place.offset, Cell { value, written: Some(access), read: None });
        Ok(())
    }

    /// The cells of a place's memory, with one starting at each end of the range.
    fn cut(&mut self, place: Place, memory: Memory, bytes: usize) -> Result<&mut BTreeMap<usize, Cell>> {
        if place.offset + bytes > self.capacity[place.rank][memory as usize] {
            bail!(Plan, "{bytes} bytes at {place} are out of range");
        }
        let cells = &mut self.cells[place.rank][memory as usize];
        for at in [place.offset, place.offset + bytes] {
            let rest = match cells.range(..=at).next_back() {
                Some((&start, _)) if start == at => continue,
                Some((start, cell)) => Cell { value: cell.value.map(|value| value.plus(at - start)), ..*cell },
                None => Cell::default(),
            };
            cells.insert(at, rest);
        }
        Ok(cells)
    }
}
