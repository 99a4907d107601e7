//! Keeps replayed calls that spin apart from all others that do: they share flags and scratch with their
//! communicator's, and could fill a GPU that another's waits for. The gem does not see every replay, so each such
//! call waits for an event of each of its GPUs, and records it anew. A GPU has one once a graph needs it.

use super::units::Units;
use ignis_error::Result;
use ignis_sys::gpu::{Context, Event, OwnedStream, Stream, has_seen_capture};
use ignis_sys::os::process::{PerProcess, lock};
use std::sync::Mutex;

static FENCES: PerProcess<Mutex<Vec<(&'static Context, Event)>>> = PerProcess::new();

/// Gives the units' GPUs their fences, behind what spins there now.
pub(super) fn put_up(units: &Units) -> Result<()> {
    let mut fences = lock(FENCES.get());
    for context in units.all.iter().map(|unit| unit.context) {
        if !fences.iter().any(|(known, _)| *known == context) {
            let stream = OwnedStream::new(context, false)?;
            let spinner = super::ordering::last_spinner(context.device);
            spinner.iter().try_for_each(|spinner| spinner.precede(stream.get()))?;
            fences.push((context, stream.get().record()?));
        }
    }
    Ok(())
}

/// Has `launch` queue a call that spins, between the fences. `streams` are its units'.
pub fn between(streams: &[Stream], captured: bool, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    if !has_seen_capture() {
        return launch();
    }
    let fences = lock(FENCES.get());
    let gpus = || {
        fences.iter().filter_map(|(context, fence)| {
            let mut sharers = streams.iter().copied().filter(move |stream| stream.context == *context);
            Some((fence, sharers.next()?, sharers))
        })
    };
    for (fence, first, mut others) in gpus() {
        first.wait_at_run_time(fence, captured)?;
        others.try_for_each(|other| other.wait_for(&first.record()?))?;
    }
    launch()?;
    for (fence, first, mut others) in gpus() {
        others.try_for_each(|other| first.wait_for(&other.record()?))?;
        first.record_at_run_time(fence, captured)?;
    }
    Ok(())
}

/// Orders a stream's later work after all calls that spin on its GPU, replays included.
pub fn follow(stream: Stream) -> Result<()> {
    let fences = lock(FENCES.get());
    fences.iter().filter(|(context, _)| *context == stream.context).try_for_each(|(_, fence)| stream.wait_for(fence))
}
