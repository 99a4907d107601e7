//! A call as it waits in the queue.

use crate::communicator::request::{Kind, Pairs, Request};
use crate::control::Claim;
use crate::memory::Span;
use ignis_sys::caller::KeepAlive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub enum Task {
    Call(Box<Stored>),
    /// With its timeout.
    Barrier(Duration),
    /// A rank's claim, which the calls before it must not carry.
    Claim(Claim),
    /// Tells the others of a call that was refused: of a collective, or else of one with these pairs.
    Refusal(String, Option<Pairs>),
}

impl Task {
    pub fn request(&self) -> Option<Request<'_>> {
        if let Self::Call(call) = self { Some(call.request()) } else { None }
    }

    /// The buffers of a call that does nothing but receive.
    pub fn receive_buffers(&self) -> Option<&[Span]> {
        self.request().filter(|request| request.receives() && request.inputs.is_empty()).map(|request| request.outputs)
    }

    pub fn receives(&self) -> bool {
        match self {
            Self::Call(call) => call.request().receives(),
            Self::Barrier(_) | Self::Claim(..) | Self::Refusal(_, None) => false,
            Self::Refusal(_, Some([_, recvs])) => !recvs.is_empty(),
        }
    }

    /// Whether it is a `send` or a `recv`, for which no other process makes a call at the same time.
    pub fn is_one_way(&self) -> bool {
        self.request().is_some_and(|request| {
            !request.kind.is_collective() && (request.inputs.is_empty() || request.outputs.is_empty())
        })
    }

    /// Whether the program has made it as a call, and so expects an outcome.
    pub fn is_call(&self) -> bool {
        matches!(self, Self::Call(_) | Self::Barrier(_))
    }

    /// Its inputs and its outputs.
    pub fn tensors(&self) -> [&[Span]; 2] {
        self.request().map_or([&[], &[]], |request| [request.inputs, request.outputs])
    }
}

/// A request that owns its lists. A group's is never queued.
pub struct Stored {
    request: Request<'static>,
    pairs: Option<Pairs>,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
    pub tensors: Arc<Mutex<KeepAlive>>,
}

impl Stored {
    pub fn new(request: Request, tensors: KeepAlive) -> Self {
        let pairs = if let Kind::Exchange { sends, recvs } = request.kind {
            Some([sends.to_vec(), recvs.to_vec()])
        } else {
            None
        };
        let Request { makes_outputs, labels, op, scale, dtype, algorithm, order, .. } = request;
        let kind = request.kind.owned().unwrap_or(Kind::AllToAll);
        let bare = Request { makes_outputs, labels, op, scale, dtype, algorithm, order, ..Request::new(kind, &[]) };
        Self {
            request: bare,
            pairs,
            inputs: request.inputs.to_vec(),
            outputs: request.outputs.to_vec(),
            tensors: Arc::new(tensors.into()),
        }
    }

    pub fn request(&self) -> Request<'_> {
        let kind = self.pairs.as_ref().map_or(self.request.kind, |[sends, recvs]| Kind::Exchange { sends, recvs });
        Request { kind, inputs: &self.inputs, outputs: &self.outputs, ..self.request.clone() }
    }
}
