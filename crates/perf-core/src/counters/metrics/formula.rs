//! The arithmetic of the built-in metrics: numbers, events' names, `+ - * /`, parentheses and `max(a, b)`.
//!
//! A name may hold `-`, so operators have spaces around them.

use std::iter::Peekable;

fn tokens(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(' ').flat_map(|word| word.split_inclusive(['(', ')', ',']));
    let parted = pieces.flat_map(|piece| {
        let (word, mark) = piece.split_at(piece.trim_end_matches(['(', ')', ',']).len());
        [word, mark]
    });
    parted.filter(|token| !token.is_empty())
}

/// The events that it names, each once.
pub(super) fn events(text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for token in tokens(text) {
        if token.starts_with(char::is_alphabetic) && token != "max" && !names.contains(&token) {
            names.push(token);
        }
    }
    names
}

/// `None` if an event has no count, or a divisor is 0.
pub(super) fn evaluate(text: &str, count: &dyn Fn(&str) -> Option<f64>) -> Option<f64> {
    Evaluation { tokens: tokens(text).peekable(), count }.sum()
}

struct Evaluation<'a, I: Iterator> {
    tokens: Peekable<I>,
    count: &'a dyn Fn(&str) -> Option<f64>,
}

impl<'a, I: Iterator<Item = &'a str>> Evaluation<'_, I> {
    fn sum(&mut self) -> Option<f64> {
        let mut sum = self.product()?;
        while let Some(sign) = self.tokens.next_if(|token| ["+", "-"].contains(token)) {
            sum += if sign == "+" { self.product()? } else { -self.product()? };
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<f64> {
        let mut product = self.operand()?;
        while let Some(sign) = self.tokens.next_if(|token| ["*", "/"].contains(token)) {
            let operand = self.operand()?;
            product = if sign == "*" { product * operand } else { product / operand };
            product.is_finite().then_some(())?;
        }
        Some(product)
    }

    fn sum_before(&mut self, mark: &str) -> Option<f64> {
        let sum = self.sum()?;
        (self.tokens.next()? == mark).then_some(sum)
    }

    fn operand(&mut self) -> Option<f64> {
        match self.tokens.next()? {
            "(" => self.sum_before(")"),
            "max" => {
                self.tokens.next_if_eq(&"(")?;
                Some(self.sum_before(",")?.max(self.sum_before(")")?))
            }
            name if name.starts_with(char::is_alphabetic) => (self.count)(name),
            number => number.parse().ok(),
        }
    }
}
