//! One variant for each class of error that Ruby sees.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    #[error("{0}")]
    Argument(String),
    #[error("{0}")]
    Communicator(String),
    #[error("{0}")]
    Mismatch(String),
    #[error("{message}")]
    Timeout { message: String, ranks: Vec<usize> },
    #[error("{message}")]
    PeerLost { message: String, ranks: Vec<usize> },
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
    #[error("{0}")]
    Capture(String),
    /// The caller has an exception of its own to raise.
    #[error("the call was interrupted")]
    Interrupted,
}

impl Error {
    pub fn aborted() -> Self {
        Self::Communicator("The communicator has been aborted".into())
    }

    /// The same kind of error with another message.
    pub fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        match &mut self {
            Self::Argument(message)
            | Self::Communicator(message)
            | Self::Mismatch(message)
            | Self::Timeout { message, .. }
            | Self::PeerLost { message, .. }
            | Self::Device(message)
            | Self::OutOfMemory(message)
            | Self::Transport(message)
            | Self::Topology(message)
            | Self::Plan(message)
            | Self::Capture(message) => *message = reword(message),
            Self::Interrupted => {}
        }
        self
    }

    /// For `map_err` on a system call that a transport depends on.
    pub fn system<E: std::fmt::Display>(doing: &str) -> impl Fn(E) -> Self {
        move |error| Self::Transport(system_failure(doing, error))
    }
}

/// The message for a system call that has failed.
pub fn system_failure(doing: &str, error: impl std::fmt::Display) -> String {
    let message = format!("{doing} failed: {error}");
    let advice = if message.ends_with("(os error 24)") { ". Raise `ulimit -n`." } else { "" };
    message + advice
}

/// "rank 2", or "ranks 2, 3". A long list has runs, such as "ranks 0 to 99, 101".
pub fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|rank, next| ranks.len() > 16 && rank + 1 == *next);
    let name = |run: &[usize]| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    };
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, Vec::from_iter(runs.map(name)).join(", "))
}

/// Returns the given variant of [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($variant:ident, $($message:tt)+) => {
        return Err($crate::Error::$variant(format!($($message)+)).into())
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_long_list_of_ranks_has_runs() {
        assert_eq!(super::name_ranks(&[1, 2, 3]), "ranks 1, 2, 3");
        assert_eq!(
            super::name_ranks(&Vec::from_iter((0..100).chain([101, 103, 104]))),
            "ranks 0 to 99, 101, 103 to 104"
        );
    }
}
