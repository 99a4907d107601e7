//! Element types and reduction ops.

use ignis_error::{Result, bail};

/// An enum whose variants have the names that Ruby uses.
#[macro_export]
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

named!(DType {
    Float64 => "float64", Float32 => "float32", Float16 => "float16", BFloat16 => "bfloat16",
    Float8E4M3 => "float8_e4m3", Float8E5M2 => "float8_e5m2",
    Int64 => "int64", Int32 => "int32", Int16 => "int16", Int8 => "int8",
    UInt64 => "uint64", UInt32 => "uint32", UInt16 => "uint16", UInt8 => "uint8",
    Complex128 => "complex128", Complex64 => "complex64", Complex32 => "complex32", Bool => "bool",
});

// In the order of `Op` in kernels/abi.cuh.
named!(Op { Sum => "sum", Prod => "prod", Min => "min", Max => "max", Avg => "avg" });

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Complex128 => 16,
            Self::Float64 | Self::Int64 | Self::UInt64 | Self::Complex64 => 8,
            Self::Float32 | Self::Int32 | Self::UInt32 | Self::Complex32 => 4,
            Self::Float16 | Self::BFloat16 | Self::Int16 | Self::UInt16 => 2,
            Self::Float8E4M3 | Self::Float8E5M2 | Self::Int8 | Self::UInt8 | Self::Bool => 1,
        }
    }

    /// What a fold sees: a complex number is two floats, and a bool is a byte.
    pub fn part(self) -> Self {
        match self {
            Self::Complex128 => Self::Float64,
            Self::Complex64 => Self::Float32,
            Self::Complex32 => Self::Float16,
            Self::Bool => Self::UInt8,
            real => real,
        }
    }

    pub fn is_complex(self) -> bool {
        self.part().bytes() < self.bytes()
    }

    /// What plain bytes are when nothing else says.
    pub fn of_plain(mut lengths: impl Iterator<Item = usize>) -> Self {
        if lengths.all(|bytes| bytes % 4 == 0) { Self::Float32 } else { Self::UInt8 }
    }

    /// Whether it is accumulated in float32, and narrower.
    pub fn is_narrow_float(self) -> bool {
        self.is_float() && self.part().bytes() < 4
    }

    pub fn is_float(self) -> bool {
        use DType::*;
        matches!(self.part(), Float64 | Float32 | Float16 | BFloat16 | Float8E4M3 | Float8E5M2)
    }
}

/// A factor for a reduction's result: the bits of a finite double other than 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scale(u64);

impl Scale {
    pub fn new(factor: f64) -> Result<Option<Self>> {
        if !factor.is_finite() {
            bail!(Argument, "scale: must be a finite number, got {factor}");
        }
        Ok((factor != 1.0).then_some(Self(factor.to_bits())))
    }

    pub fn factor(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// How sources are folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    pub dtype: DType,
    pub op: Op,
    pub scale: Option<Scale>,
}

impl Reduction {
    pub fn new(dtype: DType, op: Op, scale: Option<Scale>) -> Result<Self> {
        if dtype.is_complex() && !matches!(op, Op::Sum | Op::Avg) {
            bail!(Argument, "{dtype} tensors take only op: :sum and :avg, not :{op}");
        }
        if dtype == DType::Bool && !matches!(op, Op::Min | Op::Max) {
            bail!(Argument, "bool tensors take only op: :min (all) and :max (any), not :{op}. Convert them to count.");
        }
        if let Some(factor) = scale.map(Scale::factor) {
            if !dtype.is_float() {
                bail!(Argument, "scale: needs float or complex tensors, but these are {dtype}. Convert them first.");
            }
            if dtype.part() != DType::Float64 && factor != 0.0 && !(factor as f32).is_normal() {
                bail!(Argument, "scale: {factor:e} is out of range for float32, in which {dtype} is accumulated");
            }
        }
        Ok(Self { dtype, op, scale })
    }

    /// The same for a fold that lacks some rank's share, which neither divides nor scales.
    pub fn partial(self) -> Self {
        Self { op: if self.op == Op::Avg { Op::Sum } else { self.op }, scale: None, ..self }
    }

    /// Whether a partial result kept in the element type would lose something.
    pub fn needs_wide_partials(self) -> bool {
        match self.op {
            Op::Min | Op::Max => false,
            _ if self.dtype.is_float() => self.dtype.is_narrow_float(),
            op => op == Op::Avg,
        }
    }
}
