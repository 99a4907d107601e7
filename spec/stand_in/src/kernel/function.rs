//! Loaded kernels, and what launching one queues.

use super::Launch;
use super::abi::{Call, Spill};
use crate::report::{Result, violation};
use crate::schedule::Work;
use crate::world::Context;
use std::ffi::c_void;

const PTX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/ptx");

#[derive(Clone)]
pub struct Function {
    pub context: Context,
    /// Such as `plan_Float32_70`.
    pub module: String,
}

impl Function {
    /// PTX does not name its element type, so it is looked for among the files.
    pub fn load(context: Context, ptx: &[u8]) -> Result<Self> {
        let files = std::fs::read_dir(PTX).expect("kernels/ptx is missing").flatten();
        let mut likely = files.filter(|file| file.metadata().is_ok_and(|about| about.len() == ptx.len() as u64));
        let Some(file) = likely.find(|file| std::fs::read(file.path()).is_ok_and(|text| text == ptx)) else {
            violation!(NotSupported, "the module is none of kernels/ptx; run rake compile")
        };
        Ok(Self { context, module: file.file_name().to_string_lossy().replace(".ptx", "") })
    }

    pub fn name(&self) -> &str {
        self.module.split('_').next().unwrap_or_default()
    }

    pub fn element(&self) -> &str {
        self.module.split('_').nth(1).unwrap_or_default()
    }

    /// # Safety
    /// `parameter` must point to the kernel's one parameter.
    pub unsafe fn work(&self, blocks: u32, parameter: *const c_void) -> Result<Work> {
        match self.name() {
            "spill" => {
                // SAFETY: the caller's promise.
                let piece = unsafe { parameter.cast::<Spill>().read_unaligned() };
                let data = piece.words[..piece.count as usize].iter().flat_map(|word| word.to_ne_bytes()).collect();
                Ok(Work::Write { target: (self.context, piece.address), data })
            }
            "aligned" | "direct" | "plan" | "packets" => {
                // SAFETY: the caller's promise.
                let call = unsafe { parameter.cast::<Call>().read_unaligned() };
                Ok(Work::Launch(Launch::new(self.clone(), blocks, call)?.into()))
            }
            name => violation!(NotSupported, "the stand-in does not run the kernel {name}"),
        }
    }
}
