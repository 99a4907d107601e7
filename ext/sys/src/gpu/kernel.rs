//! Loading and launching kernels.

use super::api::gpu;
use super::driver::{Vendor, cuda};
use super::hip::{self, hip};
use super::{Context, Graph, Relaxed, Stream};
use crate::os::process::{PerProcess, lock};
use cudarc::driver::sys;
use ignis_error::{Result, bail};
use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard};

static LAUNCHING: PerProcess<Mutex<()>> = PerProcess::new();

/// Held across launches that spin on each other, and by every driver call that may wait for a running
/// kernel (a module load, an allocation, a free). One of those between two such launches would deadlock.
pub fn launch_lock() -> MutexGuard<'static, ()> {
    lock(LAUNCHING.get())
}

pub fn launch_lock_is_free() -> bool {
    LAUNCHING.get().try_lock().is_ok()
}

/// A function of a module that stays loaded.
#[derive(Clone, Copy)]
pub struct Kernel {
    context: &'static Context,
    function: usize,
}

impl Context {
    pub fn has_module(&self, module: &str) -> bool {
        lock(&self.modules).contains_key(module)
    }

    /// Loads a code object, or compiles PTX that ends in NUL, unless a module of that name is loaded. The driver waits for the GPU
    /// to do so.
    pub fn kernel(
        &'static self,
        module: &str,
        image: impl FnOnce() -> Result<Vec<u8>>,
        function: &CStr,
    ) -> Result<Kernel> {
        if let Some(kernel) = lock(&self.modules).get(module) {
            return Ok(*kernel);
        }
        self.check_architecture()?;
        let image = image()?;
        let (quiet, _entered) = (launch_lock(), self.enter()?);
        let (mut loaded, mut raw) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the image is whole, the name ends in NUL, and the pointers are to locals. Asking for the function ends lazy
        // loading here rather than at the first launch.
        unsafe {
            gpu!(cuModuleLoadData(&mut loaded, image.as_ptr().cast()))?;
            // HIP goes on reading the caller's copy.
            if self.gpu.vendor == Vendor::Amd {
                image.leak();
            }
            gpu!(cuModuleGetFunction(&mut raw, loaded, function.as_ptr()))?;
        }
        drop(quiet);
        self.set_clock(loaded)?;
        Ok(*lock(&self.modules).entry(module.into()).or_insert(Kernel { context: self, function: raw as usize }))
    }

    fn check_architecture(&self) -> Result<()> {
        let (id, name, architecture) = (self.device, &self.gpu.name, self.gpu.architecture.as_str());
        match self.gpu.vendor {
            Vendor::Nvidia if self.gpu.compute_capability.0 < 7 => {
                bail!(Device, "GPU {id} ({name}) is older than compute capability 7.0, which the kernels need")
            }
            Vendor::Amd if !hip::TARGETS.contains(&architecture) => {
                bail!(
                    Device,
                    "GPU {id} ({name}) is a {architecture}, and the kernels are for {}",
                    hip::TARGETS.join(", ")
                )
            }
            _ => Ok(()),
        }
    }

    /// Tells an AMD module the rate of the clock that its timeouts go by. See kernels/hip/vendor.cuh.
    fn set_clock(&'static self, module: sys::CUmodule) -> Result<()> {
        const AS_COMPILED: u32 = 10;
        let Some(tick) = self.gpu.nanoseconds_a_tick.filter(|&tick| tick != AS_COMPILED) else { return Ok(()) };
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module is loaded, the pointers are to locals, and the variable has the tick's type.
        unsafe {
            hip!(hipModuleGetGlobal(&mut address, &mut bytes, module, c"nanoseconds_a_tick".as_ptr())).check()?;
            self.upload(address, &tick.to_ne_bytes())
        }
    }
}

impl Kernel {
    /// The blocks of that size that the whole GPU can run at once.
    pub fn resident_blocks(self, threads: usize) -> Result<usize> {
        let (_entered, mut blocks) = (self.context.enter()?, 0);
        // SAFETY: the function is loaded, and the pointer is to a local.
        unsafe {
            gpu!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                self.function as sys::CUfunction,
                threads as i32,
                0
            ))?
        };
        Ok(blocks as usize * self.context.gpu.multiprocessors)
    }

    /// A graph of this one launch. The driver starts that 2 to 3 us sooner than the launch itself. It fails on AMD.
    ///
    /// # Safety
    /// As for [`Self::launch`], at each launch of the graph.
    pub unsafe fn to_graph<T>(self, blocks: usize, threads: usize, parameter: &T) -> Result<Graph> {
        let (_entered, _relaxed) = (self.context.enter()?, Relaxed::enter());
        let (mut graph, mut parameters) = (std::ptr::null_mut(), [std::ptr::from_ref(parameter).cast_mut().cast()]);
        // SAFETY: zeros are valid for the rest of the node. The driver copies the parameter before it returns.
        unsafe {
            let mut node: sys::CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
            (node.func, node.kernelParams) = (self.function as sys::CUfunction, parameters.as_mut_ptr());
            (node.gridDimX, node.gridDimY, node.gridDimZ) = (blocks as u32, 1, 1);
            (node.blockDimX, node.blockDimY, node.blockDimZ) = (threads as u32, 1, 1);
            cuda!(cuGraphCreate(&mut graph, 0))?;
            cuda!(cuGraphAddKernelNode_v2(&mut std::ptr::null_mut(), graph, std::ptr::null(), 0, &node))
                .inspect_err(|_| _ = sys::cuGraphDestroy(graph))?;
            Graph::instantiate(self.context, graph)
        }
    }

    /// # Safety
    /// `T` must be the kernel's one parameter, and every address in it valid until the kernel ends.
    pub unsafe fn launch<T>(self, stream: Stream, blocks: usize, threads: usize, parameter: &T) -> Result<()> {
        debug_assert!(stream.context == self.context);
        let _entered = self.context.enter()?;
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast()];
        let (function, extra) = (self.function as sys::CUfunction, std::ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the parameter before it returns.
        unsafe {
            gpu!(cuLaunchKernel(
                function,
                blocks as u32,
                1,
                1,
                threads as u32,
                1,
                1,
                0,
                stream.raw(),
                parameters.as_mut_ptr(),
                extra
            ))
        }
    }

    /// As [`Self::launch`], but the kernel may start while the one before it on the stream is ending. That saves about a microsecond
    /// on the GPU, and as much on the host. It takes compute capability 9.0.
    ///
    /// # Safety
    /// As for [`Self::launch`], and the kernel must run `griddepcontrol.wait` before it touches any memory.
    pub unsafe fn launch_overlapping<T>(
        self,
        stream: Stream,
        blocks: usize,
        threads: usize,
        parameter: &T,
    ) -> Result<()> {
        let _entered = self.context.enter()?;
        let mut parameters = [std::ptr::from_ref(parameter).cast_mut().cast()];
        // SAFETY: the caller's promise, and zeros are valid for the rest of both structures.
        unsafe {
            let (mut attribute, mut config): (sys::CUlaunchAttribute, sys::CUlaunchConfig) = std::mem::zeroed();
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            (config.gridDimX, config.gridDimY, config.gridDimZ) = (blocks as u32, 1, 1);
            (config.blockDimX, config.blockDimY, config.blockDimZ) = (threads as u32, 1, 1);
            (config.hStream, config.attrs, config.numAttrs) = (stream.raw(), &raw mut attribute, 1);
            let function = self.function as sys::CUfunction;
            cuda!(cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), std::ptr::null_mut()))
        }
    }
}
