//! Declares a part of a C library that is loaded at run time, and lets a test hold that against the library's header.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(pub const $name: $type = $value;)+
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),+];
    };
}

/// Pointers are held as `usize`, so that zeros are every struct's default.
macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(#[repr(C)] #[derive(Default)] pub struct $name { $(pub $field: $type),+ })+
        /// Each field's struct, name, offset and size.
        #[cfg(test)]
        const FIELDS: &[(&str, &str, usize, usize)] =
            &[$($(($c_name, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),+),+];
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Functions { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?),+ }

        impl Functions {
            /// Each function's name, and the sizes of its arguments.
            #[cfg(test)]
            const SIGNATURES: &[(&str, &[usize])] = &[$((stringify!($name), &[$(size_of::<$argument>()),*])),+];

            /// # Safety
            /// The library must be the one that these functions are of, and never be unloaded.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise.
                Ok(unsafe { Self { $($name: *library.get(concat!(stringify!($name), "\0").as_bytes())?),+ } })
            }
        }
    };
}

pub(crate) use {constants, functions, structs};

/// Statements about a header, in C++.
#[cfg(test)]
pub struct Claims(Vec<String>);

#[cfg(test)]
impl Claims {
    const PREAMBLE: &str = "#include <stddef.h>
        template <size_t... sizes> struct Sizes {};
        template <class Result, class... Arguments> Sizes<sizeof(Arguments)...> sizes_of(Result (*)(Arguments...));";

    /// Takes the lists that the macros have made.
    pub fn new(
        constants: &[(&str, i64)],
        fields: &[(&str, &str, usize, usize)],
        signatures: &[(&str, &[usize])],
    ) -> Self {
        let mut claims = Vec::from_iter(constants.iter().map(|(name, value)| format!("{name} == {value}")));
        for (name, field, offset, size) in fields {
            claims.push(format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}"));
        }
        for (name, sizes) in signatures {
            let sizes = Vec::from_iter(sizes.iter().map(usize::to_string)).join(", ");
            claims.push(format!("__is_same(decltype(sizes_of({name})), Sizes<{sizes}>)"));
        }
        Self(claims)
    }

    pub fn and(mut self, claim: String) -> Self {
        self.0.push(claim);
        self
    }

    /// Fails unless all hold after those lines of source, and a false one does not. `CPATH` chooses the headers.
    pub fn assert_after(self, includes: &str) {
        self.compile(includes).unwrap_or_else(|errors| panic!("{errors}"));
        assert!(self.and("sizeof(char) == 2".into()).compile(includes).is_err());
    }

    fn compile(&self, includes: &str) -> Result<(), String> {
        use std::io::Write;
        use std::process::{Command, Stdio};
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-fsyntax-only", "-x", "c++", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        let claims: String = self.0.iter().map(|claim| format!("static_assert({claim}, \"{claim}\");\n")).collect();
        write!(compiler.stdin.take().unwrap(), "{}\n{includes}\n{claims}", Self::PREAMBLE).unwrap();
        let output = compiler.wait_with_output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
    }
}
