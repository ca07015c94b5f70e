//! Shell-style patterns, as the kernel's filters read them.

/// Whether all of `text` matches `pattern`, which may hold `*`, `?`, `[abc]`, `[a-z]`, `[!a]`, `[^a]`
/// and `\` to quote the next byte. The time taken is at worst the product of the two lengths.
///
/// ```
/// assert!(perfscope_tracefs::glob_match(b"sched_wak*", b"sched_wakeup"));
/// ```
pub fn glob_match(pattern: &[u8], text: &[u8]) -> bool {
    let (mut p, mut t) = (0, 0);
    // Only the last star ever needs another try.
    let mut retry = None;
    loop {
        if pattern.get(p) == Some(&b'*') {
            p += 1;
            if p == pattern.len() {
                return true;
            }
            retry = Some((p, t));
            continue;
        }
        let Some(&byte) = text.get(t) else { return p == pattern.len() };
        let taken = match &pattern[p..] {
            [] => None,
            [b'?', ..] => Some(1),
            [b'\\', quoted, ..] => (*quoted == byte).then_some(2),
            [b'[', rest @ ..] => match class(rest, byte) {
                Some((hit, length)) => hit.then_some(length + 1),
                None => (byte == b'[').then_some(1),
            },
            [literal, ..] => (*literal == byte).then_some(1),
        };
        match (taken, &mut retry) {
            (Some(length), _) => (p, t) = (p + length, t + 1),
            (None, Some((after_star, from))) => {
                *from += 1;
                (p, t) = (*after_star, *from);
            }
            (None, None) => return false,
        }
    }
}

/// Whether `byte` is in the class that `pattern` starts inside, and the class's length. `None` if unclosed.
fn class(pattern: &[u8], byte: u8) -> Option<(bool, usize)> {
    let negated = pattern.first().is_some_and(|&first| first == b'!' || first == b'^');
    let mut at = usize::from(negated);
    let mut hit = false;
    loop {
        let (low, high, length) = match &pattern[at..] {
            [low, b'-', high, ..] if *high != b']' => (*low, *high, 3),
            [one, ..] => (*one, *one, 1),
            [] => return None,
        };
        hit |= (low..=high).contains(&byte);
        at += length;
        if pattern.get(at) == Some(&b']') {
            return Some((hit != negated, at + 1));
        }
    }
}

pub(crate) fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

#[cfg(test)]
mod tests {
    use super::glob_match;

    #[test]
    fn each_form_matches_what_a_shell_would() {
        for (pattern, yes, no) in [
            ("", "", "a"),
            ("a*c", "abcbc", "abcb"),
            ("?b", "ab", "b"),
            ("[a-c]x", "bx", "dx"),
            ("[!a]", "b", "a"),
            ("[^a]", "b", "a"),
            ("[]a]", "]", "b"),
            ("[a", "[a", "a"),
            ("\\*", "*", "a"),
            ("*a*a*a*b", "aaaaab", "aaaaaaaaaaaaaaaaaaaaaaaa"),
        ] {
            assert!(glob_match(pattern.as_bytes(), yes.as_bytes()), "{pattern} {yes}");
            assert!(!glob_match(pattern.as_bytes(), no.as_bytes()), "{pattern} {no}");
        }
    }
}
