//! Runs a rank's calls one after another, whichever streams they are on, and also the replays of its graphs.

use crate::memory::in_flight::{self, Completion};
use ignis_error::Result;
use ignis_sys::caller::KeepAlive;
use ignis_sys::gpu::{Capture, Context, Event, OwnedStream, Stream};
use smallvec::smallvec;
use std::sync::Arc;

/// Steps that are being queued.
pub struct OnStream {
    pub stream: Stream,
    /// The stream's. It is not asked for in a capture.
    pub id: u64,
    pub capture: Option<Capture>,
    /// What must live until the stream has run them, or for as long as their graph.
    pub held: Vec<KeepAlive>,
    /// The end of the last step, if its launch counts that.
    pub counted: Option<Completion>,
}

/// The last steps that have gone into a graph.
struct Captured {
    capture: u64,
    end: Event,
}

pub struct Ordering {
    /// For steps that cannot be on the program's stream.
    pub own_stream: OwnedStream,
    previous: Option<Arc<Completion>>,
    /// The host sees no replay. So once there is a graph, all steps wait for this event, and record it anew.
    fence: Option<Arc<Event>>,
    captured: Option<Captured>,
}

impl Ordering {
    pub fn new(context: &'static Context) -> Result<Self> {
        Ok(Self { own_stream: OwnedStream::new(context, false)?, previous: None, fence: None, captured: None })
    }

    /// Puts a stream behind all earlier steps.
    pub fn begin(&mut self, stream: Stream, capture: Option<Capture>, held: Vec<KeepAlive>) -> Result<OnStream> {
        let mut on = OnStream { stream, id: 0, capture, held, counted: None };
        match (capture, &self.captured) {
            (Some(capture), Some(earlier)) if earlier.capture == capture.id => stream.wait_for(&earlier.end)?,
            (Some(_), _) => stream.wait_at_run_time(self.fence()?, true)?,
            (None, _) => {
                on.id = stream.id()?;
                match (&self.fence, &self.previous) {
                    (Some(fence), _) => stream.wait_for(fence)?,
                    (None, Some(previous)) if previous.stream != Some(on.id) => previous.precede(stream)?,
                    _ => {}
                }
            }
        }
        Ok(on)
    }

    pub fn end(&mut self, OnStream { stream, id, capture, held, counted }: OnStream) -> Result<()> {
        if let Some(fence) = &self.fence {
            stream.record_at_run_time(fence, capture.is_some())?;
        }
        if let Some(capture) = capture {
            self.captured = Some(Captured { capture: capture.id, end: stream.record()? });
            return capture.retain(Box::new((held, self.fence.clone())));
        }
        let mut completion = counted.map_or_else(|| stream.record().map(|end| Completion::new(smallvec![end])), Ok)?;
        completion.stream = Some(id);
        let completion = self.previous.insert(completion.into());
        if !held.is_empty() {
            in_flight::push(completion.clone(), Box::new(held));
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<&Event> {
        let fence = match self.fence.take() {
            Some(fence) => fence,
            None => {
                let stream = self.own_stream.get();
                self.previous.iter().try_for_each(|previous| previous.precede(stream))?;
                stream.record()?.into()
            }
        };
        Ok(self.fence.insert(fence))
    }

    /// Whether any graph with the rank's steps is still alive.
    pub fn has_graphs(&self) -> bool {
        self.fence.as_ref().is_some_and(|fence| Arc::strong_count(fence) > 1)
    }

    /// The end of all that has been queued, replays included.
    pub fn last(&self) -> Result<Option<Arc<Completion>>> {
        let Some(fence) = &self.fence else { return Ok(self.previous.clone()) };
        let stream = self.own_stream.get();
        stream.wait_for(fence)?;
        Ok(Some(Completion::new(smallvec![stream.record()?]).into()))
    }
}
