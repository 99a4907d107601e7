//! One connection to the master address, from the caller's side.

use super::handshake::{Handshake, Prologue};
use super::local_key::Inbox;
use super::master::Master;
use super::message::{Connection, Entry, Message, Nonce, Wish};
use super::{ANY_RANK, Attempt, job};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result, bail};
use ignis_sys::os::process::random_bytes;

pub struct Call {
    pub connection: Connection,
    nonce: Nonce,
    inbox: Option<Inbox>,
    /// Until it has been sent.
    wish: Option<Wish>,
}

/// The start of an error's message.
pub fn cannot_join(attempt: &Attempt) -> String {
    match attempt.settings.rank {
        ANY_RANK => format!("This rank cannot join at {}", attempt.settings.master),
        rank => format!("Rank {rank} cannot join at {}", attempt.settings.master),
    }
}

impl Call {
    /// `None` if nothing listens.
    pub fn dial(attempt: &Attempt, master: &mut Master, wish: Wish) -> Result<Option<Self>> {
        master.refresh()?;
        let Some(socket) = master.call() else { return Ok(None) };
        let nonce = random_bytes()?;
        let inbox = attempt.local_key_host.as_ref().and_then(|host_id| Inbox::open(&nonce, host_id));
        let mut connection = Connection::new(socket);
        connection.send(&Message::Hello(nonce));
        Ok(Some(Self { connection, nonce, inbox, wish: Some(wish) }))
    }

    pub fn has_sent_proof(&self) -> bool {
        self.wish.is_none()
    }

    /// Sees to the handshake and to refusals. Any message that it returns is from a process with the secret.
    pub fn receive(&mut self, attempt: &Attempt) -> Result<Arrival<Message>> {
        match (self.connection.receive(), self.wish.take()) {
            (Arrival::Message(Message::Challenge { nonce, proof, version }), Some(wish)) => {
                let prologue = Prologue { client_nonce: self.nonce, server_nonce: nonce, server_version: &version };
                self.answer(attempt, &prologue, &proof, wish).map(|()| Arrival::Nothing)
            }
            (Arrival::Message(_) | Arrival::Garbage, Some(_)) => bail!(
                Transport,
                "{}: the port is in use by another program. Choose another MASTER_PORT.",
                cannot_join(attempt)
            ),
            (Arrival::Message(Message::OtherJob), None) => bail!(
                Communicator,
                "{}: the port is in use by another job of yours, with another command, script or name. {}",
                cannot_join(attempt),
                job::ADVICE
            ),
            (Arrival::Message(Message::Refusal(text)), None) => Err(Error::Mismatch(text)),
            (arrival, wish) => {
                self.wish = wish;
                Ok(arrival)
            }
        }
    }

    /// Checks the other end's proof, and sends this process's own.
    fn answer(&mut self, attempt: &Attempt, prologue: &Prologue, proof: &[u8], wish: Wish) -> Result<()> {
        let (settings, server_version) = (&attempt.settings, prologue.server_version);
        let secret = match self.inbox.take().and_then(|inbox| inbox.take()) {
            Some(key) => key,
            None => attempt.token.read()?,
        };
        let Some(handshake) = Handshake::check(&secret, prologue, proof)? else {
            let mut advice = attempt.token.advice();
            if server_version != settings.version {
                advice += &format!(" The versions differ too: {server_version:?} there, {:?} here.", settings.version);
            }
            bail!(
                Communicator,
                "{}: its token is not rank 0's, or the port is in use by another job. {advice}",
                cannot_join(attempt)
            );
        };
        let entry = Entry { job: settings.job.clone(), choices: settings.choices.clone(), wish };
        handshake.answer(&mut self.connection, &settings.version, &entry)
    }
}
