//! Splits the format of `system` into words before any value is known, so that a value stays inside its word.

use crate::print::conversion::Conversion;
use crate::print::template::{Piece, Step, Template};

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "csh", "fish"];
const USE_A_SHELL: &str = r#"to use a shell, pass it values as arguments: system("sh -c 'echo \"$1\" >> log' sh %s", comm)"#;

pub(super) fn split(template: Template) -> Result<Vec<Template>, String> {
    let mut words = Vec::new();
    let mut word: Option<Vec<Step>> = None;
    let mut quote = None;
    for step in template.steps {
        let mut literal = Vec::new();
        let mut bytes = step.literal.iter().copied();
        while let Some(byte) = bytes.next() {
            match (byte, quote) {
                (b' ' | b'\t' | b'\n', None) => {
                    words.extend(
                        word.take().map(|steps| finish(steps, std::mem::take(&mut literal))),
                    );
                    continue;
                }
                (b'\'' | b'"', None) => quote = Some(byte),
                (_, Some(open)) if byte == open => quote = None,
                (b'\\', None | Some(b'"')) => literal.extend(bytes.next()),
                (b'|' | b'&' | b';' | b'<' | b'>' | b'`' | b'$', None) => {
                    return Err(format!(
                        "system() runs no shell, so `{}` would do nothing; {USE_A_SHELL}",
                        char::from(byte)
                    ));
                }
                _ => literal.push(byte),
            }
            word.get_or_insert_default();
        }
        if !literal.is_empty() || !matches!(step.piece, Piece::Nothing) {
            word.get_or_insert_default().push(Step { literal, ..step });
        }
    }
    if quote.is_some() {
        return Err("a quote in the command is never closed".to_owned());
    }
    words.extend(word.map(|steps| Template { steps }));
    check(&words).map(|()| words)
}

fn finish(mut steps: Vec<Step>, literal: Vec<u8>) -> Template {
    steps.push(Step::literal(literal));
    Template { steps }
}

/// Text from an event must not choose the program, nor become a shell's script.
fn check(words: &[Template]) -> Result<(), String> {
    let holds_text = |word: &Template| {
        word.steps.iter().any(|step| {
            matches!(step.piece, Piece::Text(_)) || step.spec.conversion == Conversion::Char
        })
    };
    let spelled = |word: &Template| -> String {
        word.steps.iter().map(|step| String::from_utf8_lossy(&step.literal)).collect()
    };
    if holds_text(words.first().ok_or("the command is empty")?) {
        return Err("the program's name cannot come from the event".to_owned());
    }
    let is_shell = |word: &Template| {
        spelled(word).rsplit('/').next().is_some_and(|name| SHELLS.contains(&name))
    };
    let mut after_shell = words.iter().skip_while(|word| !is_shell(word)).skip(1).peekable();
    while let Some(word) = after_shell.next() {
        if holds_text(word) {
            return Err(format!("a shell would run text from the event as code; {USE_A_SHELL}"));
        }
        let spelling = spelled(word);
        if !spelling.starts_with(['-', '+']) {
            break;
        }
        // `-o` takes the name of an option, which is not yet the script.
        after_shell.next_if(|name| spelling.ends_with(['o', 'O']) && !holds_text(name));
    }
    Ok(())
}
