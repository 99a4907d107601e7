//! What stands behind a communicator: the ranks of one process, those of several, or nothing any more.

use super::multi_process::MultiProcess;
use super::request::{Pairs, Request};
use super::results::Made;
use super::single_process::SingleProcess;
use crate::control::Group;
use crate::observe::{Call, Waits};
use ignis_error::{Error, Result, bail};
use ignis_sys::Caller;
use std::time::Duration;

pub enum Body {
    SingleProcess(Box<SingleProcess>),
    MultiProcess(Box<MultiProcess>),
    /// With what became of it.
    Ended(&'static str),
}

impl Body {
    pub fn ended<T>(how: &str) -> Result<T> {
        bail!(Communicator, "This communicator {how}.")
    }

    pub fn single_process(&mut self) -> Result<&mut SingleProcess> {
        match self {
            Self::SingleProcess(single) => single.check_usable().map(|()| &mut **single),
            Self::Ended(how) => Self::ended(how),
            Self::MultiProcess(_) => Self::ended("has several processes"),
        }
    }

    pub fn has_failed(&self) -> bool {
        match self {
            Self::SingleProcess(single) => single.failure.is_some(),
            Self::MultiProcess(multi) => multi.failure.is_some(),
            Self::Ended(_) => true,
        }
    }

    pub fn waits(&mut self) -> Option<&mut Waits> {
        if let Self::MultiProcess(multi) = self { Some(&mut multi.waits) } else { None }
    }

    /// Notes the call, for the error of one that times out. `None` is a refused collective.
    pub fn begin(&self, call: Option<Call>) {
        match self {
            Self::SingleProcess(single) => single.status().into_iter().for_each(|status| status.begin(call)),
            Self::MultiProcess(multi) => multi.members().begin(call),
            Self::Ended(_) => {}
        }
    }

    pub fn run(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        match self {
            Self::SingleProcess(single) => single.run(request, caller),
            Self::MultiProcess(multi) => multi.run(request, caller),
            Self::Ended(how) => Self::ended(how),
        }
    }

    pub fn barrier(&mut self, timeout: Duration, caller: &mut dyn Caller) -> Result<()> {
        if let Self::MultiProcess(multi) = self {
            multi.barrier(timeout, caller)
        } else {
            self.single_process()?.barrier(timeout, caller)
        }
    }

    pub fn refuse(&mut self, reason: &str, pairs: Option<&Pairs>, caller: &mut dyn Caller) -> Result<()> {
        if pairs.is_none() {
            self.begin(None);
        }
        match (self, pairs) {
            (Self::MultiProcess(multi), None) => return multi.refuse(reason, caller),
            (Self::MultiProcess(multi), Some([sends, recvs])) => multi.refuse_messages(sends, recvs, reason),
            _ => {}
        }
        Ok(())
    }

    /// Refuses a call that is to raise an earlier one's error. Without a `request`, it is a collective on no tensors.
    pub fn refuse_for(&mut self, error: &Error, request: Option<&Request>, caller: &mut dyn Caller) {
        // That error is the one to raise. A failure here shows at the next call.
        _ = self.refuse(&error.to_string(), request.and_then(Request::refused_pairs).as_ref(), caller);
        if let (Self::MultiProcess(multi), Some(request)) = (self, request)
            && !request.is_mutual()
        {
            multi.forget_refusals(request.pairs().1);
        }
    }

    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        match self {
            Self::SingleProcess(single) => single.finish(caller),
            Self::MultiProcess(multi) => multi.finish(caller),
            Self::Ended(_) => Ok(()),
        }
    }

    pub fn end(&mut self, how: &'static str) -> Option<Group> {
        if let Self::MultiProcess(multi) = std::mem::replace(self, Self::Ended(how)) {
            Some(multi.dissolve())
        } else {
            None
        }
    }
}
