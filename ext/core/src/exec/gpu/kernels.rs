//! The compiled kernels. `rake kernels` regenerates their archive.

use flate2::read::GzDecoder;
use ignis_error::{Error, Result};
use ignis_plan::DType;
use ignis_sys::gpu::{Context, Kernel};
use std::ffi::{CStr, CString};
use std::io;

static ARCHIVE: &[u8] = include_bytes!("../../../../../kernels/cuda.tar");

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
            Self::Message => c"message",
            Self::Served => c"served",
            Self::Spill => c"spill",
            Self::Checksum => c"checksum",
            Self::Convert => c"convert",
            Self::Transform => c"transform",
            Self::Mixed(_) => c"mixed",
        }
    }

    /// Such as `direct_Float32_70`.
    fn name(self, uses_hopper: bool) -> String {
        let hopper_converts = |dtype| matches!(dtype, Some(DType::BFloat16 | DType::Float8E4M3 | DType::Float8E5M2));
        let (element, has_variant) = match self {
            Self::Direct(dtype) | Self::DirectAligned(dtype) | Self::Plan(dtype) | Self::Packets(dtype) => {
                (dtype, hopper_converts(dtype))
            }
            Self::Slots(dtype) | Self::Eager(dtype) => (dtype, true),
            Self::Message => (None, true),
            Self::Served | Self::Spill | Self::Checksum | Self::Transform => (None, false),
            Self::Convert => (Some(DType::BFloat16), false),
            Self::Mixed(dtype) => (Some(dtype), false),
        };
        let architecture = if uses_hopper && has_variant { 90 } else { 70 };
        let element = element.map_or("Bytes".into(), |dtype| format!("{:?}", dtype.part()));
        format!("{}_{element}_{architecture}", self.function().to_string_lossy())
    }

    fn name_for(self, context: &Context, portable: bool) -> String {
        self.name(uses_hopper(context, portable))
    }

    pub fn is_loaded(self, context: &Context, portable: bool) -> bool {
        context.has_module(&self.name_for(context, portable))
    }

    pub fn load(self, context: &'static Context, portable: bool) -> Result<Kernel> {
        let name = self.name_for(context, portable);
        let ptx = || unpack(&name).map_err(|error| Error::Device(format!("The module {name} is damaged: {error}")));
        context.kernel(&name, ptx, self.function())
    }
}

/// Whether a GPU gets the modules for compute capability 9.0, where there are any.
pub fn uses_hopper(context: &Context, portable: bool) -> bool {
    !portable && context.gpu.compute_capability.0 >= 9
}

fn unpack(name: &str) -> io::Result<CString> {
    let path = format!("{name}.ptx.gz");
    for entry in tar::Archive::new(io::Cursor::new(ARCHIVE)).entries_with_seek()? {
        let entry = entry?;
        if *entry.path_bytes() == *path.as_bytes() {
            return Ok(CString::new(io::read_to_string(GzDecoder::new(entry))?)?);
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_archive_has_every_module() {
        let mut modules =
            vec![Module::Message, Module::Served, Module::Spill, Module::Checksum, Module::Convert, Module::Transform];
        for dtype in DType::ALL.iter().copied().map(Some).chain([None]) {
            modules.extend([Module::Direct, Module::DirectAligned, Module::Plan, Module::Packets].map(|of| of(dtype)));
            modules.extend([Module::Slots(dtype), Module::Eager(dtype)]);
            modules.extend(dtype.filter(|dtype| dtype.is_narrow_float()).map(Module::Mixed));
        }
        for module in modules {
            let entry_point = format!(".entry {}(", module.function().to_string_lossy());
            for name in [module.name(false), module.name(true)] {
                assert!(unpack(&name).unwrap().to_string_lossy().contains(&entry_point), "{name}");
            }
        }
    }
}
