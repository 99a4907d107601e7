//! What `algorithm:` names, unless it is `:auto`.

use super::request::Kind;
use crate::topology::MULTICAST;
use ignis_error::Result;
use ignis_plan::Algorithm;
use ignis_plan::custom::Custom;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Method {
    BuiltIn(Algorithm),
    /// Through an NVSwitch, and as `:auto` where that cannot be.
    Multicast,
    Custom(Arc<Custom>),
}

impl Method {
    pub const DIRECT: Self = Self::BuiltIn(Algorithm::Direct);

    pub fn check_fits(&self, kind: Kind, ranks: usize) -> Result<()> {
        if let Self::Custom(plan) = self { plan.check_fits(kind.name(), ranks) } else { Ok(()) }
    }

    /// What a call that asks for this asks for, if it does not go through the switch. `None` is `:auto`.
    pub fn without_switch(asked: Option<&Self>) -> Option<&Self> {
        asked.filter(|&method| *method != Self::Multicast)
    }

    pub fn name(&self) -> String {
        match self {
            Self::BuiltIn(algorithm) => algorithm.name().into(),
            Self::Multicast => MULTICAST.into(),
            Self::Custom(plan) => format!("plan {}", plan.digest),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if let Self::Custom(_) = self { "" } else { ":" }, self.name())
    }
}
