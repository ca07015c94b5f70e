//! Cuts SQL into tokens, as far as finding statements, names and simple terms needs.

/// One token. Whatever no caller looks into is `Other`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Token<'a> {
    /// A keyword or a bare name.
    Word(&'a str),
    /// What stands between double quotes, backticks or brackets: a name, or failing that a string.
    Quoted(&'a str),
    /// What stands between single quotes, with doubled quotes left as they are.
    String(&'a str),
    /// Anything that starts with a digit.
    Number(&'a str),
    /// An operator or punctuation.
    Mark(&'a str),
    Other,
}

impl<'a> Token<'a> {
    pub(super) fn is_word(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    pub(super) fn name(&self) -> Option<&'a str> {
        match *self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            _ => None,
        }
    }

    /// Whether SQLite could take this for `name`. It accepts a string where only a name can stand.
    pub(super) fn may_name(&self, name: &str) -> bool {
        matches!(self, Self::Word(text) | Self::Quoted(text) | Self::String(text) if text.eq_ignore_ascii_case(name))
    }
}

/// One statement of a query.
#[derive(Clone, Debug)]
pub(super) struct Statement<'a> {
    pub(super) text: &'a str,
    pub(super) tokens: Vec<Token<'a>>,
}

/// The statements of `sql`, without the semicolons, spaces and comments around them.
pub(super) fn statements(sql: &str) -> Vec<Statement<'_>> {
    let mut statements = Vec::new();
    let (mut tokens, mut start, mut end, mut at) = (Vec::new(), 0, 0, 0);
    loop {
        at += gap(&sql[at..]);
        let next = next_token(&sql[at..]);
        match next {
            None | Some((Token::Mark(";"), _)) if tokens.is_empty() => {}
            None | Some((Token::Mark(";"), _)) => statements
                .push(Statement { text: &sql[start..end], tokens: std::mem::take(&mut tokens) }),
            Some((token, length)) => {
                start = if tokens.is_empty() { at } else { start };
                end = at + length;
                tokens.push(token);
            }
        }
        let Some((_, length)) = next else { return statements };
        at += length;
    }
}

/// The length of the spaces and comments that `text` starts with.
fn gap(text: &str) -> usize {
    let mut rest = text;
    loop {
        rest = rest.trim_ascii_start();
        let (inside, close) = match (rest.strip_prefix("--"), rest.strip_prefix("/*")) {
            (Some(inside), _) => (inside, "\n"),
            (_, Some(inside)) => (inside, "*/"),
            _ => return text.len() - rest.len(),
        };
        rest = inside.split_once(close).map_or("", |(_, after)| after);
    }
}

fn next_token(text: &str) -> Option<(Token<'_>, usize)> {
    let bytes = text.as_bytes();
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$".contains(&byte) || byte > 127;
    let run = |wanted: &dyn Fn(u8) -> bool| bytes.iter().take_while(|&&byte| wanted(byte)).count();
    Some(match *bytes.first()? {
        open @ (b'\'' | b'"' | b'`' | b'[') => match closing_quote(bytes) {
            Some(close) if open == b'\'' => (Token::String(&text[1..close]), close + 1),
            Some(close) => (Token::Quoted(&text[1..close]), close + 1),
            None => (Token::Other, text.len()),
        },
        b'0'..=b'9' => {
            let length = run(&|byte| in_word(byte) || byte == b'.');
            (Token::Number(&text[..length]), length)
        }
        first if in_word(first) => {
            let length = run(&in_word);
            (Token::Word(&text[..length]), length)
        }
        _ => {
            let pairs = ["==", "!=", "<>", "<=", ">=", "<<", ">>", "||", "->"];
            let length = 1 + usize::from(pairs.iter().any(|pair| text.starts_with(pair)));
            (Token::Mark(&text[..length]), length)
        }
    })
}

fn closing_quote(bytes: &[u8]) -> Option<usize> {
    let close = if bytes[0] == b'[' { b']' } else { bytes[0] };
    let mut at = 1;
    loop {
        at += memchr::memchr(close, &bytes[at..])?;
        if close == b']' || bytes.get(at + 1) != Some(&close) {
            return Some(at);
        }
        at += 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn semicolons_in_strings_and_comments_do_not_split() {
        let found = statements("; SELECT 'a;''b' /* ; */, [x;] -- ;\n FROM t ;;\nSELECT é -- end");
        let texts: Vec<_> = found.iter().map(|statement| statement.text).collect();
        assert_eq!(texts, ["SELECT 'a;''b' /* ; */, [x;] -- ;\n FROM t", "SELECT é"]);
        assert_eq!(found[0].tokens[1], Token::String("a;''b"));
    }
}
