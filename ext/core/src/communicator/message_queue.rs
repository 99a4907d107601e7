//! The messages that have reached this process and wait to be received. Every transport delivers to this one queue.

use super::request::{Kind, Pair, Request};
use ignis_error::{Result, bail};
use ignis_plan::DType;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// How many `send_recv` calls in a row are remembered.
const REMEMBERED: usize = 4096;

/// `Content` says where the sender's copy is.
pub struct Message<Content> {
    pub bytes: usize,
    pub dtype: Option<DType>,
    pub label: String,
    pub content: Content,
}

/// What a receiver can learn of a message before it takes it.
pub struct Heading {
    pub bytes: usize,
    pub dtype: Option<DType>,
    /// Empty if its sender gave none.
    pub label: String,
}

impl<Content> Message<Content> {
    /// Why an output of that size and dtype cannot take the message, if so.
    pub fn misfit(&self, Pair { from, to }: Pair, room: usize, dtype: Option<DType>) -> Option<String> {
        let bytes = self.bytes;
        if bytes != room {
            return Some(format!("Unequal sizes: rank {from} sent {bytes} bytes, but rank {to}'s output has {room}"));
        }
        let (sent, held) = self.dtype.zip(dtype).filter(|(sent, held)| sent != held)?;
        Some(format!("Unequal dtypes: rank {from} sent {sent}, but rank {to}'s output is {held}"))
    }
}

pub struct MessageQueue<Content> {
    /// Oldest first.
    pending: FxHashMap<Pair, VecDeque<Message<Content>>>,
    /// The sender and the address of each buffer that a `send_recv` has just filled.
    filled: VecDeque<(usize, u64)>,
}

impl<Content> MessageQueue<Content> {
    pub fn new() -> Self {
        Self { pending: FxHashMap::default(), filled: VecDeque::new() }
    }

    pub fn push(&mut self, pair: Pair, message: Message<Content>) {
        self.pending.entry(pair).or_default().push_back(message);
    }

    pub fn count(&self, pair: Pair) -> usize {
        self.pending.get(&pair).map_or(0, VecDeque::len)
    }

    /// The pair's `nth` oldest message, counted from 0.
    pub fn peek(&self, pair: Pair, nth: usize) -> Option<&Message<Content>> {
        self.pending.get(&pair)?.get(nth)
    }

    pub fn heading(&self, pair: Pair) -> Result<Heading> {
        let Some(Message { bytes, dtype, label, .. }) = self.peek(pair, 0) else { return nothing_sent(pair) };
        Ok(Heading { bytes: *bytes, dtype: *dtype, label: label.clone() })
    }

    pub fn oldest_mut(&mut self, pair: Pair) -> Option<&mut Message<Content>> {
        self.pending.get_mut(&pair)?.front_mut()
    }

    pub fn take(&mut self, pair: Pair) -> Option<Message<Content>> {
        self.pending.get_mut(&pair)?.pop_front()
    }

    /// Whether the request is the original gem's idiom: a `recv` into a buffer that a `send_recv` has just filled, with no
    /// message pending.
    pub fn confirms(&mut self, request: &Request) -> bool {
        let (Kind::Exchange { sends: [], recvs: [pair] }, [buffer]) = (request.kind, request.outputs) else {
            return false;
        };
        let index = self.filled.iter().position(|&filled| filled == (pair.from, buffer.address()));
        self.count(*pair) == 0 && index.and_then(|index| self.filled.remove(index)).is_some()
    }

    /// Notes a call that has run.
    pub fn record(&mut self, request: &Request) {
        match (request.kind, request.inputs, request.outputs) {
            (Kind::SendRecv(pair), [_], [buffer]) => {
                self.filled.truncate(REMEMBERED - 1);
                self.filled.push_front((pair.from, buffer.address()));
            }
            _ => self.filled.clear(),
        }
    }
}

/// Each pair, with how often it has come before. A group may have several messages of one pair.
pub fn numbered(pairs: &[Pair]) -> impl Iterator<Item = (Pair, usize)> {
    pairs.iter().enumerate().map(|(index, pair)| (*pair, count_of(*pair, &pairs[..index])))
}

pub fn count_of(pair: Pair, pairs: &[Pair]) -> usize {
    pairs.iter().filter(|&&other| other == pair).count()
}

pub fn nothing_sent<T>(Pair { from, to }: Pair) -> Result<T> {
    bail!(
        Communicator,
        "Nothing has been sent from rank {from} to rank {to}, and within one process a receive cannot wait. Send first."
    )
}
