//! Messages that go as copies. A send leaves one and does not wait, and the receiver maps it and reads it.

use super::rings::{Arrival, Content, Envelope};
use super::{MultiProcess, Stage};
use crate::communicator::message_queue::{Message, nothing_sent};
use crate::communicator::request::Request;
use crate::control::Pace;
use crate::ipc::descriptor_server::DescriptorRequest;
use crate::memory::{self, Allocation, Device, Home, Span};
use crate::set::Set;
use crate::tensor::{self, Upload};
use crate::transport::{self, PeerMemory, RemoteAddress};
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Between processes that take turns on a GPU, a message of up to this size is quicker through the host than a turn is.
const MOST_BYTES_THROUGH_HOST: usize = 256 << 10;

/// A message that a GPU copies from or to a local rank's tensor.
struct OnGpu {
    rank: usize,
    tensor: Span,
    peer: usize,
    /// Its number in its sender's ring, and the address of its copy.
    number: u64,
    copy: u64,
}

impl MultiProcess {
    /// The host makes or reads the copies of messages that do not stay on the GPUs, so the call's streams must be idle for those.
    pub(super) fn settle_for(
        &mut self,
        mut ranks: impl Iterator<Item = usize>,
        request: &Request,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        let (Some(gpus), links) = (&mut self.setup.gpus, &self.setup.links) else { return Ok(()) };
        let stays_on_gpus = |rank| links.keeps_messages_on_gpus(self.group.members.ranks.process_of(rank));
        if ranks.all(stays_on_gpus) {
            return Ok(());
        }
        gpus.finish_with_replays(caller)?;
        gpus.engine.status().check()?;
        // One that waits has been settled.
        if request.order.waits() { Ok(()) } else { gpus.settle(&request.order, caller) }
    }

    /// Sends the call's messages, but for those to the ranks that they have been `streamed` to.
    pub(super) fn send_copies(&mut self, request: &Request, streamed: Set, caller: &mut dyn Caller) -> Result<()> {
        let (sends, recvs) = request.pairs();
        let unsent = || (0..sends.len()).filter(|&index| !streamed.has(sends[index].to));
        if unsent().next().is_none() {
            return Ok(());
        }
        self.settle_for(unsent().map(|index| sends[index].to), request, caller)?;
        let (members, rings) = (self.group.members.clone(), &mut self.rings);
        let receivers = Set::from_iter(unsent().map(|index| members.ranks.process_of(sends[index].to)));
        if (receivers & members.gone()).any() {
            return Err(members.lose(receivers & members.gone()));
        }
        if receivers.has(members.me) && !rings.reclaim(members.me, sends.len()) {
            bail!(Communicator, "Too many messages are pending between this process's own ranks. Receive some first.");
        }
        let await_room = || {
            let full =
                Set::from_iter(receivers.iter().filter(|&to| to != members.me && !rings.reclaim(to, sends.len())));
            if full.any() {
                // The receiver may be waiting for room in the same way.
                rings.drop_unwanted();
            }
            Ok(Pace::until_none_of(full))
        };
        members.drive_until(|| receivers, true, caller, await_room)?;

        // A message that has a slot needs no memory of its own.
        let allocate = |index: usize| {
            let (pair, input) = (sends[index], &request.inputs[index]);
            let to = members.ranks.process_of(pair.to);
            let has_slot = self.rings.has_slot(to, input.bytes(), sends.len());
            let on_gpus = self.keeps_on_gpus(to, input, request);
            let device = if on_gpus { self.ranks.device_of(pair.from) } else { Device::Host };
            (!has_slot).then(|| memory::allocate_collecting(device, input.bytes(), caller)).transpose()
        };
        let copies = unsent().map(allocate).collect::<Result<SmallVec<[_; 2]>>>();
        let copies = copies.inspect_err(|refusal| self.refuse_messages(sends, recvs, &refusal.to_string()))?;
        self.stage = Stage::Running;
        let mut on_stream = vec![];
        for (index, copy) in unsent().zip(&copies) {
            let (pair, input) = (sends[index], &request.inputs[index]);
            let to = members.ranks.process_of(pair.to);
            let on_gpus = self.keeps_on_gpus(to, input, request);
            let content = Ok(self.place(to, copy.as_ref(), on_gpus, caller)?);
            let address = copy.as_ref().map_or_else(|| self.rings.next_slot(to), |copy| copy.address());
            if !on_gpus {
                // SAFETY: the allocation is held, or the slot is free and large enough.
                let copy = unsafe { Span::new(address, input.bytes(), Device::Host) };
                tensor::copy_as_team(copy, *input, self.setup.resources.threads, caller)?;
            }
            let (round, dtype) = (self.group.round(), input.dtype.or(request.dtype));
            let envelope = Envelope { pair, round, bytes: input.bytes(), dtype, label: request.label(index), content };
            let number = self.rings.post(&envelope, copy.clone(), !on_gpus);
            if on_gpus {
                on_stream.push(OnGpu { rank: pair.from, tensor: *input, peer: to, number, copy: address });
            }
        }
        if let Some(gpus) = &mut self.setup.gpus
            && !on_stream.is_empty()
        {
            gpus.on_stream(&request.order, Box::new((caller.keep_alive(), copies.clone())), caller, |gpus, hub, _| {
                for OnGpu { rank, tensor, peer, number, copy } in on_stream {
                    // SAFETY: the tensor, the copy and the control segments are held until the call is over.
                    unsafe {
                        gpus.copy(hub, rank, copy, tensor.address(), tensor.bytes())?;
                        hub.write(&members.ring(members.me, peer).message(number).filled, number)?;
                    }
                }
                // Published last: a receiver's stream must not wait long for work that has yet to be queued.
                self.rings.publish(receivers);
                Ok(())
            })?;
        } else {
            self.rings.publish(receivers);
        }
        self.stage = Stage::Exchanging;
        Ok(())
    }

    /// Whether a message's copy lies on its sender's GPU. A call on a stream cannot wait for a copy to the host.
    fn keeps_on_gpus(&self, to: usize, input: &Span, request: &Request) -> bool {
        let links = &self.setup.links;
        let avoids_turn = links.take_turns
            && to != self.members().me
            && request.order.waits()
            && input.bytes() <= MOST_BYTES_THROUGH_HOST;
        links.keeps_messages_on_gpus(to) && !avoids_turn
    }

    /// Where process `to` will find a message's copy. It is given a GPU's slab now, since this process may end first.
    fn place(
        &mut self,
        to: usize,
        copy: Option<&Arc<Allocation>>,
        on_gpus: bool,
        caller: &mut dyn Caller,
    ) -> Result<Content> {
        let (Some(copy), members) = (copy, &self.group.members) else { return Ok(Content::Slot) };
        if to == members.me {
            return Ok(Content::Local(copy.address()));
        }
        let home = copy.home().ok_or(Error::Interrupted)?;
        if on_gpus && self.rings.is_new_to(to, home.id) {
            members.await_reply(to, DescriptorRequest::push(&members.peer(to).contact, home.id)?, caller)?;
        }
        Ok(Content::Remote(RemoteAddress::new(home, copy.address())))
    }

    /// Reads the call's messages, which have been checked, but for those that have been `streamed`.
    pub(super) fn take_copies(&mut self, request: &Request, streamed: Set, caller: &mut dyn Caller) -> Result<()> {
        let (members, (_, recvs)) = (&self.group.members, request.pairs());
        let (mut on_stream, mut uploads, mut imports) = (vec![], vec![], vec![]);
        for (&pair, output) in recvs.iter().zip(request.outputs).filter(|(pair, _)| !streamed.has(pair.from)) {
            let Some(Message { bytes, content: Arrival { number, content: Ok(content), .. }, .. }) =
                self.rings.queue.take(pair)
            else {
                return nothing_sent(pair);
            };
            let from = members.ranks.process_of(pair.from);
            let source = match content {
                Content::Slot => members.ring(from, members.me).slot(number),
                Content::Local(address) => address,
                Content::Remote(remote) => {
                    let memory = PeerMemory { process: from, remote, bytes, gpus: &self.setup.distinct };
                    let mapped = transport::map(members, &memory, caller)?;
                    imports.extend(mapped.import);
                    mapped.address
                }
            };
            let is_on_host = matches!(content, Content::Remote(remote) if remote.home == Home::ARENA);
            match self.setup.gpus.as_ref().filter(|_| self.setup.links.keeps_messages_on_gpus(from)) {
                Some(_) if !is_on_host => {
                    on_stream.push(OnGpu { rank: pair.to, tensor: *output, peer: from, number, copy: source });
                    continue;
                }
                // SAFETY: the sender keeps its copy until the message is acknowledged.
                Some(gpus) => uploads
                    .push((pair.to, *output, unsafe { Upload::new(source, bytes, gpus.id_of(pair.to), caller)? })),
                None => {
                    // SAFETY: as above.
                    let copy = unsafe { Span::new(source, bytes, Device::Host) };
                    tensor::copy_as_team(*output, copy, self.setup.resources.threads, caller)?;
                }
            }
            self.rings.acknowledge(from, number);
        }
        let Some(gpus) = self.setup.gpus.as_mut().filter(|_| on_stream.len() + uploads.len() > 0) else {
            return Ok(());
        };
        gpus.watchdog.is_receiving.fetch_or(!on_stream.is_empty(), Release);
        let held: KeepAlive = Box::new((caller.keep_alive(), imports, uploads.clone()));
        gpus.on_stream(&request.order, held, caller, |gpus, hub, _| {
            for (rank, tensor, upload) in uploads {
                // SAFETY: the tensor and the upload are held until the call is over.
                gpus.on_gpu_of(rank, hub, |stream| unsafe { upload.queue(stream, tensor.address()) })?;
            }
            for OnGpu { rank, tensor, peer: from, number, copy } in on_stream {
                let message = members.ring(from, members.me).message(number);
                // SAFETY: the tensor, the mapping and the control segments are held until the call is over.
                unsafe {
                    if message.filled.load(Acquire) != number && from != members.me {
                        gpus.watchdog.expect_message(from, number);
                        hub.wait_until(&message.filled, number)?;
                    }
                    gpus.copy(hub, rank, tensor.address(), copy, tensor.bytes())?;
                    hub.write(&message.taken, number)?;
                }
            }
            Ok(())
        })
    }
}
