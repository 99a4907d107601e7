//! A short list of what was costly to make. What has gone unused for longest makes room.

use ignis_error::Result;
use std::collections::VecDeque;

pub struct Lru<K, V> {
    room: usize,
    entries: VecDeque<(K, V)>,
}

impl<K: PartialEq + Clone, V: Clone> Lru<K, V> {
    pub fn new(room: usize) -> Self {
        Self { room, entries: VecDeque::new() }
    }

    pub fn get_or_make(&mut self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let known = self.entries.iter().position(|(other, _)| other == key).and_then(|at| self.entries.remove(at));
        let value = known.map_or_else(make, |(_, value)| Ok(value))?;
        self.entries.truncate(self.room - 1);
        self.entries.push_front((key.clone(), value.clone()));
        Ok(value)
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}
