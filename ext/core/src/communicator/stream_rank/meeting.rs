//! The meetings of ranks that are about to form a communicator.

use super::address::{Address, Reservation};
use crate::bootstrap::{ANY_RANK, Bootstrap, BootstrapSettings, Job, Meeting};
use crate::communicator::Options;
use crate::control::{Group, Members};
use crate::ipc::descriptor_server::{DescriptorServer, Name};
use crate::settings::link_timeout;
use ignis_error::{Error, Result, bail, name_ranks};
use ignis_plan::named;
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::os::clock::Instant;
use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

/// A rank may leave the old communicator as soon as a meeting is over for it, which is about when it is for all.
const LAST_WORDS: Duration = Duration::from_millis(500);

named!(Purpose { Start => "start", Split => "split", Shrink => "shrink" });

/// What a rank asks for. Ranks of one color form a communicator, in the order of their keys.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wish {
    pub purpose: Purpose,
    /// In the old communicator, or at a start in the new one.
    pub rank: usize,
    pub color: Option<i64>,
    pub key: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub wish: Wish,
    pub address: Address,
    /// Its process and its GPU.
    pub seat: (Name, String),
}

/// What a first meeting has shown.
pub struct Met {
    pub entries: Vec<Entry>,
    pub own: Reservation,
}

/// One rank's way to a meeting.
pub struct Visit<'a> {
    pub at: Address,
    pub wish: Wish,
    /// All who are to come, as their wishes number them. The first listens, unless `is_unordered`.
    pub ranks: Vec<usize>,
    /// Whether any of them may listen, since it is not known whose node has the address.
    pub is_unordered: bool,
    /// The old communicator's. The wait ends if it is aborted, or loses one of the ranks.
    pub parent: Option<&'a Members>,
    pub options: &'a Options,
    pub timeout: Duration,
}

impl Visit<'_> {
    /// For the first meeting. `gpu` is the UUID of this rank's.
    pub fn exchange_wishes(&self, gpu: &str) -> Result<Met> {
        let met = self.attend(|meeting, caller| {
            let own = Reservation::new(meeting.addresses().first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into()))?;
            let seat = (DescriptorServer::get()?.contact.name, gpu.into());
            Ok(Met { entries: meeting.gather(&Entry { wish: self.wish, address: own.address, seat }, caller)?, own })
        })?;
        let Wish { purpose, rank, .. } = self.wish;
        if let Some(Entry { wish, .. }) = met.entries.iter().find(|entry| entry.wish.purpose != purpose) {
            bail!(Mismatch, "Rank {rank} asked for a {purpose}, but rank {} for a {}", wish.rank, wish.purpose);
        }
        let has_come = |rank: &&usize| met.entries.iter().any(|entry| entry.wish.rank == **rank);
        match self.ranks.iter().find(|rank| !has_come(rank)) {
            Some(absent) => {
                bail!(Mismatch, "The ranks disagree on who takes part in the {purpose}: none has come as rank {absent}")
            }
            None => Ok(met),
        }
    }

    /// For the second.
    pub fn form_group(&self) -> Result<Group> {
        self.attend(|meeting, caller| Group::join(meeting, &self.options.terms(), caller))
    }

    fn attend<T>(&self, talk: impl FnOnce(&mut dyn Meeting, &mut dyn Caller) -> Result<T>) -> Result<T> {
        let position = self.ranks.iter().take_while(|&&rank| rank != self.wish.rank).count();
        let settings = BootstrapSettings {
            rank: if self.is_unordered { ANY_RANK } else { position },
            world_size: self.ranks.len(),
            master: self.at.socket.to_string(),
            // The secret tells jobs apart.
            job: Job { names: vec![String::new()], allocation: None },
            secret: Some(self.at.secret.into()),
            exits: None,
            is_spread: None,
            version: env!("CARGO_PKG_VERSION").into(),
            link_timeout: link_timeout()?,
            choices: self.options.choices(),
            keeps_address: false,
        };
        let caller = &mut Watching { visit: self, lost_since: None };
        let outcome = Bootstrap::open(&settings, 1, self.timeout, caller).and_then(|meeting| match meeting {
            Some(mut meeting) => talk(&mut meeting, caller),
            None => bail!(Transport, "Another job listens at {}", self.at.socket),
        });
        outcome.map_err(|error| self.explain(error))
    }

    fn loss(&self) -> Option<Error> {
        let members = self.parent?;
        let lost = members.gone() & self.ranks.iter().copied().collect();
        lost.any().then(|| members.loss_of(lost))
    }

    /// A meeting's own errors number the ranks by their places in it, and advise on the gem's launcher.
    fn explain(&self, error: Error) -> Error {
        let (purpose, size) = (self.wish.purpose, self.ranks.len());
        let who = |places: &[usize]| match self.is_unordered {
            true => format!("at least one of the {size} ranks"),
            false => name_ranks(&Vec::from_iter(places.iter().filter_map(|&place| self.ranks.get(place).copied()))),
        };
        let message = match &error {
            Error::PeerLost { ranks, .. } => match self.loss() {
                // Another rank may have left the meeting only because it saw that first.
                Some(loss) => return loss,
                None => format!("Lost {}, whose process ended, gave up or was late during the {purpose}", who(ranks)),
            },
            Error::Timeout { ranks, .. } => {
                let advice = ". A rank must run on the node that has made the unique id, and all must reach that address. NCCL_SOCKET_IFNAME chooses it.";
                let (seconds, at) = (self.timeout.as_secs_f64(), self.at.socket);
                format!(
                    "Timed out after {seconds} s: {} never came to the {purpose} at {at}{}",
                    who(ranks),
                    if self.is_unordered { advice } else { "" }
                )
            }
            Error::Mismatch(text) => {
                format!("The ranks disagree on the {purpose}. As its meeting numbers them: {text}")
            }
            _ => return error,
        };
        error.reworded(|_| message)
    }
}

/// A caller that watches the old communicator.
struct Watching<'a> {
    visit: &'a Visit<'a>,
    lost_since: Option<Instant>,
}

impl Caller for Watching<'_> {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        while !step()? {
            if self.visit.parent.is_some_and(|members| members.mine().lifecycle.left.load(Acquire)) {
                return Err(Error::aborted());
            }
            if let Some(loss) = self.visit.loss()
                && self.lost_since.get_or_insert_with(Instant::now).elapsed() > LAST_WORDS
            {
                return Err(loss);
            }
        }
        Ok(())
    }

    fn keep_alive(&mut self) -> KeepAlive {
        Box::new(())
    }
}
