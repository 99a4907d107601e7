//! Sends and receives between processes: which message meets which receive, and what an error does to them. No other process takes
//! part. The bytes go by `streaming` or by `copies`.

use super::pairing::{Failed, Oldest, Pairing};
use super::rings::{Arrival, Envelope, Refusal, Rings, Unwanted};
use super::streaming::{self, Accepted, Streamed};
use super::{MultiProcess, Stage};
use crate::communicator::cancellation::{LastWait, cancelled};
use crate::communicator::jobs;
use crate::communicator::message_queue::{Heading, count_of, nothing_sent, numbered};
use crate::communicator::request::{Kind, Pair, Request};
use crate::control::{Group, Pace};
use crate::set::{Set, SharedSet};
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use std::sync::atomic::Ordering::Acquire;

impl MultiProcess {
    /// A message outlives its sender, even one that has failed the group as it left. But a stream whose flags a failure
    /// has forced sends whatever it has, so a message in GPU memory cannot be trusted then.
    pub(super) fn stage_of_exchange(&mut self, request: &Request) -> Stage {
        let is_salvage = !request.is_mutual()
            && self.group.members.first_error().is_some()
            && jobs::check_own(request, &self.ranks).is_ok()
            && !self.peers_of(request).any(|peer| self.setup.links.keeps_messages_on_gpus(peer))
            && self.rings.awaited(request.pairs().1).is_empty();
        if is_salvage { Stage::Salvaging } else { Stage::Exchanging }
    }

    /// The process at the other end of each of the call's messages.
    fn peers_of(&self, request: &Request) -> impl Iterator<Item = usize> {
        let (sends, recvs) = request.pairs();
        let ranks = sends.iter().map(|pair| pair.to).chain(recvs.iter().map(|pair| pair.from));
        ranks.map(|rank| self.members().ranks.process_of(rank))
    }

    pub(super) fn exchange(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<()> {
        let (sends, recvs) = request.pairs();
        if let Err(refusal) = jobs::check_own(request, &self.ranks).and_then(|()| self.check_within(request)) {
            self.refuse_messages(sends, if request.is_mutual() { recvs } else { &[] }, &refusal.to_string());
            return Err(refusal);
        }
        if request.order.capture.is_some() {
            return self.capture_messages(request, caller);
        }
        if let ([], [pair]) = (sends, recvs) {
            self.rings.collect_for(*pair, 1);
        }
        let confirms = self.rings.queue.confirms(request);
        if let Some(gpus) = &mut self.setup.gpus
            && (request.order.waits() || confirms)
        {
            gpus.settle(&request.order, caller)?;
        }
        if confirms {
            return Ok(());
        }
        let is_unsent = |&(pair, nth): &(Pair, usize)| {
            let needed = (nth + 1).saturating_sub(count_of(pair, sends));
            self.ranks.holds(pair.from) && !self.rings.collect_for(pair, needed)
        };
        if let Some((pair, _)) = numbered(recvs).find(is_unsent) {
            return nothing_sent(pair);
        }
        let mut streamed = Streamed::default();
        if !sends.is_empty() {
            streamed = self.propose_streaming(request, caller)?;
            let outcome = self.send_copies(request, streamed.to, caller);
            self.fail_if_half_done(outcome, streamed.to | streamed.from)?;
            self.pairing.note_send(self.group.round());
        }
        if !recvs.is_empty() {
            let outcome = self.receive(request, &mut streamed.from, caller);
            self.fail_if_half_done(outcome, streamed.from)?;
            self.pairing.note_delivery(recvs);
        }
        self.rings.queue.record(request);
        Ok(())
    }

    /// Waits for the pair's next message, and leaves it pending.
    pub fn probe(&mut self, pair: Pair, caller: &mut dyn Caller) -> Result<Heading> {
        if !self.rings.collect_for(pair, 1) {
            let recvs = &[pair];
            let request = Request::new(Kind::Exchange { sends: &[], recvs }, &[]);
            self.attempt(Stage::Exchanging, caller, |this, caller| {
                match this.await_senders(|_, rings, _| Ok(rings.awaited(recvs)), None, true, caller)? {
                    Some(sender) => this.meet_collective(&request, sender, caller),
                    None => Ok(()),
                }
            })?;
        }
        self.rings.queue.heading(pair)
    }

    /// Messages that have been streamed cannot be taken back, so an error in the rest of their call fails the group.
    fn fail_if_half_done(&mut self, outcome: Result<()>, streamed: Set) -> Result<()> {
        if outcome.is_err() && streamed.any() {
            self.stage = Stage::Running;
        }
        outcome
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
        let Self { ranks, rings, group, pairing, .. } = self;
        let round = group.round();
        let failed = match (sends, recvs) {
            ([], []) => Failed::Receive,
            (_, []) => Failed::Send,
            _ => Failed::Exchange,
        };
        pairing.note_error(failed, round);
        let comes_from_peer = |pair: &&Pair| ranks.holds(pair.to) && !ranks.holds(pair.from) && pair.from < ranks.size;
        recvs.iter().filter(comes_from_peer).for_each(|&pair| rings.discard(pair, Unwanted::Always));
        let goes_to_peer = |pair: &&Pair| ranks.holds(pair.from) && !ranks.holds(pair.to) && pair.to < ranks.size;
        let receiver = |pair: &Pair| group.members.ranks.process_of(pair.to);
        for &pair in sends.iter().filter(goes_to_peer) {
            let to = receiver(&pair);
            let messages = sends.iter().filter(goes_to_peer).filter(|other| receiver(other) == to).count();
            if rings.reclaim(to, 1) {
                let content = Err(Refusal { reason: reason.clone(), messages });
                rings.post(&Envelope { pair, round, bytes: 0, dtype: None, label: String::new(), content }, None, true);
                rings.publish(Set::of(to));
            }
        }
    }

    /// For receives that raise an earlier call's error instead of running. If the senders do the same, their refusals must
    /// not fail the next receives too.
    pub fn forget_refusals(&mut self, recvs: &[Pair]) {
        for &pair in recvs.iter().filter(|pair| pair.from < self.ranks.size && !self.ranks.holds(pair.from)) {
            self.rings.discard(pair, Unwanted::IfRefusal);
        }
    }

    /// Waits for the copies of the call's messages from other processes, or until `gives_way` returns true. Returns whether they
    /// have all come.
    pub(super) fn await_copies(
        &mut self,
        request: &Request,
        gives_way: &(dyn Fn() -> bool + Sync),
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let (_, recvs) = request.pairs();
        self.await_senders(|_, rings, _| Ok(rings.awaited(recvs)), Some(gives_way), false, caller)?;
        Ok(self.rings.awaited(recvs).is_empty())
    }

    /// Receives the call's messages, but for those from the ranks that have `streamed` them. More may come to do that.
    fn receive(&mut self, request: &Request, streamed: &mut Set, caller: &mut dyn Caller) -> Result<()> {
        let (recvs, may_stream) = (request.pairs().1, self.may_stream(request));
        loop {
            let mut accepted = Accepted::after(*streamed);
            let awaited = |group: &Group, rings: &mut Rings, pairing: &Pairing| match may_stream {
                true => accepted.accept_alone(request, group, rings, pairing),
                false => Ok(rings.awaited(recvs)),
            };
            if let Some(sender) = self.await_senders(awaited, None, !request.is_mutual(), caller)? {
                return self.meet_collective(request, sender, caller);
            }
            if accepted.is_empty() {
                break;
            }
            *streamed = self.launch_messages(accepted, request, caller)?.from;
        }
        let copied = || recvs.iter().filter(|pair| !streamed.has(pair.from));
        if copied().next().is_none() {
            return Ok(());
        }
        self.check_messages(request, *streamed)?;
        self.settle_for(copied().map(|pair| pair.from), request, caller)?;
        self.stage = Stage::Running;
        self.take_copies(request, *streamed, caller)
    }

    /// Fails a receive whose sender waits in a later collective.
    fn meet_collective(&mut self, request: &Request, sender: usize, caller: &mut dyn Caller) -> Result<()> {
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
        let Some(sender) =
            self.await_senders(|group, rings, _| streaming::drop_unwanted(group, rings), None, false, caller)?
        else {
            return Ok(());
        };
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
        mut awaited: impl FnMut(&Group, &mut Rings, &Pairing) -> Result<Set> + Send,
        gives_way: Option<&(dyn Fn() -> bool + Sync)>,
        is_cancellable: bool,
        caller: &mut dyn Caller,
    ) -> Result<Option<usize>> {
        let Self { group, rings, pairing, .. } = self;
        let (needed, mut stuck) = (SharedSet::default(), Set::NONE);
        let last_wait = LastWait::default();
        let step = || {
            // The records are read first, so that a message that was sent before its sender's record is seen.
            let (ahead, awaited) =
                (if gives_way.is_some() { Set::NONE } else { group.waiting_ahead() }, awaited(group, rings, pairing)?);
            needed.store(awaited);
            stuck = ahead & awaited;
            if awaited.any() && is_cancellable && group.members.is_destroy_waiting.load(Acquire) && last_wait.is_over()
            {
                return Err(cancelled());
            }
            let stops = stuck.any() || (awaited.any() && gives_way.is_some_and(|gives_way| gives_way()));
            Ok(if stops { Pace::Done } else { Pace::until_none_of(awaited) })
        };
        let outcome = group.members.drive_until(|| needed.load(), true, caller, step);
        if let Err(Error::Mismatch(_)) = outcome {
            // The sender is capturing, and only the group's failure ends its wait.
            self.stage = Stage::Running;
        }
        outcome?;
        Ok(stuck.first())
    }

    /// Fails unless each message that has come is the one for its output.
    fn check_messages(&mut self, request: &Request, streamed: Set) -> Result<()> {
        let (_, recvs) = request.pairs();
        for ((pair, nth), output) in
            numbered(recvs).zip(request.outputs).filter(|((pair, _), _)| !streamed.has(pair.from))
        {
            self.check_pairing(request, pair, nth).inspect_err(|_| self.stage = Stage::Running)?;
            let Some(message) = self.rings.queue.peek(pair, nth) else { return nothing_sent(pair) };
            let (Pair { from, to }, is_mutual) = (pair, request.is_mutual());
            let misfit = || message.misfit(pair, output.bytes(), output.dtype.or(request.dtype));
            let (fault, drops) = if let Err(Refusal { reason, .. }) = &message.content.content {
                (
                    format!("Rank {to} asked for a message, but rank {from} refused the call that sends it: {reason}"),
                    true,
                )
            } else if let Some(fault) = misfit() {
                let fate = if is_mutual { "has been dropped" } else { "is still pending" };
                (format!("{fault}. The message {fate}."), is_mutual)
            } else {
                continue;
            };
            if drops {
                recvs.iter().for_each(|&pair| self.rings.discard(pair, Unwanted::Always));
            }
            self.pairing.note_error(if drops { Failed::Exchange } else { Failed::Receive }, self.group.round());
            return Err(if self.ranks.holds(from) { Error::Argument(fault) } else { Error::Mismatch(fault) });
        }
        Ok(())
    }

    /// Fails if an earlier error may have put the two ends of the pair's `nth` message out of step.
    fn check_pairing(&mut self, request: &Request, pair: Pair, nth: usize) -> Result<()> {
        let (Pair { from, to }, now) = (pair, self.group.round());
        let is_watched = nth == 0 && self.pairing.watches(pair);
        if is_watched {
            self.rings.collect_for(pair, usize::MAX);
        }
        let arrival = |nth| self.rings.queue.peek(pair, nth).map(|message| &message.content);
        let Some(Arrival { round, content, was_missed, .. }) = arrival(nth) else { return Ok(()) };
        if *round > now && !request.inputs.is_empty() {
            bail!(Mismatch, "Rank {to} asked for an exchange, but rank {from} first for a collective that it refused");
        }
        let oldest = || {
            let newest_round = arrival(self.rings.queue.count(pair) - 1).map_or(0, |newest| newest.round);
            Oldest { round: *round, newest_round, is_refusal: content.is_err() }
        };
        let sender = |pair: &Pair| self.members().ranks.process_of(pair.from);
        let expected = || request.pairs().1.iter().filter(|other| sender(other) == sender(&pair)).count();
        let differs_in_number = content.as_ref().is_err_and(|refusal| refusal.messages != expected());
        if *was_missed || differs_in_number || (is_watched && self.pairing.may_have_skipped(oldest(), now)) {
            let cause =
                content.as_ref().err().map_or(String::new(), |it| format!(" Rank {from} refused: {}", it.reason));
            bail!(
                Mismatch,
                "After an earlier error, rank {to} cannot tell whether rank {from}'s next message is for this receive or for \
                 one that was skipped. Call shrink to go on.{cause}"
            );
        }
        Ok(())
    }
}
