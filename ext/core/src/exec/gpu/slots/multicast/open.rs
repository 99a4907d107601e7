//! Sets multicast up. The processes vote after each step, so if one fails, all give up for the same reason.

use super::{Multicast, SLOTS_BYTES};
use crate::exec::gpu::slots::tiled::Room;
use crate::exec::gpu::slots::{Areas, Slots, area};
use crate::exec::gpu::{Engine, Peers};
use crate::memory::Allocation;
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use ignis_sys::gpu::{MulticastObject, Retired};
use std::os::fd::AsFd;
use std::sync::Arc;

pub enum Stop {
    /// All processes go on without multicast.
    Refused(String),
    Failed(Error),
}

/// The processes that set it up.
pub struct Team<'a> {
    peers: &'a mut dyn Peers,
    /// The first of this process's, if there are other processes.
    rank: Option<usize>,
    pub caller: &'a mut dyn Caller,
}

impl Team<'_> {
    /// Goes on only if the step has succeeded in every process.
    pub fn vote<T>(&mut self, outcome: Result<T>) -> std::result::Result<T, Stop> {
        let complaint = match &outcome {
            Ok(_) => None,
            Err(error @ (Error::Timeout { .. } | Error::PeerLost { .. } | Error::Mismatch(_) | Error::Interrupted)) => {
                return Err(Stop::Failed(error.clone()));
            }
            Err(error) => Some(match self.rank {
                Some(rank) => format!("its set-up has failed on rank {rank}: {error}"),
                None => format!("its set-up has failed: {error}"),
            }),
        };
        match self.peers.first_complaint(complaint, self.caller).map_err(Stop::Failed)? {
            Some(complaint) => Err(Stop::Refused(complaint)),
            None => outcome.map_err(Stop::Failed),
        }
    }
}

impl Engine {
    /// Sets [`Engine::multicast`], or returns why not. Every process must call it, and gets the same answer. Each unit must have
    /// one rank, and the units be on that many `gpus`. Between processes, there are `slots`.
    pub fn open_multicast(
        &mut self,
        (gpus, slots): (usize, Option<&Slots>),
        peers: &mut dyn Peers,
        caller: &mut dyn Caller,
    ) -> Result<Option<String>> {
        let mut team = Team { peers, rank: slots.map(|slots| slots.areas.me), caller };
        let outcome = self.set_up_multicast(gpus, slots, &mut team).and_then(|multicast| {
            let multicast = self.multicast.insert(multicast.into()).clone();
            self.try_multicast(&multicast, &mut team)
        });
        // If a group has failed, a peer's trial may still be using this process's memory.
        let is_in_use = slots.is_some() && matches!(outcome, Err(Stop::Failed(_)));
        if outcome.is_err() && !is_in_use {
            self.multicast = None;
        }
        match outcome {
            Ok(()) => Ok(None),
            Err(Stop::Refused(reason)) => Ok(Some(reason)),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    fn set_up_multicast(
        &mut self,
        gpus: usize,
        slots: Option<&Slots>,
        team: &mut Team,
    ) -> std::result::Result<Multicast, Stop> {
        let contexts = Vec::from_iter(self.resources.units.all.iter().map(|unit| unit.context));
        let (is_first, ranks) = (self.resources.units.first == 0, self.resources.units.count);

        let create = || {
            let object = Retired::new(MulticastObject::new(contexts[0], gpus, SLOTS_BYTES)?);
            if gpus < ranks {
                bail!(Device, "a GPU can be in a team only once");
            }
            Ok((slots.map(|_| object.export()).transpose()?, object))
        };
        let created = is_first.then(|| team.caller.once(create)).transpose();
        let (exported, created) = team.vote(created)?.unzip();

        let joined = team.peers.hand_round(exported.flatten(), team.caller).and_then(|received| {
            team.caller.once(|| {
                let object = match (created, received) {
                    (Some(object), _) => object,
                    (None, Some((file, bytes))) => {
                        Retired::new(MulticastObject::import(contexts[0], file.as_fd(), bytes)?)
                    }
                    (None, None) => bail!(Transport, "the first process has handed no multicast object round"),
                };
                contexts.iter().try_for_each(|context| object.add(context)).map(|()| object)
            })
        });
        let mut object = team.vote(joined)?;

        let bound = team.caller.once(|| object.bind(&contexts)).and_then(|()| self.mailboxes(slots, team.caller));
        let (areas, mailboxes) = team.vote(bound)?;

        let blocks = slots.map_or(self.spinning_blocks(), |slots| slots.blocks);
        let room = Room { blocks, most_tile_bytes: self.resources.settings.most_window_bytes(), bytes: SLOTS_BYTES };
        if slots.is_none() {
            self.status().hear_in_advance();
        }
        Ok(Multicast { object, areas, _mailboxes: mailboxes, room })
    }

    /// The areas as each unit sees them. In one process, those have only mailboxes, which are made here.
    fn mailboxes(&self, slots: Option<&Slots>, caller: &mut dyn Caller) -> Result<(Vec<Areas>, Vec<Arc<Allocation>>)> {
        if let Some(slots) = slots {
            return Ok((vec![slots.areas.clone()], vec![]));
        }
        let units = &self.resources.units.all;
        let allocate = |unit: usize| area::allocate(units[unit].context, area::TILES_START, caller);
        let memory: Vec<_> = (0..units.len()).map(allocate).collect::<Result<_>>()?;
        let addresses = Vec::from_iter(memory.iter().map(|memory| [0, memory.address()]));
        let areas_of = |me| Areas { me, addresses: addresses.clone(), mapped: vec![u64::MAX; units.len()] };
        Ok(((0..units.len()).map(areas_of).collect(), memory))
    }
}
