//! Element types and reduction ops.

/// An enum whose variants have the names that Ruby uses.
macro_rules! named {
    ($type:ident { $($variant:ident => $name:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $type { $($variant),+ }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str(self.name())
            }
        }
    };
}
pub(crate) use named;

named!(DType {
    Float64 => "float64", Float32 => "float32", Float16 => "float16", BFloat16 => "bfloat16",
    Float8E4M3 => "float8_e4m3", Float8E5M2 => "float8_e5m2",
    Int64 => "int64", Int32 => "int32", Int16 => "int16", Int8 => "int8",
    UInt64 => "uint64", UInt32 => "uint32", UInt16 => "uint16", UInt8 => "uint8",
});

// In the order of `Op` in kernels/abi.cuh.
named!(Op { Sum => "sum", Prod => "prod", Min => "min", Max => "max", Avg => "avg" });

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float64 | Self::Int64 | Self::UInt64 => 8,
            Self::Float32 | Self::Int32 | Self::UInt32 => 4,
            Self::Float16 | Self::BFloat16 | Self::Int16 | Self::UInt16 => 2,
            Self::Float8E4M3 | Self::Float8E5M2 | Self::Int8 | Self::UInt8 => 1,
        }
    }

    pub fn is_float(self) -> bool {
        use DType::*;
        matches!(self, Float64 | Float32 | Float16 | BFloat16 | Float8E4M3 | Float8E5M2)
    }
}

/// How sources are folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    pub dtype: DType,
    pub op: Op,
}

impl Reduction {
    /// Whether a partial result kept in the element type would lose something.
    pub fn needs_wide_partials(self) -> bool {
        match self.op {
            Op::Min | Op::Max => false,
            _ if self.dtype.is_float() => self.dtype.bytes() < 4,
            op => op == Op::Avg,
        }
    }
}
