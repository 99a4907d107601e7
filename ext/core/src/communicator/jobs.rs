//! Turns each collective's tensors into transfers, checking as it goes.

use super::checks::{Footprint, Tensor, common_dtype, identify, same_size};
use super::request::{Kind, Ranks, Request, shard_range};
use crate::memory::Span;
use ignis_error::{Result, bail};
use ignis_plan::DType;
use ignis_plan::job::Job;
use smallvec::{SmallVec, smallvec};

/// One job, unless an all-reduce mixes dtypes or a group mixes calls.
pub type Jobs = SmallVec<[Job; 1]>;

/// Any kind but an exchange, which depends on the pending messages. The calls of a group that are alike share a job.
pub fn build(request: &Request, ranks: &Ranks) -> Result<Jobs> {
    let (mut jobs, mut next_input, mut next_output) = (Jobs::new(), 0.., request.inputs.len()..);
    for call in request.calls() {
        let (mut inputs, mut outputs) = identify(&call, ranks)?;
        let numbered = inputs.iter_mut().zip(&mut next_input).chain(outputs.iter_mut().zip(&mut next_output));
        numbered.for_each(|(tensor, number)| tensor.number = number);
        for job in of_call(&call, ranks.size, &inputs, &outputs)? {
            match jobs.iter_mut().find(|known| known.is_like(&job)) {
                Some(known) => known.append(job),
                None => jobs.push(job),
            }
        }
    }
    Ok(jobs)
}

fn of_call<'a>(request: &Request, ranks: usize, inputs: &'a [Tensor<'a>], outputs: &'a [Tensor<'a>]) -> Result<Jobs> {
    let (collective, mut footprint) = (request.kind.collective(), Footprint::default());
    if collective.in_place() {
        add_replaceable(&mut footprint, inputs, outputs);
    }
    if let Kind::AllReduce = request.kind {
        let jobs = all_reduce(request, ranks, inputs, outputs)?;
        return footprint.check().map(|()| jobs);
    }

    let dtype = common_dtype(inputs.iter().chain(outputs), request.dtype, collective.folds())?;
    let reduction = dtype.filter(|_| collective.folds()).map(|dtype| request.reduction(dtype)).transpose()?;
    let mut job = Job::new(collective, request.placement(), ranks, reduction);
    match request.kind {
        Kind::AllGather => all_gather(&mut job, inputs, outputs, &mut footprint)?,
        Kind::ReduceScatter => {
            reduce_scatter(&mut job, dtype.unwrap_or(DType::Float32), inputs, outputs, &mut footprint)?
        }
        kind if collective.in_place() => rooted(&mut job, kind, inputs, outputs.first())?,
        kind => {
            inputs.iter().chain(outputs).for_each(|tensor| footprint.add(tensor));
            pairs(&mut job, kind, inputs, outputs)?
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
        Kind::AllReduce => drop(all_reduce(request, ranks.devices.len(), &inputs, &outputs)?),
        Kind::Exchange { .. } => {
            all.clone().try_for_each(|tensor| common_dtype([tensor].into_iter(), request.dtype, false).map(drop))?
        }
        _ => dtype = common_dtype(all.clone(), request.dtype, kind.collective().folds())?,
    }
    dtype.filter(|_| kind.collective().folds()).map(|dtype| request.reduction(dtype)).transpose()?;
    if let Kind::Broadcast { .. } | Kind::Reduce { .. } | Kind::ReduceScatter = kind {
        inputs.iter().try_for_each(|tensor| same_size(&inputs[0], tensor))?;
    }
    if kind.collective().in_place() {
        if kind != Kind::AllReduce {
            outputs.iter().try_for_each(|output| same_size(&inputs[0], output))?;
        }
        add_replaceable(&mut footprint, &inputs, &outputs);
        return footprint.check();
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

/// For the collectives that are usually in place, in which an output may be exactly its own input.
fn add_replaceable<'a>(footprint: &mut Footprint<'a>, inputs: &'a [Tensor<'a>], outputs: &'a [Tensor<'a>]) {
    for (index, input) in inputs.iter().enumerate() {
        let own = if outputs.len() == inputs.len() { outputs.get(index) } else { outputs.first() };
        if !own.is_some_and(|output| output.rank == input.rank && output.span.address() == input.span.address()) {
            footprint.add(input);
        }
    }
    outputs.iter().for_each(|output| footprint.add(output));
}

fn all_reduce(request: &Request, ranks: usize, inputs: &[Tensor], outputs: &[Tensor]) -> Result<Jobs> {
    let (mut jobs, mut dtypes, each) = (Jobs::new(), SmallVec::<[DType; 4]>::new(), inputs.len() / ranks);
    for position in 0..each {
        let tensors = [inputs, outputs].into_iter().flat_map(|side| side.iter().skip(position).step_by(each));
        let dtype = common_dtype(tensors.clone(), request.dtype, true)?.unwrap_or(DType::Float32);
        tensors.clone().try_for_each(|tensor| same_size(&inputs[position], tensor))?;
        let index = dtypes.iter().position(|&known| known == dtype).unwrap_or(jobs.len());
        if index == jobs.len() {
            dtypes.push(dtype);
            jobs.push(Job::new(request.kind.collective(), request.placement(), ranks, Some(request.reduction(dtype)?)));
        }
        jobs[index].push(inputs[position].span.bytes(), tensors.map(|tensor| tensor.place()));
    }
    Ok(jobs)
}

/// `output` is the root's, if the call is out of place.
fn rooted(job: &mut Job, kind: Kind, inputs: &[Tensor], output: Option<&Tensor>) -> Result<()> {
    inputs.iter().chain(output).try_for_each(|tensor| same_size(&inputs[0], tensor))?;
    let bytes = inputs[0].span.bytes();
    if let Kind::Broadcast { root } = kind {
        let targets = inputs.iter().filter_map(|input| if input.rank == root { output } else { Some(input) });
        job.push(bytes, [&inputs[root]].into_iter().chain(targets).map(Tensor::place));
    } else {
        job.push(bytes, inputs.iter().chain(output).map(Tensor::place));
    }
    Ok(())
}

fn pairs(job: &mut Job, kind: Kind, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
    for (index, input) in inputs.iter().enumerate() {
        let transposed = index % job.ranks * job.ranks + index / job.ranks;
        let output = &outputs[if let Kind::AllToAll = kind { transposed } else { index }];
        same_size(input, output)?;
        job.push(input.span.bytes(), [input.place(), output.place()]);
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
        let start = if concatenates { offset } else { 0 };
        let output_of = |rank: usize| &outputs[if concatenates { rank } else { rank * ranks + input.rank }];
        if output_of(input.rank).span.address() + start as u64 != input.span.address() {
            footprint.add(input);
        }
        let targets = (0..ranks).map(|rank| output_of(rank).place().plus(start));
        job.push(input.span.bytes(), [input.place()].into_iter().chain(targets));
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
        job.push(output.span.bytes(), inputs.iter().map(|input| input.place().plus(offset)).chain([output.place()]));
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
    let is_own_slice = output.span.address() == input.span.address() + (offset * element) as u64;
    footprint.add_except(input, is_own_slice.then_some(output.span));
    footprint.add(output);
    Ok(offset * element)
}
