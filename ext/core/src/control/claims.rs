//! Claims: what a rank says about its data samplers between collectives.
//!
//! Making a claim waits for no one. It travels with the process's next record, where every process compares the ranks'
//! claims. A rank may make claims that others do not, so two ranks disagree only if each has one that the other lacks.

use crate::set::Set;
use ignis_error::{Result, bail};
use ignis_plan::RankMap;
use ignis_sys::os::process::lock;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// A process keeps this many claims on one topic between two collectives. Of later ones it keeps a checksum.
const KEPT: usize = 1000;

#[derive(Clone)]
pub struct Claim {
    pub rank: usize,
    /// The rank whose share of the data `rank` takes.
    pub share: usize,
    /// A claim is compared only with those on the same topic.
    pub topic: String,
    pub text: String,
    /// Whether it takes the place of the rank's earlier claims on the topic.
    pub replaces: bool,
}

/// The ranks that have made a claim, and the shares that they take.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Claimants {
    ranks: Set,
    shares: Set,
}

#[derive(Default, Serialize, Deserialize)]
struct Topic {
    keeps_only_latest: bool,
    by_text: BTreeMap<String, Claimants>,
    /// By rank, for the claims that were not kept. Each is a sum, so their order does not matter.
    checksums: BTreeMap<usize, u64>,
}

impl Topic {
    fn add(&mut self, text: String, new: Claimants, most_kept: usize) {
        if self.keeps_only_latest {
            self.by_text.retain(|_, known| {
                *known = Claimants { ranks: known.ranks & !new.ranks, shares: known.shares & !new.ranks };
                known.ranks.any()
            });
        }
        if self.by_text.len() < most_kept || self.by_text.contains_key(&text) {
            let known = self.by_text.entry(text).or_default();
            *known = Claimants { ranks: known.ranks | new.ranks, shares: known.shares | new.shares };
            return;
        }
        let digest = Sha256::new_with_prefix(text).chain_update([u8::from(new.ranks == new.shares)]).finalize();
        new.ranks.iter().for_each(|rank| self.add_checksum(rank, bytemuck::pod_read_unaligned(&digest[..8])));
    }

    fn add_checksum(&mut self, rank: usize, checksum: u64) {
        let sum = self.checksums.entry(rank).or_default();
        *sum = sum.wrapping_add(checksum);
    }

    /// No two ranks disagree just if the claims, in order of their number of ranks, each have the ranks of the one before.
    fn compare_texts(&self) -> Result<()> {
        let mut claims: Vec<_> = self.by_text.iter().map(|(text, claimants)| (claimants.ranks, text)).collect();
        claims.sort_by_key(|(ranks, _)| ranks.len());
        for (&(these, this), &(those, that)) in claims.iter().zip(claims.iter().skip(1)) {
            if let (Some(one), Some(another)) = ((these & !those).first(), (those & !these).first()) {
                let ((rank, ours), (other, theirs)) =
                    if one < another { ((one, this), (another, that)) } else { ((another, that), (one, this)) };
                bail!(
                    Mismatch,
                    "Rank {rank} has {ours}, but rank {other} has {theirs}. Give every rank the same. One that is meant for a \
                     rank alone needs a communicator of one rank."
                );
            }
        }
        Ok(())
    }

    /// A process with several ranks cannot say which of them takes another process's share, and claims it for its first.
    fn compare_shares(&self, rank_map: &RankMap) -> Result<()> {
        for (text, &Claimants { ranks, shares }) in &self.by_text {
            let processes = Set::from_iter(ranks.iter().map(|rank| rank_map.process_of(rank)));
            let must_cover_all = shares != ranks && processes.len() == rank_map.processes();
            if shares.len() < if must_cover_all { rank_map.size() } else { ranks.len() } {
                let [ranks, shares] = [ranks, shares].map(|set| set.iter().collect::<Vec<_>>());
                bail!(
                    Mismatch,
                    "Ranks {ranks:?} have {text}, but take only the shares {shares:?}, so rows would be doubled and lost. \
                     Leave rank: out, or give each of local_ranks a Sampler with its own."
                );
            }
        }
        Ok(())
    }

    fn compare_checksums(&self) -> Result<()> {
        for ((rank, ours), (other, theirs)) in self.checksums.iter().zip(self.checksums.iter().skip(1)) {
            if ours != theirs {
                bail!(
                    Mismatch,
                    "Ranks {rank} and {other} have used over {KEPT} Samplers or epochs since the last collective, and the \
                     later ones differ. Give every rank the same, or put a barrier after those that one has alone."
                );
            }
        }
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Claims(BTreeMap<String, Topic>);

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, Claim { rank, share, topic, text, replaces }: Claim) {
        if let Some(topic) = self.topic(topic, replaces, KEPT) {
            topic.add(text, Claimants { ranks: Set::of(rank), shares: Set::of(share) }, KEPT);
        }
    }

    /// `None` for one too many of those that keep only the latest claim. There may be any number of them.
    fn topic(&mut self, name: String, keeps_only_latest: bool, most_kept: usize) -> Option<&mut Topic> {
        let has_room = !keeps_only_latest || self.0.len() < most_kept || self.0.contains_key(&name);
        has_room.then(|| self.0.entry(name).or_insert_with(|| Topic { keeps_only_latest, ..Topic::default() }))
    }

    /// Adds later claims of the same process.
    pub fn append(&mut self, later: Self) {
        self.merge(later, KEPT);
    }

    fn merge(&mut self, other: Self, most_kept: usize) {
        for (name, Topic { keeps_only_latest, by_text, checksums }) in other.0 {
            let Some(topic) = self.topic(name, keeps_only_latest, most_kept) else { continue };
            by_text.into_iter().for_each(|(text, claimants)| topic.add(text, claimants, most_kept));
            checksums.into_iter().for_each(|(rank, checksum)| topic.add_checksum(rank, checksum));
        }
    }

    /// Takes each process's claims, and fails if two ranks disagree.
    pub fn compare(by_process: impl IntoIterator<Item = Self>, rank_map: &RankMap) -> Result<()> {
        let mut all = Self::default();
        by_process.into_iter().for_each(|claims| all.merge(claims, usize::MAX));
        all.0.values().try_for_each(|topic| {
            topic.compare_checksums().and(topic.compare_texts()).and(topic.compare_shares(rank_map))
        })
    }
}

/// The claims that no collective has picked up yet. Any thread may add one, even during a call.
#[derive(Default)]
pub struct PendingClaims {
    claims: Mutex<Claims>,
    /// Spares every other collective the lock.
    has_any: AtomicBool,
}

impl PendingClaims {
    pub fn add(&self, claim: Claim) {
        let mut claims = lock(&self.claims);
        claims.add(claim);
        self.has_any.store(true, Relaxed);
    }

    #[inline]
    pub fn take(&self) -> Option<Claims> {
        if !self.has_any.load(Relaxed) {
            return None;
        }
        let mut claims = lock(&self.claims);
        self.has_any.store(false, Relaxed);
        Some(std::mem::take(&mut claims))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    fn claims_of(rank: usize, texts: impl IntoIterator<Item = usize>) -> Claims {
        let mut claims = Claims::default();
        for text in texts {
            claims.add(Claim { rank, share: rank, topic: "topic".into(), text: text.to_string(), replaces: false });
        }
        claims
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn ranks_disagree_just_if_each_has_a_claim_that_the_other_lacks(
            by_rank in prop::collection::vec(prop::collection::btree_set(0..4usize, 0..=4), 1..5)
        ) {
            let are_nested = |ours: &BTreeSet<_>, theirs| ours.is_subset(theirs) || ours.is_superset(theirs);
            let agree = by_rank.iter().all(|ours| by_rank.iter().all(|theirs| are_nested(ours, theirs)));
            let claims = by_rank.iter().enumerate().map(|(rank, texts)| claims_of(rank, texts.clone()));
            prop_assert_eq!(Claims::compare(claims, &RankMap::new([1; 4])).is_ok(), agree);
        }
    }

    #[test]
    fn a_process_sends_few_claims_however_many_it_has_made() {
        let mut claims = claims_of(0, 0..10 * KEPT);
        claims.append(claims_of(0, 10 * KEPT..20 * KEPT));
        assert!(postcard::to_stdvec(&claims).unwrap().len() < 10 * KEPT);
    }
}
