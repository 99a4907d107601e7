//! Fuses the steps of one rank, so that a value is not stored only to be loaded again. No data takes another link, and no
//! bit of a result changes.

use crate::custom::MOST_RANKS;
use crate::custom::proof::flow::{Cell, Cells, Flow};
use rustc_hash::FxHashMap;

struct Fusion {
    flow: Flow,
    /// For each cell, its readers, and the last transfer that may still touch it.
    readers: Vec<usize>,
    last_use: Vec<usize>,
    /// For a cell and a rank, a transfer there that has the cell's value in hand.
    in_hand: FxHashMap<(usize, usize), usize>,
}

/// With `folds`, a fold of a fold becomes one, which skips a rounding of narrow floats. A transfer that is gone has no
/// targets. No one needs to write a cell that `is_input` anyway.
pub fn fuse(flow: &Flow, folds: bool, is_input: impl Fn(&Cell) -> bool) -> Flow {
    let last_use = flow.cells.iter().map(|cell| cell.writer.unwrap_or(0)).collect();
    let mut fusion =
        Fusion { flow: flow.clone(), readers: vec![0; flow.cells.len()], last_use, in_hand: FxHashMap::default() };
    for (index, transfer) in flow.transfers.iter().enumerate() {
        for &cell in &transfer.sources {
            (fusion.readers[cell], fusion.last_use[cell]) = (fusion.readers[cell] + 1, index);
        }
    }
    for index in 0..flow.transfers.len() {
        fusion.absorb_suppliers(index, folds);
        fusion.join_holder(index);
    }
    (0..flow.transfers.len()).rev().for_each(|index| fusion.drop_unread(index, &is_input));
    fusion.flow
}

impl Fusion {
    /// Has a transfer read what its suppliers read, where it is their only customer.
    fn absorb_suppliers(&mut self, index: usize, folds: bool) {
        for position in (0..self.flow.transfers[index].sources.len()).rev() {
            let Flow { cells, transfers } = &self.flow;
            let (own, cell) = (&transfers[index], transfers[index].sources[position]);
            let Some(writer) = cells[cell].writer.filter(|_| self.readers[cell] == 1 && !cells[cell].is_result) else {
                continue;
            };
            let (supplier, after) = (&transfers[writer], cells[cell].next);
            // A fold goes from left to right, and only its first two operands commute.
            let is_fold = supplier.sources.len() > 1;
            let fits = !is_fold || (folds && position < 2 && own.sources.len() > 1);
            let lasts = |&source: &usize| {
                let next = if cells[source].next == Some(cell) { after } else { cells[source].next };
                next.is_none_or(|next| cells[next].writer >= Some(index))
            };
            if !(supplier.rank == own.rank && supplier.targets.len() == 1 && fits && supplier.sources.iter().all(lasts))
            {
                continue;
            }
            let sources = std::mem::take(&mut self.flow.transfers[writer].sources);
            sources.iter().for_each(|&source| self.last_use[source] = self.last_use[source].max(index));
            self.flow.transfers[writer].targets.clear();
            self.unlink(cell);
            let own = &mut self.flow.transfers[index].sources;
            own.remove(position);
            own.insert_from_slice(if is_fold { 0 } else { position }, &sources);
            if is_fold {
                return;
            }
        }
    }

    fn unlink(&mut self, cell: usize) {
        let cells = &mut self.flow.cells;
        let (previous, next) = (cells[cell].previous, cells[cell].next);
        previous.into_iter().for_each(|previous| cells[previous].next = next);
        next.into_iter().for_each(|next| cells[next].previous = previous);
    }

    /// Hands a copy's targets to an earlier transfer that has the same value, if they are free by then.
    fn join_holder(&mut self, index: usize) {
        let Flow { cells, transfers } = &mut self.flow;
        let (rank, targets) = (transfers[index].rank, transfers[index].targets.clone());
        let copied = if let [source] = transfers[index].sources[..] { Some(source) } else { None };
        let has_room = |&holder: &usize| {
            let is_free = |&target: &usize| {
                cells[target]
                    .previous
                    .is_none_or(|old| self.last_use[old] <= holder && cells[old].writer != Some(holder))
            };
            (1..=MOST_RANKS - targets.len()).contains(&transfers[holder].targets.len()) && targets.iter().all(is_free)
        };
        let holder = copied.and_then(|source| self.in_hand.get(&(source, rank)).copied()).filter(has_room);
        if let (Some(holder), Some(source)) = (holder, copied) {
            self.readers[source] -= 1;
            (transfers[index].sources, transfers[index].targets) = (Cells::new(), Cells::new());
            transfers[holder].targets.extend_from_slice(&targets);
            targets.iter().for_each(|&target| cells[target].writer = Some(holder));
        }
        self.in_hand.extend(targets.into_iter().chain(copied).map(|cell| ((cell, rank), holder.unwrap_or(index))));
    }

    fn drop_unread(&mut self, index: usize, is_input: impl Fn(&Cell) -> bool) {
        let Flow { cells, transfers } = &mut self.flow;
        transfers[index]
            .targets
            .retain(|cell| (self.readers[*cell] > 0 || cells[*cell].is_result) && !is_input(&cells[*cell]));
        if transfers[index].targets.is_empty() {
            transfers[index].sources.drain(..).for_each(|cell| self.readers[cell] -= 1);
        }
    }
}
