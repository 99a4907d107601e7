//! Turns each collective's tensors into transfers, checking as it goes.

use super::checks::{Footprint, Tensor, common_dtype, identify, same_size};
use super::request::{Kind, Ranks, Request, shard_range};
use crate::job::{Job, Place};
use crate::memory::Span;
use ignis_error::{Result, bail};
use ignis_plan::DType;
use smallvec::{SmallVec, smallvec};

/// One job, unless an all-reduce mixes dtypes.
pub type Jobs = SmallVec<[Job; 1]>;

pub fn place(tensor: &Tensor, offset: usize) -> Place {
    Place { rank: tensor.rank, address: tensor.span.address() + offset as u64, home: tensor.span.home }
}

/// Any kind but an exchange, which the mailbox matches up.
pub fn build<'a>(request: &Request, ranks: usize, inputs: &'a [Tensor<'a>], outputs: &'a [Tensor<'a>]) -> Result<Jobs> {
    let (collective, mut footprint) = (request.kind.collective(), Footprint::default());
    if let Kind::AllReduce = request.kind {
        inputs.iter().for_each(|tensor| footprint.add(tensor));
        let jobs = all_reduce(request, ranks, inputs)?;
        return footprint.check().map(|()| jobs);
    }

    let dtype = common_dtype(inputs.iter().chain(outputs), request.dtype, collective.folds())?;
    let reduction = dtype.filter(|_| collective.folds()).map(|dtype| request.reduction(dtype)).transpose()?;
    let mut job = Job::new(collective, ranks, reduction);
    match request.kind {
        Kind::AllGather => all_gather(&mut job, inputs, outputs, &mut footprint)?,
        Kind::ReduceScatter => {
            reduce_scatter(&mut job, dtype.unwrap_or(DType::Float32), inputs, outputs, &mut footprint)?
        }
        kind => {
            inputs.iter().chain(outputs).for_each(|tensor| footprint.add(tensor));
            if collective.in_place() {
                rooted(&mut job, kind, inputs)?
            } else {
                pairs(&mut job, kind, inputs, outputs)?
            }
        }
    }
    footprint.check().map(|()| smallvec![job])
}

/// All that one process can tell of a call without the others' tensors.
pub fn check_own(request: &Request, ranks: &Ranks) -> Result<()> {
    request.check_method(ranks.size)?;
    let (inputs, outputs) = identify(request, ranks)?;
    let (kind, all, mut footprint) = (request.kind, inputs.iter().chain(&outputs), Footprint::default());
    let mut dtype = None;
    match kind {
        Kind::AllReduce => drop(all_reduce(request, ranks.devices.len(), &inputs)?),
        Kind::Exchange { .. } => {
            all.clone().try_for_each(|tensor| common_dtype([tensor].into_iter(), request.dtype, false).map(drop))?
        }
        _ => dtype = common_dtype(all.clone(), request.dtype, kind.collective().folds())?,
    }
    dtype.filter(|_| kind.collective().folds()).map(|dtype| request.reduction(dtype)).transpose()?;
    if let Kind::Broadcast { .. } | Kind::Reduce { .. } | Kind::ReduceScatter = kind {
        inputs.iter().try_for_each(|tensor| same_size(&inputs[0], tensor))?;
    }
    if let Kind::ReduceScatter = kind {
        for (input, output) in inputs.iter().zip(&outputs) {
            own_shard(ranks.size, dtype.unwrap_or(DType::Float32), input, output, &mut footprint)?;
        }
        return footprint.check();
    }
    // Whether it is the right slice depends on the other ranks' sizes.
    let within = |whole: &Span, part: &Span| {
        whole.slice(part.address().wrapping_sub(whole.address()) as usize, part.bytes()).is_some()
    };
    let is_own_slice = |input: &Tensor| {
        kind == Kind::AllGather
            && outputs.iter().any(|output| output.rank == input.rank && within(output.span, input.span))
    };
    inputs.iter().filter(|input| !is_own_slice(input)).chain(&outputs).for_each(|tensor| footprint.add(tensor));
    footprint.check()
}

fn all_reduce(request: &Request, ranks: usize, inputs: &[Tensor]) -> Result<Jobs> {
    let (mut jobs, mut dtypes, each) = (Jobs::new(), SmallVec::<[DType; 4]>::new(), inputs.len() / ranks);
    for position in 0..each {
        let tensors = (0..ranks).map(|rank| &inputs[rank * each + position]);
        let dtype = common_dtype(tensors.clone(), request.dtype, true)?.unwrap_or(DType::Float32);
        tensors.clone().try_for_each(|tensor| same_size(&inputs[position], tensor))?;
        let index = dtypes.iter().position(|&known| known == dtype).unwrap_or(jobs.len());
        if index == jobs.len() {
            dtypes.push(dtype);
            jobs.push(Job::new(request.kind.collective(), ranks, Some(request.reduction(dtype)?)));
        }
        jobs[index].push(inputs[position].span.bytes(), tensors.map(|tensor| place(tensor, 0)));
    }
    Ok(jobs)
}

fn rooted(job: &mut Job, kind: Kind, inputs: &[Tensor]) -> Result<()> {
    inputs.iter().try_for_each(|tensor| same_size(&inputs[0], tensor))?;
    let first = if let Kind::Broadcast { root } = kind { root } else { 0 };
    let order = [&inputs[first]].into_iter().chain(inputs.iter().filter(|tensor| tensor.rank != first));
    job.push(inputs[0].span.bytes(), order.map(|tensor| place(tensor, 0)));
    Ok(())
}

fn pairs(job: &mut Job, kind: Kind, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
    for (index, input) in inputs.iter().enumerate() {
        let transposed = index % job.ranks * job.ranks + index / job.ranks;
        let output = &outputs[if let Kind::AllToAll = kind { transposed } else { index }];
        same_size(input, output)?;
        job.push(input.span.bytes(), [place(input, 0), place(output, 0)]);
    }
    Ok(())
}

fn all_gather<'a>(
    job: &mut Job,
    inputs: &'a [Tensor<'a>],
    outputs: &'a [Tensor<'a>],
    footprint: &mut Footprint<'a>,
) -> Result<()> {
    let (ranks, total) = (job.ranks, inputs.iter().map(|input| input.span.bytes()).sum::<usize>());
    let concatenates = outputs.len() == ranks;
    for (index, output) in outputs.iter().enumerate() {
        if !concatenates {
            same_size(&inputs[index % ranks], output)?;
        } else if output.span.bytes() != total {
            bail!(
                Argument,
                "Unequal sizes: the tensors have {total} bytes together, but {output} has {}",
                output.span.bytes()
            );
        }
        footprint.add(output);
    }
    let mut offset = 0;
    for input in inputs {
        let target = |rank: usize| {
            if concatenates { place(&outputs[rank], offset) } else { place(&outputs[rank * ranks + input.rank], 0) }
        };
        if target(input.rank).address != input.span.address() {
            footprint.add(input);
        }
        job.push(input.span.bytes(), [place(input, 0)].into_iter().chain((0..ranks).map(target)));
        offset += input.span.bytes();
    }
    Ok(())
}

fn reduce_scatter<'a>(
    job: &mut Job,
    dtype: DType,
    inputs: &'a [Tensor<'a>],
    outputs: &'a [Tensor<'a>],
    footprint: &mut Footprint<'a>,
) -> Result<()> {
    inputs.iter().try_for_each(|tensor| same_size(&inputs[0], tensor))?;
    for (input, output) in inputs.iter().zip(outputs) {
        let offset = own_shard(job.ranks, dtype, input, output, footprint)?;
        job.push(output.span.bytes(), inputs.iter().map(|input| place(input, offset)).chain([place(output, 0)]));
    }
    Ok(())
}

/// Checks a rank's output of a reduce-scatter, and returns the byte at which its shard starts.
fn own_shard<'a>(
    ranks: usize,
    dtype: DType,
    input: &'a Tensor<'a>,
    output: &'a Tensor<'a>,
    footprint: &mut Footprint<'a>,
) -> Result<usize> {
    let (element, count) = (dtype.bytes(), input.span.bytes() / dtype.bytes());
    let (offset, length) = shard_range(count, ranks, output.rank);
    if output.span.bytes() != length * element {
        let found = output.span.bytes() / element;
        bail!(
            Argument,
            "Unequal sizes: {output} has {found} elements, but its shard of {count} has {length}. See comm.shard_range."
        );
    }
    let is_own_slice = output.span.address() == place(input, offset * element).address;
    footprint.add_except(input, is_own_slice.then_some(output.span));
    footprint.add(output);
    Ok(offset * element)
}
