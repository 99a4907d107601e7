//! Code objects, launches and streams.

use super::runtime;
use crate::api::devices::ordinal;
use crate::api::launches::cuLaunchKernel;
use crate::api::streams::cuStreamWaitValue64_v2;
use crate::api::{Status, call, fetch, status};
use crate::kernel::Function;
use crate::machine::MACHINE;
use crate::memory::Kind;
use crate::report::{Code, Fault, Result, violation};
use crate::world::{Handle, World, current, find, new_handle};
use std::ffi::{CStr, c_char, c_void};

/// What kernels/hip/vendor.cuh gives `nanoseconds_a_tick`.
const TICK_AS_COMPILED: u32 = 10;

/// The module's name, if the code object is for this machine's GPUs.
///
/// # Safety
/// `image` must be a whole ELF file, or else start with four bytes that show that it is none.
unsafe fn name_in(image: *const u8) -> Result<String> {
    // SAFETY: the caller's promise.
    let start = |bytes| unsafe { std::slice::from_raw_parts(image, bytes) };
    let number =
        |at: usize, bytes: usize| start(64)[at..][..bytes].iter().rfold(0, |high, &low| high << 8 | usize::from(low));
    if start(4) != b"\x7fELF" {
        violation!(InvalidValue, "the image is no code object");
    }
    let target = match number(48, 1) {
        0x3f => "gfx90a",
        0x41 => "gfx1100",
        0x4c => "gfx942",
        _ => "another GPU",
    };
    if target != MACHINE.architecture() {
        violation!(InvalidValue, "the code object is for {target}, and the GPU is a {}", MACHINE.architecture());
    }
    // The headers of the sections come last.
    let mut strings = start(number(40, 8)).split(|&byte| byte == 0).map(String::from_utf8_lossy);
    let Some(name) = strings.find_map(|text| Some(text.split_once("module ")?.1.to_owned())) else {
        violation!(NotSupported, "the code object does not have its module's name")
    };
    Ok(name)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLoadData(module: &mut Handle, image: *const u8) -> Status {
    runtime(|| {
        fetch("hipModuleLoadData", module, |world| {
            // SAFETY: the caller's promise.
            let (handle, name) = (new_handle(), unsafe { name_in(image)? });
            world.functions.insert(handle, Function::open(current()?, format!("{name}_70"))?);
            Ok(handle)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleGetGlobal(
    address: &mut u64,
    bytes: &mut usize,
    module: Handle,
    name: *const c_char,
) -> Status {
    *bytes = size_of::<u32>();
    runtime(|| {
        fetch("hipModuleGetGlobal", address, |World { functions, memory, .. }| {
            // SAFETY: the caller's promise.
            let (function, name) = (find(functions, module, "module")?, unsafe { CStr::from_ptr(name) });
            if name != c"nanoseconds_a_tick" {
                violation!(InvalidValue, "{} has no variable {name:?}", function.module);
            }
            Ok(*function.tick.insert(memory.allocate(Kind::Plain(function.context), size_of::<u32>())))
        })
    })
}

/// With another rate, a kernel would time out too soon or too late.
fn check_clock(world: &mut World, function: Handle) -> Result {
    let tick = match find(&mut world.functions, function, "function")?.tick {
        // SAFETY: the region is live, and has that size.
        Some(address) => unsafe { *world.memory.whole(address)?.host_address(address).cast() },
        None => TICK_AS_COMPILED,
    };
    if tick != MACHINE.nanoseconds_a_tick() {
        violation!(InvalidValue, "the kernel takes a tick for {tick} ns, and it is {}", MACHINE.nanoseconds_a_tick());
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipModuleLaunchKernel(
    function: Handle,
    blocks: u32,
    grid_y: u32,
    grid_z: u32,
    threads: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    parameters: *const *const c_void,
) -> Status {
    runtime(|| match call("hipModuleLaunchKernel", |world| check_clock(world, function)) {
        // SAFETY: the caller's promise.
        0 => unsafe {
            cuLaunchKernel(
                function,
                blocks,
                grid_y,
                grid_z,
                threads,
                block_y,
                block_z,
                shared_bytes,
                stream,
                parameters,
            )
        },
        failure => failure,
    })
}

/// HIP checks the handle, except that it follows the legacy stream's second name as a pointer.
#[unsafe(no_mangle)]
extern "C" fn hipStreamGetDevice(stream: Handle, out: &mut i32) -> Status {
    runtime(|| {
        fetch("hipStreamGetDevice", out, |world| {
            if stream == 1 {
                violation!(InvalidHandle, "HIP would crash on the legacy stream");
            }
            let owner = world.streams.get(&stream).and_then(|stream| ordinal(stream.context.device));
            owner.ok_or(Fault::Answer(Code::InvalidHandle))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamWaitValue64(stream: Handle, address: u64, value: u64, flags: u32, mask: u64) -> Status {
    runtime(|| match mask {
        u64::MAX => cuStreamWaitValue64_v2(stream, address, value, flags),
        _ => {
            status("hipStreamWaitValue64", Err(Fault::Violation(Code::InvalidValue, format!("the mask is {mask:#x}"))))
        }
    })
}
