//! The keywords that the fast path understands.

use crate::names::{self, Symbols};
use crate::plan::Plan;
use ignis_core::communicator::Method;
use ignis_plan::{DType, Op};
use magnus::rb_sys::{AsRawValue, FromRawValue};
use magnus::value::ReprValue;
use magnus::{Fixnum, RHash, Ruby, Value};
use rb_sys::VALUE;
use std::ffi::c_int;

#[derive(Clone, Copy, PartialEq)]
pub enum Keyword {
    Op,
    DType,
    Algorithm,
    Stream,
    Async,
    Into,
    Root,
    To,
    From,
}

static KEYWORDS: Symbols<Keyword> = Symbols::new(|| {
    vec![
        ("op", Keyword::Op),
        ("dtype", Keyword::DType),
        ("algorithm", Keyword::Algorithm),
        ("stream", Keyword::Stream),
        ("async", Keyword::Async),
        ("into", Keyword::Into),
        ("root", Keyword::Root),
        ("to", Keyword::To),
        ("from", Keyword::From),
    ]
});

/// The call's arguments keep the Ruby values alive.
pub struct Keywords {
    pub op: Op,
    pub dtype: Option<DType>,
    pub algorithm: Option<Method>,
    pub stream: Option<Value>,
    pub into: Option<Value>,
    pub root: usize,
    pub to: Option<usize>,
    pub from: Option<usize>,
}

impl Keywords {
    pub fn new() -> Self {
        Self { op: Op::Sum, dtype: None, algorithm: None, stream: None, into: None, root: 0, to: None, from: None }
    }

    /// `None` unless every keyword is allowed, and its value understood.
    pub fn read(hash: RHash, allowed: &[Keyword]) -> Option<Self> {
        struct Reader<'a> {
            keywords: Keywords,
            allowed: &'a [Keyword],
            are_understood: bool,
        }

        unsafe extern "C" fn each(key: VALUE, value: VALUE, reader: VALUE) -> c_int {
            // SAFETY: Ruby passes a live pair, with the GVL, and `reader` is the pointer from below.
            let (reader, ruby, key, value) = unsafe {
                (&mut *(reader as *mut Reader), &Ruby::get_unchecked(), Value::from_raw(key), Value::from_raw(value))
            };
            let keyword = KEYWORDS.find(ruby, key).filter(|keyword| reader.allowed.contains(keyword));
            reader.are_understood &= keyword.and_then(|keyword| reader.keywords.take(ruby, keyword, value)).is_some();
            0
        }

        let mut reader = Reader { keywords: Self::new(), allowed, are_understood: true };
        // SAFETY: `each` has the type that Ruby calls, raises nothing and leaves the Hash alone.
        unsafe { rb_sys::rb_hash_foreach(hash.as_raw(), Some(each), (&raw mut reader) as VALUE) };
        reader.are_understood.then_some(reader.keywords)
    }

    #[inline(always)]
    pub fn take(&mut self, ruby: &Ruby, keyword: Keyword, value: Value) -> Option<()> {
        let rank = || usize::try_from(Fixnum::from_value(value)?.to_i64()).ok();
        match keyword {
            Keyword::DType | Keyword::Stream | Keyword::Into if value.is_nil() => {}
            Keyword::Op => self.op = names::OPS.find(ruby, value)?,
            Keyword::DType => self.dtype = Some(names::DTYPES.find(ruby, value)?),
            Keyword::Algorithm => {
                let built_in = names::ALGORITHMS.find(ruby, value).map(names::Named::method);
                self.algorithm = built_in.or_else(|| Some(Some(Method::Custom(Plan::inside(ruby, value)?))))?;
            }
            Keyword::Stream => self.stream = Some(value),
            Keyword::Async => return (!value.to_bool()).then_some(()),
            Keyword::Into => self.into = Some(value),
            Keyword::Root => self.root = rank()?,
            Keyword::To => self.to = Some(rank()?),
            Keyword::From => self.from = Some(rank()?),
        }
        Some(())
    }
}
