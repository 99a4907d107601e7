//! Claims: what a rank says about itself between collectives, such as the settings of its data sampler.
//!
//! Making a claim waits for no one. It travels with the process's next record, where every process compares the ranks'
//! claims. A rank may make claims that others do not, so two ranks disagree only if each has one that the other lacks.

use ignis_error::{Result, bail};
use ignis_sys::os::process::lock;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// A rank keeps this many claims on one topic between two collectives, and drops later ones.
const KEPT: usize = 256;

#[derive(Clone)]
pub struct Claim {
    pub rank: usize,
    /// A claim is compared only with those on the same topic.
    pub topic: String,
    pub text: String,
}

/// By topic, each rank's claims in the order in which it made them.
#[derive(Default, Serialize, Deserialize)]
pub struct Claims(BTreeMap<String, BTreeMap<usize, Vec<String>>>);

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, Claim { rank, topic, text }: Claim) {
        let texts = self.0.entry(topic).or_default().entry(rank).or_default();
        if texts.len() < KEPT && !texts.contains(&text) {
            texts.push(text);
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (topic, ranks) in other.0 {
            for (rank, texts) in ranks {
                texts.into_iter().for_each(|text| self.add(Claim { rank, topic: topic.clone(), text }));
            }
        }
    }

    /// Fails if two ranks disagree.
    pub fn compare(&self) -> Result<()> {
        self.0.values().try_for_each(compare_ranks)
    }
}

fn compare_ranks(ranks: &BTreeMap<usize, Vec<String>>) -> Result<()> {
    for (rank, ours) in ranks {
        for (other, theirs) in ranks.range(rank + 1..) {
            if let (Some(our), Some(their)) = (first_missing(ours, theirs), first_missing(theirs, ours)) {
                bail!(
                    Mismatch,
                    "Rank {rank} has {our}, but rank {other} has {their}. Give every rank the same. One that is meant for a \
                     rank alone needs a communicator of one rank."
                );
            }
        }
    }
    Ok(())
}

/// `None` too if `others` are so many that the claim may have been dropped from them.
fn first_missing<'a>(claims: &'a [String], others: &[String]) -> Option<&'a String> {
    claims.iter().find(|claim| others.len() < KEPT && !others.contains(claim))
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
