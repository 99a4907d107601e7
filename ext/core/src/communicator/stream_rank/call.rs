//! A call as NCCL's interface states it: a count, a dtype, and at most one input and one output.

use crate::communicator::Kind;
use crate::exec::gpu::{Factor, Transform};
use crate::observe;
use ignis_error::{Result, bail};
use ignis_plan::{DType, Op};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The kernels keep a size in 43 bits.
const MOST_BYTES: usize = 1 << 42;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    AllReduce(Op),
    Reduce { op: Op, root: usize },
    ReduceScatter(Op),
    Broadcast { root: usize },
    AllGather,
    AllToAll,
    Gather { root: usize },
    Scatter { root: usize },
    Send { to: usize },
    Recv { from: usize },
}

/// A call without its addresses. Where a tensor has a part for every rank, the count is that of one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub action: Action,
    pub dtype: DType,
    pub count: usize,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub shape: Shape,
    /// For a sum: what this rank's input is multiplied by first.
    pub factor: Option<Factor>,
    /// An address that the rank has no use for is ignored.
    pub input: u64,
    pub output: u64,
    /// A `CUstream`.
    pub stream: usize,
}

impl Action {
    pub fn op(self) -> Option<Op> {
        match self {
            Self::AllReduce(op) | Self::Reduce { op, .. } | Self::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    fn with_op(self, op: Op) -> Self {
        match self {
            Self::AllReduce(_) => Self::AllReduce(op),
            Self::Reduce { root, .. } => Self::Reduce { op, root },
            Self::ReduceScatter(_) => Self::ReduceScatter(op),
            other => other,
        }
    }

    /// The rank that it names, and what that rank is to it.
    fn rank(self) -> Option<(&'static str, usize)> {
        match self {
            Self::Reduce { root, .. } | Self::Broadcast { root } | Self::Gather { root } | Self::Scatter { root } => {
                Some(("root", root))
            }
            Self::Send { to: peer } | Self::Recv { from: peer } => Some(("peer", peer)),
            _ => None,
        }
    }

    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Recv { .. })
    }

    /// `None` for a message.
    pub fn kind(self) -> Option<Kind<'static>> {
        Some(match self {
            Self::AllReduce(_) => Kind::AllReduce,
            Self::Reduce { root, .. } => Kind::Reduce { root },
            Self::ReduceScatter(_) => Kind::ReduceScatter,
            Self::Broadcast { root } => Kind::Broadcast { root },
            Self::AllGather => Kind::AllGather,
            Self::AllToAll => Kind::AllToAll,
            Self::Gather { root } => Kind::Gather { root },
            Self::Scatter { root } => Kind::Scatter { root },
            Self::Send { .. } | Self::Recv { .. } => return None,
        })
    }

    pub fn call(self) -> observe::Call {
        match (self.kind(), self) {
            (Some(kind), _) => kind.call(),
            (None, Self::Send { .. }) => observe::Call::Send,
            (None, _) => observe::Call::Recv,
        }
    }
}

impl Shape {
    pub fn check(self, ranks: usize) -> Result<()> {
        if let Some((role, rank)) = self.action.rank().filter(|&(_, rank)| rank >= ranks) {
            bail!(Argument, "The {role} is {rank}, but the ranks are 0 to {}", ranks - 1);
        }
        if self.count > MOST_BYTES / ranks / self.dtype.bytes() {
            bail!(Argument, "The count is {}, which is more than any GPU holds", self.count);
        }
        Ok(())
    }

    /// Those of one part.
    pub fn bytes(self) -> usize {
        self.count * self.dtype.bytes()
    }

    /// The bytes of a rank's input and of its output.
    pub fn sizes(self, rank: usize, ranks: usize) -> [usize; 2] {
        let parts = match self.action {
            Action::AllReduce(_) => [1, 1],
            Action::Reduce { root, .. } => [1, usize::from(rank == root)],
            Action::ReduceScatter(_) => [ranks, 1],
            Action::Broadcast { root } => [usize::from(rank == root), 1],
            Action::AllGather => [1, ranks],
            Action::AllToAll => [ranks, ranks],
            Action::Gather { root } => [1, ranks * usize::from(rank == root)],
            Action::Scatter { root } => [ranks * usize::from(rank == root), 1],
            Action::Send { .. } => [1, 0],
            Action::Recv { .. } => [0, 1],
        };
        parts.map(|parts| parts * self.bytes())
    }

    /// What the ranks must agree on. Where nothing is folded, the dtype only gives the size.
    pub fn agreed(self) -> Self {
        match self.action.op() {
            Some(_) => self,
            None => Self { dtype: DType::UInt8, count: self.bytes(), ..self },
        }
    }

    /// NCCL's arithmetic, as one of ours between two passes. Its minimum and maximum skip a NaN, and its integer average
    /// divides a sum that may have wrapped round.
    pub fn arithmetic(self, ranks: usize) -> Arithmetic {
        match self.action.op() {
            Some(op @ (Op::Min | Op::Max)) if self.dtype.is_float() => {
                let keys = [DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64];
                Arithmetic {
                    before: Some(Transform::ToKeys { is_for_max: op == Op::Max }),
                    folded: Self { dtype: keys[self.dtype.bytes().ilog2() as usize], ..self },
                    after: Some(Transform::FromKeys),
                }
            }
            Some(Op::Avg) if !self.dtype.is_float() => Arithmetic {
                before: None,
                folded: Self { action: self.action.with_op(Op::Sum), ..self },
                after: Some(Transform::Divide(ranks)),
            },
            _ => Arithmetic { before: None, folded: self, after: None },
        }
    }
}

pub struct Arithmetic {
    pub before: Option<Transform>,
    pub folded: Shape,
    pub after: Option<Transform>,
}

impl Call {
    /// Whether the smaller tensor is the rank's own part of the larger one.
    pub fn is_in_place(&self, rank: usize) -> bool {
        let own_part = (rank * self.shape.bytes()) as u64;
        match self.shape.action {
            Action::AllGather | Action::Gather { .. } => self.input == self.output + own_part,
            Action::ReduceScatter(_) | Action::Scatter { .. } => self.output == self.input + own_part,
            Action::AllToAll => false,
            _ => self.input == self.output,
        }
    }
}

/// For a shape that is [`Shape::agreed`].
impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, dtype, count } = *self;
        match action.op() {
            Some(op) => write!(out, "{} ({op}) of {count} {dtype}", action.call())?,
            None => write!(out, "{} of {count} bytes", action.call())?,
        }
        action.rank().map_or(Ok(()), |(role, rank)| write!(out, " with {role} {rank}"))
    }
}
