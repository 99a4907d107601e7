//! What a process has chosen for its communicator.

use crate::bootstrap::Choice;
use crate::control::Terms;
use crate::ipc::descriptor_server::DescriptorServer;
use crate::memory::Device;
use crate::observe::TraceFile;
use crate::settings::Settings;
use crate::topology::Tuning;
use ignis_error::{Result, bail};
use ignis_plan::MAX_RANKS;
use ignis_sys::gpu::Driver;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone)]
pub struct Options {
    /// One a local rank: all GPUs, or all the host.
    pub devices: Vec<Device>,
    pub timeout: Duration,
    pub reproducible: bool,
    pub settings: Settings,
    pub trace: Option<Arc<TraceFile>>,
    pub tuning: Option<Arc<Tuning>>,
}

impl Options {
    pub(super) fn gpus(&self) -> Vec<usize> {
        self.devices.iter().filter_map(|device| if let Device::Gpu(id) = device { Some(*id) } else { None }).collect()
    }

    /// Whether the driver offers multicast on all of this process's GPUs.
    pub(super) fn have_multicast(&self) -> bool {
        self.gpus().into_iter().all(|id| Driver::gpu(id).is_ok_and(|gpu| gpu.has_multicast))
    }

    /// Finds what is wrong or lacking for a communicator with that many other processes, before any has to wait for this one.
    pub(super) fn check(&self, others: usize) -> Result<()> {
        let local = self.devices.len();
        if local == 0 || local.saturating_add(others) > MAX_RANKS || ![0, local].contains(&self.gpus().len()) {
            bail!(
                Argument,
                "A communicator takes 1 to {MAX_RANKS} ranks, and a process's are all on GPUs or all on the host"
            );
        }
        if others == 0 { Ok(()) } else { DescriptorServer::get().map(drop) }
    }

    pub(super) fn terms(&self) -> Terms {
        Terms { local_ranks: self.devices.len(), timeout: self.timeout, encrypt: self.settings.encrypt }
    }

    /// Those that all processes must share.
    pub(super) fn choices(&self) -> Vec<Choice> {
        let Settings { isolate, tile_bytes, no_peer_access, encrypt, .. } = self.settings;
        let tuning = self.tuning.as_ref().map(|tuning| format!("a file with digest {}", tuning.digest));
        let choices = [
            ("reproducible:", self.reproducible.to_string()),
            ("IGNIS_ENCRYPT", format!("{encrypt:?}").to_lowercase()),
            ("IGNIS_ISOLATE", format!("{isolate:?}").to_lowercase()),
            ("IGNIS_P2P", if no_peer_access { "off" } else { "on" }.into()),
            ("IGNIS_TILE_BYTES", tile_bytes.map_or("unset".into(), |bytes| bytes.to_string())),
            ("IGNIS_TUNING", tuning.unwrap_or("unset".into())),
        ];
        choices.map(|(name, value)| (name.into(), value)).into()
    }
}
