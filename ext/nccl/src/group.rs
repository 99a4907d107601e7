//! Each thread's group: what it has asked for since `ncclGroupStart`. Outside one, a call runs at once.

use crate::abi::Handle;
use crate::handles::{self, Comm};
use ignis_core::communicator::stream_rank::{Call, StreamRank, queue_group};
use ignis_error::{Error, Result, bail};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// The making of a communicator, which waits for its other ranks.
pub struct Start {
    pub handle: Handle,
    /// The communicator that it comes from, whose starts must keep their order. Else its own handle.
    pub parent: Handle,
    pub run: Box<dyn FnOnce() -> Result<Option<StreamRank>> + Send>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<(Arc<Comm>, Vec<Call>)>,
    starts: Vec<Start>,
    first_error: Option<Error>,
}

thread_local! {
    /// It has no destructor, so that it still works in a handler of `atexit`.
    static GROUP: RefCell<ManuallyDrop<Option<Group>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

pub fn begin() -> Result<()> {
    GROUP.with_borrow_mut(|group| group.get_or_insert_default().depth += 1);
    Ok(())
}

/// Nothing of a group runs if any of its calls has been refused.
pub fn end() -> Result<()> {
    let Some(mut group) = GROUP.with_borrow_mut(|group| group.take()) else {
        bail!(Communicator, "This thread has begun no group")
    };
    group.depth -= 1;
    if group.depth > 0 {
        GROUP.with_borrow_mut(|place| **place = Some(group));
        return Ok(());
    }
    group.first_error.map_or(Ok(()), Err)?;
    run_starts(group.starts)?;
    let mut calls = Vec::from_iter(group.calls.iter().map(|(comm, calls)| (&comm.rank, &calls[..])));
    // SAFETY: `add_call`'s caller has promised that, and each communicator has one list.
    unsafe { queue_group(&mut calls) }
}

/// Gives `item` to the thread's group. Returns it if there is none.
fn defer<T>(item: Result<T>, add: impl FnOnce(&mut Group, T)) -> Result<Option<T>> {
    GROUP.with_borrow_mut(|group| match (group.as_mut(), item) {
        (None, item) => item.map(Some),
        (Some(group), Ok(item)) => {
            add(group, item);
            Ok(None)
        }
        (Some(group), Err(error)) => {
            group.first_error.get_or_insert(error.clone());
            Err(error)
        }
    })
}

/// # Safety
/// As for [`queue_group`].
pub unsafe fn add_call(call: Result<(Arc<Comm>, Call)>) -> Result<()> {
    let add =
        |group: &mut Group, (comm, call)| match group.calls.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &comm)) {
            Some((_, calls)) => calls.push(call),
            None => group.calls.push((comm, vec![call])),
        };
    // SAFETY: the caller's promise.
    defer(call, add)?.map_or(Ok(()), |(comm, call)| unsafe { queue_group(&mut [(&comm.rank, &[call])]) })
}

pub fn add_starts(starts: Result<Vec<Start>>) -> Result<()> {
    defer(starts, |group, starts| group.starts.extend(starts))?.map_or(Ok(()), run_starts)
}

/// They may be ranks of one communicator, so they run side by side.
fn run_starts(mut starts: Vec<Start>) -> Result<()> {
    let run_in_order = |starts: Vec<Start>| {
        starts.into_iter().try_for_each(|Start { handle, run, .. }| {
            run().map(|rank| rank.into_iter().for_each(|rank| handles::add(handle, rank)))
        })
    };
    let mut threads = vec![];
    while let Some(parent) = starts.first().map(|start| start.parent) {
        let own = Vec::from_iter(starts.extract_if(.., |start| start.parent == parent));
        threads.push(
            std::thread::Builder::new().spawn(move || run_in_order(own)).map_err(Error::system("Starting a thread"))?,
        );
    }
    let join =
        |thread: std::thread::JoinHandle<_>| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    threads.into_iter().map(join).fold(Ok(()), Result::and)
}
