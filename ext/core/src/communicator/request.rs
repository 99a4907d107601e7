//! What a caller asks for.

use super::Method;
use super::group::Grouped;
use crate::exec::gpu::Order;
use crate::memory::{Device, Span};
use crate::observe::Call;
use ignis_error::Result;
use ignis_plan::{Collective, DType, Op, Placement, Reduction, Scale};
use std::sync::Arc;

/// This process's ranks among those of all.
#[derive(Clone)]
pub struct Ranks {
    /// One a local rank.
    pub devices: Vec<Device>,
    pub first: usize,
    pub size: usize,
    /// This process's number, and the number of all.
    pub process: usize,
    pub processes: usize,
}

impl Ranks {
    pub fn holds(&self, rank: usize) -> bool {
        (self.first..self.first + self.devices.len()).contains(&rank)
    }

    pub fn device_of(&self, rank: usize) -> Device {
        self.devices[rank - self.first]
    }

    pub fn are_all(&self) -> bool {
        self.devices.len() == self.size
    }
}

/// Two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Pair {
    pub from: usize,
    pub to: usize,
}

/// The pairs of ranks that a call sends between, and the pairs that it receives between.
pub type Pairs = [Vec<Pair>; 2];

/// Unless it says otherwise, a kind has one input a rank and no outputs. A process gives only those of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind<'a> {
    /// Any number of inputs a rank, rank by rank. Out of place, an output for each.
    AllReduce,
    /// Out of place, the root has an output. The other ranks receive in their inputs.
    Broadcast { root: usize },
    /// Out of place, the root has an output.
    Reduce { root: usize },
    /// An output a rank for the concatenation, or one for each receiver and sender.
    AllGather,
    /// An output a rank.
    ReduceScatter,
    /// Inputs by sender and receiver, and outputs by receiver and sender.
    AllToAll,
    /// An output a sender, all the root's.
    Gather { root: usize },
    /// An input a receiver, all the root's, and an output a rank.
    Scatter { root: usize },
    /// One input and one output.
    SendRecv(Pair),
    /// An input for each send, and an output for each receive.
    Exchange { sends: &'a [Pair], recvs: &'a [Pair] },
    /// The tensors of the request's `grouped` collectives.
    Group,
}

#[derive(Clone)]
pub struct Request<'a> {
    pub kind: Kind<'a>,
    pub inputs: &'a [Span],
    pub outputs: &'a [Span],
    /// Whether the call is to make its outputs, whose sizes the senders decide.
    pub makes_outputs: bool,
    /// What the caller wants to learn of each input wherever an output is made from it, or its message is probed.
    pub labels: Option<Arc<[String]>>,
    pub grouped: Option<Arc<[Grouped]>>,
    /// Whether an exchange stands for a group's messages. It is then mutual, even if it only receives.
    pub is_of_group: bool,
    pub op: Op,
    pub scale: Option<Scale>,
    pub dtype: Option<DType>,
    /// `None` for `:auto`.
    pub algorithm: Option<Method>,
    pub order: Order,
}

impl<'a> Request<'a> {
    /// With no outputs, and every option at its default.
    pub fn new(kind: Kind<'a>, inputs: &'a [Span]) -> Self {
        Self {
            kind,
            inputs,
            outputs: &[],
            makes_outputs: false,
            labels: None,
            grouped: None,
            is_of_group: false,
            op: Op::Sum,
            scale: None,
            dtype: None,
            algorithm: None,
            order: Order::default(),
        }
    }

    /// That of an input, or an empty one.
    pub fn label(&self, input: usize) -> String {
        self.labels.as_ref().and_then(|labels| labels.get(input)).cloned().unwrap_or_default()
    }

    /// The inputs, and then the outputs.
    pub fn tensors(&self) -> impl Iterator<Item = &'a Span> + Clone + use<'a> {
        self.inputs.iter().chain(self.outputs)
    }

    /// The collectives of a group, or else the request itself.
    pub fn calls(&self) -> Vec<Self> {
        let Some(grouped) = &self.grouped else { return vec![self.clone()] };
        let (mut inputs, mut outputs) = (self.inputs, self.outputs);
        let call = |call: &Grouped| Self {
            outputs: outputs.split_off(..call.outputs).unwrap_or_default(),
            op: call.op,
            scale: call.scale,
            ..Self::new(call.kind, inputs.split_off(..call.inputs).unwrap_or_default())
        };
        grouped.iter().map(call).collect()
    }

    pub fn placement(&self) -> Placement {
        if self.kind.collective().in_place() && !self.outputs.is_empty() {
            Placement::OutOfPlace
        } else {
            Placement::Usual
        }
    }

    /// The dtype that the call gives to plain bytes.
    pub fn plain_dtype(&self) -> Option<DType> {
        self.dtype.or(self.kind.collective().folds().then_some(DType::Float32))
    }

    pub fn reduction(&self, dtype: DType) -> Result<Reduction> {
        Reduction::new(dtype, self.op, self.scale)
    }

    /// The algorithm that was asked for, in the form that this collective has of it.
    pub fn method(&self) -> Option<Method> {
        match self.algorithm.as_ref()? {
            Method::BuiltIn(algorithm) => Some(Method::BuiltIn(algorithm.for_collective(self.kind.collective()))),
            other => Some(other.clone()),
        }
    }

    #[inline]
    pub fn may_be_direct(&self) -> bool {
        self.method().is_none_or(|method| method == Method::DIRECT || method == Method::Multicast)
    }

    pub fn check_method(&self, ranks: usize) -> Result<()> {
        self.algorithm.iter().try_for_each(|method| method.check_fits(self.kind, ranks))
    }

    pub fn receives(&self) -> bool {
        !self.kind.is_collective() && !self.outputs.is_empty()
    }

    /// The pairs that this process sends and receives for.
    pub fn pairs(&self) -> (&[Pair], &[Pair]) {
        match &self.kind {
            Kind::Exchange { sends, recvs } => (sends, recvs),
            Kind::SendRecv(pair) => (
                &std::slice::from_ref(pair)[..self.inputs.len().min(1)],
                &std::slice::from_ref(pair)[..self.outputs.len().min(1)],
            ),
            _ => (&[], &[]),
        }
    }

    /// Whether the senders make the same call. If it fails here, their messages must not be left for the next one.
    pub fn is_mutual(&self) -> bool {
        self.is_of_group || !matches!(self.kind, Kind::Exchange { sends: [], .. })
    }

    /// Whether its other ends are expected to be in their calls too. A lone send or receive may be met at any time.
    pub fn is_rendezvous(&self) -> bool {
        self.is_of_group || !matches!(self.kind, Kind::Exchange { sends: [], .. } | Kind::Exchange { recvs: [], .. })
    }

    /// If the call is refused: the messages whose receivers must be told, and those to drop. `None` for a collective.
    pub fn refused_pairs(&self) -> Option<Pairs> {
        let (sends, recvs) = self.pairs();
        (!self.kind.is_collective()).then(|| [sends.to_vec(), if self.is_mutual() { recvs.to_vec() } else { vec![] }])
    }

    /// The tensors that the call writes. `first` is this process's first rank.
    pub fn written(&self, first: usize) -> impl Iterator<Item = &Span> {
        let own = self.grouped.is_none().then_some((self.kind, self.inputs.len(), self.outputs.len()));
        let grouped =
            self.grouped.iter().flat_map(|calls| calls.iter()).map(|call| (call.kind, call.inputs, call.outputs));
        let are_written = own.into_iter().chain(grouped).flat_map(move |(kind, inputs, outputs)| {
            (first..first + inputs).map(move |rank| kind.writes_input(rank, outputs > 0))
        });
        self.inputs
            .iter()
            .zip(are_written)
            .filter_map(|(input, is_written)| is_written.then_some(input))
            .chain(self.outputs)
    }
}

impl Kind<'_> {
    pub fn name(self) -> &'static str {
        self.call().name()
    }

    pub fn call(self) -> Call {
        match self {
            Self::AllReduce => Call::AllReduce,
            Self::Broadcast { .. } => Call::Broadcast,
            Self::Reduce { .. } => Call::Reduce,
            Self::AllGather => Call::AllGather,
            Self::ReduceScatter => Call::ReduceScatter,
            Self::AllToAll => Call::AllToAll,
            Self::Gather { .. } => Call::Gather,
            Self::Scatter { .. } => Call::Scatter,
            Self::SendRecv(_) => Call::SendRecv,
            Self::Exchange { recvs: [], .. } => Call::Send,
            Self::Exchange { sends: [], .. } => Call::Recv,
            Self::Exchange { .. } => Call::Exchange,
            Self::Group => Call::Group,
        }
    }

    pub fn collective(self) -> Collective {
        match self {
            Self::AllReduce => Collective::AllReduce,
            Self::Broadcast { root } => Collective::Broadcast { root },
            Self::Reduce { root } => Collective::Reduce { root },
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            _ => Collective::AllToAll,
        }
    }

    pub fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root } | Self::Reduce { root } | Self::Gather { root } | Self::Scatter { root } => {
                Some(root)
            }
            _ => None,
        }
    }

    /// The same kind with nothing borrowed, for all but an exchange.
    pub fn owned(self) -> Option<Kind<'static>> {
        Some(match self {
            Self::AllReduce => Kind::AllReduce,
            Self::Broadcast { root } => Kind::Broadcast { root },
            Self::Reduce { root } => Kind::Reduce { root },
            Self::AllGather => Kind::AllGather,
            Self::ReduceScatter => Kind::ReduceScatter,
            Self::AllToAll => Kind::AllToAll,
            Self::Gather { root } => Kind::Gather { root },
            Self::Scatter { root } => Kind::Scatter { root },
            Self::SendRecv(pair) => Kind::SendRecv(pair),
            Self::Group => Kind::Group,
            Self::Exchange { .. } => return None,
        })
    }

    pub fn is_collective(self) -> bool {
        !matches!(self, Self::SendRecv(_) | Self::Exchange { .. })
    }

    /// Outputs are always written.
    pub fn writes_input(self, rank: usize, has_outputs: bool) -> bool {
        match self {
            Self::AllReduce => !has_outputs,
            Self::Broadcast { root } => rank != root,
            Self::Reduce { root } => rank == root && !has_outputs,
            _ => false,
        }
    }
}

impl From<Collective> for Kind<'_> {
    fn from(collective: Collective) -> Self {
        match collective {
            Collective::AllReduce => Self::AllReduce,
            Collective::Broadcast { root } => Self::Broadcast { root },
            Collective::Reduce { root } => Self::Reduce { root },
            Collective::AllGather => Self::AllGather,
            Collective::ReduceScatter => Self::ReduceScatter,
            Collective::AllToAll => Self::AllToAll,
        }
    }
}

/// Rank `rank`'s share of `count` elements in a reduce-scatter, as an offset and a length.
pub fn shard_range(count: usize, ranks: usize, rank: usize) -> (usize, usize) {
    let share = count.div_ceil(ranks);
    let offset = share.saturating_mul(rank).min(count);
    (offset, share.min(count - offset))
}
