//! How a running job admits newcomers.
//!
//! The members and the newcomers form a new group as a start does, while the old one lasts. Each newcomer talks through the member
//! at whose door it has come, and the members through the old group. Only once all have the new communicator does the old one
//! end. So whatever befalls a newcomer, the members still have that.

use super::{Communicator, Options};
use crate::bootstrap::{Bootstrap, BootstrapSettings, Door, Meeting, Newcomer, OnStart, Place};
use crate::control::Group;
use crate::memory::deferred_free;
use ignis_error::{Error, Result};
use ignis_plan::MAX_RANKS;
use ignis_sys::Caller;
use ignis_sys::caller::Abortable;
use ignis_sys::gpu::Context;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::process::variable;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::net::IpAddr;
use std::time::Duration;

/// Whom a job admits.
pub struct Vacancy<'a> {
    pub door: &'a Door,
    /// See [`Newcomer::name`].
    pub name: Option<&'a str>,
    /// The most ranks that the job may have afterwards.
    pub most_ranks: usize,
}

/// Numbers that the job's first process passes on to the newcomers. They mean nothing to the engine.
pub type Briefing = Vec<u64>;

/// A member's side of the meeting with the newcomers.
struct Reunion<'a> {
    old: &'a Communicator,
    /// With the newcomers that have come to this member's door.
    guests: Bootstrap,
    place: Place,
    state: State,
}

enum State {
    UnderWay,
    /// All members know that it has failed.
    CalledOff,
    /// The old group has failed.
    Broken(Error),
}

impl Communicator {
    /// Where newcomers to this communicator, and to those that follow from it, are to wait.
    pub fn door(&self, settings: BootstrapSettings) -> Result<Door> {
        Door::new(BootstrapSettings { choices: self.options.choices(), ..settings }, OnStart::MakesWay)
    }

    /// How many processes [`Self::grow`] would admit now. It is a collective, and gives all the same answer.
    pub fn waiting(&self, vacancy: &Vacancy, caller: &mut dyn Caller) -> Result<usize> {
        let own = vacancy.door.waiting(vacancy.name);
        Ok(self.choose_newcomers("waiting", vacancy, own, caller)?.concat().len())
    }

    /// Ends this communicator, and returns one that has the waiting processes too, at its end. If none is waiting, or one of them
    /// fails or keeps the others waiting for longer than `patience`, it returns `None` and this one goes on.
    pub fn grow(
        &self,
        vacancy: &Vacancy,
        briefing: Briefing,
        patience: Duration,
        caller: &mut dyn Caller,
    ) -> Result<Option<Self>> {
        let (mut waiting, me, members) = (vacancy.door.take(vacancy.name), self.ranks.process, self.ranks.processes);
        let admitted = self.choose_newcomers("grow", vacancy, waiting.iter().map(|it| it.ranks()).collect(), caller)?;
        let mut indices = 0..;
        let guests = waiting.extract_if(.., |_| indices.next().is_some_and(|it| admitted[me].contains(&it))).collect();
        vacancy.door.put_back(waiting);
        let place = Place { rank: me, world_size: members + admitted.concat().len(), members };
        if place.world_size == members {
            return Ok(None);
        }

        // The members wait for each other with the usual timeout, which one that waits for a newcomer must not use up.
        let patience = patience.min(self.options.timeout / 3);
        let first = Place { rank: members + admitted[..me].concat().len(), ..place };
        let mut reunion =
            Reunion { old: self, guests: vacancy.door.admit(guests, first, patience), place, state: State::UnderWay };
        let caller = &mut Abortable::new(caller, &self.shared.aborted);
        self.shared.queue.growing(|| {
            match Self::meet(&mut reunion, &self.options, (me == 0).then_some(briefing), caller) {
                Ok((grown, _)) => self.hand_over_to(&grown, caller).map(|()| Some(grown)),
                Err(Error::Interrupted) => Err(Error::Interrupted).inspect_err(|_| self.give_up()),
                Err(error) => reunion.call_off(error, caller).map(|()| None),
            }
        })
    }

    /// For a newcomer. It waits up to `timeout` for a running job to admit it, and tries again if a process is lost meanwhile.
    pub fn join(
        options: Options,
        settings: &BootstrapSettings,
        name: Option<String>,
        timeout: Duration,
        caller: &mut dyn Caller,
    ) -> Result<(Self, Briefing)> {
        options.check(1)?;
        let settings = &BootstrapSettings { choices: options.choices(), ..settings.clone() };
        let newcomer = Newcomer { local_ranks: options.devices.len(), name, job_name: variable("IGNIS_JOB") };
        // The job is not to wait for this.
        caller.once(|| options.gpus().into_iter().try_for_each(|gpu| Context::primary(gpu).map(drop)))?;
        let (start, mut setback) = (Instant::now(), None);
        loop {
            let mut bootstrap = match (Bootstrap::knock(settings, &newcomer, (start, timeout), caller), setback) {
                (Err(Error::Timeout { message, ranks }), Some(setback)) => {
                    return Err(Error::Timeout {
                        message: format!("{message} An earlier try has failed: {setback}"),
                        ranks,
                    });
                }
                (outcome, _) => outcome?,
            };
            match Self::meet(&mut bootstrap, &options, None, caller) {
                Err(error @ (Error::PeerLost { .. } | Error::Timeout { .. })) => setback = Some(error),
                outcome => return outcome,
            }
        }
    }

    /// Forms the new communicator, and waits until all have.
    fn meet(
        meeting: &mut dyn Meeting,
        options: &Options,
        briefing: Option<Briefing>,
        caller: &mut dyn Caller,
    ) -> Result<(Self, Briefing)> {
        deferred_free::sweep();
        let group = Group::join(meeting, &options.terms(), caller)?;
        let never = &false.into();
        let impatient = &mut Abortable { patience: Some(meeting.patience()), ..Abortable::new(caller, never) };
        let grown = Self::of(Some(group), options, impatient).map_err(|(error, _)| error)?;
        // A group that has not failed would wait to deliver what it has sent, even to a process that is stopped.
        let briefings = meeting.gather(&briefing, caller).inspect_err(|_| grown.give_up_because("could not join"))?;
        Ok((grown, briefings.into_iter().flatten().next().unwrap_or_default()))
    }

    /// For each member, the indices of the newcomers at its door for whom there is room. `own` has the ranks of each at this one's.
    fn choose_newcomers(
        &self,
        subject: &str,
        vacancy: &Vacancy,
        own: Vec<usize>,
        caller: &mut dyn Caller,
    ) -> Result<Vec<Vec<usize>>> {
        if self.neighbours[0] == self.ranks.process {
            vacancy.door.open().inspect_err(|error| _ = self.refuse(&error.to_string(), None, caller))?;
        }
        let mut room = vacancy.most_ranks.min(MAX_RANKS).saturating_sub(self.ranks.size);
        let mut fits = |ranks: usize| room.checked_sub(ranks).map(|left| room = left).is_some();
        let subject = match vacancy.most_ranks {
            MAX_RANKS.. => subject,
            most => &format!("{subject} up to {most} ranks"),
        };
        let all = self.gather_lists(subject, &own, caller)?;
        Ok(all.iter().map(|door| (0..door.len()).filter(|&index| fits(door[index])).collect()).collect())
    }

    /// An empty list takes no room in the agreement.
    fn gather_lists<T: Serialize + DeserializeOwned>(
        &self,
        subject: &str,
        own: &[T],
        caller: &mut dyn Caller,
    ) -> Result<Vec<Vec<T>>> {
        let encoded = if own.is_empty() { vec![] } else { postcard::to_stdvec(own).unwrap_or_default() };
        let all = self.gather_bytes(subject, &encoded, caller)?;
        Ok(all.iter().map(|list| postcard::from_bytes(list).unwrap_or_default()).collect())
    }
}

impl Reunion<'_> {
    /// Ends the meeting after an error of any kind. Every member takes part in just as many gathers.
    fn call_off(mut self, cause: Error, caller: &mut dyn Caller) -> Result<()> {
        if let State::UnderWay = self.state {
            _ = self.pass_round(vec![Err(cause)], caller);
        }
        if let State::Broken(error) = self.state { Err(error) } else { Ok(()) }
    }

    /// Takes the parts of this member and its guests, and returns those of all processes, in order.
    fn pass_round(&mut self, parts: Vec<Result<Vec<u8>>>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let lists = self.old.gather_lists("grow", &parts, caller);
        let mut lists = lists.inspect_err(|error| self.state = State::Broken(error.clone()))?;
        let of_members = Vec::from_iter(lists.iter_mut().flat_map(|list| list.drain(..list.len().min(1))));
        let outcome: Result<_> = of_members.into_iter().chain(lists.into_iter().flatten()).collect();
        if outcome.is_err() {
            self.state = State::CalledOff;
        }
        self.guests.distribute(outcome.clone(), caller).and(outcome)
    }
}

impl Meeting for Reunion<'_> {
    fn place(&self) -> Place {
        self.place
    }

    fn settings(&self) -> &BootstrapSettings {
        self.guests.settings()
    }

    fn patience(&self) -> Duration {
        self.guests.patience()
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let known = self.old.shared.members.upgrade().and_then(|members| Some(members.network()?.access.address));
        known.into_iter().chain(self.guests.addresses()).collect()
    }

    fn gather_parts(&mut self, own: Vec<u8>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        let of_guests = self.guests.collect(caller)?;
        self.pass_round([own].into_iter().chain(of_guests).map(Ok).collect(), caller)
    }
}
