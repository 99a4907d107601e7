//! How the processes of a job find each other. Rank 0 listens at the master address, and the others call it. The
//! address is free again before any of them goes on. A job that is to grow then opens a [`Door`] there.

mod call;
mod client;
mod door;
mod exit_record;
mod handshake;
mod job;
mod local_key;
mod master;
mod meeting;
mod message;
mod newcomer;
mod reception;
mod server;
mod star;
mod token;

pub use door::{Door, Guest, OnStart};
pub use job::Job;
pub use meeting::{Meeting, Place};
pub use message::Newcomer;
pub use star::Bootstrap;

use aws_lc_rs::hmac;
use client::Answer;
use ignis_error::{Error, Result, bail};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::descriptors;
use ignis_sys::os::socket::await_any;
use master::{Listening, Master};
use reception::Reception;
use socket2::Socket;
use star::Context;
use std::io::Write;
use std::time::Duration;
use token::Token;

/// In place of a rank: the process that can listen at the master address becomes rank 0, and numbers the others as
/// they come. A newcomer has none either.
pub const ANY_RANK: usize = usize::MAX;
/// A misspelt name looks like one that is late, so after this long the user is told what the wait is for.
const SILENT_WAIT: Duration = Duration::from_secs(10);
/// The sockets at the master address, those of a local key, and a file that is being read.
const HANDSHAKE_DESCRIPTORS: usize = 4;

/// A process's place in a job.
#[derive(Clone)]
pub struct BootstrapSettings {
    pub rank: usize,
    pub world_size: usize,
    /// `HOST:PORT`, or `@NAME` for an abstract Unix socket.
    pub master: String,
    pub job: Job,
    /// Takes the place of the user's token.
    pub secret: Option<Vec<u8>>,
    /// The path of the launcher's [`exit_record`].
    pub exits: Option<String>,
    /// Whether some processes are on other nodes, if the launcher says.
    pub is_spread: Option<bool>,
    pub version: String,
    pub link_timeout: Duration,
    pub choices: Vec<Choice>,
    /// Whether rank 0 goes on listening after the start, so that no one takes the address before its door does.
    pub keeps_address: bool,
}

/// The name and the value of a setting that all processes must share.
pub type Choice = (String, String);

/// Its name, our value and theirs.
pub fn differing_choice<'a>(ours: &'a [Choice], theirs: &'a [Choice]) -> Option<(&'a str, &'a str, &'a str)> {
    let ((name, ours), (_, theirs)) = ours.iter().zip(theirs).find(|(ours, theirs)| ours != theirs)?;
    Some((name, ours, theirs))
}

/// One process's attempt to find the others.
#[derive(Clone)]
struct Attempt {
    context: Context,
    token: Token,
    /// This node's `IGNIS_HOST_ID`, if processes on it may do without a token. See [`local_key`].
    local_key_host: Option<String>,
    start: Instant,
}

impl std::ops::Deref for Attempt {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

/// How a process's wait for the master address has ended.
enum Role {
    Server(Vec<Socket>),
    Client,
    /// It is rank 0, but something else listens there.
    Displaced,
}

impl Bootstrap {
    /// `None` if the job is running already, and has a door there that stays.
    pub fn open(
        settings: &BootstrapSettings,
        local_ranks: usize,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Option<Self>> {
        let mut master = Master::new(&settings.master)?;
        descriptors::make_room_for(settings.world_size);
        // Out of descriptors, a process could neither call nor answer, and would seem to have no one to talk to.
        let callers = if [0, ANY_RANK].contains(&settings.rank) { settings.world_size - 1 } else { 0 };
        descriptors::require("the start", HANDSHAKE_DESCRIPTORS + callers)?;
        let rank_map = RankMap::new(std::iter::repeat_n(local_ranks, settings.world_size));
        let attempt = Attempt::new(Context { settings: settings.clone(), rank_map, timeout });
        if settings.is_spread == Some(true) {
            // Every process is going to need the token, so a fault in its file is reported before any wait.
            caller.once(|| attempt.token.read())?;
        }
        let (mut reception, mut may_be_door) = (Reception::default(), true);
        let (rank, connections) = loop {
            match attempt.find_role(&mut master, caller)? {
                Role::Server(listeners) => {
                    reception = Reception::new(listeners);
                    break (0, server::run(&attempt, &master, &mut reception, caller)?);
                }
                Role::Client => match client::run(&attempt, &mut master, caller)? {
                    Answer::AllHaveCome(rank, connection) => break (rank, vec![(connection, 0)]),
                    Answer::MadeWay => {}
                    Answer::Running => return Ok(None),
                },
                Role::Displaced if !may_be_door => bail!(
                    Transport,
                    "Rank 0 cannot listen at {}: the port is in use by another program or job. Choose another MASTER_PORT.",
                    settings.master
                ),
                // A door may also have made way for another process just now, so the address gets one more try.
                Role::Displaced => match attempt.call_usurper(&mut master, caller)? {
                    Some(Answer::Running) => return Ok(None),
                    answer => may_be_door = answer.is_some() && !attempt.is_overdue(),
                },
            }
        };
        let mut context = attempt.context;
        context.settings.rank = rank;
        let place = Place { rank, world_size: settings.world_size, members: settings.world_size };
        let mut bootstrap = Self::new(context, place, connections);
        bootstrap.reception = reception;
        Ok(Some(bootstrap))
    }
}

/// A token for one run of a job. Every node can compute it from the user's own, so it need not be sent.
pub fn derive_token(run: &str, caller: &mut dyn Caller) -> Result<String> {
    let token = Token::from_env();
    let secret = caller.once(|| token.read())?;
    let digest = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &secret), format!("run {run}").as_bytes());
    Ok(token::hex(&digest.as_ref()[..16]))
}

impl Attempt {
    fn new(context: Context) -> Self {
        let token = context.settings.secret.clone().map_or_else(Token::from_env, Token::Given);
        let may_do_without = matches!(token, Token::File(_)) && context.settings.is_spread != Some(true);
        let local_key_host =
            may_do_without.then(|| ignis_sys::os::process::variable("IGNIS_HOST_ID").unwrap_or_default());
        Self { context, token, local_key_host, start: Instant::now() }
    }

    fn is_overdue(&self) -> bool {
        self.start.elapsed() > self.timeout
    }

    /// Waits until this process listens at the master address, or has an address to call.
    fn find_role(&self, master: &mut Master, caller: &mut dyn Caller) -> Result<Role> {
        let mut role = None;
        let mut has_told = false;
        caller.drive(&mut || {
            master.refresh()?;
            match self.try_role(master) {
                Ok(found) => role = Some(found),
                Err(obstacle) => self.wait_out(&obstacle, master, &mut has_told)?,
            }
            Ok(role.is_some())
        })?;
        role.ok_or(Error::Interrupted)
    }

    /// The error says what is in the way for now.
    fn try_role(&self, master: &Master) -> std::result::Result<Role, String> {
        if let Some(failure) = master.lookup_failure() {
            return Err(failure);
        }
        let rank = self.settings.rank;
        if rank != 0 && rank != ANY_RANK {
            return Ok(Role::Client);
        }
        match master.listen(self.settings.is_spread != Some(false)) {
            Listening::At(listeners) => Ok(Role::Server(listeners)),
            Listening::InUse if rank == 0 => Ok(Role::Displaced),
            Listening::NotHere(cause) if rank == 0 => {
                Err(format!("{cause}. The master address must be one of rank 0's machine"))
            }
            _ if master.call().is_some() => Ok(Role::Client),
            _ => Err("nothing listens there. The master address must be one of the job's nodes'".into()),
        }
    }

    /// Pauses briefly, or fails if there is no more hope.
    fn wait_out(&self, obstacle: &str, master: &Master, has_told: &mut bool) -> Result<()> {
        let BootstrapSettings { rank, master: address, .. } = &self.settings;
        self.check_exits()?;
        if *rank == 0 && (self.is_overdue() || !master.is_name()) {
            bail!(Transport, "Rank 0 cannot listen at {address}: {obstacle}.");
        }
        if self.is_overdue() {
            return Err(self.timed_out(&[0], &format!(": {obstacle}.")));
        }
        if self.start.elapsed() > SILENT_WAIT && !std::mem::replace(has_told, true) {
            _ = writeln!(std::io::stderr(), "ignis-collective: still waiting for {address}: {obstacle}.");
        }
        await_any(std::iter::empty());
        Ok(())
    }

    /// What listens in rank 0's place may be the job's own door, or another rank 0 of it, which should hear of that too.
    fn call_usurper(&self, master: &mut Master, caller: &mut dyn Caller) -> Result<Option<Answer>> {
        let mut call = Self { start: Instant::now(), ..self.clone() };
        call.context.timeout = Duration::from_millis(300);
        match client::run(&call, master, caller) {
            Err(error @ (Error::Mismatch(_) | Error::Interrupted)) => Err(error),
            outcome => Ok(outcome.ok()),
        }
    }

    /// For a timeout's message.
    fn loopback_hint(&self, master: &Master) -> &'static str {
        if master.means_loopback() && self.settings.is_spread != Some(false) {
            ". That is a loopback address, which other nodes cannot reach: give every host rank 0's name or network address"
        } else {
            ""
        }
    }
}
