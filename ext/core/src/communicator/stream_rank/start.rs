//! How ranks form a communicator, at the start, in a split and in a shrink.
//!
//! They first meet at an address that all know, and each brings one of its own. Those of one new communicator then form a group at
//! its first rank's. So none of this waits for the calls that an older communicator has queued.

use super::address::Address;
use super::health::{Alarm, Health};
use super::meeting::{Entry, Met, Purpose, Visit, Wish};
use super::queue::Queue;
use super::route::Route;
use super::through_host::ThroughHost;
use super::through_slots::ThroughSlots;
use super::{Place, StreamRank};
use crate::communicator::multi_process::could_have_slots;
use crate::communicator::{Options, self_test};
use crate::control::{Group, Members};
use crate::exec::gpu::Module;
use crate::memory::{Device, deferred_free};
use crate::settings::{MOST_BLOCKS, Settings, nccl_timeout};
use ignis_error::{Result, bail};
use ignis_sys::caller::Uninterruptible;
use ignis_sys::gpu::{Context, Vendor};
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
struct Start<'a> {
    context: &'static Context,
    config: Config,
    options: Options,
    wish: Wish,
    parent: Option<&'a Members>,
}

impl StreamRank {
    /// Returns once all ranks have come. One of them must be on the node that has issued the address.
    pub fn join(at: &Address, place: Place, context: &'static Context, config: Config) -> Result<Self> {
        if context.gpu.vendor == Vendor::Amd {
            bail!(Device, "libnccl.so.2 needs the NVIDIA driver, and GPU {} is AMD's. Use RCCL there.", context.device);
        }
        let Place { rank, size } = place;
        let wish = Wish { purpose: Purpose::Start, rank, color: Some(0), key: rank as i64 };
        let start = Start::new(context, config, size, wish, None)?;
        if rank >= size {
            bail!(Argument, "The rank is {rank}, but the ranks are 0 to {}", size - 1);
        }
        let met = start.meet(Some(at), (0..size).collect());
        at.retire();
        start.form(met?)
    }

    /// Every rank must call it. One without a `color` gets no communicator.
    pub fn split(&self, color: Option<i64>, key: i64, config: Config) -> Result<Option<Self>> {
        self.health.check()?;
        let start = self.start_child(config, Wish { purpose: Purpose::Split, rank: self.place.rank, color, key })?;
        let met = start.meet(self.addresses.first(), (0..self.place.size).collect())?;
        color.map(|_| start.form(met)).transpose()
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
        let start = self.start_child(config, Wish { purpose: Purpose::Shrink, rank, color: Some(0), key: 0 })?;
        if stops_calls {
            self.stop();
        }
        let survivors = Vec::from_iter((0..size).filter(|other| !excluded.contains(other)));
        start.form(start.meet(self.addresses.get(survivors[0]), survivors)?)
    }

    fn start_child(&self, config: Config, wish: Wish) -> Result<Start<'_>> {
        Start::new(self.context, config, self.place.size, wish, self.health.members.as_deref())
    }
}

impl<'a> Start<'a> {
    fn new(
        context: &'static Context,
        config: Config,
        size: usize,
        wish: Wish,
        parent: Option<&'a Members>,
    ) -> Result<Self> {
        let mut settings = Settings::from_env()?;
        // A send and a receive must run side by side.
        settings.max_blocks = config.max_blocks.or(settings.max_blocks).map(|blocks| blocks.clamp(2, MOST_BLOCKS));
        let devices = if size == 0 { vec![] } else { vec![Device::Gpu(context.device)] };
        let options =
            Options { devices, timeout: nccl_timeout()?, reproducible: true, settings, trace: None, tuning: None };
        options.check(size.saturating_sub(1))?;
        deferred_free::sweep();
        Ok(Self { context, config, options, wish, parent })
    }

    fn visit(&self, at: Address, ranks: Vec<usize>) -> Visit<'_> {
        let Self { wish, parent, ref options, .. } = *self;
        Visit { at, wish, ranks, is_unordered: false, parent, options, timeout: options.timeout }
    }

    /// `None` for a rank that is alone.
    fn meet(&self, at: Option<&Address>, ranks: Vec<usize>) -> Result<Option<Met>> {
        let Some(&at) = at.filter(|_| ranks.len() > 1) else { return Ok(None) };
        let visit = Visit { is_unordered: self.wish.purpose == Purpose::Start, ..self.visit(at, ranks) };
        visit.exchange_wishes(&self.context.gpu.uuid).map(Some)
    }

    fn form(&self, mut met: Option<Met>) -> Result<StreamRank> {
        if let Some(Met { entries, .. }) = &mut met {
            entries.retain(|entry| entry.wish.color == self.wish.color);
            entries.sort_by_key(|entry| entry.wish.key);
        }
        let Some(Met { entries, own }) = met.filter(|met| met.entries.len() > 1) else {
            return self.finish(Health::new(None, self.config.alarm).into(), None);
        };
        check_seats(&entries)?;
        let visit = self.visit(entries[0].address, entries.iter().map(|entry| entry.wish.rank).collect());
        let group = Visit { timeout: visit.timeout.min(SECOND_MEETING), ..visit }.form_group()?;
        let addresses = entries.iter().map(|entry| entry.address).collect();
        Ok(StreamRank { addresses, _reservation: Some(own), ..self.connect(group)? })
    }

    fn connect(&self, mut group: Group) -> Result<StreamRank> {
        let (options, caller) = (&self.options, &mut Uninterruptible);
        // A self-test that fails replaces the group, so only the route knows its members.
        if !could_have_slots(&mut group, options, caller)? {
            let route = ThroughHost::new(group, options, self.context.device, self.config.alarm, caller)?;
            return self.finish(route.health.clone(), Some(Box::new(route)));
        }
        let (route, _) = self_test::start::<ThroughSlots>(Some(group), options, caller).map_err(|(error, _)| error)?;
        let health = Arc::new(Health::new(Some(route.members().clone()), self.config.alarm));
        let (status, watched) = (route.status().clone(), health.clone());
        _ = status.before_abort.set(Box::new(move || watched.announce()));
        Ok(StreamRank { status: Some(status), ..self.finish(health, Some(Box::new(route)))? })
    }

    fn finish(&self, health: Arc<Health>, route: Option<Box<dyn Route>>) -> Result<StreamRank> {
        let Self { context, config, options: Options { settings, timeout, .. }, .. } = *self;
        let (rank, size) = health.members.as_ref().map_or((0, 1), |members| (members.me, members.count()));
        let queue = Queue::new(context, Module::Transform.load(context, settings.portable_kernels)?, route)?;
        Ok(StreamRank {
            place: Place { rank, size },
            context,
            config,
            timeout,
            health,
            status: None,
            queue: Some(queue).into(),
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
