//! The control segment: what each process of a group shares with the others on its node. Zeros are a fresh segment, and
//! only the pages that are touched take memory.

use super::rendezvous::Rendezvous;
use crate::SCRATCH_BUDGET;
use crate::ipc::Peer;
use crate::memory::{Allocation, arena, deferred_free};
use crate::set::SharedSet;
use crate::threads::team;
use ignis_error::Result;
use ignis_plan::MAX_RANKS;
use ignis_reduce::copy_bytes;
use ignis_sys::os::futex;
use ignis_sys::os::memory::LARGEST_PAGE;
use ignis_sys::os::process::lock;
use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The most input that a process can put in its record, as an inline payload.
pub const PAYLOAD_BYTES: usize = 256 << 10;
/// The most of that which is relayed between nodes.
pub const RELAYED_BYTES: usize = 8 << 10;
const SIGNATURE_BYTES: usize = 4 << 20;
/// The messages that may be on their way from one process to another.
pub const RING_ENTRIES: usize = 1024;
/// A short message on the host lies in one of its ring's slots, which the messages take in turn.
pub const SLOTS: usize = 8;
pub const SLOT_BYTES: usize = 4 << 10;
pub const ENVELOPE_BYTES: usize = 228;
pub const PIPELINES: usize = team::LARGEST;
pub const CHANNELS: usize = 1 << 16;
/// More than a stream holds before a launch waits for room.
pub const LOGGED_CALLS: usize = 4096;
pub const STAGING_BYTES: usize = 12 << 20;

/// Keeps a word off its neighbours' pair of cache lines.
#[repr(C, align(128))]
pub struct Padded<T>(T);

impl<T> std::ops::Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: an atomic next to the bytes hands them from their writer to their readers.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    pub fn address(&self) -> u64 {
        self.0.get() as u64
    }
}

/// Bytes with their length.
#[repr(C)]
pub struct Text<const N: usize>(AtomicU32, Bytes<N>);

impl<const N: usize> Text<N> {
    pub const ROOM: usize = N;

    /// # Safety
    /// No one may be reading the text.
    pub unsafe fn set(&self, bytes: &[u8]) {
        let length = bytes.len().min(N);
        // SAFETY: the caller's promise.
        unsafe { copy_bytes(self.1.address(), bytes.as_ptr() as u64, length) };
        self.0.store(length as u32, Relaxed);
    }

    /// # Safety
    /// The text must have been published, and stay as it is while the result lives.
    pub unsafe fn get(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.1.address() as *const u8, N.min(self.0.load(Relaxed) as usize)) }
    }
}

/// What a process posts in one agreement round. The first bytes of the payload share the header's cache line.
#[repr(C, align(128))]
pub struct Record {
    pub round: AtomicU64,
    pub call_id: AtomicU64,
    pub settled: AtomicBool,
    pub refuses: AtomicBool,
    pub payload_bytes: AtomicU32,
    pub payload: Payload,
    pub signature: Text<SIGNATURE_BYTES>,
}

impl Record {
    /// # Safety
    /// As for [`Text::get`].
    pub unsafe fn inline_payload(&self) -> &[u8] {
        let bytes = PAYLOAD_BYTES.min(self.payload_bytes.load(Relaxed) as usize);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.payload.0.address() as *const u8, bytes) }
    }
}

#[repr(C, align(32))]
pub struct Payload(pub Bytes<PAYLOAD_BYTES>);

pub const MOST_SIGNATURE_BYTES: usize = Text::<SIGNATURE_BYTES>::ROOM;

/// One entry of a message ring. Its words come to hold its number, counted from 1.
#[repr(C, align(128))]
pub struct Message {
    pub posted: AtomicU64,
    pub filled: AtomicU64,
    pub taken: AtomicU64,
    pub envelope: Text<ENVELOPE_BYTES>,
}

/// The messages from a segment's process to one process of its node. The rings follow the segment, in the order of those.
#[repr(C)]
pub struct MessageRing {
    messages: [Message; RING_ENTRIES],
    slots: [Pages<SLOT_BYTES>; SLOTS],
}

/// Written once or twice in a control segment's life, so it stays in every reader's cache.
#[repr(C)]
pub struct Lifecycle {
    pub left: AtomicBool,
    /// The processes that will not touch this control segment again.
    pub released: SharedSet,
    /// One more than the offset of this process's control segment after a shrink.
    pub successor: AtomicU64,
    /// In the node leader's segment: one more than the process whose `report` is the group's first error.
    pub reporter: AtomicU64,
    /// In the node leader's segment: the complement of the first sequence number that some process has aborted.
    pub aborted_from: AtomicU64,
    /// In the node leader's segment: one more than the process whose `survivors` are those that a shrink has kept.
    pub decider: AtomicU64,
    pub survivors: SharedSet,
    /// It may name every rank twice.
    pub report: Text<{ 32 * MAX_RANKS }>,
}

/// Wakes the segment's process from a wait.
#[repr(C)]
pub struct Doorbell {
    wakes: AtomicU32,
    sleeping: AtomicBool,
}

/// GPUs address three ranges: `scratch`, `staging`, and all from `progress` to the end of the rings. Each is registered with
/// the driver by itself, so no two may share a page of any size.
#[repr(C)]
pub struct ControlSegment {
    /// For the lanes of a plan on the host. Ranks on GPUs have their slots here instead.
    pub scratch: Pages<SCRATCH_BUDGET>,
    pub staging: Pages<STAGING_BYTES>,
    /// By receiver.
    pub rendezvous: [Padded<Rendezvous>; MAX_RANKS],
    /// For even and odd rounds. A process that posts has read all the records of the round before.
    pub records: [Record; 2],
    /// The last sequence number of each pipeline of a long staged call.
    pub pipelines: [Padded<AtomicU64>; PIPELINES],
    /// The signals of a plan that this process's lanes wait for.
    pub signals: [AtomicU64; CHANNELS],
    /// The last calls that were launched without an agreement, for naming a mismatch.
    pub call_log: [[AtomicU64; 4]; LOGGED_CALLS],
    /// The last sequence number that the process has reached. Every process counts the same sequence numbers through
    /// its calls.
    pub progress: Padded<AtomicU64>,
    /// While this is ahead of `progress`, the process may touch its peers' memory.
    pub committed: Padded<AtomicU64>,
    /// Each peer's progress, for this process's streams to wait on. They are in its own segment, so that it can force
    /// them.
    pub flags: [AtomicU64; MAX_RANKS],
    /// Between nodes: the last sequence number whose copies the process's own stream has made.
    pub copied: Padded<AtomicU64>,
    /// How many launches of streamed messages the process's GPU has finished.
    pub message_launches: Padded<AtomicU64>,
    /// In a node leader's segment: a round, and the offset and the length of all its records in the leader's arena.
    pub relayed: Padded<[AtomicU64; 3]>,
    pub doorbell: Padded<Doorbell>,
    /// Whom the process waits for, and when it last said so.
    pub awaits: Padded<(SharedSet, AtomicU64)>,
    /// The process's [`crate::observe::Latest`] call.
    pub latest: Padded<AtomicU64>,
    pub lifecycle: Padded<Lifecycle>,
}

/// Aligned to the smallest page, which is all that a mapping's address is sure to be.
#[repr(C, align(4096))]
pub struct Pages<const N: usize>(pub Bytes<N>);

const _: () = {
    let staging = offset_of!(ControlSegment, staging);
    assert!(offset_of!(ControlSegment, scratch) == 0 && staging.is_multiple_of(LARGEST_PAGE));
    assert!(STAGING_BYTES.is_multiple_of(LARGEST_PAGE) && staging + STAGING_BYTES <= ControlSegment::COUNTERS);
};

impl ControlSegment {
    /// The offset of the page that has `progress`.
    const COUNTERS: usize = offset_of!(Self, progress) / LARGEST_PAGE * LARGEST_PAGE;

    /// Where the ring for the node's process with that index starts.
    pub(super) fn ring_offset(index: usize) -> usize {
        size_of::<Self>() + index * size_of::<MessageRing>()
    }

    /// With the rings, on a node of that many processes.
    pub(super) fn bytes(processes: usize) -> usize {
        Self::ring_offset(processes).next_multiple_of(LARGEST_PAGE)
    }

    /// The address and the length of what a GPU must be able to address, on a node of that many processes.
    pub fn for_gpus(&self, processes: usize) -> (u64, usize) {
        (std::ptr::from_ref(self) as u64 + Self::COUNTERS as u64, Self::bytes(processes) - Self::COUNTERS)
    }
}

impl MessageRing {
    pub fn message(&self, number: u64) -> &Message {
        &self.messages[number as usize % RING_ENTRIES]
    }

    /// The address of that message's slot.
    pub fn slot(&self, number: u64) -> u64 {
        self.slots[number as usize % SLOTS].0.address()
    }
}

impl Doorbell {
    /// Must follow a sequentially consistent fence after the store that the process may be waiting for.
    pub fn wake(&self) {
        if self.sleeping.load(Relaxed) && self.sleeping.swap(false, SeqCst) {
            self.wakes.fetch_add(1, Release);
            futex::wake_all(&self.wakes);
        }
    }

    /// Sleeps for up to `nap`, unless `stays_awake` says that there is no need.
    pub fn sleep(&self, nap: Duration, stays_awake: impl FnOnce() -> bool) {
        // Read first: a wake-up that clears the flag must also end this sleep.
        let wakes = self.wakes.load(Acquire);
        self.sleeping.store(true, SeqCst);
        fence(SeqCst);
        if !stays_awake() {
            futex::wait(&self.wakes, wakes, nap);
        }
        self.sleeping.store(false, Relaxed);
    }
}

/// The memory of this process's control segment. It is in the arena, which peers keep even if the process dies.
pub struct OwnSegment {
    slab: Option<arena::Slab>,
    /// Shared memory whose size is not known at the start.
    overflow: Mutex<Option<(arena::Slab, usize)>>,
    /// Other memory that they may write for as long as they use the segment.
    pub(super) exposed: Mutex<Option<Arc<Allocation>>>,
    /// The processes that map it. While they are unknown, it can never be reused.
    pub(super) users: Option<Vec<(usize, Arc<Peer>)>>,
}

impl OwnSegment {
    /// For a group that has no more than that many processes on this node.
    pub fn new(processes: usize) -> Result<Self> {
        Ok(Self {
            slab: Some(arena::Slab::zeroed(ControlSegment::bytes(processes))?),
            overflow: None.into(),
            exposed: None.into(),
            users: None,
        })
    }

    /// The address and the offset of that many bytes. No one may be using those that the last call gave.
    pub fn overflow(&self, bytes: usize) -> Result<(u64, u64)> {
        let (mut overflow, room) = (lock(&self.overflow), bytes.next_power_of_two().max(LARGEST_PAGE));
        let slab = match &mut *overflow {
            Some((slab, known)) if *known >= room => slab,
            overflow => &overflow.insert((arena::Slab::new(room)?, room)).0,
        };
        Ok((slab.address(), slab.offset()))
    }

    pub fn offset(&self) -> u64 {
        self.slab.as_ref().map_or(0, arena::Slab::offset)
    }

    /// Frees a segment that no process is going to map.
    pub fn discard(mut self) {
        self.slab = None;
    }
}

impl Drop for OwnSegment {
    fn drop(&mut self) {
        let Some(slab) = self.slab.take() else { return };
        // SAFETY: the slab is a control segment, and is held for as long as this reference is used.
        let lifecycle = unsafe { &(*(slab.address() as *const ControlSegment)).lifecycle };
        lifecycle.left.store(true, SeqCst);
        let Some(users) = self.users.take() else { return std::mem::forget((slab, lock(&self.exposed).take())) };
        let is_done =
            move |(user, peer): &(usize, Arc<Peer>)| lifecycle.released.load().has(*user) || peer.is_torn_down();
        // Holding a peer keeps all of its arena alive.
        let users: Vec<_> = users.into_iter().filter(|user| !is_done(user)).collect();
        let held = (slab, lock(&self.overflow).take(), lock(&self.exposed).take());
        deferred_free::hold_until(move || users.iter().all(is_done), Box::new(held));
    }
}
