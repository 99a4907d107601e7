//! A group: calls that are made together. Its collectives become one request, which takes one agreement and runs as one
//! program. Its sends and receives become one exchange.

use super::jobs;
use super::ranges::Ranges;
use super::request::{Kind, Pair, Pairs, Ranks, Request};
use crate::control::segment::RING_ENTRIES;
use crate::exec::gpu::Order;
use crate::memory::Span;
use ignis_error::{Error, Result, bail};
use ignis_plan::{Op, Scale};
use std::sync::Arc;

/// The most sends between processes, and the most receives. The rest of a ring is for messages whose receipt is still to come.
const MOST_MESSAGES: usize = RING_ENTRIES / 2;

/// One collective of a group. Its tensors follow those of the one before, among the inputs and among the outputs.
#[derive(Clone, Copy, PartialEq, Hash)]
pub struct Grouped {
    pub kind: Kind<'static>,
    pub op: Op,
    pub scale: Option<Scale>,
    pub inputs: usize,
    pub outputs: usize,
}

/// The tensors of several calls, with the dtype that each call gives to plain bytes.
#[derive(Default)]
struct Spans {
    inputs: Vec<Span>,
    outputs: Vec<Span>,
}

impl Spans {
    fn add(&mut self, call: &Request) {
        for (all, spans) in [(&mut self.inputs, call.inputs), (&mut self.outputs, call.outputs)] {
            all.extend(spans.iter().map(|span| span.with_dtype(span.dtype.or(call.plain_dtype()))));
        }
    }

    fn request<'a>(&'a self, kind: Kind<'a>, order: &Order) -> Request<'a> {
        Request { outputs: &self.outputs, order: order.clone(), ..Request::new(kind, &self.inputs) }
    }
}

pub struct CallGroup {
    grouped: Arc<[Grouped]>,
    of_collectives: Spans,
    sends: Vec<Pair>,
    recvs: Vec<Pair>,
    of_messages: Spans,
    /// One a send, if any has one.
    labels: Option<Arc<[String]>>,
    order: Order,
}

impl CallGroup {
    /// Checks all that one process can tell of the calls.
    pub fn new(calls: &[Request], order: Order, ranks: &Ranks) -> Result<Self> {
        let mut grouped = vec![];
        let mut of_collectives = Spans::default();
        let mut of_messages = Spans::default();
        let [mut sends, mut recvs] = Pairs::default();
        let mut labels = vec![];
        let mut accesses = Accesses::default();
        for (index, call) in calls.iter().enumerate() {
            jobs::check_own(call, ranks).and_then(|()| accesses.add(call, ranks)).map_err(|error| match error {
                Error::Argument(fault) => {
                    Error::Argument(format!("Call {} of the group, {}: {fault}", index + 1, call.kind.name()))
                }
                other => other,
            })?;
            if let Some(kind) = call.kind.owned().filter(|kind| kind.is_collective()) {
                let (inputs, outputs) = (call.inputs.len(), call.outputs.len());
                grouped.push(Grouped { kind, op: call.op, scale: call.scale, inputs, outputs });
                of_collectives.add(call);
            } else {
                sends.extend(call.pairs().0);
                recvs.extend(call.pairs().1);
                labels.extend((0..call.pairs().0.len()).map(|input| call.label(input)));
                of_messages.add(call);
            }
        }
        if !ranks.are_all() && sends.len().max(recvs.len()) > MOST_MESSAGES {
            bail!(Argument, "Between processes, a group takes up to {MOST_MESSAGES} sends and as many receives");
        }
        let labels = labels.iter().any(|label| !label.is_empty()).then(|| labels.into());
        Ok(Self { grouped: grouped.into(), of_collectives, sends, recvs, of_messages, labels, order })
    }

    pub fn collectives(&self) -> Option<Request<'_>> {
        let request = self.of_collectives.request(Kind::Group, &self.order);
        (!self.grouped.is_empty()).then(|| Request { grouped: Some(self.grouped.clone()), ..request })
    }

    pub fn exchange(&self) -> Option<Request<'_>> {
        let Self { sends, recvs, of_messages, labels, order, .. } = self;
        let request = of_messages.request(Kind::Exchange { sends, recvs }, order);
        (sends.len() + recvs.len() > 0).then_some(Request { is_of_group: true, labels: labels.clone(), ..request })
    }
}

/// The memory of a group's calls so far.
#[derive(Default)]
struct Accesses {
    used: Ranges,
    written: Ranges,
}

impl Accesses {
    fn add(&mut self, call: &Request, ranks: &Ranks) -> Result<()> {
        if self.used.overlap(call.written(ranks.first)) || self.written.overlap(call.tensors()) {
            bail!(
                Argument,
                "It shares memory with an earlier call, and one of the two writes there. A group's calls run side by side, so \
                 make the later one after the group."
            );
        }
        self.used.add(call.tensors());
        self.written.add(call.written(ranks.first));
        Ok(())
    }
}
