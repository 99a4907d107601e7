//! Sets of a group's processes. They have a fixed size, so that a wait can pass them around without allocating.

use ignis_plan::MAX_RANKS;
use serde::{Deserialize, Serialize};
use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, Not};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

const WORDS: usize = MAX_RANKS.div_ceil(64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<u64>", from = "Vec<u64>")]
pub struct Set([u64; WORDS]);

impl Set {
    pub const NONE: Self = Self([0; WORDS]);
    pub const ALL: Self = Self([u64::MAX; WORDS]);

    pub fn of(process: usize) -> Self {
        Self::from_iter([process])
    }

    pub fn insert(&mut self, process: usize) {
        self.0[process / 64] |= 1 << (process % 64);
    }

    pub fn has(&self, process: usize) -> bool {
        self.0.get(process / 64).is_some_and(|word| word >> (process % 64) & 1 == 1)
    }

    pub fn any(&self) -> bool {
        self.0.iter().fold(0, |all, word| all | word) != 0
    }

    pub fn is_empty(&self) -> bool {
        !self.any()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn first(self) -> Option<usize> {
        self.iter().next()
    }

    /// In ascending order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        let (Self(mut words), mut index) = (self, 0);
        std::iter::from_fn(move || {
            index += words[index..].iter().position(|&word| word != 0)?;
            let bit = words[index].trailing_zeros() as usize;
            words[index] &= words[index] - 1;
            Some(64 * index + bit)
        })
    }

    /// The first 64 processes, a bit each, as kernels take them.
    pub fn first_word(&self) -> u64 {
        self.0[0]
    }
}

impl FromIterator<usize> for Set {
    fn from_iter<Processes: IntoIterator<Item = usize>>(processes: Processes) -> Self {
        let mut set = Self::NONE;
        processes.into_iter().for_each(|process| set.insert(process));
        set
    }
}

/// A set travels without its last words if those are empty, so that a small group's is short.
impl From<Set> for Vec<u64> {
    fn from(Set(words): Set) -> Self {
        words[..words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1)].into()
    }
}

impl From<Vec<u64>> for Set {
    fn from(words: Vec<u64>) -> Self {
        Self(std::array::from_fn(|index| words.get(index).copied().unwrap_or(0)))
    }
}

impl BitAnd for Set {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
    }
}

impl BitOr for Set {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

impl Not for Set {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(Not::not))
    }
}

impl BitAndAssign for Set {
    fn bitand_assign(&mut self, other: Self) {
        *self = *self & other;
    }
}

impl BitOrAssign for Set {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// A set that threads or processes share. Only each word of it is atomic, so a reader may see a mix of two stores.
#[derive(Default)]
#[repr(transparent)]
pub struct SharedSet([AtomicU64; WORDS]);

impl SharedSet {
    pub fn load(&self) -> Set {
        Set(self.0.each_ref().map(|word| word.load(Acquire)))
    }

    pub fn store(&self, set: Set) {
        self.0.iter().zip(set.0).for_each(|(word, bits)| word.store(bits, Release));
    }

    pub fn insert(&self, process: usize) {
        self.0[process / 64].fetch_or(1 << (process % 64), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::btree_set;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn agrees_with_a_tree_set(one in btree_set(0..MAX_RANKS, 0..300), other in btree_set(0..MAX_RANKS, 0..300)) {
            let [a, b] = [&one, &other].map(|set| Set::from_iter(set.iter().copied()));
            prop_assert!((a & b).iter().eq(one.intersection(&other).copied()));
            prop_assert!((a | b).iter().eq(one.union(&other).copied()));
            prop_assert!((a & !b).iter().eq(one.difference(&other).copied()));
            prop_assert!((0..=MAX_RANKS).all(|process| a.has(process) == one.contains(&process)));
            prop_assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&a).unwrap()), Ok(a));
            prop_assert_eq!((a.len(), a.is_empty(), a.first()), (one.len(), one.is_empty(), one.first().copied()));
        }
    }
}
