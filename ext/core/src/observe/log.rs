//! Lines on standard error, under `IGNIS_LOG`.

use rustc_hash::FxHashSet;
use std::fmt::Display;
use std::io::Write;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Level {
    #[default]
    Off,
    /// Each choice, once.
    Info,
    /// Also every call.
    Debug,
}

#[derive(Default)]
pub struct Log {
    level: Level,
    /// The process's first rank.
    rank: usize,
    said: FxHashSet<String>,
}

impl Log {
    pub fn new(level: Level, rank: usize) -> Self {
        Self { level, rank, said: FxHashSet::default() }
    }

    pub fn is_on(&self) -> bool {
        self.level >= Level::Info
    }

    /// In one write, so that the lines of several processes do not mix.
    pub fn say(&self, level: Level, text: impl Display) {
        if self.level >= level {
            _ = std::io::stderr().write_all(format!("ignis-collective, rank {}: {text}\n", self.rank).as_bytes());
        }
    }

    /// Whether nothing has been said about this yet.
    pub fn is_new(&mut self, topic: String) -> bool {
        self.said.insert(topic)
    }
}
