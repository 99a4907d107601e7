//! The calls by which a job grows, and `Native::Door`.

use super::{Derived, Engine, duration};
use crate::bootstrap::{self, Place};
use crate::errors::Result;
use crate::{gvl, work, wrapper};
use ignis_core::bootstrap::{ANY_RANK, OnStart};
use ignis_core::communicator::{Briefing, Communicator, Vacancy};
use ignis_error::bail;
use ignis_sys::Caller;
use magnus::{Module, Object, RClass, RModule, Ruby, function, method};

#[magnus::wrap(class = "Ignis::Collective::Native::Door", free_immediately)]
struct Door(ignis_core::bootstrap::Door);

impl Door {
    /// For a job's launchers. It is open at once, and tells any that come to start the job that it is running.
    fn of_launcher(place: Place, start: Option<&bootstrap::Bootstrap>) -> Result<Self> {
        let Some(settings) = bootstrap::settings(place)? else { bail!(Argument, "A door needs a master address") };
        let door = ignis_core::bootstrap::Door::new(settings, OnStart::Stays)?;
        match start.map(|start| start.0.borrow_mut()).as_deref_mut() {
            Some(Some(start)) => door.open_after(start)?,
            _ => door.open()?,
        }
        Ok(Self(door))
    }

    /// The seconds of silence after which a node counts as lost.
    fn link_timeout() -> Result<f64> {
        Ok(ignis_core::settings::link_timeout()?.as_secs_f64())
    }
}

fn door(engine: &Engine, place: Place) -> Result<Door> {
    let Some(settings) = bootstrap::settings(place)? else { bail!(Argument, "A door needs a master address") };
    Ok(Door(engine.started()?.door(settings)?))
}

fn waiting(ruby: &Ruby, engine: &Engine, door: &Door, most_ranks: usize) -> Result<usize> {
    let ((_guard, communicator), vacancy) =
        (engine.lock_for_call(ruby)?, Vacancy { door: &door.0, name: None, most_ranks });
    engine.note(ruby, gvl::call_among_fibers(ruby, None, |caller| communicator.waiting(&vacancy, caller)))
}

fn grow(
    ruby: &Ruby,
    engine: &Engine,
    door: &Door,
    most_ranks: usize,
    name: Option<String>,
    briefing: Briefing,
    patience: f64,
) -> Result<Option<Derived>> {
    let ((_guard, communicator), vacancy) =
        (engine.lock_for_call(ruby)?, Vacancy { door: &door.0, name: name.as_deref(), most_ranks });
    let grown =
        gvl::call_among_fibers(ruby, None, |caller| communicator.grow(&vacancy, briefing, duration(patience), caller));
    work::unpin_done(ruby);
    Ok(engine.note(ruby, grown)?.map(|grown| engine.derive(ruby, grown)))
}

/// The engine only lends its options to the one that is returned.
fn join(ruby: &Ruby, engine: &Engine, place: Place, name: Option<String>, timeout: f64) -> Result<(Derived, Briefing)> {
    let Some(settings) = bootstrap::settings(place)? else { bail!(Argument, "A join needs a master address") };
    let options = engine.options(ruby)?;
    let join = |caller: &mut dyn Caller| Communicator::join(options, &settings, name, duration(timeout), caller);
    let (joined, briefing) = gvl::call_among_fibers(ruby, None, join)?;
    Ok((engine.derive(ruby, joined), briefing))
}

/// They are known for as long as the communicator has not been destroyed, even if it has failed.
fn hosts(engine: &Engine) -> Vec<String> {
    engine.started().map_or(vec![], |communicator| communicator.hosts.iter().map(ToString::to_string).collect())
}

pub fn init(ruby: &Ruby, engine: RClass, native: RModule) -> std::result::Result<(), magnus::Error> {
    engine.define_method("door", method!(door, 1))?;
    engine.define_method("waiting", method!(waiting, 2))?;
    engine.define_method("grow", method!(grow, 5))?;
    engine.define_method("join", method!(join, 3))?;
    engine.define_method("hosts", method!(hosts, 0))?;
    native.const_set("ANY_RANK", ANY_RANK)?;
    let class = wrapper::define::<Door>(ruby, native, "Door")?;
    class.define_singleton_method("of_launcher", function!(Door::of_launcher, 2))?;
    class.define_singleton_method("link_timeout", function!(Door::link_timeout, 0))?;
    class.define_method("close", method!(|door: &Door| door.0.close(), 0))
}
