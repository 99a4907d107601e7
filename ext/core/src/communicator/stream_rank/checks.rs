//! All that can be told of a call by itself.

use super::{Call, Place, Shape, StreamRank};
use crate::exec::gpu::Factor;
use crate::memory::{self, Device};
use ignis_error::{Result, bail};
use ignis_plan::DType;
use ignis_sys::gpu::Stream;

impl StreamRank {
    /// # Safety
    /// If the stream's handle points to readable memory, it must be a `CUstream`.
    pub unsafe fn check(&self, call: &Call) -> Result<()> {
        let (Place { rank, size }, Shape { action, dtype, .. }) = (self.place, call.shape);
        call.shape.check(size)?;
        // SAFETY: the caller's promise.
        let capture = || unsafe { Stream::from_handle(call.stream, self.context.device) }?.capture();
        let check = |name: &str, address: u64, bytes: usize, element: DType| {
            if bytes == 0 {
                return Ok(());
            }
            if !address.is_multiple_of(element.bytes() as u64) {
                bail!(Argument, "{name} at {address:#x} is not aligned for {element}");
            }
            // SAFETY: the span is only asked where it lies.
            match unsafe { memory::resolve(address, bytes) }.map(|(span, _)| span.device()) {
                Ok(device) => self.check_reach(name, address, device),
                // What a graph allocates has its address at once, but no memory before a replay.
                Err(_) if address != 0 && capture()?.is_some() => Ok(()),
                Err(error) => bail!(Argument, "{name} is wrong. {error}"),
            }
        };

        let element = if action.op().is_some() { dtype } else { DType::UInt8 };
        let [input_bytes, output_bytes] = call.shape.sizes(rank, size);
        check("The send buffer", call.input, input_bytes, element)?;
        if (call.output, output_bytes) != (call.input, input_bytes) {
            check("The receive buffer", call.output, output_bytes, element)?;
        }
        match call.factor {
            Some(Factor::At(address)) => check("The op's scalar", address, dtype.bytes(), dtype),
            _ => Ok(()),
        }
    }

    fn check_reach(&self, name: &str, address: u64, device: Device) -> Result<()> {
        let gpu = self.context.device;
        if device == Device::Gpu(gpu) || self.context.reaches(address)? {
            return Ok(());
        }
        let place = if device == Device::Host { "pageable host memory".into() } else { format!("on {device}") };
        bail!(Argument, "{name} at {address:#x} is {place}, which the rank's GPU {gpu} cannot address")
    }
}
