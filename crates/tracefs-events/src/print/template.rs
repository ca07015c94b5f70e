//! A `printf` format joined with its compiled arguments.

use super::conversion::{self, Conversion, Spec};
use super::digits;
use crate::EvalError;
use crate::expr::Fault;
use crate::expr::code::{Int, Place, Text};
use crate::expr::lower::{Compiler, Lowered};
use crate::expr::machine::Machine;
use crate::expr::syntax::Syntax;

#[derive(Clone, Debug)]
pub(crate) struct Template {
    pub(crate) steps: Vec<Step>,
}

/// Literal text, then a value.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) literal: Vec<u8>,
    pub(crate) piece: Piece,
    pub(crate) spec: Spec,
    /// The values of a `*` width and a `*` precision.
    pub(crate) stars: Option<Box<[Option<Int>; 2]>>,
    pub(crate) plain: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Nothing,
    Int(Int),
    Text(Text),
    Bytes(Place),
}

impl Step {
    pub(crate) fn literal(literal: Vec<u8>) -> Self {
        Self { literal, piece: Piece::Nothing, spec: Spec::default(), stars: None, plain: true }
    }

    #[inline(never)]
    fn write_formatted(
        &self,
        machine: &mut Machine<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), EvalError> {
        let mut spec = self.spec;
        if let Some([width, precision]) = self.stars.as_deref() {
            if let Some(width) = width {
                spec.set_width(machine.int(width)?);
            }
            if let Some(precision) = precision {
                spec.set_precision(machine.int(precision)?);
            }
        }
        match (&self.piece, spec.conversion) {
            (Piece::Int(code), _) => spec.write_int(machine.int(code)?, machine.environment, out),
            (Piece::Text(code), _) => {
                let start = out.len();
                machine.text(code, out)?;
                spec.finish_text(start, out);
            }
            (Piece::Bytes(place), Conversion::Pointee(pointee)) => {
                spec.write_pointee(pointee, machine.bytes(place)?, out)
                    .ok_or(EvalError::OutOfBounds)?;
            }
            _ => {}
        }
        Ok(())
    }
}

impl Template {
    /// `rescue` is asked about each argument that does not compile; if it agrees, that one prints as `?`.
    pub(crate) fn compile(
        compiler: &mut Compiler<'_>,
        format: &[u8],
        at: usize,
        arguments: &[Syntax],
        rescue: &mut dyn FnMut(&Syntax, Fault) -> Lowered<()>,
    ) -> Lowered<Self> {
        let mut arguments = arguments.iter();
        let mut next =
            || arguments.next().ok_or_else(|| Fault::new(at, "the format needs more arguments"));
        let mut steps = Vec::new();
        for (mut literal, spec) in
            conversion::parse(format, compiler.layout).map_err(|reason| Fault::new(at, reason))?
        {
            let Some(mut spec) = spec else {
                steps.push(Step::literal(literal));
                continue;
            };
            let mut stars = [None, None];
            for (star, wanted) in
                stars.iter_mut().zip([spec.width_is_argument, spec.precision_is_argument])
            {
                if wanted {
                    *star = Some(compiler.int(next()?)?.0);
                }
            }
            let argument = next()?;
            let piece = match spec.conversion {
                Conversion::Text => compiler.text(argument).map(Piece::Text),
                Conversion::Pointee(_) => compiler.place(argument).map(Piece::Bytes),
                _ => compiler.int(argument).map(|(code, width)| {
                    // C would cut a 64-bit value given to `%d`. That is never what a user means.
                    if compiler.is_for_user() && width.size == 8 {
                        spec.size.get_or_insert(8);
                    }
                    Piece::Int(code)
                }),
            };
            match piece {
                Ok(piece) => {
                    let stars = stars.iter().any(Option::is_some).then(|| Box::new(stars));
                    steps.push(Step { literal, piece, spec, stars, plain: spec.is_plain() });
                }
                Err(fault) => {
                    rescue(argument, fault)?;
                    literal.push(b'?');
                    steps.push(Step::literal(literal));
                }
            }
        }
        match next() {
            Ok(extra) if compiler.is_for_user() => {
                Err(Fault::new(extra.at, "the format has no place for this argument"))
            }
            _ => Ok(Self { steps }),
        }
    }

    pub(crate) fn write(
        &self,
        machine: &mut Machine<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), EvalError> {
        for step in &self.steps {
            out.extend_from_slice(&step.literal);
            match (&step.piece, step.spec.conversion) {
                (Piece::Nothing, _) => {}
                (Piece::Text(code), _) if step.plain => machine.text(code, out)?,
                (Piece::Int(code), Conversion::Signed) if step.plain => {
                    digits::decimal(step.spec.argument().wrap(machine.int(code)?), out);
                }
                (Piece::Int(code), Conversion::Unsigned) if step.plain => {
                    digits::decimal(step.spec.argument().wrap(machine.int(code)?) as u64, out);
                }
                _ => step.write_formatted(machine, out)?,
            }
        }
        Ok(())
    }
}
