//! The memory of many tensors, which can be asked quickly whether another overlaps it.

use crate::memory::Span;
use iset::IntervalMap;
use std::ops::Range;

/// Ranges of addresses, each with how often it has been added.
#[derive(Default)]
pub struct Ranges(IntervalMap<u64, usize>);

fn ranges_of<'a>(spans: impl IntoIterator<Item = &'a Span>) -> impl Iterator<Item = Range<u64>> {
    spans.into_iter().filter(|span| span.bytes() > 0).map(|span| span.address()..span.address() + span.bytes() as u64)
}

impl Ranges {
    pub fn add<'a>(&mut self, spans: impl IntoIterator<Item = &'a Span>) {
        ranges_of(spans).for_each(|range| *self.0.entry(range).or_insert(0) += 1);
    }

    pub fn remove(&mut self, spans: &[Span]) {
        for range in ranges_of(spans) {
            match self.0.get_mut(range.clone()) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.0.remove(range),
            }
        }
    }

    pub fn overlap<'a>(&self, spans: impl IntoIterator<Item = &'a Span>) -> bool {
        ranges_of(spans).any(|range| self.0.has_overlap(range))
    }
}
