//! Every other rank's side of the bootstrap. It calls until rank 0 answers.

use super::Attempt;
use super::call::{Call, cannot_join};
use super::master::Master;
use super::message::{Connection, Message, Wish};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::socket::await_any;
use std::time::Duration;

/// Rank 0 counts as stopped if it takes longer than this to answer a client that is overdue.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// What has come of a client's calls.
pub enum Answer {
    /// With this process's rank, and its connection to rank 0.
    AllHaveCome(usize, Connection),
    /// A door has answered. See [`Message::MadeWay`].
    MadeWay,
    Running,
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
    answer: Option<Answer>,
}

pub fn run(attempt: &Attempt, master: &mut Master, caller: &mut dyn Caller) -> Result<Answer> {
    let rank = attempt.settings.rank;
    let mut client = Client { attempt, master, rank, call: None, missing: None, overdue_since: None, answer: None };
    if let Err(error) = caller.drive(&mut || client.step()) {
        attempt.pass_on_exit(client.call.iter_mut().map(|call| &mut call.connection));
        return Err(error);
    }
    client.answer.ok_or(Error::Interrupted)
}

impl Client<'_> {
    fn step(&mut self) -> Result<bool> {
        await_any(self.call.iter().map(|call| &call.connection.socket));
        while self.hear()? {}
        if self.answer.is_some() {
            return Ok(true);
        }
        // Once the proof is sent, rank 0 says who is lost. If this process left by itself, rank 0 would blame it.
        if !self.call.as_ref().is_some_and(Call::has_sent_proof) {
            self.attempt.check_exits()?;
        }
        if self.attempt.is_overdue() {
            self.time_out()?;
        }
        if self.call.is_none() {
            let settings = &self.attempt.settings;
            let wish = Wish::Start { rank: settings.rank, world_size: settings.world_size, pid: std::process::id() };
            self.call = Call::dial(self.attempt, self.master, wish)?;
        }
        Ok(false)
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
        let Some(call) = self.call.as_mut().filter(|_| self.answer.is_none()) else { return Ok(false) };
        match call.receive(attempt)? {
            Arrival::Nothing => return Ok(false),
            Arrival::Closed(_) if self.missing.is_some() => return Err(attempt.lost(&[0])),
            Arrival::Closed(_) => self.call = None,
            Arrival::Message(Message::Rank(rank)) => self.rank = rank,
            Arrival::Message(Message::Missing(missing)) => self.missing = Some(missing),
            Arrival::Message(Message::MadeWay) => self.answer = Some(Answer::MadeWay),
            Arrival::Message(Message::Running) => self.answer = Some(Answer::Running),
            Arrival::Message(Message::Outcome(Ok(_))) => {
                self.answer = self.call.take().map(|call| Answer::AllHaveCome(self.rank, call.connection))
            }
            Arrival::Message(Message::Outcome(Err(error))) => return Err(self.in_own_words(error)),
            _ => bail!(Transport, "{}: a message from there has been changed on its way.", cannot_join(attempt)),
        }
        Ok(true)
    }
}
