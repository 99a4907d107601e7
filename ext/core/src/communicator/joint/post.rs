//! Sends and receives between processes. A send leaves a copy in its own memory, as a letter, and does not
//! wait; the receiver maps the copy and reads it. No other process takes part.

use super::setup::Route;
use super::{Joint, Stage};
use crate::caller::Keepsake;
use crate::communicator::jobs;
use crate::communicator::mailbox::{Filled, nothing_sent};
use crate::communicator::request::{Kind, Pair, Request};
use crate::group::board::LETTERS;
use crate::group::{Members, Pace, Set, each_of};
use crate::memory::{self, Allocation, lingering};
use crate::transport::desk::Errand;
use crate::{Caller, DType, Device, Error, Home, MAX_RANKS, Result, Span, bail};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

/// With more than this on its way to one process, a send waits for that one to catch up.
const MOST_PENDING_BYTES: usize = 256 << 20;

#[derive(Clone, Serialize, Deserialize)]
struct Envelope {
    pair: Pair,
    bytes: usize,
    dtype: Option<DType>,
    /// The copy's home and its offset there, or why the send was refused.
    content: std::result::Result<(NonZeroU64, u64), String>,
}

/// The letters between this process and one other, or itself.
#[derive(Default)]
struct Line {
    posted: u64,
    /// The copies of the last letters, from the oldest that has not been taken.
    untaken: VecDeque<Option<Arc<Allocation>>>,
    /// Our GPU slabs that the other process has been given.
    given: FxHashSet<NonZeroU64>,
    seen: u64,
    arrived: VecDeque<(u64, Envelope)>,
}

pub struct Post {
    members: Arc<Members>,
    lines: Vec<Line>,
    pub filled: Filled,
}

impl Post {
    pub fn new(members: &Arc<Members>) -> Self {
        Self {
            members: members.clone(),
            lines: (0..members.count()).map(|_| Line::default()).collect(),
            filled: Filled::default(),
        }
    }

    /// Frees the copies that have been taken. Returns whether there is room for a call's letters.
    fn reclaim(&mut self, to: usize) -> bool {
        let (line, tray) = (&mut self.lines[to], &self.members.mine().trays[to]);
        let oldest = |line: &Line| line.posted + 1 - line.untaken.len() as u64;
        while !line.untaken.is_empty() && tray.letter(oldest(line)).taken.load(Acquire) == oldest(line) {
            line.untaken.pop_front();
        }
        let bytes = || line.untaken.iter().flatten().map(|copy| copy.bytes()).sum::<usize>();
        line.untaken.len() + MAX_RANKS <= LETTERS && (to == self.members.me || bytes() <= MOST_PENDING_BYTES)
    }

    pub fn reclaim_all(&mut self) {
        (0..self.lines.len()).for_each(|to| _ = !self.lines[to].untaken.is_empty() && self.reclaim(to));
    }

    /// Returns the letter's number. Its receiver sees it after [`Self::publish`], and reads it once it is filled.
    fn post(&mut self, envelope: &Envelope, copy: Option<Arc<Allocation>>, is_filled: bool) -> u64 {
        let to = envelope.pair.to / self.members.each;
        let (line, tray) = (&mut self.lines[to], &self.members.mine().trays[to]);
        line.posted += 1;
        line.untaken.push_back(copy);
        // SAFETY: the letter that had this place has been taken.
        unsafe { tray.letter(line.posted).envelope.set(&postcard::to_stdvec(envelope).unwrap_or_default()) };
        if is_filled {
            tray.letter(line.posted).filled.store(line.posted, Release);
        }
        line.posted
    }

    fn publish(&self, receivers: Set) {
        each_of(receivers).for_each(|to| self.members.mine().trays[to].posted.store(self.lines[to].posted, Release));
        self.members.ring(receivers);
    }

    /// The place of the pair's oldest letter among those that have arrived.
    fn find(&mut self, pair: Pair) -> Option<usize> {
        let from = pair.from / self.members.each;
        let (line, tray) = (&mut self.lines[from], &self.members.board(from).trays[self.members.me]);
        while line.seen < tray.posted.load(Acquire) {
            line.seen += 1;
            // SAFETY: a letter stays as it is until it has been taken.
            let envelope = postcard::from_bytes(unsafe { tray.letter(line.seen).envelope.get() });
            line.arrived.extend(envelope.ok().map(|envelope| (line.seen, envelope)));
        }
        line.arrived.iter().position(|(_, envelope)| envelope.pair == pair)
    }

    fn peek(&mut self, pair: Pair) -> Option<&Envelope> {
        self.find(pair).map(|index| &self.lines[pair.from / self.members.each].arrived[index].1)
    }

    fn take(&mut self, pair: Pair) -> Result<(u64, Envelope)> {
        let index = self.find(pair);
        index
            .and_then(|index| self.lines[pair.from / self.members.each].arrived.remove(index))
            .map_or_else(|| nothing_sent(pair), Ok)
    }

    /// Lets the sender have its copy back.
    fn acknowledge(&self, from: usize, number: u64) {
        self.members.board(from).trays[self.members.me].letter(number).taken.store(number, Release);
        self.members.ring(1 << from);
    }

    /// The other processes from which one of these letters has yet to come.
    fn awaited(&mut self, recvs: &[Pair]) -> Set {
        let each = self.members.each;
        let missing =
            recvs.iter().filter(|&&pair| self.find(pair).is_none()).fold(0, |set, pair| set | 1 << (pair.from / each));
        missing & self.members.others()
    }
}

impl Drop for Post {
    /// A letter outlives its sender's communicator.
    fn drop(&mut self) {
        self.reclaim_all();
        for (to, line) in
            self.lines.drain(..).enumerate().filter(|(to, line)| *to != self.members.me && !line.untaken.is_empty())
        {
            let members = self.members.clone();
            let is_done = move || members.board(to).standing.left.load(Acquire) || members.peers[to].is_buried();
            lingering::hold_until(is_done, Box::new(line.untaken));
        }
    }
}

/// The pairs that this process sends and receives for.
fn pairs<'a>(request: &'a Request) -> (&'a [Pair], &'a [Pair]) {
    match &request.kind {
        Kind::Exchange { sends, recvs } => (sends, recvs),
        Kind::SendRecv(pair) => (
            &std::slice::from_ref(pair)[..request.inputs.len().min(1)],
            &std::slice::from_ref(pair)[..request.outputs.len().min(1)],
        ),
        _ => (&[], &[]),
    }
}

impl Joint {
    pub(super) fn exchange(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<()> {
        let (sends, recvs) = pairs(request);
        if let Err(refusal) = jobs::check_own(request, &self.ranks).and_then(|()| self.check_within(request)) {
            self.refuse_sends(sends, &refusal.to_string());
            return Err(refusal);
        }
        let mut filled = std::mem::take(&mut self.post.filled);
        let confirms = filled.confirms(request, |pair| self.post.find(pair).is_some());
        self.post.filled = filled;
        let on_gpus = matches!(self.setup.route, Route::CudaIpc { .. });
        if let Some(gpus) = self.setup.gpus.as_mut().filter(|_| request.order.waits() || !on_gpus || confirms) {
            gpus.settle(&request.order, caller)?;
        }
        if confirms {
            return Ok(());
        }
        if let Some(&pair) = recvs
            .iter()
            .find(|&&pair| self.ranks.holds(pair.from) && !sends.contains(&pair) && self.post.find(pair).is_none())
        {
            return nothing_sent(pair);
        }
        if !sends.is_empty() {
            self.send(request, sends, on_gpus, caller)?;
        }
        if !recvs.is_empty() {
            self.await_letters(request, &|| false, caller)?;
            self.check_letters(request, recvs)?;
            self.stage = Stage::Running;
            self.receive(request, recvs, on_gpus, caller)?;
        }
        self.post.filled.record(request);
        Ok(())
    }

    /// A `send_recv` within this process must not leave a letter behind if its sizes differ.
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

    /// Tells each receiver in another process, so that it does not wait for the message.
    pub fn refuse_sends(&mut self, sends: &[Pair], reason: &str) {
        let reason: String = reason.char_indices().take_while(|(at, _)| *at < 180).map(|(_, letter)| letter).collect();
        let Self { ranks, post, .. } = self;
        for &pair in sends.iter().filter(|pair| ranks.holds(pair.from) && !ranks.holds(pair.to) && pair.to < ranks.size)
        {
            if post.reclaim(pair.to / post.members.each) {
                post.post(&Envelope { pair, bytes: 0, dtype: None, content: Err(reason.clone()) }, None, true);
                post.publish(1 << (pair.to / post.members.each));
            }
        }
    }

    fn send(&mut self, request: &Request, sends: &[Pair], on_gpus: bool, caller: &mut dyn Caller) -> Result<()> {
        let (members, post) = (self.group.members.clone(), &mut self.post);
        let receivers = sends.iter().fold(0, |set: Set, pair| set | 1 << (pair.to / members.each));
        if receivers & members.gone() != 0 {
            return Err(members.lose(receivers & members.gone()));
        }
        if receivers >> members.me & 1 == 1 && !post.reclaim(members.me) {
            bail!(Communicator, "Too many messages are pending between this process's own ranks. Receive some first.");
        }
        members.pursue(
            || receivers,
            true,
            caller,
            || Ok(Pace::until_none_of(members.others_where(|to| receivers >> to & 1 == 1 && !post.reclaim(to)))),
        )?;

        let allocate = |(pair, input): (&Pair, &Span)| {
            caller.allocate(if on_gpus { self.ranks.device_of(pair.from) } else { Device::Host }, input.bytes())
        };
        let copies = sends.iter().zip(request.inputs).map(allocate).collect::<Result<Vec<_>>>();
        let copies = copies.inspect_err(|refusal| self.refuse_sends(sends, &refusal.to_string()))?;
        self.stage = Stage::Running;
        let mut letters = vec![];
        for ((&pair, input), copy) in sends.iter().zip(request.inputs).zip(&copies) {
            let (home, to) = (copy.home().ok_or(Error::Interrupted)?, pair.to / members.each);
            if !on_gpus {
                // SAFETY: the allocation is held.
                memory::copy(unsafe { copy.span() }, *input, caller)?;
            } else if to != members.me && self.post.lines[to].given.insert(home.id) {
                members.run_errand(to, Errand::give(&members.peers[to].contact, home.id)?, caller)?;
            }
            let content = Ok((home.id, if to == members.me { copy.address() } else { home.offset_of(copy.address()) }));
            let envelope = Envelope { pair, bytes: input.bytes(), dtype: input.dtype.or(request.dtype), content };
            letters.push((to, self.post.post(&envelope, Some(copy.clone()), !on_gpus)));
        }
        if let Some(gpus) = self.setup.gpus.as_mut().filter(|_| on_gpus) {
            gpus.on_stream(&request.order, Box::new((caller.keepsake(), copies.clone())), caller, |gpus, hub, _| {
                for (((pair, input), copy), (to, number)) in sends.iter().zip(request.inputs).zip(&copies).zip(letters)
                {
                    // SAFETY: the tensor, the copy and the boards are held until the call is over.
                    unsafe {
                        gpus.copy(hub, pair.from, copy.address(), input.address(), input.bytes())?;
                        hub.write(&members.mine().trays[to].letter(number).filled, number)?;
                    }
                }
                // Only now: a receiver's stream must never wait for work that has yet to be queued.
                self.post.publish(receivers);
                Ok(())
            })?;
        } else {
            self.post.publish(receivers);
        }
        self.stage = Stage::Exchanging;
        Ok(())
    }

    /// Waits for the call's letters from other processes, unless `gives_way` first. Returns whether they are in.
    pub(super) fn await_letters(
        &mut self,
        request: &Request,
        gives_way: &(dyn Fn() -> bool + Sync),
        caller: &mut dyn Caller,
    ) -> Result<bool> {
        let (Self { group, post, .. }, (_, recvs)) = (self, pairs(request));
        let (needed, mut stuck) = (std::sync::atomic::AtomicU64::new(0), 0);
        group.members.pursue(
            || needed.load(Acquire),
            true,
            caller,
            || {
                // Read first: a letter that was sent before the vote is then seen.
                let (ahead, awaited) = (group.waiting_ahead(), post.awaited(recvs));
                needed.store(awaited, Release);
                stuck = ahead & awaited;
                Ok(if stuck != 0 || gives_way() { Pace::Done } else { Pace::until_none_of(awaited) })
            },
        )?;
        let Some(sender) = each_of(stuck).next().filter(|_| !gives_way()) else { return Ok(post.awaited(recvs) == 0) };
        let (mine, theirs) = (group.members.me * group.members.each, sender * group.members.each);
        group.refuse(&format!("it waits for a message from rank {theirs}"), caller)?;
        bail!(
            Mismatch,
            "Rank {mine} asked for a message from rank {theirs}, but rank {theirs} for a collective without sending it"
        )
    }

    fn check_letters(&mut self, request: &Request, recvs: &[Pair]) -> Result<()> {
        for (&pair, output) in recvs.iter().zip(request.outputs) {
            let Some(Envelope { bytes, dtype, content, .. }) = self.post.peek(pair).cloned() else {
                return nothing_sent(pair);
            };
            let Pair { from, to } = pair;
            let fault = match (content, dtype.zip(output.dtype.or(request.dtype))) {
                (Err(reason), _) => {
                    let (number, _) = self.post.take(pair)?;
                    self.post.acknowledge(from / self.group.members.each, number);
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
            let message = format!("{fault}. The message is still pending.");
            return Err(if self.ranks.holds(from) { Error::Argument(message) } else { Error::Mismatch(message) });
        }
        Ok(())
    }

    fn receive(&mut self, request: &Request, recvs: &[Pair], on_gpus: bool, caller: &mut dyn Caller) -> Result<()> {
        let (members, mut letters, mut imports) = (self.group.members.clone(), vec![], vec![]);
        for (&pair, output) in recvs.iter().zip(request.outputs) {
            let ((number, envelope), from) = (self.post.take(pair)?, pair.from / members.each);
            let (id, offset) = envelope.content.map_err(Error::Mismatch)?;
            let source = match id {
                _ if from == members.me => offset,
                Home::ARENA => members.peers[from].view(offset, envelope.bytes)?,
                _ => {
                    imports.push(members.import(from, id, &self.setup.distinct, caller)?);
                    imports[imports.len() - 1].address() + offset
                }
            };
            if on_gpus {
                letters.push((from, number, source));
            } else {
                // SAFETY: the sender keeps its copy until the letter is acknowledged.
                memory::copy(*output, unsafe { Span::new(source, envelope.bytes, Device::Host) }, caller)?;
                self.post.acknowledge(from, number);
            }
        }
        let Some(gpus) = self.setup.gpus.as_mut().filter(|_| on_gpus) else { return Ok(()) };
        let held: Keepsake = Box::new((caller.keepsake(), imports));
        gpus.on_stream(&request.order, held, caller, |gpus, hub, _| {
            for ((pair, output), (from, number, source)) in recvs.iter().zip(request.outputs).zip(letters) {
                let letter = members.board(from).trays[members.me].letter(number);
                // SAFETY: the tensor, the mapping and the boards are held until the call is over.
                unsafe {
                    if letter.filled.load(Acquire) != number && from != members.me {
                        gpus.watch.expect_letter(from, number);
                        hub.wait_until(&letter.filled, number)?;
                    }
                    gpus.copy(hub, pair.to, output.address(), source, output.bytes())?;
                    hub.write(&letter.taken, number)?;
                }
            }
            Ok(())
        })
    }
}
