//! Copies and fills. Their ranges are checked when they are queued, and again when they run.

use super::{Status, call, status, wait_for};
use crate::graph::Node;
use crate::memory::transfer;
use crate::report::{Result, log};
use crate::schedule::{End, Work};
use crate::world::{Handle, World, current};

fn write(world: &mut World, stream: Handle, address: u64, pattern: &[u8], times: usize) -> Result {
    let context = current()?;
    world.memory.seen_from(context).check(address, times * pattern.len())?;
    world.queue(stream, Node::Work(Work::Write { target: (context, address), pattern: pattern.into(), times }))
}

fn copy(world: &mut World, stream: Handle, target: End, source: End, bytes: usize) -> Result {
    [target, source]
        .iter()
        .try_for_each(|&(context, address)| world.memory.seen_from(context).check(address, bytes))?;
    log(format!("copy device={}", current()?.device));
    world.queue(stream, Node::Work(Work::Copy { target, source, bytes }))
}

/// Pageable memory is read or written before the call returns. Stricter than the driver, which would stage memory
/// from `cuMemAlloc` between GPUs that have no peer access.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyAsync(target: u64, source: u64, bytes: usize, stream: Handle) -> Status {
    let [to_host, from_host] = [target, source].map(|address| bytes > 0 && World::lock().memory.is_pageable(address));
    if to_host {
        let outcome = wait_for(|world| world.front(stream)).and_then(|()| {
            let world = World::lock();
            // SAFETY: the caller's promise for the target. The source stays mapped while the lock is held.
            unsafe { transfer(Some(target as _), world.memory.seen_from(current()?).source(source, bytes)?, bytes) };
            Ok(())
        });
        return status("cuMemcpyAsync", outcome);
    }
    call("cuMemcpyAsync", |world| {
        if from_host {
            // SAFETY: the caller's promise.
            return write(world, stream, target, unsafe { std::slice::from_raw_parts(source as _, bytes) }, 1);
        }
        copy(world, stream, (current()?, target), (current()?, source), bytes)
    })
}

/// A `CUDA_MEMCPY2D`, of which only a copy from pinned memory to a GPU is known here.
#[repr(C)]
struct Rows {
    _source_origin_and_type: [u64; 3],
    source: u64,
    _source_elsewhere: [u64; 2],
    source_pitch: u64,
    _target_origin_type_and_host: [u64; 4],
    target: u64,
    _target_array: u64,
    target_pitch: u64,
    width: usize,
    height: u64,
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy2DAsync_v2(rows: &Rows, stream: Handle) -> Status {
    call("cuMemcpy2DAsync", |world| {
        (0..rows.height).try_for_each(|row| {
            let (target, source) = (rows.target + row * rows.target_pitch, rows.source + row * rows.source_pitch);
            copy(world, stream, (current()?, target), (current()?, source), rows.width)
        })
    })
}

/// The bytes cross the link if the target's GPU has been given the source, and otherwise go through the host.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyPeerAsync(
    target: u64,
    to: Handle,
    source: u64,
    from: Handle,
    bytes: usize,
    on: Handle,
) -> Status {
    call("cuMemcpyPeerAsync", |world| {
        let (to, from) = (world.context(to)?, world.context(from)?);
        let reader = if world.memory.seen_from(to).check(source, bytes).is_ok() { to } else { from };
        copy(world, on, (to, target), (reader, source), bytes)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(target: u64, byte: u8, bytes: usize, stream: Handle) -> Status {
    call("cuMemsetD8Async", |world| write(world, stream, target, &[byte], bytes))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD32Async(target: u64, word: u32, count: usize, stream: Handle) -> Status {
    call("cuMemsetD32Async", |world| write(world, stream, target, &word.to_ne_bytes(), count))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(target: u64, source: u64, bytes: usize) -> Status {
    // SAFETY: the caller's promise.
    match unsafe { cuMemcpyAsync(target, source, bytes, 0) } {
        0 => status("cuMemcpy", wait_for(|world| world.front(0))),
        failure => failure,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(target: u64, source: u64, bytes: usize) -> Status {
    // SAFETY: the caller's promise. Unified addressing makes the direction plain.
    unsafe { cuMemcpyHtoD_v2(target, source, bytes) }
}
