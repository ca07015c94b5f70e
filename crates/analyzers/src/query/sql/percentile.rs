//! Exact percentiles, with the names and meanings of SQLite's percentile extension.

use rusqlite::functions::{Aggregate, Context, FunctionFlags, WindowAggregate};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, Result};

pub(super) const NAMES: [&str; 4] = ["median", "percentile", "percentile_cont", "percentile_disc"];

pub(super) fn register(connection: &Connection) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    let kinds = [(1, 1.0, false), (2, 100.0, false), (2, 1.0, false), (2, 1.0, true)];
    for (name, (arguments, whole, discrete)) in NAMES.into_iter().zip(kinds) {
        let function = Percentile { name, whole, discrete };
        connection.create_window_function(name, arguments, flags, function)?;
    }
    Ok(())
}

struct Percentile {
    name: &'static str,
    /// The second argument's value for the maximum.
    whole: f64,
    discrete: bool,
}

struct Values {
    fraction: f64,
    values: Vec<f64>,
}

impl Percentile {
    fn number(&self, context: &Context<'_>, argument: usize) -> Result<Option<f64>> {
        match context.get_raw(argument) {
            ValueRef::Null => Ok(None),
            ValueRef::Integer(value) => Ok(Some(value as f64)),
            ValueRef::Real(value) if value.is_finite() => Ok(Some(value)),
            _ => Err(self.fault("takes only finite numbers")),
        }
    }

    fn fraction(&self, context: &Context<'_>) -> Result<f64> {
        if context.len() == 1 {
            return Ok(0.5);
        }
        let rank = self.number(context, 1)?.filter(|rank| (0.0..=self.whole).contains(rank));
        let wrong = || self.fault(&format!("needs a second argument from 0 to {}", self.whole));
        Ok(rank.ok_or_else(wrong)? / self.whole)
    }

    fn fault(&self, reason: &str) -> Error {
        Error::UserFunctionError(format!("{}() {reason}", self.name).into())
    }

    fn result(&self, Values { fraction, values }: &mut Values) -> Option<f64> {
        let place = *fraction * values.len().checked_sub(1)? as f64;
        let (_, &mut low, above) = values.select_nth_unstable_by(place as usize, f64::total_cmp);
        let high = above.iter().copied().reduce(f64::min).filter(|_| !self.discrete);
        Some(high.map_or(low, |high| low + (high - low) * place.fract()))
    }
}

impl Aggregate<Values, Option<f64>> for Percentile {
    fn init(&self, context: &mut Context<'_>) -> Result<Values> {
        Ok(Values { fraction: self.fraction(context)?, values: Vec::new() })
    }

    fn step(&self, context: &mut Context<'_>, state: &mut Values) -> Result<()> {
        if self.fraction(context)? != state.fraction {
            return Err(self.fault("needs the same second argument in every row"));
        }
        state.values.extend(self.number(context, 0)?);
        Ok(())
    }

    fn finalize(&self, _: &mut Context<'_>, state: Option<Values>) -> Result<Option<f64>> {
        Ok(state.and_then(|mut state| self.result(&mut state)))
    }
}

impl WindowAggregate<Values, Option<f64>> for Percentile {
    fn value(&self, state: Option<&mut Values>) -> Result<Option<f64>> {
        Ok(state.and_then(|state| self.result(state)))
    }

    fn inverse(&self, context: &mut Context<'_>, state: &mut Values) -> Result<()> {
        let leaving = self.number(context, 0)?;
        if let Some(at) = state.values.iter().position(|&value| Some(value) == leaving) {
            state.values.swap_remove(at);
        }
        Ok(())
    }
}
