//! What tells one user's jobs apart.

use super::message::Handshake;
use serde::{Deserialize, Serialize};

pub const ADVICE: &str = "If it is one job whose commands differ, give all its processes one name in IGNIS_JOB, or with \
                          `ignis-collective run --job NAME`.";

#[derive(Clone)]
pub struct Job {
    /// The processes of one job have at least one of these in common.
    pub names: Vec<String>,
    /// The scheduler's id for the job. It counts only if both processes have one.
    pub allocation: Option<String>,
}

/// A [`Job`] as it is sent. Names come from command lines, which may hold passwords, so only their HMACs travel.
#[derive(Clone, Serialize, Deserialize)]
pub struct SignedJob {
    names: Vec<Vec<u8>>,
    allocation: Option<Vec<u8>>,
}

impl Job {
    pub(super) fn sign(&self, handshake: &Handshake) -> SignedJob {
        let sign = |text: &String| handshake.sign(&format!("job {text}"));
        SignedJob { names: self.names.iter().map(sign).collect(), allocation: self.allocation.as_ref().map(sign) }
    }
}

impl SignedJob {
    pub fn is_same(&self, other: &Self) -> bool {
        let is_same_allocation = match (&self.allocation, &other.allocation) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => true,
        };
        is_same_allocation && self.names.iter().any(|name| other.names.contains(name))
    }
}
