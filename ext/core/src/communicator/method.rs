//! What `algorithm:` names, unless it is `:auto`.

use super::request::Kind;
use ignis_error::Result;
use ignis_plan::Algorithm;
use ignis_plan::custom::Custom;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Method {
    BuiltIn(Algorithm),
    Custom(Arc<Custom>),
}

impl Method {
    pub const DIRECT: Self = Self::BuiltIn(Algorithm::Direct);

    pub fn check_fits(&self, kind: Kind, ranks: usize) -> Result<()> {
        if let Self::Custom(plan) = self { plan.check_fits(kind.name(), ranks) } else { Ok(()) }
    }

    pub fn name(&self) -> String {
        match self {
            Self::BuiltIn(algorithm) => algorithm.name().into(),
            Self::Custom(plan) => format!("plan {}", plan.digest),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if let Self::BuiltIn(_) = self { ":" } else { "" }, self.name())
    }
}
