//! How the processes of a group talk before they have formed it.

use super::BootstrapSettings;
use ignis_error::{Error, Result};
use ignis_plan::RankMap;
use ignis_sys::Caller;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::time::Duration;

/// A process's place in the group that is being formed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub rank: usize,
    pub world_size: usize,
    /// The processes from this one on are newcomers to a running job.
    pub members: usize,
}

pub trait Meeting {
    fn place(&self) -> Place;

    fn settings(&self) -> &BootstrapSettings;

    /// How long to wait for another process.
    fn patience(&self) -> Duration;

    /// This process's addresses, as others have reached it or it them. The best comes first.
    fn addresses(&self) -> Vec<IpAddr>;

    /// Has errors name the processes by these ranks.
    fn number_ranks(&mut self, _: RankMap) {}

    /// Gives every process everyone's part.
    fn gather_parts(&mut self, own: Vec<u8>, caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>>;
}

impl dyn Meeting + '_ {
    /// Gives every process everyone's value.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T, caller: &mut dyn Caller) -> Result<Vec<T>> {
        let parts = self.gather_parts(postcard::to_stdvec(value).unwrap_or_default(), caller)?;
        let values = parts.iter().map(|part| postcard::from_bytes(part)).collect::<postcard::Result<_>>();
        values.map_err(|_| Error::Mismatch("Another process has come to the master address for something else".into()))
    }
}
