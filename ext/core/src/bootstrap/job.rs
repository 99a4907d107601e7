//! What tells one user's jobs apart.

use serde::{Deserialize, Serialize};

pub const ADVICE: &str = "If it is one job whose commands differ, give all its processes one name in IGNIS_JOB, or with \
                          `ignis-collective run --job NAME`.";

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The processes of one job have at least one of these in common.
    pub names: Vec<String>,
    /// The scheduler's id for the job. It counts only if both processes have one.
    pub allocation: Option<String>,
}

impl Job {
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let is_same_allocation = match (&self.allocation, &other.allocation) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => true,
        };
        is_same_allocation && self.names.iter().any(|name| other.names.contains(name))
    }
}
