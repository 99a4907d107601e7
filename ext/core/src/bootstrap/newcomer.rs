//! A newcomer's side of a door. It calls until a running job admits it.

use super::call::Call;
use super::master::Master;
use super::message::{Message, Newcomer, Wish};
use super::star::Context;
use super::{Attempt, Bootstrap, BootstrapSettings, HANDSHAKE_DESCRIPTORS, Place};
use crate::ipc::wire::Arrival;
use ignis_error::{Error, Result};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use ignis_sys::os::clock::Instant;
use ignis_sys::os::descriptors;
use ignis_sys::os::socket::{await_any, watch_for_silence};
use std::time::Duration;

/// How often it shows the door that it has not been stopped, or calls again.
const INTERVAL: Duration = Duration::from_millis(100);
/// A call that no door has answered for this long is made again.
const UNANSWERED: Duration = Duration::from_secs(1);

struct Knock<'a> {
    attempt: Attempt,
    newcomer: &'a Newcomer,
    /// The one that was called last is the first.
    masters: Vec<Master>,
    call: Option<Call>,
    dialled_at: Instant,
    is_at_door: bool,
    /// What has come of the last call that has ended.
    setback: Option<&'static str>,
    spoke_at: Option<Instant>,
    place: Option<Place>,
}

impl Bootstrap {
    /// Waits for a place in a running job, until `timeout` has passed `since`. The settings may list several masters, with commas.
    pub fn knock(
        settings: &BootstrapSettings,
        newcomer: &Newcomer,
        (since, timeout): (Instant, Duration),
        caller: &mut dyn Caller,
    ) -> Result<Self> {
        descriptors::require("the join", HANDSHAKE_DESCRIPTORS)?;
        let context = Context { settings: settings.clone(), rank_map: RankMap::new([]), timeout };
        let attempt = Attempt { start: since, ..Attempt::new(context) };
        let masters = settings.master.split(',').map(Master::new).collect::<Result<_>>()?;
        let mut knock = Knock {
            attempt,
            newcomer,
            masters,
            call: None,
            dialled_at: since,
            is_at_door: false,
            setback: None,
            spoke_at: None,
            place: None,
        };
        caller.drive(&mut || knock.step())?;

        let (call, place) = knock.call.zip(knock.place).ok_or(Error::Interrupted)?;
        let rank_map = RankMap::new(std::iter::repeat_n(1, place.world_size));
        Ok(Self::new(Context { rank_map, ..knock.attempt.context }, place, vec![(call.connection, 0)]))
    }
}

impl Knock<'_> {
    fn step(&mut self) -> Result<bool> {
        await_any(self.call.iter().map(|call| &call.connection.socket));
        if let Some(call) = &mut self.call {
            match call.receive(&self.attempt)? {
                Arrival::Nothing => {}
                Arrival::Message(Message::Waiting) => self.is_at_door = true,
                Arrival::Message(Message::Admitted(place)) => self.place = Some(place),
                // Another process may take the door over.
                _ => {
                    if std::mem::take(&mut self.is_at_door) {
                        self.setback = Some("the job was there, but has ended or stopped listening");
                    }
                    self.call = None;
                }
            }
        }
        if self.place.is_some() {
            return Ok(true);
        }
        if self.attempt.is_overdue() {
            return Err(self.timed_out());
        }
        if self.spoke_at.is_none_or(|time| time.elapsed() > INTERVAL) {
            self.spoke_at = Some(Instant::now());
            self.speak()?;
        }
        Ok(false)
    }

    fn speak(&mut self) -> Result<()> {
        match &mut self.call {
            Some(call) if self.is_at_door => call.connection.send(&Message::Waiting),
            // A process that is stopped may be holding the address, and another may have a door.
            Some(_) if self.dialled_at.elapsed() > UNANSWERED => {
                self.setback = Some("something listens there but does not answer, such as a process that is stopped");
                self.call = None;
            }
            Some(_) => {}
            None => {
                self.dialled_at = Instant::now();
                self.masters.rotate_left(1);
                self.call = Call::dial(&self.attempt, &mut self.masters[0], Wish::Join(self.newcomer.clone()))?;
                let link_timeout = self.attempt.settings.link_timeout;
                self.call.iter().for_each(|call| watch_for_silence(&call.connection.socket, link_timeout));
            }
        }
        Ok(())
    }

    fn timed_out(&self) -> Error {
        let cause = match (self.setback, self.masters.iter().find_map(Master::lookup_failure)) {
            _ if self.is_at_door => "the job is there, but has not admitted this process with grow".into(),
            (Some(setback), _) => setback.into(),
            (None, Some(failure)) => failure,
            (None, None) => {
                "no job takes newcomers there. One does from its first call of waiting on, at that port of \
                             each of its nodes"
                    .into()
            }
        };
        let (seconds, master) = (self.attempt.timeout.as_secs_f64(), &self.attempt.settings.master);
        Error::Timeout {
            message: format!("Timed out after {seconds} s of joining at {master}: {cause}."),
            ranks: vec![],
        }
    }
}
