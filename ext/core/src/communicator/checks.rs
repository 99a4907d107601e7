//! What must hold of a call's tensors before any is written.

use super::request::{Kind, Ranks, Request};
use crate::memory::{Device, Span};
use ignis_error::{Result, bail};
use ignis_plan::job::Place;
use ignis_plan::{DType, KERNEL_RANKS};
use smallvec::SmallVec;
use std::fmt;

/// A tensor with its place in the call.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub span: &'a Span,
    pub rank: usize,
    pub written: bool,
    /// Its number in the call, among the inputs and then the outputs.
    pub number: usize,
    is_output: bool,
    /// Which of the rank's tensors, if it has several.
    position: Option<usize>,
}

impl fmt::Display for Tensor<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "rank {}'s {}", self.rank, if self.is_output { "output" } else { "tensor" })?;
        self.position.map_or(Ok(()), |position| write!(out, " {position}"))
    }
}

impl Tensor<'_> {
    pub fn place(&self) -> Place {
        Place::tensor(self.rank, self.number)
    }
}

pub type Tensors<'a> = SmallVec<[Tensor<'a>; 8]>;

/// The inputs and the outputs, once their number, ranks and devices are right.
pub fn identify<'a>(request: &Request<'a>, ranks: &Ranks) -> Result<(Tensors<'a>, Tensors<'a>)> {
    let (local, size, kind) = (ranks.devices.len(), ranks.size, request.kind);
    let held = |rank: usize| usize::from(ranks.holds(rank));
    let has_outputs = !request.outputs.is_empty();
    let expected = match kind {
        Kind::AllReduce => {
            (request.inputs.len().next_multiple_of(local), if has_outputs { request.inputs.len() } else { 0 })
        }
        Kind::Broadcast { root } | Kind::Reduce { root } => (local, if has_outputs { held(root) } else { 0 }),
        Kind::AllGather if request.outputs.len() > local => (local, local * size),
        Kind::AllGather | Kind::ReduceScatter => (local, local),
        Kind::AllToAll => (local * size, local * size),
        Kind::Gather { root } => (local, held(root) * size),
        Kind::Scatter { root } => (held(root) * size, local),
        Kind::SendRecv(pair) => (held(pair.from), held(pair.to)),
        Kind::Exchange { sends, recvs } => (sends.len(), recvs.len()),
        Kind::Group => bail!(Argument, "A group's tensors belong to its calls"),
    };
    let check_rank = |rank: usize| {
        if rank < size { Ok(()) } else { bail!(Argument, "Invalid GPU index: {rank}. Valid: 0-{}", size - 1) }
    };
    match kind {
        Kind::SendRecv(pair) => check_rank(pair.from.max(pair.to))?,
        Kind::Exchange { sends, recvs } => {
            sends.iter().chain(recvs).try_for_each(|pair| check_rank(pair.from.max(pair.to)))?
        }
        _ => kind.root().map_or(Ok(()), check_rank)?,
    }

    let side = |spans: &'a [Span], expected: usize, is_output: bool| {
        if spans.len() != expected {
            bail!(Argument, "Expected {expected} tensors, got {}", spans.len());
        }
        let (mut tensors, each) = (Tensors::new(), expected / local);
        for (index, span) in spans.iter().enumerate() {
            let (rank, position) = match (kind, is_output) {
                (Kind::Gather { root }, true) | (Kind::Scatter { root }, false) => (root, Some(index)),
                (Kind::Broadcast { root } | Kind::Reduce { root }, true) => (root, None),
                (Kind::SendRecv(pair), _) => (if is_output { pair.to } else { pair.from }, None),
                (Kind::Exchange { sends, .. }, false) => (sends[index].from, None),
                (Kind::Exchange { recvs, .. }, true) => (recvs[index].to, None),
                _ if each == 1 => (ranks.first + index, None),
                _ => (ranks.first + index / each, Some(index % each)),
            };
            if !ranks.holds(rank) {
                bail!(Argument, "Rank {rank} is in another process, so this one cannot send or receive for it");
            }
            let written = is_output || kind.writes_input(rank, has_outputs);
            let number = if is_output { request.inputs.len() + index } else { index };
            let tensor = Tensor { span, rank, written, number, is_output, position };
            check_device(&tensor, ranks.device_of(rank))?;
            tensors.push(tensor);
        }
        Ok(tensors)
    };
    Ok((
        side(request.inputs, expected.0, false)?,
        side(request.outputs, if request.makes_outputs { 0 } else { expected.1 }, true)?,
    ))
}

/// `devices` are those of all ranks, and `nodes` has the ranks of each. On one node a kernel may fold every rank's tensor, also
/// those on the host. Between nodes the host can do so in its place.
pub fn check_gpu_ranks(devices: &[Device], nodes: &[Vec<usize>]) -> Result<()> {
    for ranks in nodes {
        let on_gpus = ranks.iter().filter(|&&rank| devices[rank] != Device::Host).count();
        let served = if nodes.len() == 1 && on_gpus > 0 { ranks.len() } else { on_gpus };
        if served > KERNEL_RANKS {
            bail!(
                Argument,
                "With GPUs, one node takes up to {KERNEL_RANKS} ranks, but that of rank {} has {served}. Use more nodes, or ranks on the host.",
                ranks[0]
            );
        }
    }
    Ok(())
}

fn check_device(tensor: &Tensor, expected: Device) -> Result<()> {
    let found = tensor.span.device();
    // Another library's empty tensor may have a null pointer, which is nowhere.
    if found != expected && (tensor.span.bytes() > 0 || tensor.span.home.is_some()) {
        let device = expected.literal();
        bail!(
            Argument,
            "Wrong device: {tensor} is on {found}, but that rank is on {expected}. Move it there with Buffer#to({device}) or its own library, or make it with comm.buffers."
        );
    }
    Ok(())
}

/// The one dtype of `tensors`. Plain bytes take `asked`; failing that, they are float32 in a reduction,
/// and in a move go with whatever the others are.
pub fn common_dtype<'a>(
    tensors: impl Iterator<Item = &'a Tensor<'a>> + Clone,
    asked: Option<DType>,
    folds: bool,
) -> Result<Option<DType>> {
    let mut first: Option<(&Tensor, DType)> = None;
    for tensor in tensors.clone() {
        let Some(dtype) = tensor.span.dtype.or(asked).or(folds.then_some(DType::Float32)) else { continue };
        match (asked, *first.get_or_insert((tensor, dtype))) {
            (Some(asked), _) if asked != dtype => {
                bail!(
                    Argument,
                    "Unequal dtypes: the call says dtype: :{asked}, but {tensor} is {dtype}. Use Buffer.wrap(tensor, dtype:) to reinterpret it."
                )
            }
            (_, (other, theirs)) if theirs != dtype => {
                bail!(Argument, "Unequal dtypes: {other} is {theirs}, but {tensor} is {dtype}")
            }
            _ => {}
        }
    }
    let Some((_, dtype)) = first else { return Ok(None) };
    let (mask, alignment) = (dtype.bytes() - 1, dtype.part().bytes());
    for tensor in tensors {
        let (address, bytes) = (tensor.span.address(), tensor.span.bytes());
        if bytes & mask != 0 {
            bail!(
                Argument,
                "The {bytes} bytes of {tensor} are not a whole number of {dtype} elements ({} bytes each)",
                dtype.bytes()
            );
        }
        if folds && bytes > 0 && address as usize & (alignment - 1) != 0 && tensor.span.device() != Device::Host {
            bail!(Argument, "The address {address:#x} of {tensor} is not aligned for {dtype} ({alignment} bytes)");
        }
    }
    Ok(Some(dtype))
}

pub fn same_size(a: &Tensor, b: &Tensor) -> Result<()> {
    if a.span.bytes() != b.span.bytes() {
        let size = |tensor: &Tensor| match (tensor.span.bytes(), tensor.span.dtype) {
            (bytes, Some(dtype)) => format!("{} elements ({bytes} bytes)", bytes / dtype.bytes()),
            (bytes, None) => format!("{bytes} bytes"),
        };
        bail!(Argument, "Unequal sizes: {a} has {}, but {b} has {}", size(a), size(b));
    }
    Ok(())
}

/// The bytes that a call touches, to be checked for a written range that overlaps another.
#[derive(Default)]
pub struct Footprint<'a>(SmallVec<[(u64, u64, &'a Tensor<'a>); 8]>);

impl<'a> Footprint<'a> {
    pub fn add(&mut self, tensor: &'a Tensor<'a>) {
        self.add_except(tensor, None);
    }

    /// Leaves out `hole`, a part of the tensor that is exactly another tensor and allowed to be.
    pub fn add_except(&mut self, tensor: &'a Tensor<'a>, hole: Option<&Span>) {
        let bounds = |span: &Span| (span.address(), span.address() + span.bytes() as u64);
        let (start, end) = bounds(tensor.span);
        let (hole_start, hole_end) = hole.map_or((end, end), bounds);
        self.0.extend(
            [(start, hole_start, tensor), (hole_end, end, tensor)].into_iter().filter(|(start, end, _)| start < end),
        );
    }

    pub fn check(mut self) -> Result<()> {
        self.0.sort_unstable_by_key(|&(start, ..)| start);
        // The ranges so far that reach farthest: of all, and of the written ones.
        let [mut any, mut written]: [Option<(u64, &Tensor)>; 2] = [None; 2];
        for &(start, end, tensor) in &self.0 {
            if let Some((_, other)) = if tensor.written { any } else { written }.filter(|&(reach, _)| reach > start) {
                bail!(
                    Argument,
                    "A written tensor overlaps another: {other} and {tensor} share memory. Give each its own."
                );
            }
            for farthest in [Some(&mut any), tensor.written.then_some(&mut written)].into_iter().flatten() {
                if farthest.is_none_or(|(reach, _)| reach < end) {
                    *farthest = Some((end, tensor));
                }
            }
        }
        Ok(())
    }
}
