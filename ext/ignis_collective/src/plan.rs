//! `Native::Plan`: the proved plan behind `Plan`.

use crate::errors::Result;
use crate::{gvl, names, wrapper};
use ignis_core::communicator::Method;
use ignis_core::topology::Tuning;
use ignis_error::bail;
use ignis_plan::custom::{Custom, Event, Lines, MOST_BYTES, MOST_RANKS};
use ignis_plan::{Algorithm, Collective, MAX_RANKS};
use magnus::rb_sys::{AsRawId, AsRawValue, FromRawValue};
use magnus::value::LazyId;
use magnus::{DataTypeFunctions, Module, Object, RModule, RObject, RString, Ruby, TypedData, Value, function, method};
use std::sync::Arc;

#[derive(TypedData)]
#[magnus(class = "Ignis::Collective::Native::Plan", free_immediately)]
pub struct Plan(Arc<Custom>);

impl DataTypeFunctions for Plan {}

/// The name, the digest, the header's JSON, the number of steps, and whether all ranks fold in the same order.
type Facts = (Option<String>, String, String, usize, bool);

impl Plan {
    /// The plan of an `Ignis::Collective::Plan`.
    pub fn inside(ruby: &Ruby, value: Value) -> Option<Arc<Custom>> {
        static PROVED: LazyId = LazyId::new("@proved");
        let (object, id) = (RObject::from_value(value)?, LazyId::get_inner_with(&PROVED, ruby));
        // SAFETY: reading an instance variable cannot raise.
        let proved = unsafe { Value::from_raw(rb_sys::rb_ivar_get(object.as_raw(), id.as_raw())) };
        wrapper::contents::<Self>(&proved).map(|plan| plan.0.clone())
    }

    fn read(ruby: &Ruby, text: RString, origin: String, lines: Option<Lines>) -> Result<Self> {
        // SAFETY: the bytes are copied at once.
        let text = unsafe { text.as_slice() }[..text.len().min(MOST_BYTES + 1)].to_vec();
        gvl::once(ruby, || Custom::read(&text, &origin, lines)).map(|plan| Self(plan.into()))
    }

    fn builtin(ruby: &Ruby, collective: String, algorithm: Value, ranks: usize, root: usize) -> Result<Self> {
        let Some(names::Named::BuiltIn(algorithm)) = names::ALGORITHMS.find(ruby, algorithm) else {
            let names = Vec::from_iter(Algorithm::ALL.iter().map(|algorithm| format!(":{algorithm}")));
            bail!(Plan, "The built-in plans are {}", names.join(", "))
        };
        let collective = Collective::named(&collective, root)?;
        gvl::once(ruby, || Custom::builtin(collective, algorithm, ranks)).map(|plan| Self(plan.into()))
    }

    fn check_header(text: String) -> Result<()> {
        Ok(Custom::check_header(&text)?)
    }

    fn facts(&self) -> Facts {
        let Self(plan) = self;
        (
            plan.name().map(String::from),
            plan.digest.clone(),
            plan.header().to_json(),
            plan.steps(),
            plan.folds_in_same_order(),
        )
    }

    fn to_json(ruby: &Ruby, this: &Self) -> Result<String> {
        gvl::once(ruby, || Ok(this.0.to_json()))
    }

    fn timeline(ruby: &Ruby, this: &Self) -> Result<String> {
        gvl::once(ruby, || this.0.timeline().map(|events| Event::to_json(&events)))
    }
}

/// Refuses a plan for a call that has none.
pub fn refuse(method: Option<Method>, call: &str) -> Result<()> {
    if let Some(Method::Custom(plan)) = method { Ok(plan.check_fits(call, 0)?) } else { Ok(()) }
}

fn tree_parents(ruby: &Ruby, algorithm: Value, ranks: usize, root: usize) -> Result<Vec<Vec<usize>>> {
    match names::ALGORITHMS.expect(ruby, algorithm, "algorithm")?.built_in() {
        Some(algorithm) if root < ranks && ranks <= MAX_RANKS => Ok(algorithm.parents(ranks, root)),
        _ => bail!(Argument, "Invalid GPU index: {root}. Valid: 0-{}", ranks.saturating_sub(1)),
    }
}

/// What is wrong with a tuning file, if anything.
fn tuning_fault(ruby: &Ruby, path: String) -> Result<Option<String>> {
    gvl::once(ruby, || Ok(Tuning::load(&path).err().map(|error| error.to_string())))
}

pub fn init(ruby: &Ruby, native: RModule) -> std::result::Result<(), magnus::Error> {
    let class = wrapper::define::<Plan>(ruby, native, "Plan")?;
    class.const_set("MOST_BYTES", MOST_BYTES)?;
    class.const_set("MOST_RANKS", MOST_RANKS)?;
    class.define_singleton_method("read", function!(Plan::read, 3))?;
    class.define_singleton_method("builtin", function!(Plan::builtin, 4))?;
    class.define_singleton_method("check_header", function!(Plan::check_header, 1))?;
    class.define_method("facts", method!(Plan::facts, 0))?;
    class.define_method("to_json", method!(Plan::to_json, 0))?;
    class.define_method("timeline", method!(Plan::timeline, 0))?;
    native.define_singleton_method("tree_parents", function!(tree_parents, 3))?;
    native.define_singleton_method("tuning_fault", function!(tuning_fault, 1))?;
    Ok(())
}
