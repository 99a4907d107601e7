//! The tensors of a call whose adapters want to hear that it has written them. Torch's autograd needs that, to notice
//! that a tensor which it saved for `backward` has changed.

use super::description::report_written;
use crate::errors::{Error, Result};
use crate::roots::Root;
use ignis_error::Error as Core;
use magnus::{Ruby, Value};

#[derive(Clone, Default)]
pub struct Written(Vec<Root>);

impl Written {
    pub fn add(&mut self, tensor: Value) {
        self.0.push(Root::new(tensor));
    }

    /// Tells the adapters. This runs Ruby code.
    #[inline]
    pub fn report(&self, ruby: &Ruby) -> Result<()> {
        self.0.iter().try_for_each(|tensor| report_written(ruby, tensor.get(ruby)))
    }

    /// Tells the adapters unless the call was refused. One that failed later may have written a part.
    #[inline]
    pub fn report_after<T>(&self, ruby: &Ruby, outcome: Result<T>) -> Result<T> {
        match outcome {
            Ok(value) => self.report(ruby).map(|()| value),
            Err(Error::Core(Core::Argument(_) | Core::Mismatch(_) | Core::Capture(_) | Core::Plan(_))) => outcome,
            Err(error) => {
                // The call's own error is the one to raise.
                _ = self.report(ruby);
                Err(error)
            }
        }
    }
}
