//! The compiled kernels. `rake kernels` regenerates their archives.

use flate2::read::GzDecoder;
use ignis_error::{Error, Result};
use ignis_plan::DType;
use ignis_sys::gpu::{Context, Kernel, Vendor};
use std::ffi::CStr;
use std::io::{self, Read};

static PTX: &[u8] = include_bytes!("../../../../../kernels/cuda.tar");
static CODE_OBJECTS: &[u8] = include_bytes!("../../../../../kernels/hip.tar");

/// What a module has been compiled for.
#[derive(Clone, Copy)]
enum Target<'a> {
    Nvidia {
        uses_hopper: bool,
    },
    /// Such as `gfx942`.
    Amd(&'a str),
}

impl<'a> Target<'a> {
    fn of(context: &'a Context, portable: bool) -> Self {
        match context.gpu.vendor {
            Vendor::Nvidia => Self::Nvidia { uses_hopper: uses_hopper(context, portable) },
            Vendor::Amd => Self::Amd(&context.gpu.architecture),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    /// Without a dtype, a module only copies.
    Direct(Option<DType>),
    /// For one launch with a block a tile, and no misaligned row longer than a block.
    DirectAligned(Option<DType>),
    Plan(Option<DType>),
    Packets(Option<DType>),
    /// Through slots between processes: a tile at a time, or all at once as packets.
    Slots(Option<DType>),
    Eager(Option<DType>),
    /// As `Slots`, through an NVSwitch. It is only for NVIDIA, and for the dtypes that a switch folds.
    Multicast(Option<DType>),
    Message,
    /// Between nodes, for the proxy thread.
    Served,
    Spill,
    Checksum,
    Convert,
    Transform,
    /// For a float that is narrower than float32.
    Mixed(DType),
}

impl Module {
    /// The kernel's name, which is also that of its source file.
    fn function(self) -> &'static CStr {
        match self {
            Self::Direct(_) => c"direct",
            Self::DirectAligned(_) => c"aligned",
            Self::Plan(_) => c"plan",
            Self::Packets(_) => c"packets",
            Self::Slots(_) => c"slots",
            Self::Eager(_) => c"eager",
            Self::Multicast(_) => c"multicast",
            Self::Message => c"message",
            Self::Served => c"served",
            Self::Spill => c"spill",
            Self::Checksum => c"checksum",
            Self::Convert => c"convert",
            Self::Transform => c"transform",
            Self::Mixed(_) => c"mixed",
        }
    }

    /// Such as `direct_Float32_70` or `direct_Float32_gfx942`.
    fn name(self, target: Target) -> String {
        let hopper_converts = |dtype| matches!(dtype, Some(DType::BFloat16 | DType::Float8E4M3 | DType::Float8E5M2));
        let (element, has_variant) = match self {
            Self::Direct(dtype) | Self::DirectAligned(dtype) | Self::Plan(dtype) | Self::Packets(dtype) => {
                (dtype, hopper_converts(dtype))
            }
            Self::Slots(dtype) | Self::Eager(dtype) | Self::Multicast(dtype) => (dtype, true),
            Self::Message => (None, true),
            Self::Served | Self::Spill | Self::Checksum | Self::Transform => (None, false),
            Self::Convert => (Some(DType::BFloat16), false),
            Self::Mixed(dtype) => (Some(dtype), false),
        };
        let architecture =
            match target {
                Target::Nvidia { uses_hopper } => {
                    if (uses_hopper && has_variant) || matches!(self, Self::Multicast(_)) { "90" } else { "70" }
                }
                Target::Amd(architecture) => architecture,
            };
        let element = element.map_or("Bytes".into(), |dtype| format!("{:?}", dtype.part()));
        format!("{}_{element}_{architecture}", self.function().to_string_lossy())
    }

    fn name_for(self, context: &Context, portable: bool) -> String {
        self.name(Target::of(context, portable))
    }

    pub fn is_loaded(self, context: &Context, portable: bool) -> bool {
        context.has_module(&self.name_for(context, portable))
    }

    pub fn load(self, context: &'static Context, portable: bool) -> Result<Kernel> {
        let name = self.name_for(context, portable);
        let damaged = |error| Error::Device(format!("The module {name} is damaged: {error}"));
        context.kernel(&name, || unpack(&name, context.gpu.vendor).map_err(damaged), self.function())
    }
}

/// Whether a GPU gets the modules for compute capability 9.0, where there are any.
pub fn uses_hopper(context: &Context, portable: bool) -> bool {
    !portable && context.gpu.vendor == Vendor::Nvidia && context.gpu.compute_capability.0 >= 9
}

/// A NUL follows the module, as PTX needs.
fn unpack(name: &str, vendor: Vendor) -> io::Result<Vec<u8>> {
    let (archive, path) = match vendor {
        Vendor::Nvidia => (PTX, format!("{name}.ptx.gz")),
        Vendor::Amd => (CODE_OBJECTS, format!("{name}.co.gz")),
    };
    for entry in tar::Archive::new(io::Cursor::new(archive)).entries_with_seek()? {
        let entry = entry?;
        if *entry.path_bytes() == *path.as_bytes() {
            let mut image = vec![];
            GzDecoder::new(entry).read_to_end(&mut image)?;
            image.push(0);
            return Ok(image);
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exec::gpu::slots::why_not_folded;
    use ignis_plan::{Op, Reduction};

    #[test]
    fn the_archives_have_every_module() {
        let mut modules =
            vec![Module::Message, Module::Served, Module::Spill, Module::Checksum, Module::Convert, Module::Transform];
        for dtype in DType::ALL.iter().copied().map(Some).chain([None]) {
            modules.extend([Module::Direct, Module::DirectAligned, Module::Plan, Module::Packets].map(|of| of(dtype)));
            modules.extend([Module::Slots(dtype), Module::Eager(dtype)]);
            modules.extend(dtype.filter(|dtype| dtype.is_narrow_float()).map(Module::Mixed));
        }
        for module in modules {
            let has = |target, vendor, text: String| {
                let name = module.name(target);
                assert!(String::from_utf8_lossy(&unpack(&name, vendor).unwrap()).contains(&text), "{name}");
            };
            let function = module.function().to_string_lossy();
            for uses_hopper in [false, true] {
                has(Target::Nvidia { uses_hopper }, Vendor::Nvidia, format!(".entry {function}("));
            }
            for architecture in ignis_sys::gpu::AMD_TARGETS {
                has(Target::Amd(architecture), Vendor::Amd, format!("\0{function}.kd\0"));
                has(Target::Amd(architecture), Vendor::Amd, format!("amdgcn-amd-amdhsa--{architecture}"));
            }
        }
    }

    #[test]
    fn the_archive_has_a_multicast_module_for_all_that_the_switch_folds() {
        let is_folded = |&dtype: &DType| {
            Op::ALL.iter().any(|&op| why_not_folded(Reduction { dtype, op, scale: None }, 8).is_none())
        };
        for dtype in DType::ALL.iter().copied().filter(is_folded).map(Some).chain([None]) {
            let name = Module::Multicast(dtype).name(Target::Nvidia { uses_hopper: false });
            let ptx = String::from_utf8(unpack(&name, Vendor::Nvidia).unwrap()).unwrap();
            assert!(ptx.contains("multimem.st") && ptx.contains("fence.proxy.alias"), "{name}");
            assert_eq!(ptx.contains("multimem.ld_reduce"), dtype.is_some(), "{name}");
        }
    }
}
