//! What has become of the call that the current fiber is making.
//!
//! An exception may come out of a call at any point, also from another thread. lib/ must then know whether the call has
//! reached the other processes, or it could no longer keep their calls paired with this one's.

use super::Engine;
use crate::errors::Result;
use magnus::value::{LazyId, ReprValue};
use magnus::{Module, RClass, Ruby, Symbol, Value, method};

/// A fiber-local variable: nil, or the engine's address with a bit for success.
static LAST_CALL: LazyId = LazyId::new("ignis_collective_last_call");

impl Engine {
    fn identity(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    /// Takes the outcome of a call that the other processes have been told of.
    pub(super) fn note<T>(&self, ruby: &Ruby, outcome: Result<T>) -> Result<T> {
        self.note_success(ruby, outcome.is_ok()).and(outcome)
    }

    pub(super) fn note_success(&self, ruby: &Ruby, has_succeeded: bool) -> Result<()> {
        if self.has_peers.get() {
            ruby.thread_current().local_aset(*LAST_CALL, self.identity() | u64::from(has_succeeded))?;
        }
        Ok(())
    }

    /// Returns why the call cannot be made, if it cannot take its turn. It may be inside another, whose outcome must stay.
    fn begin_call(ruby: &Ruby, this: &Self) -> Result<Option<&'static str>> {
        if let Some(obstacle) = this.call_lock.obstacle(ruby)? {
            return Ok(Some(obstacle));
        }
        ruby.thread_current().local_aset(*LAST_CALL, ruby.qnil().as_value())?;
        Ok(None)
    }

    /// Since `begin_call`. `:unknown` if a tensor's method or a trap handler has used another communicator meanwhile.
    fn call_outcome(ruby: &Ruby, this: &Self) -> Result<Symbol> {
        let last: Value = ruby.thread_current().local_aref(*LAST_CALL)?;
        Ok(ruby.to_symbol(match <Option<u64> as magnus::TryConvert>::try_convert(last)? {
            None => "unsent",
            Some(last) if last == this.identity() => "failed",
            Some(last) if last == this.identity() | 1 => "succeeded",
            Some(_) => "unknown",
        }))
    }
}

pub fn init(class: RClass) -> std::result::Result<(), magnus::Error> {
    class.define_method("begin_call", method!(Engine::begin_call, 0))?;
    class.define_method("call_outcome", method!(Engine::call_outcome, 0))
}
