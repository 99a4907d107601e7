//! Sends and receives between processes. A send leaves a message and does not wait; the receiver maps its copy and
//! reads it. No other process takes part.

use super::offer::RemoteAddress;
use super::queue::{Content, Envelope, MessageQueue, Unwanted, numbered};
use super::setup::Route;
use super::{MultiProcess, Stage};
use crate::communicator::cancellation::{LastWait, cancelled};
use crate::communicator::jobs;
use crate::communicator::mailbox::nothing_sent;
use crate::communicator::request::{Kind, Pair, Request};
use crate::control::{Pace, Set, each_of};
use crate::memory::{self, Allocation, Device, Home, Span};
use crate::tensor;
use crate::transport::descriptor_server::DescriptorRequest;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

impl MultiProcess {
    /// A message outlives its sender, even one that has failed the group as it left. But a stream whose flags a failure
    /// has forced sends whatever it has, so a message in GPU memory cannot be trusted then.
    pub(super) fn stage_of_exchange(&mut self, request: &Request) -> Stage {
        let is_salvage = !request.is_mutual()
            && self.group.members.first_error().is_some()
            && !matches!(self.setup.route, Route::CudaIpc { .. })
            && jobs::check_own(request, &self.ranks).is_ok()
            && self.queue.awaited(request.pairs().1) == 0;
        if is_salvage { Stage::Salvaging } else { Stage::Exchanging }
    }

    pub(super) fn exchange(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<()> {
        let (sends, recvs) = request.pairs();
        if let Err(refusal) = jobs::check_own(request, &self.ranks).and_then(|()| self.check_within(request)) {
            self.refuse_messages(sends, if request.is_mutual() { recvs } else { &[] }, &refusal.to_string());
            return Err(refusal);
        }
        let mut filled = std::mem::take(&mut self.queue.filled);
        let confirms = filled.confirms(request, |pair| self.queue.peek(pair, 0).is_some());
        self.queue.filled = filled;
        let on_gpus = matches!(self.setup.route, Route::CudaIpc { .. });
        if let Some(gpus) = self.setup.gpus.as_mut().filter(|_| request.order.waits() || !on_gpus || confirms) {
            gpus.settle(&request.order, caller)?;
        }
        if confirms {
            return Ok(());
        }
        let is_unsent = |&(pair, nth): &(Pair, usize)| {
            let earlier = || nth.checked_sub(sends.iter().filter(|&&sent| sent == pair).count());
            self.ranks.holds(pair.from) && earlier().is_some_and(|nth| self.queue.peek(pair, nth).is_none())
        };
        if let Some((pair, _)) = numbered(recvs).find(is_unsent) {
            return nothing_sent(pair);
        }
        if !sends.is_empty() {
            self.send(request, sends, on_gpus, caller)?;
            self.pairing.note_send();
        }
        if !recvs.is_empty() {
            self.await_messages(request, None, caller)?;
            self.check_messages(request, recvs)?;
            self.stage = Stage::Running;
            self.receive(request, recvs, on_gpus, caller)?;
            self.pairing.note_delivery(recvs);
        }
        self.queue.filled.record(request);
        Ok(())
    }

    /// A `send_recv` within this process must not leave a message behind if its sizes differ.
    fn check_within(&self, request: &Request) -> Result<()> {
        match (request.kind, request.inputs, request.outputs) {
            (Kind::SendRecv(Pair { from, to }), [input], [output]) if input.bytes() != output.bytes() => {
                bail!(
                    Argument,
                    "Unequal sizes: rank {from}'s tensor has {} bytes, but rank {to}'s output has {}",
                    input.bytes(),
                    output.bytes()
                )
            }
            _ => Ok(()),
        }
    }

    /// Tells each receiver in another process, so that it does not wait for the message, and drops those of `recvs`.
    pub fn refuse_messages(&mut self, sends: &[Pair], recvs: &[Pair], reason: &str) {
        let reason: String =
            reason.char_indices().take_while(|(at, _)| *at < 180).map(|(_, message)| message).collect();
        let Self { ranks, queue, group, pairing, .. } = self;
        let round = group.round();
        if recvs.is_empty() {
            pairing.note_refusal(round, sends.is_empty());
        }
        recvs
            .iter()
            .filter(|pair| ranks.holds(pair.to) && !ranks.holds(pair.from) && pair.from < ranks.size)
            .for_each(|&pair| queue.discard(pair, Unwanted::Always));
        for &pair in sends.iter().filter(|pair| ranks.holds(pair.from) && !ranks.holds(pair.to) && pair.to < ranks.size)
        {
            let to = group.members.ranks.process_of(pair.to);
            if queue.reclaim(to, 1) {
                queue.post(&Envelope { pair, round, bytes: 0, dtype: None, content: Err(reason.clone()) }, None, true);
                queue.publish(1 << to);
            }
        }
    }

    /// For receives that raise an earlier call's error instead of running. If the senders do the same, their refusals must
    /// not fail the next receives too.
    pub fn forget_refusals(&mut self, recvs: &[Pair]) {
        for &pair in recvs.iter().filter(|pair| pair.from < self.ranks.size && !self.ranks.holds(pair.from)) {
            self.queue.discard(pair, Unwanted::IfRefusal);
        }
    }

    fn send(&mut self, request: &Request, sends: &[Pair], on_gpus: bool, caller: &mut dyn Caller) -> Result<()> {
        let (members, queue) = (self.group.members.clone(), &mut self.queue);
        let receivers = sends.iter().fold(0, |set: Set, pair| set | 1 << members.ranks.process_of(pair.to));
        if receivers & members.gone() != 0 {
            return Err(members.lose(receivers & members.gone()));
        }
        if receivers >> members.me & 1 == 1 && !queue.reclaim(members.me, sends.len()) {
            bail!(Communicator, "Too many messages are pending between this process's own ranks. Receive some first.");
        }
        let await_room = || {
            let full = members.any_where(|to| receivers >> to & 1 == 1 && !queue.reclaim(to, sends.len()));
            if full != 0 {
                // The receiver may be waiting for room in the same way.
                queue.drop_unwanted();
            }
            Ok(Pace::until_none_of(full))
        };
        members.drive_until(|| receivers, true, caller, await_room)?;

        // A message that has a slot needs no memory of its own.
        let allocate = |(pair, input): (&Pair, &Span)| {
            let has_slot = self.queue.has_slot(members.ranks.process_of(pair.to), input.bytes(), sends.len());
            let device = if on_gpus { self.ranks.device_of(pair.from) } else { Device::Host };
            (!has_slot).then(|| memory::allocate_collecting(device, input.bytes(), caller)).transpose()
        };
        let copies = sends.iter().zip(request.inputs).map(allocate).collect::<Result<SmallVec<[_; 2]>>>();
        let copies =
            copies.inspect_err(|refusal| self.refuse_messages(sends, request.pairs().1, &refusal.to_string()))?;
        self.stage = Stage::Running;
        let mut messages = SmallVec::<[(usize, u64); 2]>::new();
        for ((&pair, input), copy) in sends.iter().zip(request.inputs).zip(&copies) {
            let to = members.ranks.process_of(pair.to);
            let content = Ok(self.place(to, copy.as_ref(), on_gpus, caller)?);
            if !on_gpus {
                let address = copy.as_ref().map_or_else(|| self.queue.next_slot(to), |copy| copy.address());
                // SAFETY: the allocation is held, or the slot is free and large enough.
                tensor::copy(unsafe { Span::new(address, input.bytes(), Device::Host) }, *input, caller)?;
            }
            let (round, dtype) = (self.group.round(), input.dtype.or(request.dtype));
            let envelope = Envelope { pair, round, bytes: input.bytes(), dtype, content };
            messages.push((to, self.queue.post(&envelope, copy.clone(), !on_gpus)));
        }
        if let Some(gpus) = self.setup.gpus.as_mut().filter(|_| on_gpus) {
            gpus.on_stream(&request.order, Box::new((caller.keep_alive(), copies.clone())), caller, |gpus, hub, _| {
                let sent = sends.iter().zip(request.inputs).zip(copies.iter().flatten());
                for (((pair, input), copy), (to, number)) in sent.zip(messages) {
                    // SAFETY: the tensor, the copy and the control segments are held until the call is over.
                    unsafe {
                        gpus.copy(hub, pair.from, copy.address(), input.address(), input.bytes())?;
                        hub.write(&members.mine().rings[to].message(number).filled, number)?;
                    }
                }
                // Published last: a receiver's stream must never wait for work that has yet to be queued.
                self.queue.publish(receivers);
                Ok(())
            })?;
        } else {
            self.queue.publish(receivers);
        }
        self.stage = Stage::Exchanging;
        Ok(())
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
        if on_gpus && self.queue.is_new_to(to, home.id) {
            members.await_reply(to, DescriptorRequest::push(&members.peer(to).contact, home.id)?, caller)?;
        }
        Ok(Content::Remote(RemoteAddress::new(home, copy.address())))
    }

    /// Waits for the call's messages from other processes, or until `gives_way` returns true. Returns whether they have
    /// all come. Without `gives_way`, a sender that waits in a later collective is a mismatch.
    pub(super) fn await_messages(
        &mut self,
        request: &Request,
        gives_way: Option<&(dyn Fn() -> bool + Sync)>,
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let (_, recvs) = request.pairs();
        let is_cancellable = gives_way.is_none() && !request.is_mutual();
        let Some(sender) = self.await_senders(|queue| queue.awaited(recvs), gives_way, is_cancellable, caller)? else {
            return Ok(self.queue.awaited(recvs) == 0);
        };
        if request.inputs.is_empty() {
            let theirs = self.members().ranks.first_of(sender);
            self.group.refuse(&format!("it waits for a message from rank {theirs}"), caller)?;
        } else {
            // The call's own messages have gone out, and a later receive would take them for those of the next call.
            self.stage = Stage::Running;
        }
        Err(self.collective_instead(sender))
    }

    /// Before a collective: waits for the messages of the exchanges that this process has refused. A sender that has made a
    /// collective instead would take this one for it.
    #[cold]
    pub(super) fn await_unwanted(&mut self, caller: &mut dyn Caller) -> Result<()> {
        let Some(sender) = self.await_senders(MessageQueue::drop_unwanted, None, false, caller)? else { return Ok(()) };
        self.stage = Stage::Running;
        Err(self.collective_instead(sender))
    }

    fn collective_instead(&self, sender: usize) -> Error {
        let (mine, theirs) = (self.ranks.first, self.members().ranks.first_of(sender));
        Error::Mismatch(format!(
            "Rank {mine} asked for a message from rank {theirs}, but rank {theirs} for a collective without sending it"
        ))
    }

    /// Waits until `awaited` names no process, or `gives_way`. Without that, it returns one that waits in a later collective.
    fn await_senders(
        &mut self,
        awaited: impl Fn(&mut MessageQueue) -> Set + Sync,
        gives_way: Option<&(dyn Fn() -> bool + Sync)>,
        is_cancellable: bool,
        caller: &mut dyn Caller,
    ) -> Result<Option<usize>> {
        let Self { group, queue, .. } = self;
        let (needed, mut stuck) = (AtomicU64::new(0), 0);
        let last_wait = LastWait::default();
        let step = || {
            // The records are read first, so that a message that was sent before its sender's record is seen.
            let (ahead, awaited) = (if gives_way.is_some() { 0 } else { group.waiting_ahead() }, awaited(queue));
            needed.store(awaited, Release);
            stuck = ahead & awaited;
            if awaited != 0 && is_cancellable && group.members.is_destroy_waiting.load(Acquire) && last_wait.is_over() {
                return Err(cancelled());
            }
            let stops = stuck != 0 || (awaited != 0 && gives_way.is_some_and(|gives_way| gives_way()));
            Ok(if stops { Pace::Done } else { Pace::until_none_of(awaited) })
        };
        group.members.drive_until(|| needed.load(Acquire), true, caller, step)?;
        Ok(each_of(stuck).next())
    }

    fn check_messages(&mut self, request: &Request, recvs: &[Pair]) -> Result<()> {
        for ((pair, nth), output) in numbered(recvs).zip(request.outputs) {
            let Some(Envelope { round, bytes, dtype, content, .. }) = self.queue.peek(pair, nth).cloned() else {
                return nothing_sent(pair);
            };
            let Pair { from, to } = pair;
            let fault = match (content, dtype.zip(output.dtype.or(request.dtype))) {
                _ if round > self.group.round() && !request.inputs.is_empty() => {
                    self.stage = Stage::Running;
                    bail!(
                        Mismatch,
                        "Rank {to} asked for an exchange, but rank {from} first for a collective that it refused"
                    )
                }
                (Err(reason), _) if self.pairing.may_be_skipped(pair, round) => {
                    self.stage = Stage::Running;
                    bail!(
                        Mismatch,
                        "Ranks {from} and {to} have both refused a message, and can no longer tell which send goes with which \
                         receive. Call shrink to go on. Rank {from}'s reason: {reason}"
                    )
                }
                (Err(reason), _) => {
                    self.pairing.note_delivery(recvs);
                    recvs.iter().for_each(|&pair| self.queue.discard(pair, Unwanted::Always));
                    bail!(
                        Mismatch,
                        "Rank {to} asked for a message, but rank {from} refused the call that sends it: {reason}"
                    )
                }
                _ if bytes != output.bytes() => format!(
                    "Unequal sizes: rank {from} sent {bytes} bytes, but rank {to}'s output has {}",
                    output.bytes()
                ),
                (_, Some((sent, held))) if sent != held => {
                    format!("Unequal dtypes: rank {from} sent {sent}, but rank {to}'s output is {held}")
                }
                _ => continue,
            };
            recvs.iter().filter(|_| request.is_mutual()).for_each(|&pair| self.queue.discard(pair, Unwanted::Always));
            let message = format!(
                "{fault}. The message {}.",
                if request.is_mutual() { "has been dropped" } else { "is still pending" }
            );
            return Err(if self.ranks.holds(from) { Error::Argument(message) } else { Error::Mismatch(message) });
        }
        Ok(())
    }

    fn receive(&mut self, request: &Request, recvs: &[Pair], on_gpus: bool, caller: &mut dyn Caller) -> Result<()> {
        let (members, mut messages, mut imports) = (&self.group.members, vec![], vec![]);
        for (&pair, output) in recvs.iter().zip(request.outputs) {
            let ((number, envelope), from) = (self.queue.take(pair)?, members.ranks.process_of(pair.from));
            let source = match envelope.content.map_err(Error::Mismatch)? {
                Content::Slot => members.segment(from).slot(members.me, number),
                Content::Local(address) => address,
                Content::Remote(RemoteAddress { home: Home::ARENA, offset }) => {
                    members.peer(from).view(offset, envelope.bytes)?
                }
                Content::Remote(RemoteAddress { home, offset }) => {
                    imports.push(members.import(from, home, &self.setup.distinct, caller)?);
                    imports[imports.len() - 1].address() + offset
                }
            };
            if on_gpus {
                messages.push((from, number, source));
            } else {
                // SAFETY: the sender keeps its copy until the message is acknowledged.
                tensor::copy(*output, unsafe { Span::new(source, envelope.bytes, Device::Host) }, caller)?;
                self.queue.acknowledge(from, number);
            }
        }
        let Some(gpus) = self.setup.gpus.as_mut().filter(|_| on_gpus) else { return Ok(()) };
        gpus.watchdog.is_receiving.store(true, Release);
        let held: KeepAlive = Box::new((caller.keep_alive(), imports));
        gpus.on_stream(&request.order, held, caller, |gpus, hub, _| {
            for ((pair, output), (from, number, source)) in recvs.iter().zip(request.outputs).zip(messages) {
                let message = members.segment(from).rings[members.me].message(number);
                // SAFETY: the tensor, the mapping and the control segments are held until the call is over.
                unsafe {
                    if message.filled.load(Acquire) != number && from != members.me {
                        gpus.watchdog.expect_message(from, number);
                        hub.wait_until(&message.filled, number)?;
                    }
                    gpus.copy(hub, pair.to, output.address(), source, output.bytes())?;
                    hub.write(&message.taken, number)?;
                }
            }
            Ok(())
        })
    }
}
