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

/// A rank keeps this many claims between two collectives, and drops later ones.
const KEPT: usize = 256;

/// Each rank's claims, in the order in which it made them.
#[derive(Default, Serialize, Deserialize)]
pub struct Claims(BTreeMap<usize, Vec<String>>);

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, rank: usize, claim: String) {
        let claims = self.0.entry(rank).or_default();
        if claims.len() < KEPT && !claims.contains(&claim) {
            claims.push(claim);
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (rank, claims) in other.0 {
            claims.into_iter().for_each(|claim| self.add(rank, claim));
        }
    }

    /// Fails if two ranks disagree.
    pub fn compare(&self) -> Result<()> {
        for (rank, ours) in &self.0 {
            for (other, theirs) in self.0.range(rank + 1..) {
                if let (Some(our), Some(their)) = (first_missing(ours, theirs), first_missing(theirs, ours)) {
                    bail!(
                        Mismatch,
                        "Rank {rank} has {our}, but rank {other} has {their}. Give every rank the same. One that is \
                         meant for a rank alone needs a communicator of one rank."
                    );
                }
            }
        }
        Ok(())
    }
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
    pub fn add(&self, rank: usize, claim: String) {
        let mut claims = lock(&self.claims);
        claims.add(rank, claim);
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
