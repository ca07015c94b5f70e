//! C++ and Rust names.

use std::borrow::Cow;

use symbolic_common::{Language, Name, NameMangling};
use symbolic_demangle::{Demangle, DemangleOptions};

/// The name that a profile shows: demangled, without C++ parameters or Rust's hash.
/// Any other name comes back as it is.
///
/// ```
/// assert_eq!(perfscope_symbols::demangle("_ZN5shape4areaEi"), "shape::area");
/// ```
pub fn demangle(name: &str) -> Cow<'_, str> {
    demangle_with(name, DemangleOptions::name_only())
}

/// Like [`demangle`], but with C++ parameters, which tell overloads apart.
///
/// ```
/// assert_eq!(perfscope_symbols::demangle_full("_ZN5shape4areaEi"), "shape::area(int)");
/// ```
pub fn demangle_full(name: &str) -> Cow<'_, str> {
    demangle_with(name, DemangleOptions::complete())
}

fn demangle_with(name: &str, options: DemangleOptions) -> Cow<'_, str> {
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.into();
    }
    // `@plt` and symbol versions are no part of the mangling.
    let (mangled, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
    let language = if is_rust(mangled) { Language::Rust } else { Language::Cpp };
    let shown = Name::new(mangled, NameMangling::Mangled, language).demangle(options);
    shown.map_or(name.into(), |shown| (shown + suffix).into())
}

/// Rust's older mangling is valid C++ too. Its last component, a hash, gives it away.
fn is_rust(mangled: &str) -> bool {
    let hash_follows = |(at, _): (usize, &str)| {
        let hash = mangled.as_bytes().get(at + 3..at + 20);
        hash.is_some_and(|hash| hash[..16].iter().all(u8::is_ascii_hexdigit) && hash[16] == b'E')
    };
    mangled.starts_with("_R") || mangled.match_indices("17h").any(hash_follows)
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
