//! The memory of other libraries' tensors that calls are using. Nothing can lock it, so adapters ask here before
//! they let a library free it.

use ignis_core::Span;
use ignis_core::process::{PerProcess, lock};
use std::sync::{Arc, Mutex, Weak};

type Spans = Mutex<Vec<Span>>;

static LOANS: PerProcess<Mutex<Vec<Weak<Spans>>>> = PerProcess::new();

/// Those of one call.
#[derive(Default)]
pub struct Loans(Option<Arc<Spans>>);

impl Loans {
    pub fn add(&mut self, span: Span) {
        let spans = self.0.get_or_insert_with(|| {
            let (spans, mut all) = (Arc::default(), lock(LOANS.get()));
            all.retain(|other| other.strong_count() > 0);
            all.push(Arc::downgrade(&spans));
            spans
        });
        lock(spans).push(span);
    }
}

pub fn is_on_loan(address: u64, bytes: usize) -> bool {
    // SAFETY: the span is only compared.
    let asked = unsafe { Span::new(address, bytes, ignis_core::Device::Host) };
    lock(LOANS.get())
        .iter()
        .filter_map(Weak::upgrade)
        .any(|spans| lock(&spans).iter().any(|span| span.overlaps(&asked)))
}
