//! The bootstrap's messages. All after the `Proof` are encrypted.

use super::{Choice, Job, Place};
use ignis_error::Error;
use serde::{Deserialize, Serialize};

pub type Connection = crate::ipc::wire::Connection<Message>;
pub type Nonce = [u8; 16];

/// The first five variants must never change: through them, any two versions learn that they differ.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Hello(Nonce),
    Challenge {
        nonce: Nonce,
        proof: Vec<u8>,
        version: String,
    },
    /// It holds a new secret, the client's version, and its [`Entry`].
    Proof(Vec<u8>),
    /// The client's timeout has passed.
    Overdue,
    /// The start has failed, or the newcomer cannot join, in these words.
    Refusal(String),
    /// Whom the start still waits for. A client gets it once it has been let in, and again before a timeout.
    Missing(Vec<usize>),
    /// Everyone's parts, or none when all have just come. A client sends only the error for which it leaves.
    Outcome(Result<Vec<Vec<u8>>, Error>),
    Part(Vec<u8>),
    /// From that process, or `None` if it has gone.
    Broadcast(usize, Option<Vec<u8>>),
    /// The client has the secret, but belongs to another job.
    OtherJob,
    /// The rank that a client gets if it has come without one.
    Rank(usize),
    /// A door's answer to a start: it has made way, or its job is running and the client could only join that.
    MadeWay,
    Running,
    /// A newcomer says so again and again, and a door answers once.
    Waiting,
    Admitted(Place),
}

/// What a client says of itself.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub job: Job,
    pub choices: Vec<Choice>,
    pub wish: Wish,
}

#[derive(Serialize, Deserialize)]
pub enum Wish {
    Start { rank: usize, world_size: usize, pid: u32 },
    Join(Newcomer),
}

/// A process that asks to join a running job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Newcomer {
    pub local_ranks: usize,
    /// It is admitted only by those who ask for this name. Most have none.
    pub name: Option<String>,
    /// Its `IGNIS_JOB`. Its command may well differ from the job's, so nothing else tells the two apart.
    pub job_name: Option<String>,
}
