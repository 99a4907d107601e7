//! A UCP worker, with an endpoint for each peer that it has talked to.
//!
//! Active messages are active messages, which go eagerly and need no receive. Bulk data goes by tag, which leaves it to
//! UCX to move a long message straight between the two buffers.

mod greeting;

use super::context::Context;
use super::devices::{Devices, are_rdma_alone};
use super::library::{Library, transports_in};
use super::sys::*;
use super::{census, limits};
use crate::gpu::{self, Entered};
use crate::os::process::{Process, without_signals};
use greeting::Greetings;
use ignis_error::{Error, Result};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

/// How long the requests of a worker that halts get to end.
const TCP_WINDING_DOWN: Duration = Duration::from_millis(30);
const RDMA_WINDING_DOWN: Duration = Duration::from_secs(5);

/// How many buffers are kept for active messages, and their most bytes.
const SPARE_BUFFERS: (usize, usize) = (16, 128 << 10);

/// The file descriptors that a worker opens: some for itself, and some for each transport on each device.
const WORKER_DESCRIPTORS: usize = 16;
const RESOURCE_DESCRIPTORS: usize = 4;
/// Two sockets if both sides connect at once, and one for the control connection.
const PEER_DESCRIPTORS: usize = 3;

/// The locked memory that a worker needs for RDMA. UCX's own buffers take some 80 MiB for each device, and a
/// communicator's staging and scratch memory 36 MiB.
const WORKER_LOCKED_BYTES: u64 = 256 << 20;
/// That leaves room to register a message of up to this length without another check.
const UNCHECKED_BYTES: usize = 16 << 20;

/// Over RDMA, UCX registers this memory, and keeps the registration for the next transfer at the same address. It must
/// therefore be the process's own pool or control segment, whose pages stay the same until UCX is told. Another process
/// or another library could replace the pages of its memory unseen, and the adapter would go on using the old ones.
#[derive(Clone, Copy)]
pub struct Memory {
    pub address: u64,
    pub bytes: usize,
    pub on_gpu: bool,
}

/// The GPU whose memory a worker is given.
#[derive(Clone, Copy)]
pub struct GpuAccess {
    pub context: &'static gpu::Context,
    /// Has a transfer fail rather than be copied by the driver. While any thread frees memory, loads a kernel or copies behind a
    /// stream that waits, the driver holds up such a copy until that stream has gone on.
    pub avoids_copies: bool,
}

/// A transfer that has been started.
#[derive(Clone, Copy)]
pub enum Ticket {
    Done,
    Failed,
    Pending(u64),
}

/// What an endpoint can be asked to do.
#[derive(Clone, Copy)]
enum Operation {
    ActiveMessage { address: u64, bytes: usize, flags: u32 },
    Data { tag: u64, memory: Memory },
    Flush,
}

/// What UCX's callbacks leave for us. They run only inside our own calls.
#[derive(Default)]
struct Inbox {
    messages: VecDeque<Vec<u8>>,
    /// Buffers for active messages in either direction.
    spares: Vec<Vec<u8>>,
    failures: Vec<(Handle, Status)>,
}

struct Request {
    handle: Handle,
    /// Only a receive can be cancelled.
    receives: bool,
}

pub struct Worker {
    library: &'static Library,
    handle: Handle,
    context: ManuallyDrop<Context>,
    /// Current in every call, if UCX takes GPU memory.
    gpu: Option<&'static gpu::Context>,
    uses_rdma: bool,
    /// The most endpoints that it will have.
    peers: usize,
    endpoints: FxHashMap<usize, Handle>,
    requests: FxHashMap<u64, Request>,
    issued: u64,
    /// The active messages that UCX still reads.
    outgoing: Vec<(Ticket, Vec<u8>)>,
    inbox: Box<RefCell<Inbox>>,
    greetings: Greetings,
    is_halted: bool,
    process: Process,
}

// SAFETY: the worker is in UCX's serialized mode, and `&mut self` keeps it to one thread at a time.
unsafe impl Send for Worker {}

unsafe extern "C" fn on_active_message(
    inbox: *mut c_void,
    _: *const c_void,
    _: usize,
    data: *mut c_void,
    length: usize,
    _: *const c_void,
) -> Status {
    if length > 0 && !data.is_null() {
        // SAFETY: the inbox outlives the worker, and an eager message's data lasts for this call.
        unsafe {
            let mut inbox = (*inbox.cast::<RefCell<Inbox>>()).borrow_mut();
            let mut message = inbox.spares.pop().unwrap_or_default();
            message.extend_from_slice(std::slice::from_raw_parts(data.cast::<u8>(), length));
            inbox.messages.push_back(message);
        }
    }
    UCS_OK
}

unsafe extern "C" fn on_failure(inbox: *mut c_void, endpoint: Handle, status: Status) {
    // SAFETY: the inbox outlives the worker.
    unsafe { &*inbox.cast::<RefCell<Inbox>>() }.borrow_mut().failures.push((endpoint, status));
}

impl Worker {
    /// Without `access`, the worker never calls the CUDA driver.
    pub fn new(library: &'static Library, devices: &Devices, peers: usize, access: Option<GpuAccess>) -> Result<Self> {
        census::refuse_forked_child()?;
        let gpu = access.map(|access| access.context);
        if devices.uses_rdma {
            limits::require_locked_memory(WORKER_LOCKED_BYTES)?;
        }
        let (ucp, _entered, mut handle) = (&library.functions, gpu.map(|gpu| gpu.enter()).transpose()?, null_mut());
        let (field_mask, thread_mode) = (UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_SERIALIZED);
        let context = without_signals(|| {
            let context = Context::new(library, devices, access)?;
            let own_descriptors = WORKER_DESCRIPTORS + RESOURCE_DESCRIPTORS * context.resources().len();
            limits::require_descriptors(own_descriptors + PEER_DESCRIPTORS * peers)?;
            let params = WorkerParams { field_mask, thread_mode, ..Default::default() };
            // SAFETY: the pointers are to locals.
            let status = unsafe { (ucp.ucp_worker_create)(context.handle, &params, &mut handle) };
            library.check(status, "make a worker").map(|()| context)
        })?;
        census::add_worker();
        let mut worker = Self {
            library,
            handle,
            gpu: if context.takes_gpu_memory() { gpu } else { None },
            context: ManuallyDrop::new(context),
            uses_rdma: devices.uses_rdma,
            peers,
            endpoints: FxHashMap::default(),
            requests: FxHashMap::default(),
            issued: 0,
            outgoing: vec![],
            inbox: Box::default(),
            greetings: Greetings::default(),
            is_halted: false,
            process: Process::current(),
        };
        let params = HandlerParams {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: 0,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_active_message),
            arg: &raw const *worker.inbox as usize,
        };
        // SAFETY: the inbox outlives the worker.
        library.check(unsafe { (ucp.ucp_worker_set_am_recv_handler)(handle, &params) }, "take active messages")?;
        if !worker.uses_rdma {
            worker.listen_for_greeting();
        }
        Ok(worker)
    }

    fn ucp(&self) -> &'static Functions {
        &self.library.functions
    }

    fn enter(&self) -> Option<Entered> {
        self.gpu?.enter().ok()
    }

    pub fn takes_gpu_memory(&self) -> bool {
        self.gpu.is_some()
    }

    /// The address for the network transports alone. Through the others, a peer on this machine could write to this
    /// process's memory even after the worker has gone.
    pub fn address(&mut self) -> Result<Vec<u8>> {
        let mut attributes = WorkerAttributes {
            field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
            address_flags: UCP_WORKER_ADDRESS_FLAG_NET_ONLY,
            ..Default::default()
        };
        // SAFETY: the address is copied before it is released.
        unsafe {
            self.library.check((self.ucp().ucp_worker_query)(self.handle, &mut attributes), "give its address")?;
            let address = std::slice::from_raw_parts(attributes.address as *const u8, attributes.address_length).into();
            (self.ucp().ucp_worker_release_address)(self.handle, attributes.address);
            Ok(address)
        }
    }

    /// It becomes readable when there is work, once [`Self::arm`] has returned true.
    pub fn wake_up_descriptor(&mut self) -> Result<OwnedFd> {
        let mut descriptor = -1;
        // SAFETY: the pointer is to a local, and the descriptor is open while the worker is.
        unsafe {
            self.library.check((self.ucp().ucp_worker_get_efd)(self.handle, &mut descriptor), "offer a wake-up")?;
            BorrowedFd::borrow_raw(descriptor).try_clone_to_owned().map_err(Error::system("Copying a file descriptor"))
        }
    }

    /// Does nothing the second time.
    ///
    /// # Safety
    /// `address` must be another worker's, which UCX parses without checks.
    pub unsafe fn connect(&mut self, peer: usize, address: &[u8]) -> Result<()> {
        if self.is_halted || self.endpoints.contains_key(&peer) {
            return Ok(());
        }
        // The other peers may be connecting at this moment, and UCX does not recover from an `accept` that fails.
        limits::require_descriptors(PEER_DESCRIPTORS * (1 + self.peers.saturating_sub(self.endpoints.len())))?;
        let params = EndpointParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr() as usize,
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrorHandler { cb: Some(on_failure), arg: &raw const *self.inbox as usize },
            ..Default::default()
        };
        let (_entered, mut endpoint) = (self.enter(), null_mut());
        // SAFETY: the caller's promise, and the inbox outlives the worker.
        self.library.check(unsafe { (self.ucp().ucp_ep_create)(self.handle, &params, &mut endpoint) }, "connect")?;
        self.endpoints.insert(peer, endpoint);
        if !self.uses_rdma {
            self.greet(peer);
        }
        Ok(())
    }

    /// # Safety
    /// The operation's memory must be valid until the ticket is no longer pending, or the worker has halted.
    #[inline]
    unsafe fn start(&mut self, peer: usize, operation: Operation) -> Ticket {
        let Some(&endpoint) = self.endpoints.get(&peer) else { return Ticket::Failed };
        if self.greetings.holds_back(peer) {
            self.issued += 1;
            return self.greetings.hold(self.issued, peer, operation);
        }
        let (_entered, ucp) = (self.enter(), self.ucp());
        // SAFETY: the endpoint is open, and the rest is the caller's promise.
        let request = unsafe {
            match operation {
                Operation::ActiveMessage { address, bytes, flags } => {
                    let op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
                    let params =
                        RequestParams { op_attr_mask, flags: flags | UCP_AM_SEND_FLAG_EAGER, ..Default::default() };
                    (ucp.ucp_am_send_nbx)(endpoint, 0, null(), 0, address as *const _, bytes, &params)
                }
                Operation::Data { tag, memory } => {
                    (ucp.ucp_tag_send_nbx)(endpoint, memory.address as *const _, memory.bytes, tag, &memory.params())
                }
                Operation::Flush => (ucp.ucp_ep_flush_nbx)(endpoint, &RequestParams::default()),
            }
        };
        self.track(request, false)
    }

    fn track(&mut self, handle: Handle, receives: bool) -> Ticket {
        match handle as isize {
            0 => Ticket::Done,
            status if (UCS_ERR_LAST.into()..0).contains(&status) => Ticket::Failed,
            _ => {
                self.issued += 1;
                self.requests.insert(self.issued, Request { handle, receives });
                Ticket::Pending(self.issued)
            }
        }
    }

    /// Whatever goes wrong shows in [`Self::take_failures`].
    pub fn post(&mut self, peer: usize, message: Vec<u8>) {
        let operation = Operation::ActiveMessage { address: message.as_ptr() as u64, bytes: message.len(), flags: 0 };
        // SAFETY: the active message is kept until its request has ended, or the worker.
        match unsafe { self.start(peer, operation) } {
            ticket @ Ticket::Pending(_) => self.outgoing.push((ticket, message)),
            _ => self.recycle(message),
        }
    }

    /// An empty buffer for an active message.
    pub fn blank(&mut self) -> Vec<u8> {
        self.inbox.get_mut().spares.pop().unwrap_or_default()
    }

    pub fn recycle(&mut self, mut message: Vec<u8>) {
        let (spares, (most, longest)) = (&mut self.inbox.get_mut().spares, SPARE_BUFFERS);
        if spares.len() < most && message.capacity() <= longest {
            message.clear();
            spares.push(message);
        }
    }

    /// # Safety
    /// The memory must be valid until the ticket is no longer pending, or the worker has halted.
    pub unsafe fn send(&mut self, peer: usize, tag: u64, memory: Memory) -> Ticket {
        // SAFETY: the caller's promise.
        unsafe { self.start(peer, Operation::Data { tag, memory }) }
    }

    /// Must come before a receive. A sender that cannot register its memory copies instead, but UCX 1.13 aborts a receiver.
    pub fn check_room_to_receive(&self, memory: Memory) -> Result<()> {
        if self.uses_rdma && memory.bytes > UNCHECKED_BYTES {
            limits::require_locked_memory(memory.bytes as u64)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::send`], and the memory must be writable.
    pub unsafe fn receive(&mut self, tag: u64, memory: Memory) -> Ticket {
        if self.is_halted {
            return Ticket::Failed;
        }
        let (_entered, address, params) = (self.enter(), memory.address as *mut c_void, memory.params());
        // SAFETY: the caller's promise.
        let request = unsafe { (self.ucp().ucp_tag_recv_nbx)(self.handle, address, memory.bytes, tag, !0, &params) };
        self.track(request, true)
    }

    /// A ticket for each peer, which is done once all that has been sent to that peer has arrived.
    pub fn flush(&mut self) -> Vec<(usize, Ticket)> {
        let peers = Vec::from_iter(self.endpoints.keys().copied());
        // SAFETY: a flush has no memory.
        peers.into_iter().map(|peer| (peer, unsafe { self.start(peer, Operation::Flush) })).collect()
    }

    /// What has become of a transfer. The old ticket is spent.
    pub fn check(&mut self, ticket: Ticket) -> Ticket {
        let Ticket::Pending(number) = ticket else { return ticket };
        let Some(&Request { handle, .. }) = self.requests.get(&number) else { return self.check_held(number) };
        // SAFETY: the request is ours until it is freed here.
        unsafe {
            let status = (self.ucp().ucp_request_check_status)(handle);
            if status == UCS_INPROGRESS {
                return ticket;
            }
            (self.ucp().ucp_request_free)(handle);
            self.requests.remove(&number);
            if status == UCS_OK { Ticket::Done } else { Ticket::Failed }
        }
    }

    /// Moves every transfer on, in both directions. Returns whether anything happened.
    pub fn progress(&mut self) -> bool {
        let _entered = self.enter();
        // SAFETY: the worker is open.
        let mut moved = !self.is_halted && unsafe { (self.ucp().ucp_worker_progress)(self.handle) } > 0;
        moved |= self.move_greetings();
        if !self.outgoing.is_empty() {
            let mut outgoing = std::mem::take(&mut self.outgoing);
            outgoing.retain(|(ticket, _)| matches!(self.check(*ticket), Ticket::Pending(_)));
            self.outgoing = outgoing;
        }
        moved
    }

    /// `Some(false)` if there is work already, and `None` if the descriptor cannot be relied on.
    pub fn arm(&mut self) -> Option<bool> {
        let _entered = self.enter();
        // SAFETY: the worker is open.
        let status = (!self.is_halted).then(|| unsafe { (self.ucp().ucp_worker_arm)(self.handle) })?;
        [UCS_OK, UCS_ERR_BUSY].contains(&status).then_some(status == UCS_OK)
    }

    pub fn take_active_message(&mut self) -> Option<Vec<u8>> {
        self.inbox.get_mut().messages.pop_front()
    }

    /// The peers whose endpoints have failed, and why.
    pub fn take_failures(&mut self) -> Vec<(usize, String)> {
        let failures = std::mem::take(&mut self.inbox.get_mut().failures);
        let peer_of = |failed| self.endpoints.iter().find(|(_, endpoint)| **endpoint == failed).map(|(peer, _)| *peer);
        failures
            .into_iter()
            .filter_map(|(failed, status)| Some((peer_of(failed)?, self.library.describe(status))))
            .collect()
    }

    /// The transports of the endpoints so far, such as `tcp/eth0`.
    pub fn transports(&self) -> Vec<String> {
        self.endpoints.keys().flat_map(|&peer| self.transports_to(peer, "lane[")).collect()
    }

    /// Of the lanes whose descriptions have that `mark`.
    fn transports_to(&self, peer: usize, mark: &str) -> Vec<String> {
        let (_entered, print) = (self.enter(), self.ucp().ucp_ep_print_info);
        // SAFETY: the endpoints are open.
        self.endpoints.get(&peer).map_or(vec![], |&endpoint| unsafe { transports_in(print, endpoint, mark) })
    }

    /// Whether only RDMA carries bulk data to that peer. The lanes for that have the roles `am_bw` and `rma_bw`.
    pub fn has_rdma_to(&self, peer: usize) -> bool {
        self.uses_rdma && are_rdma_alone(&self.transports_to(peer, "_bw#"))
    }

    /// Ends every transfer, and starts no more. Unlike dropping the worker, this never waits for a GPU.
    pub fn halt(&mut self) {
        if self.is_halted {
            return;
        }
        let (_entered, ucp) = (self.enter(), self.ucp());
        let force = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the requests and the endpoints are ours, and none is used again.
        unsafe {
            let receives = self.requests.values().filter(|request| request.receives);
            receives.for_each(|request| (ucp.ucp_request_cancel)(self.handle, request.handle));
            for endpoint in std::mem::take(&mut self.endpoints).into_values() {
                self.track((ucp.ucp_ep_close_nbx)(endpoint, &force), false);
            }
            let is_pending = |request: &Request| (ucp.ucp_request_check_status)(request.handle) == UCS_INPROGRESS;
            let deadline = Instant::now() + self.time_to_wind_down();
            while self.requests.values().any(is_pending) && Instant::now() < deadline {
                (ucp.ucp_worker_progress)(self.handle);
            }
            self.requests.drain().for_each(|(_, request)| (ucp.ucp_request_free)(request.handle));
        }
        self.greetings.abandon();
        self.is_halted = true;
    }

    /// A message that has half arrived may never end. Over TCP it writes nothing more without progress, but an adapter
    /// does until its key has been withdrawn.
    fn time_to_wind_down(&self) -> Duration {
        if self.uses_rdma {
            RDMA_WINDING_DOWN
        } else if self.library.aborts_on_unsent_reply {
            // A late wireup request would get a new connection, and its reply would wait for that.
            Duration::ZERO
        } else {
            TCP_WINDING_DOWN
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        self.halt();
        let _entered = self.enter();
        // SAFETY: neither is used again, and the worker goes before its context.
        unsafe {
            (self.ucp().ucp_worker_destroy)(self.handle);
            ManuallyDrop::drop(&mut self.context);
        }
        census::remove_worker();
    }
}

impl Memory {
    fn params(self) -> RequestParams {
        let memory_type = if self.on_gpu { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST };
        RequestParams { op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE, memory_type, ..Default::default() }
    }
}
