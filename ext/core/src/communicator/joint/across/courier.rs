//! The thread that does the host's share of staged GPU calls, in order, while their callers go on.
//!
//! A call's copies are all queued on its stream at once, each behind a gate that this thread opens. The thread never
//! calls the driver, so no stream that is held can hold it up.

use super::{Hands, Passage, Terms};
use crate::Result;
use crate::caller::Patient;
use crate::communicator::joint::report;
use crate::communicator::joint::schedule::Schedule;
use crate::communicator::joint::watch::Watch;
use crate::group::Members;
use crate::process::spawn;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

pub struct Courier(Sender<(Arc<Schedule>, Terms)>);

impl Courier {
    pub fn start(members: &Arc<Members>, watch: &Arc<Watch>) -> Result<Self> {
        let ((sender, calls), members, watch) = (channel::<(Arc<Schedule>, Terms)>(), members.clone(), watch.clone());
        spawn("courier", move || {
            for (schedule, terms) in calls {
                let passage = Passage { members: &members, schedule: &schedule, hands: Hands::BehindStream, terms };
                if let Err(error) = passage.run(&mut Patient) {
                    // In this order: once the gates are open, the stream overwrites what UCX might be sending.
                    report(&members, &error);
                    watch.open_gates();
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn dispatch(&self, schedule: Arc<Schedule>, terms: Terms) {
        _ = self.0.send((schedule, terms));
    }
}
