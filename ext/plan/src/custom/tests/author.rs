//! Writes random scripts that are right, and as awkward as can be: data is parked in any free chunk of any rank.

use super::COLLECTIVES;
use crate::custom::proof::layout::Layout;
use crate::custom::script::{Block, Header, Move, Op, Operand, Script, Sites};
use crate::{Buffer, Chunk, Collective, Piece};

const TBS: usize = 2;
/// The scratch chunks that are reused.
const POOL: usize = 1;

pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % end
    }
}

pub struct Author<'a> {
    dice: &'a mut Dice,
    script: Script,
    layout: Layout,
    /// The partial results that are still needed, and the outputs that are done.
    live: Vec<(Piece, Chunk)>,
    done: Vec<Chunk>,
    packets: Vec<Chunk>,
    /// The block that has taken the last step. All steps are in one chain.
    token: usize,
}

impl<'a> Author<'a> {
    pub fn write(dice: &'a mut Dice) -> Script {
        let ranks = 2 + dice.below(3);
        let collective = Collective::named(COLLECTIVES[dice.below(6)], dice.below(ranks)).unwrap();
        let header = Header {
            in_place: collective.root().is_some() || dice.below(2) == 0,
            overwrites_input: true,
            scratch: vec![POOL as u32; ranks],
            semaphores: vec![vec![0; TBS]; ranks],
            ..Header::new(collective, ranks, (1 + dice.below(2)) * collective.input_parts(ranks))
        };
        let blocks = (0..ranks * TBS).map(|at| Block { rank: (at / TBS) as u32, tb: (at % TBS) as u32, steps: vec![] });
        let script =
            Script { name: None, header, blocks: blocks.collect(), origin: "random".into(), sites: Sites::Unknown };
        let layout = Layout::new(&script, 1).unwrap();
        let inputs = |piece: Piece| {
            Vec::from_iter(collective.sources(ranks, piece.part).map(|rank| (piece, layout.input(rank, piece))))
        };
        let live = layout.frame.pieces().flat_map(inputs).collect();
        let mut author = Self { dice, script, layout, live, done: vec![], packets: vec![], token: 0 };
        (0..ranks).for_each(|rank| author.pass(rank * TBS));
        while !author.live.is_empty() {
            author.advance();
        }
        (0..ranks).for_each(|rank| author.pass(rank * TBS));
        author.script
    }

    fn pass(&mut self, to: usize) {
        let from = std::mem::replace(&mut self.token, to);
        let (channel, semaphore) = ((from % TBS * TBS + to % TBS) as u32, (to % TBS) as u32);
        let (raise, take) = match [from, to].map(|block| (block / TBS) as u32) {
            _ if from == to => return,
            [one, other] if one == other => (Op::Release { semaphore }, Op::Acquire { semaphore }),
            [one, other] => (Op::Signal { peer: other, channel }, Op::Wait { peer: one, channel }),
        };
        self.script.blocks[from].steps.push((raise, 0));
        self.script.blocks[to].steps.push((take, 0));
    }

    fn add(&mut self, sources: &[Chunk], targets: &[Chunk]) {
        if self.dice.below(2) == 0 {
            let block = self.dice.below(self.script.blocks.len());
            self.pass(block);
        }
        let (packets, to): (Vec<Chunk>, _) = targets.iter().partition(|chunk| self.packets.contains(chunk));
        let unpacks = sources.iter().any(|chunk| self.packets.contains(chunk));
        let [from, to, packets] = [sources, &to, &packets].map(|list| list.iter().copied().map(Operand::of).collect());
        self.script.blocks[self.token]
            .steps
            .push((Op::Move(Move { from, to, packets, unpacks, count: 1, share: None }), 0));
    }

    fn fresh(&mut self) -> Chunk {
        let rank = self.dice.below(self.layout.frame.ranks);
        self.script.header.scratch[rank] += 1;
        let chunk = Chunk { rank, buffer: Buffer::Scratch, index: self.script.header.scratch[rank] as usize - 1 };
        self.packets.extend((self.dice.below(3) > 0).then_some(chunk));
        chunk
    }

    fn any_free(&mut self) -> Chunk {
        let rank = self.dice.below(self.layout.frame.ranks);
        let buffer = [Buffer::Input, Buffer::Output, Buffer::Scratch][self.dice.below(6).min(2)];
        let chunk =
            self.layout.canonical(Chunk { rank, buffer, index: self.dice.below(self.layout.chunks_in(rank, buffer)) });
        if self.done.contains(&chunk) || self.live.iter().any(|(_, other)| *other == chunk) {
            self.fresh()
        } else {
            chunk
        }
    }

    /// Moves a partial result, folds it with others, or hands it to its targets.
    fn advance(&mut self) {
        let (piece, first) = self.live.swap_remove(self.dice.below(self.live.len()));
        let mut sources = vec![first];
        for _ in 0..self.dice.below(3) {
            let other = self.live.iter().position(|(other, _)| *other == piece);
            sources.extend(other.map(|at| self.live.swap_remove(at).1));
        }
        if self.live.iter().any(|(other, _)| *other == piece) || self.dice.below(2) == 0 {
            let target = self.any_free();
            self.live.push((piece, target));
            return self.add(&sources, &[target]);
        }
        let ranks = self.layout.frame.collective.targets(self.layout.frame.ranks, piece.part);
        let mut outputs = Vec::from_iter(ranks.map(|rank| self.layout.output(rank, piece)));
        for at in 0..self.live.len() {
            if outputs.contains(&self.live[at].1) {
                let refuge = self.fresh();
                let old = std::mem::replace(&mut self.live[at].1, refuge);
                self.add(&[old], &[refuge]);
            }
        }
        self.done.extend(&outputs);
        while !outputs.is_empty() {
            let targets = outputs.split_off(self.dice.below(outputs.len()));
            self.add(&sources, &targets);
            sources = vec![targets[0]];
        }
    }
}
