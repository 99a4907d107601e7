//! The engine's errors as Ruby exceptions.

use ignis_core::Error as Core;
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
            Self::Core(error) => exception(ruby, error).unwrap_or_else(|failure| failure),
        }
    }
}

fn exception(ruby: &Ruby, error: Core) -> std::result::Result<magnus::Error, magnus::Error> {
    let ours = |name: &str| namespace(ruby).const_get::<_, ExceptionClass>(name);
    let class = match &error {
        Core::Argument(_) => ruby.exception_arg_error(),
        Core::Communicator(_) | Core::Interrupted => ours("CommunicatorError")?,
        Core::Mismatch(_) => ours("MismatchError")?,
        Core::Device(_) | Core::OutOfMemory(_) => ours("DeviceError")?,
        Core::Transport(_) => ours("TransportError")?,
        Core::Topology(_) => ours("TopologyError")?,
        Core::Plan(_) => ours("PlanError")?,
        Core::Timeout { message, ranks } => {
            let arguments = (message.as_str(), kwargs!(ruby, "ranks" => ranks.clone()));
            return ours("TimeoutError")?.funcall::<_, _, Exception>("new", arguments).map(Into::into);
        }
    };
    Ok(magnus::Error::new(class, error.to_string()))
}

/// A value as an error message shows it.
pub fn describe(value: impl ReprValue) -> String {
    let text = value.inspect();
    if text.chars().count() > 60 { format!("{}...", text.chars().take(57).collect::<String>()) } else { text }
}
