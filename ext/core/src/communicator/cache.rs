//! Prepared calls, by their shape: the kind, the options, and each tensor's size and dtype. A training step makes hundreds
//! of calls on different tensors, but of few shapes, and a call whose shape is known skips straight to running.
//!
//! A tensor's address is part of the key only if the prepared call holds it, as a peer's mapping and most GPU launches do. So
//! are all addresses of a call whose tensors overlap, since only the full checks can tell whether they may.

use super::Method;
use super::group::Grouped;
use super::request::{Kind, Request};
use crate::memory::{Device, Home, Span};
use ignis_plan::{DType, Op, Scale};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

/// The memory that the entries may keep, by a rough estimate. The oldest go first.
const BUDGET: usize = 32 << 20;
const ENTRY_BYTES: usize = 2 << 10;
const TENSOR_BYTES: usize = 256;
/// A launch, and the driver's graph of it.
const GPU_BYTES: usize = 16 << 10;
/// A plan that a user wrote keeps its compiled form, on a GPU too.
const CUSTOM_PLAN_BYTES: usize = 1 << 20;

#[derive(PartialEq, Hash)]
struct Options {
    kind: Kind<'static>,
    op: Op,
    scale: Option<Scale>,
    dtype: Option<DType>,
    algorithm: Option<Method>,
    makes_outputs: bool,
    labels: Option<Arc<[String]>>,
    grouped: Option<Arc<[Grouped]>>,
    inputs: usize,
    variant: u8,
}

#[derive(Clone, Copy, PartialEq, Hash)]
struct TensorKey {
    bytes: usize,
    dtype: Option<DType>,
    device: Device,
    is_pooled: bool,
    location: Option<(u64, Option<Home>)>,
}

struct Entry<T> {
    hash: u64,
    options: Options,
    tensors: Box<[TensorKey]>,
    bytes: usize,
    prepared: T,
}

/// Names an entry until the next [`CallCache::insert`].
#[derive(Clone, Copy)]
pub struct Slot(usize);

/// A call that the cache does not have.
pub struct Miss {
    hash: u64,
    options: Box<Options>,
}

pub struct CallCache<T> {
    entries: VecDeque<Entry<T>>,
    /// How many entries have been evicted, which is the slot of the oldest.
    evicted: usize,
    by_hash: FxHashMap<u64, Slot>,
    bytes: usize,
    /// The tensors of the last call that was found, and its entry. Comparing those is quicker than making a key.
    last_spans: Vec<Span>,
    last_slot: Option<Slot>,
    /// Room for the work of [`Self::find`], so that it allocates nothing.
    key: Vec<TensorKey>,
    ranges: Vec<(u64, u64)>,
}

impl<T> CallCache<T> {
    pub fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            evicted: 0,
            by_hash: FxHashMap::default(),
            bytes: 0,
            last_spans: vec![],
            last_slot: None,
            key: vec![],
            ranges: vec![],
        }
    }

    /// `kind` is the request's, which must not be an exchange. `variant` is whatever else decides how the call runs.
    /// `keeps_address` says whether the prepared call holds a tensor's address.
    #[inline]
    pub fn find(
        &mut self,
        kind: Kind<'static>,
        request: &Request,
        variant: u8,
        keeps_address: impl Fn(&Span) -> bool,
    ) -> Result<Slot, Miss> {
        let options = Options {
            kind,
            op: request.op,
            scale: request.scale,
            dtype: request.dtype,
            algorithm: request.algorithm.clone(),
            makes_outputs: request.makes_outputs,
            labels: request.labels.clone(),
            grouped: request.grouped.clone(),
            inputs: request.inputs.len(),
            variant,
        };
        if let Some(slot) = self.last_slot
            && self.entry(slot).options == options
            && self.last_spans.split_at(options.inputs) == (request.inputs, request.outputs)
        {
            return Ok(slot);
        }

        self.make_key(request, keeps_address);
        let hash = FxBuildHasher.hash_one((&options, &self.key));
        let is_same = |slot: &Slot| self.entry(*slot).options == options && *self.entry(*slot).tensors == *self.key;
        let Some(slot) = self.by_hash.get(&hash).copied().filter(is_same) else {
            return Err(Miss { hash, options: options.into() });
        };
        self.last_spans.clear();
        self.last_spans.extend(request.tensors());
        self.last_slot = Some(slot);
        Ok(slot)
    }

    fn make_key(&mut self, request: &Request, keeps_address: impl Fn(&Span) -> bool) {
        let keeps_all = request.tensors().all(&keeps_address) || self.any_overlap(request);
        self.key.clear();
        self.key.extend(request.tensors().map(|span| TensorKey {
            bytes: span.bytes(),
            dtype: span.dtype,
            device: span.device(),
            is_pooled: span.home.is_some(),
            location: (keeps_all || keeps_address(span)).then_some((span.address(), span.home)),
        }));
    }

    fn any_overlap(&mut self, request: &Request) -> bool {
        let spans = request.tensors().filter(|span| span.bytes() > 0);
        self.ranges.clear();
        self.ranges.extend(spans.map(|span| (span.address(), span.address() + span.bytes() as u64)));
        self.ranges.sort_unstable();
        self.ranges.windows(2).any(|pair| pair[1].0 < pair[0].1)
    }

    /// Adds the call that the last [`Self::find`] has missed.
    pub fn insert(&mut self, Miss { hash, options }: Miss, prepared: T) -> Slot {
        let mut bytes = ENTRY_BYTES + TENSOR_BYTES * self.key.len();
        if self.key.iter().any(|tensor| tensor.device != Device::Host) {
            bytes += GPU_BYTES;
        }
        if let Some(Method::Custom(_)) = options.algorithm {
            bytes += CUSTOM_PLAN_BYTES;
        }
        while self.bytes + bytes > BUDGET
            && let Some(oldest) = self.entries.pop_front()
        {
            if self.by_hash.get(&oldest.hash).is_some_and(|slot| slot.0 == self.evicted) {
                self.by_hash.remove(&oldest.hash);
            }
            self.bytes -= oldest.bytes;
            self.evicted += 1;
        }

        let slot = Slot(self.evicted + self.entries.len());
        self.entries.push_back(Entry { hash, options: *options, tensors: self.key[..].into(), bytes, prepared });
        self.by_hash.insert(hash, slot);
        self.bytes += bytes;
        self.last_slot = None;
        slot
    }

    /// Counts an entry as at least this large, once more is known of what it keeps.
    pub fn charge(&mut self, slot: Slot, bytes: usize) {
        let entry = &mut self.entries[slot.0 - self.evicted];
        self.bytes += bytes.saturating_sub(entry.bytes);
        entry.bytes = entry.bytes.max(bytes);
    }

    fn entry(&self, slot: Slot) -> &Entry<T> {
        &self.entries[slot.0 - self.evicted]
    }

    pub fn get(&mut self, slot: Slot) -> &mut T {
        &mut self.entries[slot.0 - self.evicted].prepared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(address: u64, bytes: usize, device: Device) -> Span {
        // SAFETY: the cache only compares spans.
        unsafe { Span::new(address, bytes, device) }
    }

    /// Returns whether the call was known.
    fn call(cache: &mut CallCache<()>, inputs: &[Span]) -> bool {
        let keeps_address = |span: &Span| span.device() != Device::Host;
        let found = cache.find(Kind::AllReduce, &Request::new(Kind::AllReduce, inputs), 0, keeps_address);
        found.map_err(|miss| cache.insert(miss, ())).is_ok()
    }

    #[test]
    fn host_tensors_of_one_shape_share_an_entry_unless_they_overlap() {
        let mut cache = CallCache::new();
        let calls = [(0, 64, 64), (512, 128, 64), (0, 64, 32), (0, 60, 64), (8, 68, 64), (0, 60, 64), (64, 0, 64)];
        let known = calls
            .map(|(first, second, bytes)| call(&mut cache, &[first, second].map(|at| span(at, bytes, Device::Host))));
        assert_eq!(known, [false, true, false, false, false, true, true]);
    }

    #[test]
    fn holds_a_model_of_gpu_tensors_and_no_more_than_its_budget() {
        let mut cache = CallCache::new();
        let mut hits =
            |count: u64| (0..count).filter(|at| call(&mut cache, &[span(at << 9, 64, Device::Gpu(0))])).count();
        assert_eq!([hits(1500), hits(1500), hits(5000), hits(1500)], [0, 1500, 1500, 0]);
        assert!(cache.bytes <= BUDGET && cache.by_hash.len() == cache.entries.len());
    }
}
