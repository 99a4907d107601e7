//! Records a prepared call into the graph that its streams are capturing.

use super::{Engine, Order, Prepared, fences};
use ignis_error::{Result, bail};
use ignis_sys::Caller;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Capture, Event, OwnedStream, Stream};
use std::sync::Arc;

/// What an engine keeps of the capture that it last took part in.
pub struct Recording {
    id: u64,
    /// One a unit. A stream that has joined a capture is of no other use until that ends, so the graph owns these.
    branches: std::sync::Weak<Vec<OwnedStream>>,
    /// The end of the last call.
    end: Event,
}

impl Engine {
    /// Has `prepare` load kernels without first waiting for the GPU, which a capture forbids.
    pub fn set_captured(&mut self, is_captured: bool) {
        self.resources.is_captured = is_captured;
    }

    /// The call must have been prepared for this alone: its table is written only by a replay.
    pub fn record(
        &mut self,
        mut call: Prepared,
        order: &Order,
        capture: Capture,
        caller: &mut dyn Caller,
    ) -> Result<()> {
        if !call.stepped.is_empty() || self.resources.units.all.iter().any(|unit| unit.context != unit.home.context) {
            bail!(
                Capture,
                "This call cannot be captured: its ranks lack peer access, so it is staged through the host"
            );
        }
        let held = Box::new((caller.keep_alive(), call.held.clone(), self.multicast.clone()));
        // SAFETY: the graph holds the tensors and the working memory.
        self.record_with((order, capture), call.spins, held, |streams| unsafe { call.start(streams) })
    }

    /// Records what `launch` queues on the units' streams. The graph keeps `held`.
    pub(super) fn record_with(
        &mut self,
        (order, capture): (&Order, Capture),
        spins: bool,
        held: KeepAlive,
        launch: impl FnOnce(&[Stream]) -> Result<()>,
    ) -> Result<()> {
        let (units, hub) = (self.resources.units.clone(), order.streams[0]);
        let earlier = self.recording.take().filter(|recording| recording.id == capture.id);
        let is_alone = matches!(&units.all[..], [unit] if unit.context == hub.context);
        let branches = match earlier.as_ref().and_then(|earlier| earlier.branches.upgrade()) {
            Some(branches) if is_alone || !branches.is_empty() => branches,
            _ => {
                let branch = |unit: &super::units::Unit| OwnedStream::new(unit.context, false);
                Arc::new(units.all.iter().filter(|_| !is_alone).map(branch).collect::<Result<_>>()?)
            }
        };
        let streams: Vec<Stream> = if is_alone { vec![hub] } else { branches.iter().map(OwnedStream::get).collect() };
        if spins {
            fences::put_up(&units)?;
        }
        capture.retain(Box::new((held, units.clone(), branches.clone())))?;

        let (users, branched) = (others(&order.streams, hub), others(&streams, hub));
        users.clone().try_for_each(|user| hub.wait_for(&user.record()?))?;
        earlier.iter().try_for_each(|earlier| hub.wait_for(&earlier.end))?;
        branched.clone().try_for_each(|branch| branch.wait_for(&hub.record()?))?;
        if spins { fences::between(&streams, true, || launch(&streams)) } else { launch(&streams) }?;
        branched.clone().try_for_each(|branch| hub.wait_for(&branch.record()?))?;
        let end = hub.record()?;
        users.clone().try_for_each(|user| user.wait_for(&end))?;
        self.recording = Some(Recording { id: capture.id, branches: Arc::downgrade(&branches), end });
        Ok(())
    }
}

fn others(streams: &[Stream], hub: Stream) -> impl Iterator<Item = Stream> + Clone {
    streams.iter().copied().filter(move |&stream| stream != hub)
}
