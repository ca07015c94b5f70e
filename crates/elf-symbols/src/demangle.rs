//! C++ and Rust names.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// Back references let a short mangled name expand without end.
const MAX_NAME_BYTES: usize = 64 << 10;

/// The name that a profile shows: demangled, without C++ parameters or Rust's hash.
/// Any other name comes back as it is.
///
/// ```
/// assert_eq!(perfscope_symbols::demangle("_ZN5shape4areaEi"), "shape::area");
/// ```
pub fn demangle(name: &str) -> Cow<'_, str> {
    demangle_with(name, &DemangleOptions::new().no_params().no_return_type())
}

/// Like [`demangle`], but with C++ parameters, which tell overloads apart.
///
/// ```
/// assert_eq!(perfscope_symbols::demangle_full("_ZN5shape4areaEi"), "shape::area(int)");
/// ```
pub fn demangle_full(name: &str) -> Cow<'_, str> {
    demangle_with(name, &DemangleOptions::new())
}

fn demangle_with<'a>(name: &'a str, options: &DemangleOptions) -> Cow<'a, str> {
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.into();
    }
    // `@plt` and symbol versions are no part of the mangling.
    let (mangled, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
    let mut text = Capped(String::with_capacity(name.len()));
    let written = match rustc_demangle::try_demangle(mangled) {
        Ok(rust) if is_rust(mangled) => write!(text, "{rust:#}"),
        _ => Symbol::new_with_options(
            mangled.as_bytes(),
            &ParseOptions::default().recursion_limit(160),
        )
        .map_or(Err(fmt::Error), |symbol| {
            symbol.structured_demangle(&mut text, &options.recursion_limit(256))
        }),
    };
    if written.is_ok() { (text.0 + suffix).into() } else { name.into() }
}

/// Rust's older mangling is valid C++ too. Its last component, a hash, gives it away.
fn is_rust(mangled: &str) -> bool {
    let hash_follows = |(at, _): (usize, &str)| {
        let hash = mangled.as_bytes().get(at + 3..at + 20);
        hash.is_some_and(|hash| hash[..16].iter().all(u8::is_ascii_hexdigit) && hash[16] == b'E')
    };
    mangled.starts_with("_R") || mangled.match_indices("17h").any(hash_follows)
}

struct Capped(String);

impl Write for Capped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_shown_as_people_write_them() {
        for (mangled, shown) in [
            ("main", "main"),
            ("_Z", "_Z"),
            ("_Znwm@plt", "operator new@plt"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_ZN12_GLOBAL__N_14workEv", "(anonymous namespace)::work"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_ZN4core3fmt5write17h0123456789abcdefE.llvm.123", "core::fmt::write"),
            ("_RNvCs1234_7mycrate4work", "mycrate::work"),
        ] {
            assert_eq!(demangle(mangled), shown);
        }
    }
}
