//! What the call's jobs ask of each range of its tensors, and how much of that has been done.

use crate::job::{Job, Place, Region};
use ignis_error::{Result, bail};
use std::ops::Range;

/// A symbol for some bytes of one of the call's transfers.
#[derive(Clone, Copy, PartialEq)]
pub struct Value {
    transfer: usize,
    /// The source's column, or `None` for the fold of all sources in order.
    column: Option<usize>,
    offset: usize,
}

impl Value {
    pub fn plus(self, offset: usize) -> Self {
        Self { offset: self.offset + offset, ..self }
    }
}

/// One column of one transfer.
struct Column {
    place: Place,
    bytes: usize,
    transfer: usize,
    number: usize,
}

/// The index of a column, and the start and the end of some of its bytes.
type Use = (usize, usize, usize);

pub struct Tensors<'a> {
    /// The job of each transfer.
    jobs: Vec<&'a Job>,
    /// In the order of their places.
    columns: Vec<Column>,
    reads: Vec<Use>,
    writes: Vec<Use>,
}

fn order_of(place: &Place) -> (Region, usize) {
    (place.region, place.offset)
}

impl<'a> Tensors<'a> {
    pub fn new(all: &[&'a Job]) -> Self {
        let (mut jobs, mut columns) = (vec![], vec![]);
        for &job in all {
            for transfer in job.transfers().filter(|transfer| transfer.bytes > 0) {
                let column = |(number, &place)| Column { place, bytes: transfer.bytes, transfer: jobs.len(), number };
                columns.extend(transfer.places.iter().enumerate().map(column));
                jobs.push(job);
            }
        }
        columns.sort_unstable_by_key(|column| order_of(&column.place));
        Self { jobs, columns, reads: vec![], writes: vec![] }
    }

    fn find(&self, place: Place, bytes: usize) -> Result<Use> {
        let after = self.columns.partition_point(|column| order_of(&column.place) <= order_of(&place));
        if let Some(column) = self.columns[..after].last()
            && (column.place.region, column.place.rank) == (place.region, place.rank)
            && place.offset + bytes <= column.place.offset + column.bytes
        {
            let start = place.offset - column.place.offset;
            return Ok((after - 1, start, start + bytes));
        }
        bail!(Plan, "{bytes} bytes at {place} are not in the call")
    }

    pub fn read(&mut self, place: Place, bytes: usize) -> Result<Value> {
        let (index, start, end) = self.find(place, bytes)?;
        let column = &self.columns[index];
        if column.number >= self.jobs[column.transfer].shape.sources {
            bail!(Plan, "{place} is read, but is no input");
        }
        self.reads.push((index, start, end));
        Ok(Value { transfer: column.transfer, column: Some(column.number), offset: start })
    }

    /// What a step of that job makes of its sources. Anything but a copy, or the fold that the call asks for, is garbage.
    pub fn fold(&self, step: &Job, sources: &[Option<Value>]) -> Option<Value> {
        let first = sources[0]?;
        if sources.len() == 1 && step.reduction.is_none() {
            return Some(first);
        }
        let asked = self.jobs[first.transfer];
        let expected = (0..asked.shape.sources).map(|column| Some(Value { column: Some(column), ..first }));
        let is_right =
            (step.reduction, step.ranks) == (asked.reduction, asked.ranks) && expected.eq(sources.iter().copied());
        is_right.then_some(Value { column: None, ..first })
    }

    pub fn write(&mut self, place: Place, bytes: usize, value: Option<Value>) -> Result<()> {
        let (index, start, end) = self.find(place, bytes)?;
        let column = &self.columns[index];
        let asked = self.jobs[column.transfer];
        if !asked.shape.target_columns().contains(&column.number) {
            bail!(Plan, "{place} is written, but is no output");
        }
        let is_copy = asked.shape.sources == 1 && asked.reduction.is_none();
        if value != Some(Value { transfer: column.transfer, column: is_copy.then_some(0), offset: start }) {
            bail!(Plan, "{place} gets a wrong result");
        }
        self.writes.push((index, start, end));
        Ok(())
    }

    /// Fails if any byte has been read or written twice, or an output on those ranks is not whole.
    pub fn check_complete(mut self, ranks: Range<usize>) -> Result<()> {
        for (uses, verb) in [(&mut self.reads, "read"), (&mut self.writes, "written")] {
            uses.sort_unstable();
            if let Some(&[_, (index, start, _)]) =
                uses.windows(2).find(|two| two[0].0 == two[1].0 && two[0].2 > two[1].1)
            {
                bail!(Plan, "{} is {verb} twice", self.columns[index].place.plus(start));
            }
        }
        let mut written = vec![0; self.columns.len()];
        self.writes.iter().for_each(|&(index, start, end)| written[index] += end - start);
        for (column, written) in self.columns.iter().zip(written) {
            let is_target = self.jobs[column.transfer].shape.target_columns().contains(&column.number);
            if is_target && ranks.contains(&column.place.rank) && written < column.bytes {
                bail!(Plan, "The output at {} is not written in full", column.place);
            }
        }
        Ok(())
    }
}
