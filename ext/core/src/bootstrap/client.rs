//! Every other rank's side of the bootstrap. It calls until rank 0 answers.

use super::local_key::Inbox;
use super::master::Master;
use super::message::{Connection, Handshake, Message, Nonce};
use super::{ANY_RANK, Attempt, Entry, job};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::random_bytes;
use ignis_sys::os::socket::await_any;
use std::time::Duration;

/// Rank 0 counts as stopped if it takes longer than this to answer a client that is overdue.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// One connection to the master address.
struct Call {
    connection: Connection,
    nonce: Nonce,
    inbox: Option<Inbox>,
    has_sent_proof: bool,
}

struct Client<'a> {
    attempt: &'a Attempt,
    master: &'a mut Master,
    rank: usize,
    call: Option<Call>,
    /// Whom rank 0 still waits for, once it has let this process in.
    missing: Option<Vec<usize>>,
    /// When this process told rank 0 that its timeout has passed.
    overdue_since: Option<Instant>,
    all_have_come: bool,
}

/// Returns this process's rank, and its connection to rank 0.
pub fn run(attempt: &Attempt, master: &mut Master, caller: &mut dyn Caller) -> Result<(usize, Connection)> {
    let rank = attempt.settings.rank;
    let mut client =
        Client { attempt, master, rank, call: None, missing: None, overdue_since: None, all_have_come: false };
    if let Err(error) = caller.drive(&mut || client.step()) {
        attempt.pass_on_exit(client.call.iter_mut().map(|call| &mut call.connection));
        return Err(error);
    }
    client.call.map(|call| (client.rank, call.connection)).ok_or(Error::Interrupted)
}

/// The start of an error's message.
fn cannot_join(attempt: &Attempt) -> String {
    match attempt.settings.rank {
        ANY_RANK => format!("This rank cannot join at {}", attempt.settings.master),
        rank => format!("Rank {rank} cannot join at {}", attempt.settings.master),
    }
}

impl Client<'_> {
    fn step(&mut self) -> Result<bool> {
        await_any(self.call.iter().map(|call| &call.connection.socket));
        while self.hear()? {}
        if self.all_have_come {
            return Ok(true);
        }
        // Once the proof is sent, rank 0 says who is lost. If this process left by itself, rank 0 would blame it.
        if !self.call.as_ref().is_some_and(|call| call.has_sent_proof) {
            self.attempt.check_exits()?;
        }
        if self.attempt.is_overdue() {
            self.time_out()?;
        }
        if self.call.is_none() {
            self.say_hello()?;
        }
        Ok(false)
    }

    fn say_hello(&mut self) -> Result<()> {
        self.master.refresh()?;
        let Some(socket) = self.master.call() else { return Ok(()) };
        let nonce = random_bytes()?;
        let inbox = self.attempt.local_key_host.as_ref().and_then(|host_id| Inbox::open(&nonce, host_id));
        let mut connection = Connection::new(socket);
        connection.send(&Message::Hello(nonce));
        self.call = Some(Call { connection, nonce, inbox, has_sent_proof: false });
        Ok(())
    }

    /// Once rank 0 has let this process in, it is asked first: those that it still waits for may be waiting for it.
    fn time_out(&mut self) -> Result<()> {
        let attempt = self.attempt;
        let Some(Call { connection, .. }) = &mut self.call else {
            return Err(attempt.timed_out(&[0], self.why_nothing_listens()));
        };
        if self.missing.is_none() {
            let hint = ". Something listens there but does not answer: is the port in use?";
            return Err(attempt.give_up_on_rank_0(connection, hint));
        }
        let since = self.overdue_since.get_or_insert_with(|| {
            connection.send(&Message::Overdue);
            Instant::now()
        });
        if since.elapsed() > ANSWER_WAIT { Err(attempt.give_up_on_rank_0(connection, "")) } else { Ok(()) }
    }

    /// Rank 0 words a timeout with its own number of seconds, which may not be this process's.
    fn in_own_words(&self, error: Error) -> Error {
        let missing = self.missing.as_deref().unwrap_or_default();
        match &error {
            Error::Timeout { ranks, .. } if self.overdue_since.is_some() && *ranks == self.attempt.ranks(missing) => {
                self.attempt.timed_out(missing, self.attempt.loopback_hint(self.master))
            }
            _ => error,
        }
    }

    fn why_nothing_listens(&self) -> &'static str {
        let settings = &self.attempt.settings;
        if self.master.means_loopback() || settings.master.starts_with('@') || settings.is_spread == Some(false) {
            return self.attempt.loopback_hint(self.master);
        }
        ". Check that rank 0 has started, that it was given this address and not localhost or another loopback \
         address, and that no firewall is in the way"
    }

    /// Returns whether there may be more to hear.
    fn hear(&mut self) -> Result<bool> {
        let attempt = self.attempt;
        let Some(call) = self.call.as_mut().filter(|_| !self.all_have_come) else { return Ok(false) };
        match call.connection.receive() {
            Arrival::Nothing => return Ok(false),
            Arrival::Closed(_) if self.missing.is_some() => return Err(attempt.lost(&[0])),
            Arrival::Closed(_) => self.call = None,
            Arrival::Message(Message::Challenge { nonce, proof, version }) => {
                call.answer(attempt, nonce, &proof, &version)?
            }
            Arrival::Message(Message::OtherJob) => bail!(
                Communicator,
                "{}: the port is in use by another job of yours, with another command, script or name. {}",
                cannot_join(attempt),
                job::ADVICE
            ),
            Arrival::Message(Message::Rank(rank)) => self.rank = rank,
            Arrival::Message(Message::Missing(missing)) => self.missing = Some(missing),
            Arrival::Message(Message::Refusal(text)) => return Err(Error::Mismatch(text)),
            Arrival::Message(Message::Outcome(Ok(_))) => self.all_have_come = true,
            Arrival::Message(Message::Outcome(Err(error))) => return Err(self.in_own_words(error)),
            _ => bail!(
                Transport,
                "{}: the port is in use by another program. Choose another MASTER_PORT.",
                cannot_join(attempt)
            ),
        }
        Ok(true)
    }
}

impl Call {
    /// Checks rank 0's proof, and sends this process's own.
    fn answer(&mut self, attempt: &Attempt, server_nonce: Nonce, proof: &[u8], server_version: &str) -> Result<()> {
        let settings = &attempt.settings;
        let secret = match self.inbox.take().and_then(|inbox| inbox.take()) {
            Some(key) => key,
            None => attempt.token.read()?,
        };
        let handshake = Handshake { secret, client_nonce: self.nonce, server_nonce };
        if !handshake.verifies("host", proof) {
            let mut advice = attempt.token.advice();
            if server_version != settings.version {
                advice += &format!(" The versions differ too: {server_version:?} there, {:?} here.", settings.version);
            }
            bail!(
                Communicator,
                "{}: its token is not rank 0's, or the port is in use by another job. {advice}",
                cannot_join(attempt)
            );
        }
        let entry =
            Entry { job: settings.job.sign(&handshake), world_size: settings.world_size, pid: std::process::id() };
        self.connection.send(&Message::Proof {
            proof: handshake.sign("guest"),
            version: settings.version.clone(),
            rank: settings.rank,
            entry: postcard::to_stdvec(&entry).unwrap_or_default(),
        });
        self.has_sent_proof = true;
        Ok(())
    }
}
