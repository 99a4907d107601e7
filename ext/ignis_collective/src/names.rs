//! Symbols and numbers from Ruby, as the engine's values.

use crate::errors::{Result, describe};
use crate::plan::Plan;
use ignis_core::communicator::Method;
use ignis_core::memory::Device;
use ignis_core::topology::MULTICAST;
use ignis_error::bail;
use ignis_plan::{Algorithm, DType, MAX_RANKS, Op};
use ignis_sys::gpu::Driver;
use magnus::rb_sys::AsRawValue;
use magnus::value::ReprValue;
use magnus::{Fixnum, IntoValue, Module, RModule, Ruby, Symbol, Value};
use std::sync::OnceLock;

/// Finds a Symbol by identity, so that a call compares no strings.
pub struct Symbols<T: 'static> {
    entries: fn() -> Vec<(&'static str, T)>,
    table: OnceLock<Vec<(rb_sys::VALUE, T)>>,
}

impl<T: Copy> Symbols<T> {
    pub const fn new(entries: fn() -> Vec<(&'static str, T)>) -> Self {
        Self { entries, table: OnceLock::new() }
    }

    pub fn find(&self, ruby: &Ruby, value: Value) -> Option<T> {
        let intern = |(name, entry): (&str, T)| {
            // A Symbol that was first made at run time is an object, and could move.
            let symbol = ruby.to_symbol(name);
            ruby.gc_register_mark_object(symbol);
            (symbol.as_raw(), entry)
        };
        if self.table.get().is_none() {
            _ = self.table.set((self.entries)().into_iter().map(intern).collect());
        }
        self.table.get()?.iter().find(|(symbol, _)| *symbol == value.as_raw()).map(|&(_, entry)| entry)
    }

    pub fn expect(&self, ruby: &Ruby, value: Value, what: &str) -> Result<T> {
        if let Some(entry) = self.find(ruby, value) {
            return Ok(entry);
        }
        let given = Symbol::from_value(value)
            .and_then(|symbol| symbol.name().ok())
            .map_or_else(|| describe(value), |name| name.into_owned());
        let valid: Vec<String> = (self.entries)().iter().map(|(name, _)| format!(":{name}")).collect();
        bail!(Argument, "Invalid {what}: {given}. Valid: [{}]", valid.join(", "))
    }
}

/// An algorithm that has a Symbol.
#[derive(Clone, Copy)]
pub enum Named {
    Auto,
    BuiltIn(Algorithm),
    Multicast,
}

impl Named {
    /// `None` for `:auto`.
    pub fn method(self) -> Option<Method> {
        match self {
            Self::Auto => None,
            Self::BuiltIn(algorithm) => Some(Method::BuiltIn(algorithm)),
            Self::Multicast => Some(Method::Multicast),
        }
    }

    pub fn built_in(self) -> Option<Algorithm> {
        if let Self::BuiltIn(algorithm) = self { Some(algorithm) } else { None }
    }
}

pub static DTYPES: Symbols<DType> = Symbols::new(|| DType::ALL.iter().map(|&dtype| (dtype.name(), dtype)).collect());
pub static OPS: Symbols<Op> = Symbols::new(|| Op::ALL.iter().map(|&op| (op.name(), op)).collect());
pub static ALGORITHMS: Symbols<Named> = Symbols::new(|| {
    let plans = Algorithm::ALL.iter().map(|&algorithm| (algorithm.name(), Named::BuiltIn(algorithm)));
    [("auto", Named::Auto)].into_iter().chain(plans).chain([(MULTICAST, Named::Multicast)]).collect()
});
static HOST: Symbols<Device> = Symbols::new(|| vec![("cpu", Device::Host)]);

pub fn dtype(ruby: &Ruby, value: Value) -> Result<DType> {
    DTYPES.expect(ruby, value, "dtype")
}

pub fn optional_dtype(ruby: &Ruby, value: Value) -> Result<Option<DType>> {
    (!value.is_nil()).then(|| dtype(ruby, value)).transpose()
}

pub fn op(ruby: &Ruby, value: Value) -> Result<Op> {
    OPS.expect(ruby, value, "reduction op")
}

/// `None` for `:auto`.
pub fn algorithm(ruby: &Ruby, value: Value) -> Result<Option<Method>> {
    match Plan::inside(ruby, value) {
        Some(plan) => Ok(Some(Method::Custom(plan))),
        None => Ok(ALGORITHMS.expect(ruby, value, "algorithm")?.method()),
    }
}

pub fn device(ruby: &Ruby, mut value: Value) -> Result<Device> {
    if HOST.find(ruby, value).is_none() && Fixnum::from_value(value).is_none() {
        value = crate::errors::namespace(ruby).const_get::<_, RModule>("DeviceNames")?.funcall("resolve", (value,))?;
    }
    match (HOST.find(ruby, value), Fixnum::from_value(value)) {
        (Some(host), _) => Ok(host),
        (_, Some(id)) => Ok(Driver::check_ids(&[id.to_i64()]).map(|()| Device::Gpu(id.to_i64() as usize))?),
        _ => bail!(Argument, "Invalid device: {}. Give a GPU id, :cpu, or a name such as \"cuda:0\".", describe(value)),
    }
}

pub fn device_value(ruby: &Ruby, device: Device) -> Value {
    match device {
        Device::Host => ruby.to_symbol("cpu").as_value(),
        Device::Gpu(id) => id.into_value_with(ruby),
    }
}

/// A size, count or offset.
pub fn natural(value: Value, what: &str) -> Result<usize> {
    match Fixnum::from_value(value).map(Fixnum::to_i64) {
        Some(number) if number >= 0 => Ok(number as usize),
        _ => bail!(Argument, "{what} must be an Integer from 0 to 2**62 - 1, got {}", describe(value)),
    }
}

pub fn optional_natural(value: Value, what: &str) -> Result<Option<usize>> {
    (!value.is_nil()).then(|| natural(value, what)).transpose()
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let sizes = ruby.hash_new();
    DType::ALL.iter().try_for_each(|dtype| sizes.aset(ruby.to_symbol(dtype.name()), dtype.bytes()))?;
    sizes.freeze();
    native.const_set("ELEMENT_SIZES", sizes)?;
    native.const_set(
        "ALGORITHMS",
        ruby.ary_from_iter((ALGORITHMS.entries)().iter().map(|(name, _)| ruby.to_symbol(name))),
    )?;
    native.const_set("MAX_RANKS", MAX_RANKS)
}
