//! What the Ruby side needs to start a job: a process's place in it, UCX's offer, and the launcher's native parts.

use crate::errors::Result;
use crate::gvl;
use crate::wrapper;
use ignis_core::bootstrap::{self, ANY_RANK, BootstrapSettings, Job, Meeting};
use ignis_core::settings::link_timeout;
use ignis_error::Error;
use ignis_sys::os::mapping::anonymous_file;
use ignis_sys::os::process;
use ignis_sys::ucx::{self, Library};
use magnus::{Module, Object, RModule, Ruby, function, method};
use std::cell::RefCell;
use std::os::fd::IntoRawFd;
use std::time::Duration;

/// The rank, the world size, the master address, the job, the launcher's file of exits, whether there are other nodes
/// if the launcher says, and the version.
pub type Place = (usize, usize, Option<String>, Option<JobIdentity>, Option<String>, Option<bool>, String);

/// A job's names and its allocation.
type JobIdentity = (Vec<String>, Option<String>);

/// The version, the transports, and whether it takes GPU memory.
type Ucx = (String, Vec<String>, bool);

/// `None` without a master address.
pub fn settings(
    (rank, world_size, master, job, exits, is_spread, version): Place,
) -> Result<Option<BootstrapSettings>> {
    let (Some(master), Some((names, allocation))) = (master, job) else { return Ok(None) };
    let job = Job { names, allocation };
    Ok(Some(BootstrapSettings {
        rank,
        world_size,
        master,
        job,
        secret: None,
        exits,
        is_spread,
        version,
        link_timeout: link_timeout()?,
        choices: vec![],
        keeps_address: false,
    }))
}

fn ucx(ruby: &Ruby) -> Result<Ucx> {
    let library = Library::get()?;
    let summary = gvl::once(ruby, || ucx::summary(library))?;
    Ok((library.version.clone(), summary.transports, summary.takes_gpu_memory))
}

fn derive_token(ruby: &Ruby, run: String) -> Result<String> {
    gvl::call(ruby, |caller| bootstrap::derive_token(&run, caller))
}

/// The descriptor of a file that lies in memory, so that no folder need have room for it.
fn memory_file() -> Result<i32> {
    Ok(anonymous_file().map_err(Error::system("Making a file in memory"))?.into_raw_fd())
}

fn adopt_orphans(is_on: bool) -> Result<()> {
    Ok(process::adopt_orphans(is_on)?)
}

/// The launchers of one job, each in the place of a rank.
#[magnus::wrap(class = "Ignis::Collective::Native::Bootstrap", free_immediately)]
pub struct Bootstrap(pub RefCell<Option<bootstrap::Bootstrap>>);

impl Bootstrap {
    /// Also returns this launcher's rank, and everyone's word. With `any_rank`, the one in `place` does not count.
    /// `None` if the job is running already.
    fn open(
        ruby: &Ruby,
        place: Place,
        any_rank: bool,
        keeps_address: bool,
        timeout: f64,
        word: String,
    ) -> Result<Option<(Self, usize, Vec<String>)>> {
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX);
        let Some(mut settings) = settings(place)? else { return Ok(Some((Self(None.into()), 0, vec![word]))) };
        settings.keeps_address = keeps_address;
        if any_rank {
            settings.rank = ANY_RANK;
        }
        gvl::call(ruby, |caller| {
            let Some(mut bootstrap) = bootstrap::Bootstrap::open(&settings, 1, timeout, caller)? else {
                return Ok(None);
            };
            let words = <dyn Meeting>::gather(&mut bootstrap, &word, caller)?;
            let rank = bootstrap.place().rank;
            Ok(Some((Self(Some(bootstrap).into()), rank, words)))
        })
    }

    fn tell(&self, message: String) {
        self.0.borrow_mut().iter_mut().for_each(|bootstrap| bootstrap.tell(message.as_bytes()));
    }

    fn hear(&self) -> Vec<(usize, Option<String>)> {
        let heard = self.0.borrow_mut().as_mut().map(bootstrap::Bootstrap::hear).unwrap_or_default();
        heard
            .into_iter()
            .map(|(from, message)| (from, message.map(|message| String::from_utf8_lossy(&message).into())))
            .collect()
    }
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("ucx", function!(ucx, 0))?;
    native.define_singleton_method("derive_token", function!(derive_token, 1))?;
    native.define_singleton_method("memory_file", function!(memory_file, 0))?;
    native.define_singleton_method("adopt_orphans", function!(adopt_orphans, 1))?;
    let class = wrapper::define::<Bootstrap>(ruby, native, "Bootstrap")?;
    class.define_singleton_method("open", function!(Bootstrap::open, 5))?;
    class.define_method("tell", method!(Bootstrap::tell, 1))?;
    class.define_method("hear", method!(Bootstrap::hear, 0))?;
    class.define_method("close", method!(|this: &Bootstrap| drop(this.0.take()), 0))?;
    Ok(())
}
