//! One variant for each class of error that Ruby sees.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Argument(String),
    #[error("{0}")]
    Communicator(String),
    #[error("{0}")]
    Mismatch(String),
    #[error("{message}")]
    Timeout { message: String, ranks: Vec<usize> },
    #[error("{0}")]
    Device(String),
    /// A device error that a garbage collection may cure.
    #[error("{0}")]
    OutOfMemory(String),
    #[error("{0}")]
    Transport(String),
    #[error("{0}")]
    Topology(String),
    #[error("{0}")]
    Plan(String),
    /// The caller has an exception of its own to raise.
    #[error("the call was interrupted")]
    Interrupted,
}

/// Returns the given variant of [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($variant:ident, $($message:tt)+) => {
        return Err($crate::Error::$variant(format!($($message)+)).into())
    };
}
