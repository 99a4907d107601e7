//! The last few calls, as they were prepared. A training loop makes the same ones again and again, and
//! checking a call depends on nothing but its request, so an equal request can skip straight to running.

use super::Method;
use super::request::{Kind, Request};
use crate::memory::Span;
use ignis_plan::{DType, Op, Scale};
use std::collections::VecDeque;
use std::sync::Arc;

const KEPT: usize = 8;

/// The last is the `variant`: whatever else decides how a call runs, such as whether peers can reach its tensors.
type Options = (Kind<'static>, Op, Option<Scale>, Option<DType>, Option<Method>, bool, bool);

struct Entry<T> {
    options: Option<Options>,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
    labels: Option<Arc<[String]>>,
    prepared: T,
}

pub struct Recent<T>(VecDeque<Entry<T>>);

/// `None` for an exchange, whose meaning depends on what is pending.
fn options(request: &Request, variant: bool) -> Option<Options> {
    Some((
        request.kind.owned()?,
        request.op,
        request.scale,
        request.dtype,
        request.algorithm.clone(),
        request.makes_outputs,
        variant,
    ))
}

impl<T> Recent<T> {
    pub fn new() -> Self {
        Self(VecDeque::with_capacity(KEPT))
    }

    pub fn find(&self, request: &Request, variant: bool) -> Option<usize> {
        let options = Some(options(request, variant)?);
        self.0.iter().position(|entry| {
            entry.options == options
                && entry.inputs == request.inputs
                && entry.outputs == request.outputs
                && entry.labels == request.labels
        })
    }

    /// Pushes out the oldest call. Returns the new one's index.
    pub fn add(&mut self, request: &Request, variant: bool, prepared: T) -> usize {
        self.0.truncate(KEPT - 1);
        self.0.push_front(Entry {
            options: options(request, variant),
            inputs: request.inputs.to_vec(),
            outputs: request.outputs.to_vec(),
            labels: request.labels.clone(),
            prepared,
        });
        0
    }

    pub fn get(&mut self, index: usize) -> &mut T {
        &mut self.0[index].prepared
    }
}
