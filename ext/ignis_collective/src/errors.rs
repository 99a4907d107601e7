//! The engine's errors as Ruby exceptions.

use ignis_error::Error as Core;
use magnus::error::IntoError;
use magnus::value::{Lazy, ReprValue};
use magnus::{Exception, ExceptionClass, Module, RModule, Ruby, kwargs};

pub type Result<T> = std::result::Result<T, Error>;

pub enum Error {
    Core(Core),
    Ruby(magnus::Error),
}

impl From<Core> for Error {
    fn from(error: Core) -> Self {
        Self::Core(error)
    }
}

impl From<magnus::Error> for Error {
    fn from(error: magnus::Error) -> Self {
        Self::Ruby(error)
    }
}

/// `Ignis::Collective`, which lib/ defines, with its error classes, before it loads the extension.
pub fn namespace(ruby: &Ruby) -> RModule {
    static MODULE: Lazy<RModule> = Lazy::new(|ruby| {
        ruby.define_module("Ignis")
            .and_then(|ignis| ignis.define_module("Collective"))
            .expect("Ignis::Collective is a module")
    });
    ruby.get_inner(&MODULE)
}

impl IntoError for Error {
    fn into_error(self, ruby: &Ruby) -> magnus::Error {
        match self {
            Self::Ruby(error) => error,
            Self::Core(error) => exception(ruby, error).map_or_else(|failure| failure, Into::into),
        }
    }
}

fn exception(ruby: &Ruby, error: Core) -> std::result::Result<Exception, magnus::Error> {
    let (name, ranks) = match &error {
        Core::Argument(message) => return ruby.exception_arg_error().funcall("new", (message.as_str(),)),
        Core::Communicator(_) | Core::Interrupted => ("CommunicatorError", None),
        Core::Mismatch(_) => ("MismatchError", None),
        Core::Device(_) | Core::OutOfMemory(_) => ("DeviceError", None),
        Core::Transport(_) => ("TransportError", None),
        Core::Topology(_) => ("TopologyError", None),
        Core::Plan(_) => ("PlanError", None),
        Core::Capture(_) => ("CaptureError", None),
        Core::Timeout { ranks, .. } => ("TimeoutError", Some(ranks.clone())),
        Core::PeerLost { ranks, .. } => ("PeerLostError", Some(ranks.clone())),
    };
    let class: ExceptionClass = namespace(ruby).const_get(name)?;
    match ranks {
        Some(ranks) => class.funcall("new", (error.to_string(), kwargs!(ruby, "ranks" => ranks))),
        None => class.funcall("new", (error.to_string(),)),
    }
}

/// A value as an error message shows it.
pub fn describe(value: impl ReprValue) -> String {
    let text = value.inspect();
    if text.chars().count() > 60 { format!("{}...", text.chars().take(57).collect::<String>()) } else { text }
}
