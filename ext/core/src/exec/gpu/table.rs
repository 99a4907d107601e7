//! The table that tells a launch where the tensors are: a row a transfer, and a guide from tiles to rows.

use super::abi::{INLINE_WORDS, PLACES};
use ignis_plan::Shape;
use smallvec::SmallVec;

/// The column that holds a row's first tile.
const FIRST_TILE: usize = 1;

pub struct Table {
    pub shape: Shape,
    pub rows: usize,
    pub tiles: usize,
    pub tile_bytes: usize,
    /// The word at which the guide starts, and how far a tile's number is shifted to index it.
    pub guide: (usize, u32),
    pub words: SmallVec<[u64; INLINE_WORDS]>,
}

impl Table {
    pub fn new(shape: Shape, tile_bytes: usize) -> Self {
        Self { shape, rows: 0, tiles: 0, tile_bytes, guide: (0, 0), words: SmallVec::new() }
    }

    pub fn row_words(&self) -> usize {
        PLACES + self.shape.width()
    }

    pub fn push(
        &mut self,
        bytes: usize,
        tiles: std::ops::Range<usize>,
        detail: usize,
        addresses: impl Iterator<Item = u64>,
    ) {
        self.words.extend([bytes as u64, tiles.start as u64, detail as u64]);
        self.words.extend(addresses);
        (self.rows, self.tiles) = (self.rows + 1, tiles.end);
    }

    /// Appends the guide, for tiles that each cover `group` rows: for each run of tiles, the first and the
    /// last group that has any of them.
    pub fn add_guide(&mut self, group: usize) {
        let (groups, stride) = (self.rows / group, group * self.row_words());
        if groups < 2 {
            return;
        }
        let shift = self.tiles.div_ceil(4 * groups).next_power_of_two().ilog2();
        self.guide = (self.words.len(), shift);
        let mut last = 0;
        for start in (0..self.tiles).step_by(1 << shift) {
            let [low, high] = [start, start + (1 << shift) - 1].map(|tile| {
                while last + 1 < groups && self.words[(last + 1) * stride + FIRST_TILE] <= tile as u64 {
                    last += 1;
                }
                last as u64
            });
            self.words.push(low | high << 32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn the_guide_bounds_every_tile_s_row(lengths in prop::collection::vec(prop_oneof![0..3usize, 0..500usize], 2..40)) {
            let mut table = Table::new(Shape { sources: 1, targets: 1, first_target: 1 }, 16);
            lengths.iter().for_each(|length| table.push(0, table.tiles..table.tiles + length, 0, [0, 0].into_iter()));
            table.add_guide(1);
            let rows = lengths.iter().enumerate().flat_map(|(row, &length)| std::iter::repeat_n(row as u64, length));
            for (tile, row) in rows.enumerate() {
                let bounds = table.words[table.guide.0 + (tile >> table.guide.1)];
                prop_assert!((bounds & 0xffff_ffff..=bounds >> 32).contains(&row));
            }
        }
    }
}
