//! The functions through which allocators hand out blocks and take them back, by name.

use super::shape::{
    COPY, COUNT_AND_SIZE, FREES_ON_FAILURE, IN_PLACE, RESIZE, RESIZE_ARRAY, SIZE, STORED, THROWS,
};

/// What a function does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Role {
    /// It has this shape, whose numbers are the arguments at these positions.
    Allocates(u64, [Option<usize>; 3]),
    /// It frees its first argument.
    Frees,
    /// It frees blocks that it does not name.
    Discards,
}

/// Where jemalloc is built with a prefix, as for Redis and Rust, and the names that the others have of their own.
const PREFIXES: [&str; 5] = ["_rjem_je_", "_rjem_", "je_", "tc_", "mi_"];

/// Which names of a file are an allocator's. Other code may well have a function `free` or `mi_new`.
#[derive(Clone, Debug, Default)]
pub(super) struct Families {
    /// The empty one stands for `malloc` itself.
    prefixes: Vec<&'static str>,
    /// Whether C++'s operators may do more than call `malloc`.
    has_operators: bool,
}

impl Families {
    /// Whether a file with this function may be an allocator.
    pub(super) fn is_sign(name: &[u8]) -> bool {
        prefix_of(name).is_some()
    }

    pub(super) fn among<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let (mut prefixes, mut is_c_library, mut is_jemalloc) = (Vec::new(), false, false);
        for name in names {
            prefixes.extend(prefix_of(name.as_bytes()).filter(|prefix| !prefixes.contains(prefix)));
            is_c_library |= name == "__libc_start_main";
            is_jemalloc |= name.starts_with("je_") || name == "mallocx";
        }
        Self { has_operators: !is_c_library || is_jemalloc || prefixes.len() > 1, prefixes }
    }

    pub(super) fn role(&self, name: &str) -> Option<Role> {
        let of_family = |prefix: &&str| match (*prefix, name.strip_prefix(prefix)?) {
            ("", name) => {
                let public =
                    name.strip_prefix("__libc_").or(name.strip_prefix("__")).unwrap_or(name);
                let operator = || operator(name).filter(|_| self.has_operators);
                standard(public).or_else(|| jemalloc(name)).or_else(operator)
            }
            ("tc_", name) => standard(name).or_else(|| tcmalloc(name)),
            ("mi_", name) => mimalloc(name),
            (_, name) => standard(name).or_else(|| jemalloc(name)),
        };
        self.prefixes.iter().find_map(of_family)
    }
}

/// The prefix of a function that no allocator is without, even once a linker has dropped what is unused.
fn prefix_of(name: &[u8]) -> Option<&'static str> {
    let signs: [&[u8]; 4] = [b"malloc", b"mallocx", b"malloc_aligned", b"new"];
    let is_sign = |prefix: &&str| {
        name.strip_prefix(prefix.as_bytes())
            .is_some_and(|rest| signs[..if *prefix == "tc_" { 4 } else { 3 }].contains(&rest))
    };
    let own = || PREFIXES.into_iter().find(is_sign);
    if name == b"malloc" { Some("") } else { own() }
}

fn allocates(shape: u64, arguments: &[usize]) -> Role {
    Role::Allocates(shape, [0, 1, 2].map(|position| arguments.get(position).copied()))
}

fn standard(name: &str) -> Option<Role> {
    Some(match name {
        "malloc" | "valloc" | "pvalloc" => allocates(SIZE, &[0]),
        "memalign" | "aligned_alloc" => allocates(SIZE, &[1]),
        "calloc" => allocates(COUNT_AND_SIZE, &[0, 1]),
        "realloc" => allocates(RESIZE, &[0, 1]),
        "reallocf" => allocates(RESIZE | FREES_ON_FAILURE, &[0, 1]),
        "reallocarray" => allocates(RESIZE_ARRAY, &[0, 1, 2]),
        "posix_memalign" => allocates(STORED, &[0, 1, 2]),
        "free" | "cfree" | "free_sized" | "free_aligned_sized" => Role::Frees,
        _ => return None,
    })
}

/// `new` and `delete`, for one object or an array, but not for a place that the caller has.
fn operator(name: &str) -> Option<Role> {
    fn skip<'a>(text: &'a str, parts: &[&str]) -> &'a str {
        parts.iter().fold(text, |rest, part| rest.strip_prefix(part).unwrap_or(rest))
    }
    let options = ["St11align_val_t", "RKSt9nothrow_t", "12__hot_cold_t"];
    let (role, rest) = match name.split_at_checked(4)? {
        ("_Znw" | "_Zna", rest) => (allocates(SIZE | THROWS, &[0]), rest.strip_prefix(['m', 'j'])?),
        ("_Zdl" | "_Zda", rest) => (Role::Frees, skip(rest.strip_prefix("Pv")?, &["m", "j"])),
        _ => return None,
    };
    skip(rest, &options).is_empty().then_some(role)
}

fn jemalloc(name: &str) -> Option<Role> {
    Some(match name {
        "mallocx" => allocates(SIZE, &[0]),
        "rallocx" => allocates(RESIZE, &[0, 1]),
        "xallocx" => allocates(IN_PLACE, &[0, 1]),
        "dallocx" | "sdallocx" => Role::Frees,
        _ => return None,
    })
}

fn tcmalloc(name: &str) -> Option<Role> {
    match name.split('_').next()? {
        "new" | "newarray" => Some(allocates(SIZE | THROWS, &[0])),
        "delete" | "deletearray" => Some(Role::Frees),
        _ => (name == "malloc_skip_new_handler").then(|| allocates(SIZE, &[0])),
    }
}

fn mimalloc(name: &str) -> Option<Role> {
    if let Some(name) = name.strip_prefix("heap_") {
        // The heap comes first. `mi_heap_new` makes one, and `mi_heap_free` is the library's own.
        return match name {
            "destroy" => Some(Role::Discards),
            _ if name.starts_with("new") => None,
            _ => match mimalloc(name.strip_prefix("alloc_").unwrap_or(name))? {
                Role::Allocates(shape, arguments) => {
                    Some(Role::Allocates(shape, arguments.map(|position| Some(position? + 1))))
                }
                _ => None,
            },
        };
    }
    // The alignment and its offset come last.
    let endings = ["_nothrow", "_at", "_aligned", "_small"];
    let plain = endings.iter().fold(name, |rest, ending| rest.strip_suffix(ending).unwrap_or(rest));
    Some(match plain {
        "zalloc" => allocates(SIZE, &[0]),
        "new" => allocates(SIZE | THROWS, &[0]),
        "mallocn" => allocates(COUNT_AND_SIZE, &[0, 1]),
        "new_n" => allocates(COUNT_AND_SIZE | THROWS, &[0, 1]),
        "rezalloc" | "expand" | "_expand" => allocates(RESIZE, &[0, 1]),
        "reallocn" | "recalloc" | "aligned_recalloc" | "aligned_offset_recalloc" => {
            allocates(RESIZE_ARRAY, &[0, 1, 2])
        }
        "new_realloc" => allocates(RESIZE | THROWS, &[0, 1]),
        "new_reallocn" => allocates(RESIZE_ARRAY | THROWS, &[0, 1, 2]),
        "strdup" => allocates(COPY, &[0]),
        "strndup" => allocates(COPY, &[0, 1]),
        "free_size" => Role::Frees,
        _ => return standard(plain),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_counts_only_in_a_file_of_its_family() {
        let of = |names: &[&str], name| Families::among(names.iter().copied()).role(name);
        assert_eq!(of(&["mi_open", "mi_new", "free"], "mi_new"), None);
        assert_eq!(of(&["_rjem_mallocx"], "_rjem_sdallocx"), Some(Role::Frees));
        assert_eq!(of(&["_rjem_mallocx"], "free"), None);
        assert_eq!(
            of(&["mi_malloc"], "mi_heap_calloc_aligned_at"),
            Some(allocates(COUNT_AND_SIZE, &[1, 2]))
        );
        assert_eq!(of(&["mi_malloc"], "mi_heap_new"), None);
        assert_eq!(of(&["malloc"], "_ZdaPvmSt11align_val_t"), Some(Role::Frees));
        assert_eq!(of(&["malloc", "__libc_start_main"], "_Znwm"), None);
        for placement in ["_ZnwmPv", "_ZdlPvS_"] {
            assert_eq!(of(&["malloc"], placement), None);
        }
    }
}
