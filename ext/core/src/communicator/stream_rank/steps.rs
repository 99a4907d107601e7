//! Turns one rank's calls in a group into steps on a stream: the collectives in their order, and then all messages.

use super::call::{Call, Shape};
use super::{Action, Place};
use crate::exec::gpu::Transform;
use crate::exec::gpu::slots::Leg;
use crate::memory::overlap;
use ignis_error::{Result, bail};
use ignis_plan::DType;
use smallvec::SmallVec;

pub type Steps = SmallVec<[Step; 1]>;
pub type Legs = SmallVec<[Leg; 2]>;

pub enum Step {
    Pass(Pass),
    Collective(Collective),
    /// They make progress together. Those of one channel follow each other.
    Messages(Legs),
}

/// Goes over one tensor on this rank's GPU.
pub struct Pass {
    /// `None` for a copy.
    pub transform: Option<(Transform, DType)>,
    pub target: u64,
    pub source: u64,
    pub bytes: usize,
}

/// Its tensors are apart, or in place.
pub struct Collective {
    pub agreed: Shape,
    /// The same with the dtype and the op in which it is folded.
    pub folded: Shape,
    pub input: u64,
    pub output: u64,
}

/// What one step can take.
#[derive(Clone, Copy)]
pub struct MessageLimits {
    pub legs: usize,
    /// A channel is a peer and a direction. There must be room for two.
    pub channels: usize,
}

pub struct Lowering<'a> {
    pub place: Place,
    pub limits: MessageLimits,
    /// Gives the address of that many bytes, which are the caller's until its next call of this.
    pub scratch: &'a mut dyn FnMut(usize) -> Result<u64>,
    pub steps: Steps,
}

impl Lowering<'_> {
    pub fn lower(mut self, calls: &[Call]) -> Result<Steps> {
        let is_collective = |call: &&Call| call.shape.action.is_collective();
        calls.iter().filter(is_collective).try_for_each(|call| self.collective(call))?;
        self.messages(calls.iter().filter_map(leg_of).collect())?;
        Ok(self.steps)
    }

    fn pass(&mut self, transform: Option<(Transform, DType)>, target: u64, source: u64, bytes: usize) {
        if bytes > 0 && (transform.is_some() || target != source) {
            self.steps.push(Step::Pass(Pass { transform, target, source, bytes }));
        }
    }

    fn collective(&mut self, call: &Call) -> Result<()> {
        let (Place { rank, size }, Call { shape, mut input, output, .. }) = (self.place, *call);
        let [input_bytes, output_bytes] = shape.sizes(rank, size);
        let is_in_the_way = overlap((input, input_bytes), (output, output_bytes)) && !call.is_in_place(rank);
        if is_in_the_way {
            input = (self.scratch)(input_bytes)?;
            self.pass(None, input, call.input, input_bytes);
        }
        let with_dtype = |transform| (transform, shape.dtype);
        let multiply = call.factor.map(Transform::Multiply);
        if size == 1 {
            self.pass(multiply.map(with_dtype), output, input, output_bytes);
            return Ok(());
        }

        let arithmetic = shape.agreed().arithmetic(size);
        if let Some(before) = multiply.or(arithmetic.before) {
            let target = if input_bytes == output_bytes { output } else { (self.scratch)(input_bytes)? };
            self.pass(Some(with_dtype(before)), target, input, input_bytes);
            input = target;
        }
        self.steps.push(Step::Collective(Collective {
            agreed: shape.agreed(),
            folded: arithmetic.folded,
            input,
            output,
        }));
        self.pass(arithmetic.after.map(with_dtype), output, output, output_bytes);
        Ok(())
    }

    fn messages(&mut self, mut legs: Legs) -> Result<()> {
        if legs.is_empty() {
            return Ok(());
        }
        self.set_sources_aside(&mut legs)?;
        let rank = self.place.rank;
        self.copy_to_itself(legs.iter().filter(|leg| leg.peer == rank))?;
        legs.retain(|leg| leg.peer != rank);
        self.steps.extend(waves(legs, self.place, self.limits).into_iter().map(Step::Messages));
        Ok(())
    }

    /// Copies what is to be sent from where something is received.
    fn set_sources_aside(&mut self, legs: &mut [Leg]) -> Result<()> {
        let range = |leg: &Leg| (leg.address, leg.bytes);
        let is_overwritten = |send: &Leg| legs.iter().any(|recv| !recv.sends && overlap(range(send), range(recv)));
        let endangered = Vec::from_iter((0..legs.len()).filter(|&at| legs[at].sends && is_overwritten(&legs[at])));
        if endangered.is_empty() {
            return Ok(());
        }
        let room = |leg: &Leg| leg.bytes.next_multiple_of(16);
        let mut copy = (self.scratch)(endangered.iter().map(|&at| room(&legs[at])).sum())?;
        for at in endangered {
            self.pass(None, copy, legs[at].address, legs[at].bytes);
            legs[at].address = copy;
            copy += room(&legs[at]) as u64;
        }
        Ok(())
    }

    fn copy_to_itself<'a>(&mut self, legs: impl Iterator<Item = &'a Leg>) -> Result<()> {
        let (sends, recvs): (Vec<&Leg>, Vec<&Leg>) = legs.partition(|leg| leg.sends);
        if !sends.iter().map(|send| send.bytes).eq(recvs.iter().map(|recv| recv.bytes)) {
            let [sent, received] = [sends, recvs].map(|legs| Vec::from_iter(legs.iter().map(|leg| leg.bytes)));
            bail!(
                Mismatch,
                "Rank {} sends itself messages of {sent:?} bytes, but the same group receives {received:?} from itself",
                self.place.rank
            );
        }
        sends.iter().zip(recvs).for_each(|(send, recv)| self.pass(None, recv.address, send.address, send.bytes));
        Ok(())
    }
}

fn leg_of(call: &Call) -> Option<Leg> {
    let (peer, sends, address) = match call.shape.action {
        Action::Send { to } => (to, true, call.input),
        Action::Recv { from } => (from, false, call.output),
        _ => return None,
    };
    let bytes = call.shape.bytes();
    Some(Leg { peer, sends, address, bytes, signature: (bytes ^ bytes >> 32) as u32 })
}

/// Divides a group's messages into steps that cannot deadlock. Every rank puts its messages in one order: by how far each goes
/// round the ranks, and then by its turn in its channel. The send and the receive that tie stay together, so the first message
/// of all that is unfinished has both its ends running.
fn waves(mut legs: Legs, Place { rank, size }: Place, limits: MessageLimits) -> SmallVec<[Legs; 1]> {
    let channel =
        |leg: &Leg| ((if leg.sends { leg.peer + size - rank } else { rank + size - leg.peer }) % size, leg.sends);
    legs.sort_by_key(channel);
    let mut waves = SmallVec::<[Legs; 1]>::new();
    let mut channels = 0;
    for same_distance in legs.chunk_by(|one, other| channel(one).0 == channel(other).0) {
        let (recvs, sends) = same_distance.split_at(same_distance.partition_point(|leg| !leg.sends));
        for turn in 0..recvs.len().max(sends.len()) {
            let tied = Legs::from_iter([recvs.get(turn), sends.get(turn)].into_iter().flatten().copied());
            channels += if turn == 0 { tied.len() } else { 0 };
            match waves.last_mut() {
                Some(wave) if wave.len() + tied.len() <= limits.legs && channels <= limits.channels => {
                    wave.extend(tied)
                }
                _ => {
                    channels = tied.len();
                    waves.push(tied);
                }
            }
        }
    }
    waves.iter_mut().for_each(|wave| wave.sort_by_key(channel));
    waves
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    /// Runs every rank's waves in turn, as kernels do if no message is buffered. Returns the messages that have arrived.
    fn deliver(mut ranks: Vec<Vec<Legs>>) -> usize {
        let next =
            |waves: &[Legs], peer, sends| waves.first()?.iter().position(|leg| (leg.peer, leg.sends) == (peer, sends));
        let pairs = Vec::from_iter((0..ranks.len()).flat_map(|from| (0..ranks.len()).map(move |to| (from, to))));
        for arrived in 0.. {
            let meet = |&(from, to): &(usize, usize)| {
                Some([(from, next(&ranks[from], to, true)?), (to, next(&ranks[to], from, false)?)])
            };
            let Some(ends) = pairs.iter().find_map(meet) else { return arrived };
            let [sent, received] = ends.map(|(rank, at)| ranks[rank][0].remove(at).bytes);
            assert_eq!(sent, received);
            ranks.iter_mut().for_each(|waves| waves.retain(|wave| !wave.is_empty()));
        }
        unreachable!()
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn waves_keep_their_limits_and_never_deadlock(
            size in 2..7usize, routes in vec((0..7usize, 0..6usize), 0..80), legs in 2..9usize, channels in 2..6usize
        ) {
            let mut calls = vec![Legs::new(); size];
            for (bytes, (from, distance)) in routes.iter().enumerate() {
                let (from, to) = (from % size, (from + 1 + distance % (size - 1)) % size);
                calls[from].push(Leg { peer: to, sends: true, address: 0, bytes, signature: 0 });
                calls[to].push(Leg { peer: from, sends: false, address: 0, bytes, signature: 0 });
            }
            let divide = |(rank, calls)| waves(calls, Place { rank, size }, MessageLimits { legs, channels }).into_vec();
            let ranks = Vec::from_iter(calls.into_iter().enumerate().map(divide));
            for wave in ranks.iter().flatten() {
                prop_assert!(wave.len() <= legs);
                prop_assert!(wave.chunk_by(|one, other| (one.peer, one.sends) == (other.peer, other.sends)).count() <= channels);
            }
            prop_assert_eq!(deliver(ranks), routes.len());
        }
    }
}
