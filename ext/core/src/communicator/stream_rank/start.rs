//! How ranks form a communicator, at the start, in a split and in a shrink.
//!
//! They first meet at an address that all know, and each brings one of its own. Those of one new communicator then form a group at
//! its first rank's. So none of this waits for the calls that an older communicator has queued.

use super::address::Address;
use super::health::{Alarm, Health};
use super::meeting::{Entry, Met, Watching, Wish};
use super::queue::Queue;
use super::route::Route;
use super::through_host::ThroughHost;
use super::through_slots::ThroughSlots;
use super::{Place, StreamRank};
use crate::bootstrap::ANY_RANK;
use crate::communicator::Options;
use crate::communicator::multi_process::could_have_slots;
use crate::control::Group;
use crate::exec::gpu::Module;
use crate::memory::{Device, deferred_free};
use crate::set::Set;
use crate::settings::{MOST_BLOCKS, Settings, nccl_timeout};
use ignis_error::{Error, Result, bail};
use ignis_sys::caller::Uninterruptible;
use ignis_sys::gpu::Context;
use std::sync::Arc;
use std::time::Duration;

/// All ranks have just met, so one that does not come to the second meeting has ended.
const SECOND_MEETING: Duration = Duration::from_secs(60);

/// What the program chooses for a communicator.
#[derive(Clone, Copy)]
pub struct Config {
    /// Takes the place of `IGNIS_MAX_BLOCKS`.
    pub max_blocks: Option<usize>,
    pub alarm: Alarm,
}

/// One rank on its way into a communicator.
pub(super) struct Start {
    pub context: &'static Context,
    config: Config,
    pub options: Options,
}

impl StreamRank {
    /// Returns once all ranks have come. One of them must be on the node that has issued the address.
    pub fn join(at: &Address, place: Place, context: &'static Context, config: Config) -> Result<Self> {
        let Place { rank, size } = place;
        let start = Start::new(context, config, size)?;
        if rank >= size {
            bail!(Argument, "The rank is {rank}, but the ranks are 0 to {}", size - 1);
        }
        let wish = Wish { color: Some(0), key: rank as i64 };
        let met = start.meet("start", at, Place { rank: ANY_RANK, size }, wish, &mut Uninterruptible);
        at.retire();
        let add_caveat = |text: &str| {
            format!("{}. Until all have met, ranks are numbered as they arrive.", text.trim_end_matches('.'))
        };
        let met = met.map_err(|error| error.reworded(add_caveat))?;
        let mut claimed = Set::NONE;
        for rank in met.iter().flat_map(|met| &met.entries).map(|entry| entry.wish.key as usize) {
            if claimed.has(rank) {
                bail!(Mismatch, "Rank {rank} is claimed twice");
            }
            claimed.insert(rank);
        }
        start.form(met, wish)
    }

    /// Every rank must call it. One without a `color` gets no communicator.
    pub fn split(&self, color: Option<i64>, key: i64, config: Config) -> Result<Option<Self>> {
        self.health.check()?;
        let (start, wish) = (Start::new(self.context, config, self.place.size)?, Wish { color, key });
        let met = self.meet_again("split", &start, &Vec::from_iter(0..self.place.size), wish)?;
        color.map(|_| start.form(met, wish)).transpose()
    }

    /// Every rank but the `excluded` ones must call it. It also works after a failure.
    pub fn shrink(&self, excluded: &[usize], stops_calls: bool, config: Config) -> Result<Self> {
        let Place { rank, size } = self.place;
        if let Some(wrong) = excluded.iter().find(|&&other| other >= size || other == rank) {
            bail!(
                Argument,
                "Rank {rank} cannot exclude rank {wrong}: it must be another of the ranks 0 to {}",
                size - 1
            );
        }
        let survivors = Vec::from_iter((0..size).filter(|other| !excluded.contains(other)));
        let (start, wish) =
            (Start::new(self.context, config, survivors.len())?, Wish { color: Some(0), key: rank as i64 });
        if stops_calls {
            self.stop();
        }
        let met = self.meet_again("shrink", &start, &survivors, wish)?;
        if met.as_ref().is_some_and(|met| !met.entries.iter().map(|entry| entry.wish.key as usize).eq(survivors)) {
            bail!(Mismatch, "The ranks disagree on which of them a shrink excludes");
        }
        start.form(met, wish)
    }

    /// `ranks` are in order, and include this one.
    fn meet_again(&self, purpose: &str, start: &Start, ranks: &[usize], wish: Wish) -> Result<Option<Met>> {
        let Some((at, members)) = self.addresses.get(ranks[0]).zip(self.health.members.as_deref()) else {
            return Ok(None);
        };
        let place = Place { rank: ranks.partition_point(|&other| other < self.place.rank), size: ranks.len() };
        let mut caller = Watching::new(members, ranks.iter().copied().collect());
        // Another rank may have left the meeting only because it saw the loss first.
        start.meet(purpose, at, place, wish, &mut caller).map_err(|error| match error {
            Error::PeerLost { .. } => caller.loss().unwrap_or(error),
            other => other,
        })
    }
}

impl Start {
    fn new(context: &'static Context, config: Config, size: usize) -> Result<Self> {
        let mut settings = Settings::from_env()?;
        // A send and a receive must run side by side.
        settings.max_blocks = config.max_blocks.or(settings.max_blocks).map(|blocks| blocks.clamp(2, MOST_BLOCKS));
        let devices = if size == 0 { vec![] } else { vec![Device::Gpu(context.device)] };
        let options =
            Options { devices, timeout: nccl_timeout()?, reproducible: true, settings, trace: None, tuning: None };
        options.check(size.saturating_sub(1))?;
        deferred_free::sweep();
        Ok(Self { context, config, options })
    }

    fn form(&self, mut met: Option<Met>, wish: Wish) -> Result<StreamRank> {
        let (context, caller) = (self.context, &mut Uninterruptible);
        if let Some(Met { entries, .. }) = &mut met {
            entries.retain(|entry| entry.wish.color == wish.color);
            entries.sort_by_key(|entry| entry.wish.key);
        }
        let Some(Met { entries, own }) = met.filter(|met| met.entries.len() > 1) else {
            return self.finish(Place { rank: 0, size: 1 }, Health::new(None, self.config.alarm).into(), None);
        };
        check_seats(&entries)?;
        let rank = entries.iter().take_while(|entry| entry.address != own.address).count();
        let place = Place { rank, size: entries.len() };
        let patience = self.options.timeout.min(SECOND_MEETING);
        let mut meeting = self.open("group", &entries[0].address, place, patience, caller)?;
        let mut group = Group::join(&mut meeting, &self.options.terms(), caller)?;

        let health = Arc::new(Health::new(Some(group.members.clone()), self.config.alarm));
        let (route, status): (Box<dyn Route>, _) = if could_have_slots(&mut group, &self.options, caller)? {
            let route = ThroughSlots::new(group, &self.options, caller)?;
            let (status, health) = (route.status().clone(), health.clone());
            _ = status.before_abort.set(Box::new(move || health.announce()));
            (Box::new(route), Some(status))
        } else {
            (Box::new(ThroughHost::new(group, &self.options, context.device, health.clone(), caller)?), None)
        };
        let addresses = entries.iter().map(|entry| entry.address).collect();
        Ok(StreamRank { status, addresses, _reservation: Some(own), ..self.finish(place, health, Some(route))? })
    }

    fn finish(&self, place: Place, health: Arc<Health>, route: Option<Box<dyn Route>>) -> Result<StreamRank> {
        let Self { context, config, options: Options { settings, timeout, .. } } = *self;
        let queue =
            Some(Queue::new(context, Module::Transform.load(context, settings.portable_kernels)?, route)?).into();
        Ok(StreamRank {
            place,
            context,
            config,
            timeout,
            health,
            status: None,
            queue,
            addresses: vec![],
            _reservation: None,
        })
    }
}

/// Two such ranks would share the driver's queues, in which one's wait can hold up the work that it waits for.
fn check_seats(entries: &[Entry]) -> Result<()> {
    for (rank, entry) in entries.iter().enumerate() {
        if let Some(other) = entries[..rank].iter().position(|other| other.seat == entry.seat) {
            bail!(
                Mismatch,
                "Ranks {other} and {rank} are in one process and on one GPU. Ranks that share a GPU need a process each."
            );
        }
    }
    Ok(())
}
