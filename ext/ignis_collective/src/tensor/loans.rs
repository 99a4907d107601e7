//! The memory of other libraries' tensors that calls are using. Nothing can lock it, so adapters ask here before
//! they let a library free it.

use ignis_core::memory::Span;
use ignis_sys::os::process::{PerProcess, lock};
use rustc_hash::FxHashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

/// The spans of each call.
static LOANS: PerProcess<Mutex<FxHashMap<u64, Vec<Span>>>> = PerProcess::new();

/// One call's key there, once it has a loan.
#[derive(Default)]
pub struct Loans(Option<u64>);

impl Loans {
    pub fn add(&mut self, span: Span) {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let key = *self.0.get_or_insert_with(|| KEYS.fetch_add(1, Ordering::Relaxed));
        lock(LOANS.get()).entry(key).or_default().push(span);
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        if let Some(key) = self.0 {
            lock(LOANS.get()).remove(&key);
        }
    }
}

pub fn is_on_loan(address: u64, bytes: usize) -> bool {
    // SAFETY: the span is only compared.
    let asked = unsafe { Span::new(address, bytes, ignis_core::memory::Device::Host) };
    lock(LOANS.get()).values().flatten().any(|span| span.overlaps(&asked))
}
