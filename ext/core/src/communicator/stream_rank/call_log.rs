//! A kernel can only tell that a peer has launched another call. Each rank therefore lists its last calls in its control segment,
//! where a failing one can look up what the two were.

use super::call::{Action, Shape};
use crate::control::Members;
use crate::control::segment::LOGGED_CALLS;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A call with its number, from 1, among the rank's collectives or among the messages of its channel.
type Entry = (u64, Shape);

#[derive(Default)]
pub struct CallLog {
    entries: usize,
}

impl CallLog {
    pub fn add(&mut self, members: &Members, entry: Entry) {
        let mut words = [0u64; 4];
        postcard::to_slice(&entry, bytemuck::bytes_of_mut(&mut words)).expect("an entry fits");
        let place = &members.mine().call_log[self.entries % LOGGED_CALLS];
        place.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        members.begin(Some(entry.1.action.call()));
        self.entries += 1;
    }
}

/// A rank's log, by each call's number and, for a message, its sender and its receiver.
fn entries(members: &Members, rank: usize) -> BTreeMap<(u64, Option<[usize; 2]>), Shape> {
    let read = |words: &[AtomicU64; 4]| {
        let words = words.each_ref().map(|word| word.load(Relaxed));
        let (number @ 1.., shape): Entry = postcard::from_bytes(bytemuck::bytes_of(&words)).ok()? else { return None };
        let ends = match shape.action {
            Action::Send { to } => Some([rank, to]),
            Action::Recv { from } => Some([from, rank]),
            _ => None,
        };
        Some(((number, ends), shape))
    };
    members.segment(rank).call_log.iter().filter_map(read).collect()
}

/// Describes the first call in which this rank and that one differ, if the logs have one.
pub fn difference(members: &Members, peer: usize) -> Option<String> {
    let (me, of_peer) = (members.me, entries(members, peer));
    entries(members, me).into_iter().find_map(|(key @ (number, ends), mine)| {
        let theirs = *of_peer.get(&key)?;
        let differs = if ends.is_some() { mine.count != theirs.count } else { mine != theirs };
        differs.then(|| {
            format!(
                "Rank {me} asked for {}, but rank {peer} for {}",
                describe((number, mine)),
                describe((number, theirs))
            )
        })
    })
}

pub fn describe((number, shape): Entry) -> String {
    format!("{shape} as {} {number}", if shape.action.is_collective() { "collective" } else { "message" })
}
