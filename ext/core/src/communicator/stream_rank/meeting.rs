//! The meetings of ranks that are about to form a communicator.

use super::Place;
use super::address::{Address, Reservation};
use super::start::Start;
use crate::bootstrap::{Bootstrap, BootstrapSettings, Job, Meeting};
use crate::control::Members;
use crate::ipc::descriptor_server::{DescriptorServer, Name};
use crate::set::Set;
use crate::settings::link_timeout;
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::os::clock::Instant;
use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

/// A rank may leave the old communicator as soon as the first meeting is over for it, which is about when it is for all.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// A rank's wish in the first meeting. Ranks of one color form a communicator, in the order of their keys.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wish {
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

impl Start {
    pub fn open(
        &self,
        purpose: &str,
        at: &Address,
        place: Place,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Bootstrap> {
        let settings = BootstrapSettings {
            rank: place.rank,
            world_size: place.size,
            master: at.socket.to_string(),
            job: Job { names: vec![purpose.into()], allocation: None },
            secret: Some(at.secret.into()),
            exits: None,
            is_spread: None,
            version: env!("CARGO_PKG_VERSION").into(),
            link_timeout: link_timeout()?,
            choices: self.options.choices(),
            keeps_address: false,
        };
        Bootstrap::open(&settings, 1, timeout, caller)?
            .ok_or_else(|| Error::Transport(format!("Another job listens at {}", at.socket)))
    }

    /// `None` for a rank that is alone.
    pub fn meet(
        &self,
        purpose: &str,
        at: &Address,
        place: Place,
        wish: Wish,
        caller: &mut dyn Caller,
    ) -> Result<Option<Met>> {
        if place.size == 1 {
            return Ok(None);
        }
        let meeting: &mut dyn Meeting = &mut self.open(purpose, at, place, self.options.timeout, caller)?;
        let own = Reservation::new(meeting.addresses().first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into()))?;
        let seat = (DescriptorServer::get()?.contact.name, self.context.gpu.uuid.clone());
        let entries = meeting.gather(&Entry { wish, address: own.address, seat }, caller)?;
        Ok(Some(Met { entries, own }))
    }
}

/// A caller whose waits end if the old communicator is aborted, or loses a rank that is needed.
pub struct Watching<'a> {
    members: &'a Members,
    needed: Set,
    lost_since: Option<Instant>,
}

impl<'a> Watching<'a> {
    pub fn new(members: &'a Members, needed: Set) -> Self {
        Self { members, needed, lost_since: None }
    }

    pub fn loss(&self) -> Option<Error> {
        let lost = self.members.gone() & self.needed;
        lost.any().then(|| self.members.loss_of(lost))
    }
}

impl Caller for Watching<'_> {
    fn drive(&mut self, step: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        while !step()? {
            if self.members.mine().lifecycle.left.load(Acquire) {
                return Err(Error::aborted());
            }
            if let Some(loss) = self.loss()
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
