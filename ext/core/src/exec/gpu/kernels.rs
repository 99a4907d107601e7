//! The embedded PTX. `rake kernels` regenerates it.

use ignis_error::Result;
use ignis_plan::DType;
use ignis_sys::gpu::{Context, Kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    /// Without a dtype, a module only copies.
    Direct(Option<DType>),
    /// For one launch with a block a tile, and no misaligned row longer than a block.
    DirectAligned(Option<DType>),
    Plan(Option<DType>),
    Packets(Option<DType>),
    Spill,
    Convert,
    /// For a float that is narrower than float32.
    Mixed(DType),
}

macro_rules! ptx {
    ($($name:literal),+) => {
        (concat!($($name),+), include_str!(concat!("../../../../../kernels/ptx/", $($name,)+ ".ptx")))
    };
}

macro_rules! for_dtype {
    ($source:literal, $dtype:expr, $hopper:expr) => {
        match $dtype {
            None => ptx!($source, "_Bytes_70"),
            Some(DType::BFloat16) if $hopper => ptx!($source, "_BFloat16_90"),
            Some(DType::Float8E4M3) if $hopper => ptx!($source, "_Float8E4M3_90"),
            Some(DType::Float8E5M2) if $hopper => ptx!($source, "_Float8E5M2_90"),
            Some(DType::Float64 | DType::Complex128) => ptx!($source, "_Float64_70"),
            Some(DType::Float32 | DType::Complex64) => ptx!($source, "_Float32_70"),
            Some(DType::Float16 | DType::Complex32) => ptx!($source, "_Float16_70"),
            Some(DType::BFloat16) => ptx!($source, "_BFloat16_70"),
            Some(DType::Float8E4M3) => ptx!($source, "_Float8E4M3_70"),
            Some(DType::Float8E5M2) => ptx!($source, "_Float8E5M2_70"),
            Some(DType::Int64) => ptx!($source, "_Int64_70"),
            Some(DType::Int32) => ptx!($source, "_Int32_70"),
            Some(DType::Int16) => ptx!($source, "_Int16_70"),
            Some(DType::Int8) => ptx!($source, "_Int8_70"),
            Some(DType::UInt64) => ptx!($source, "_UInt64_70"),
            Some(DType::UInt32) => ptx!($source, "_UInt32_70"),
            Some(DType::UInt16) => ptx!($source, "_UInt16_70"),
            Some(DType::UInt8 | DType::Bool) => ptx!($source, "_UInt8_70"),
        }
    };
}

impl Module {
    /// The name and the PTX.
    fn source(self, context: &Context, portable: bool) -> (&'static str, &'static str) {
        let hopper = !portable && context.gpu.compute_capability.0 >= 9;
        match self {
            Self::Direct(dtype) => for_dtype!("direct", dtype, hopper),
            Self::DirectAligned(dtype) => for_dtype!("aligned", dtype, hopper),
            Self::Plan(dtype) => for_dtype!("plan", dtype, hopper),
            Self::Packets(dtype) => for_dtype!("packets", dtype, hopper),
            Self::Spill => ptx!("spill_Bytes_70"),
            Self::Convert => ptx!("convert_BFloat16_70"),
            Self::Mixed(DType::BFloat16) => ptx!("mixed_BFloat16_70"),
            Self::Mixed(DType::Float8E4M3) => ptx!("mixed_Float8E4M3_70"),
            Self::Mixed(DType::Float8E5M2) => ptx!("mixed_Float8E5M2_70"),
            Self::Mixed(_) => ptx!("mixed_Float16_70"),
        }
    }

    pub fn is_loaded(self, context: &Context, portable: bool) -> bool {
        context.has_module(self.source(context, portable).0)
    }

    pub fn load(self, context: &'static Context, portable: bool) -> Result<Kernel> {
        let function = match self {
            Self::Direct(_) => c"direct",
            Self::DirectAligned(_) => c"aligned",
            Self::Plan(_) => c"plan",
            Self::Packets(_) => c"packets",
            Self::Spill => c"spill",
            Self::Convert => c"convert",
            Self::Mixed(_) => c"mixed",
        };
        let (name, ptx) = self.source(context, portable);
        context.kernel(name, ptx, function)
    }
}
