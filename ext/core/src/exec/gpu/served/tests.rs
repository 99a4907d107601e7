//! The served kernel under ThreadSanitizer. spec/stand_in_spec.rb runs this.

use super::*;
use crate::exec::gpu::{self, Alone};
use crate::memory::{self, Device, Span};
use crate::settings::Settings;
use crate::tensor;
use ignis_plan::{DType, Op, Reduction};
use ignis_sys::caller::Uninterruptible;
use ignis_sys::gpu::{Context, OwnedStream};
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<extern "C" fn(*mut u64)>;
}

/// ThreadSanitizer sees none of the engine's own atomics.
fn tell_sanitizer(function: &CStr, word: &AtomicU64) {
    // SAFETY: the name is a C string, and a null library stands for the whole process.
    unsafe { dlsym(std::ptr::null_mut(), function.as_ptr()) }.inspect(|function| function(word.as_ptr()));
}

/// Each fold reads what the other block has written in the one before.
#[test]
#[ignore = "needs the stand-in for the driver"]
fn each_command_sees_the_one_before() -> Result<()> {
    const HALF: usize = 32 << 10;
    let (caller, timeout) = (&mut Uninterruptible, Duration::from_secs(600));
    let layout = gpu::Layout { unit_of: &[0], first_rank: 0, gpus: &[0], all_mapped: true, neighbours: 1 };
    let mut engine = Engine::new(&layout, Settings::default(), timeout, &mut Alone, caller)?;
    let (ring, stream) = (engine.command_ring(caller)?, OwnedStream::new(Context::primary(0)?, true)?);
    let memory = memory::allocate(Device::Gpu(0), 4 * HALF, caller)?;
    let [first, second, third] = [0, 1, 2].map(|index| memory.address() + (index * HALF) as u64);
    let reduction = Some(Reduction { dtype: DType::Int32, op: Op::Sum, scale: None });
    let mut found = vec![0i32; HALF];
    // SAFETY: all is held until the last copy has waited for the stream.
    unsafe {
        tensor::fill(memory.span(), &1i32.to_ne_bytes(), caller)?;
        engine.serve(&ring, stream.get())?;
        for (source, target, bytes) in [(first, third, 2 * HALF), (third + HALF as u64, second, HALF)] {
            ring.queue(&Move { sources: &[source; 2], targets: &[target], bytes, reduction, completes: None }, None)?;
            while !ring.has_done(ring.count_posted()) {}
            ring.done().iter().for_each(|done| tell_sanitizer(c"__tsan_acquire", done));
            tell_sanitizer(c"__tsan_release", ring.posted());
        }
        ring.end_call()?;
        tensor::copy(Span::new(found.as_mut_ptr() as u64, 4 * HALF, Device::Host), memory.span(), caller)?;
    }
    assert_eq!(found, [1, 4, 2, 2].map(|value| [value; HALF / 4]).concat());
    Ok(())
}
