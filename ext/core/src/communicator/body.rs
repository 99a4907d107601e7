//! What stands behind a communicator: the ranks of one process, those of several, or nothing any more.

use super::joint::Joint;
use super::request::{Pairs, Request};
use super::results::Made;
use super::solo::Solo;
use crate::group::Group;
use crate::observe::{Call, Waits};
use crate::{Caller, Result, bail};

pub enum Body {
    Solo(Box<Solo>),
    Joint(Box<Joint>),
    /// With what became of it.
    Ended(&'static str),
}

impl Body {
    pub fn ended<T>(how: &str) -> Result<T> {
        bail!(Communicator, "This communicator {how}.")
    }

    pub fn solo(&mut self) -> Result<&mut Solo> {
        match self {
            Self::Solo(solo) => solo.check_usable().map(|()| &mut **solo),
            Self::Ended(how) => Self::ended(how),
            Self::Joint(_) => Self::ended("has several processes"),
        }
    }

    pub fn has_failed(&self) -> bool {
        match self {
            Self::Solo(solo) => solo.failure.is_some(),
            Self::Joint(joint) => joint.failure.is_some(),
            Self::Ended(_) => true,
        }
    }

    pub fn waits(&mut self) -> Option<&mut Waits> {
        if let Self::Joint(joint) = self { Some(&mut joint.waits) } else { None }
    }

    /// Notes the call, for the error of one that times out. `None` is a refused collective.
    pub fn begin(&self, call: Option<Call>) {
        match self {
            Self::Solo(solo) => solo.status().into_iter().for_each(|status| status.begin(call)),
            Self::Joint(joint) => joint.members().begin(call),
            Self::Ended(_) => {}
        }
    }

    pub fn run(&mut self, request: &Request, caller: &mut dyn Caller) -> Result<Made> {
        match self {
            Self::Solo(solo) => solo.run(request, caller),
            Self::Joint(joint) => joint.run(request, caller),
            Self::Ended(how) => Self::ended(how),
        }
    }

    pub fn barrier(&mut self, caller: &mut dyn Caller) -> Result<()> {
        if let Self::Joint(joint) = self { joint.barrier(caller) } else { self.solo()?.barrier(caller) }
    }

    pub fn refuse(&mut self, reason: &str, pairs: Option<&Pairs>, caller: &mut dyn Caller) -> Result<()> {
        if pairs.is_none() {
            self.begin(None);
        }
        match (self, pairs) {
            (Self::Joint(joint), None) => return joint.refuse(reason, caller),
            (Self::Joint(joint), Some([sends, recvs])) => joint.refuse_letters(sends, recvs, reason),
            _ => {}
        }
        Ok(())
    }

    pub fn finish(&mut self, caller: &mut dyn Caller) -> Result<()> {
        match self {
            Self::Solo(solo) => solo.finish(caller),
            Self::Joint(joint) => joint.finish(caller),
            Self::Ended(_) => Ok(()),
        }
    }

    pub fn end(&mut self, how: &'static str) -> Option<Group> {
        if let Self::Joint(joint) = std::mem::replace(self, Self::Ended(how)) { Some(joint.dissolve()) } else { None }
    }
}
