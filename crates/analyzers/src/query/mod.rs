//! Analyzers that answer the user's own question: sums by key, distributions, SQL and Python.

mod expr;
mod num_dist;
mod python;
#[cfg(feature = "sql")]
mod sql;
mod top;

pub use expr::Expr;
pub use num_dist::NumDist;
pub use python::Python;
#[cfg(feature = "sql")]
pub use sql::Sql;
pub use top::Top;

use perfscope_core::{Error, Result, Slot};
use perfscope_tracefs::Expression;

use crate::engine::compile;
use crate::{Needs, TypedEvent};

/// Asks for the events as they were typed.
fn needs_of(events: &[TypedEvent]) -> Needs {
    let mut needs = Needs::default();
    for event in events {
        needs.push_typed(event);
    }
    needs
}

/// The alias, or else the event's name without its system.
fn short_name<'a>(event: &'a TypedEvent, name: &'a str) -> &'a str {
    event.spec().value("alias").unwrap_or(name.split_once(':').map_or(name, |(_, name)| name))
}

/// Compiles an attribute that has to give a number.
fn compile_number(attribute: &str, source: &str, slot: &Slot) -> Result<Expression> {
    let expression = compile(attribute, source, slot)?;
    if expression.is_text() {
        let event = &slot.name;
        return Err(Error::usage(format!("{attribute}={source} of {event} is text, not a number")));
    }
    Ok(expression)
}

/// An expression's value, in a type that holds the signed and the unsigned alike.
#[inline]
fn widen(expression: &Expression, value: i64) -> i128 {
    if expression.is_signed() { value.into() } else { (value as u64).into() }
}
