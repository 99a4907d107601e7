//! What the Ruby side needs for several hosts: a process's place in a job, UCX's offer, and the launchers' meeting.

use crate::errors::Result;
use crate::gvl;
use ignis_core::group::rendezvous::{self, Invitation};
use ignis_core::settings::link_timeout;
use ignis_core::transport::ucx::{self, Library};
use magnus::{Module, Object, RModule, Ruby, TypedData, function, method};
use std::cell::RefCell;
use std::time::Duration;

/// The rank, the world size, the master address, the job's name, the launcher's file of exits, whether the launcher
/// says that there are other hosts, and the version.
pub type Place = (usize, usize, Option<String>, String, Option<String>, bool, String);

/// The version, the transports, and whether it takes GPU memory.
pub type Ucx = (String, Vec<String>, bool);

/// `None` without a master address.
pub fn invitation((rank, world_size, master, job, exits, is_spread, version): Place) -> Result<Option<Invitation>> {
    let Some(master) = master else { return Ok(None) };
    Ok(Some(Invitation { rank, world_size, master, job, exits, is_spread, version, link_timeout: link_timeout()? }))
}

fn ucx(ruby: &Ruby) -> Result<Ucx> {
    let library = Library::get()?;
    let summary = gvl::once(ruby, || ucx::summary(library))?;
    Ok((library.version.clone(), summary.transports, summary.takes_gpu_memory))
}

/// The launchers of one job, each in the place of a rank.
#[magnus::wrap(class = "Ignis::Collective::Native::Meeting", free_immediately)]
struct Meeting(RefCell<Option<rendezvous::Meeting>>);

impl Meeting {
    /// Also returns everyone's word.
    fn open(ruby: &Ruby, place: Place, timeout: f64, word: String) -> Result<(Self, Vec<String>)> {
        let (invitation, timeout) = (invitation(place)?, Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX));
        let Some(invitation) = invitation else { return Ok((Self(None.into()), vec![word])) };
        gvl::call(ruby, |caller| {
            let mut meeting = rendezvous::Meeting::open(&invitation, 1, timeout, caller)?;
            let words = meeting.gather(&word, caller)?;
            Ok((Self(Some(meeting).into()), words))
        })
    }

    fn tell(&self, news: String) {
        self.0.borrow_mut().iter_mut().for_each(|meeting| meeting.tell(news.as_bytes()));
    }

    fn hear(&self) -> Vec<(usize, Option<String>)> {
        let heard = self.0.borrow_mut().as_mut().map(rendezvous::Meeting::hear).unwrap_or_default();
        heard.into_iter().map(|(from, news)| (from, news.map(|news| String::from_utf8_lossy(&news).into()))).collect()
    }
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("ucx", function!(ucx, 0))?;
    let class = native.define_class("Meeting", ruby.class_object())?;
    class.define_singleton_method("open", function!(Meeting::open, 3))?;
    class.define_method("tell", method!(Meeting::tell, 1))?;
    class.define_method("hear", method!(Meeting::hear, 0))?;
    class.define_method("close", method!(|this: &Meeting| drop(this.0.take()), 0))?;
    // Finds the class by name while `Native` is still public.
    _ = <Meeting as TypedData>::class(ruby);
    Ok(())
}
