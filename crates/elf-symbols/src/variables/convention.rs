//! Which word of the integer arguments each parameter is passed in.

use super::scope::{Role, Scope};
use super::value::{Base, Part, Shape, Storage};

/// The fewest integer and floating-point argument registers of the 64-bit conventions.
const INTEGER_REGISTERS: usize = 6;
const FLOAT_REGISTERS: usize = 8;

/// Numbers the parameters, up to the first whose place takes more than its size to tell.
///
/// The kernel has no floating point, so there a small structure goes as plain words.
pub(super) fn number_arguments(scope: &mut Scope<'_>, word_bytes: u64, is_kernel: bool) {
    let types = &*scope.types;
    let is_wide = word_bytes == 8;
    let plain_words = |bytes: Option<u64>| {
        let bytes = bytes.filter(|&bytes| is_kernel && is_wide && bytes <= 16)?;
        Some(bytes.div_ceil(8) as usize)
    };
    // A structure may be returned through a hidden first argument.
    if let Some(Shape::Record { bytes, .. }) = scope.returns.map(|id| types.shape(id))
        && plain_words(bytes).is_none()
    {
        return;
    }
    let (mut next, mut floats) = (0, 0);
    for parameter in scope.variables.iter_mut().filter(|v| v.role == Role::Parameter) {
        let words = match parameter.type_id.map_or(Shape::Unknown, |id| types.shape(id)) {
            Shape::Integer { bytes, .. } | Shape::Pointer { bytes, .. } if bytes <= word_bytes => 1,
            Shape::Float { bytes: ..=8 } if is_wide && floats < FLOAT_REGISTERS => {
                floats += 1;
                continue;
            }
            Shape::Record { bytes, .. } => match plain_words(bytes) {
                Some(0) => continue,
                Some(words) if next + words <= INTEGER_REGISTERS => words,
                _ => return,
            },
            _ => return,
        };
        parameter.argument = Some(next);
        next += words;
    }
}

/// The place of a parameter of `bytes` whose first word is the argument `first`.
pub(super) fn passed_in(first: usize, bytes: u64, word_bytes: u64) -> Vec<Part> {
    let word = |index: u64| Part {
        offset: index * word_bytes,
        bytes: Some(word_bytes),
        ..Part::value(Storage::of(Base::Argument(first + index as usize)))
    };
    (0..bytes.div_ceil(word_bytes).min(2)).map(word).collect()
}
