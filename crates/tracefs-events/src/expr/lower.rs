//! Resolves names and types: from syntax to code.

use super::code::{Int, Lookup, Op, Place, Text, Width};
use super::syntax::{Infix, Kind, Syntax};
use super::token::Number;
use super::{Fault, MAX_DEPTH, MAX_SLOTS, Scope};
use crate::format::field::{Shape, integer_type};
use crate::format::handle::Extent;
use crate::{IntField, Layout};

/// A compiled value with its C type.
#[derive(Clone, Debug)]
pub(crate) enum Typed {
    Int(Int, Width),
    /// A pointer into the traced machine's memory: a number that cannot be followed. The size of its
    /// target is given where known.
    Address(Int, Option<u8>),
    Text(Text),
    /// A pointer into the payload.
    Pointer(Place, Width),
}

pub(crate) type Lowered<T = Typed> = Result<T, Fault>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    /// What users type: all arithmetic is done in 64 bits.
    User,
    /// `print fmt`: C as the kernel's compiler read it.
    Kernel,
}

pub(crate) struct Compiler<'a> {
    pub(super) scope: &'a Scope<'a>,
    pub(super) dialect: Dialect,
    pub(crate) layout: Layout,
    /// Fields to take as constants.
    pub(crate) given: &'a [(&'a str, i64)],
    /// The variables that are assigned to, by slot.
    pub(super) slots: Vec<(String, Width)>,
    depth: usize,
}

impl<'a> Compiler<'a> {
    pub(crate) fn new(scope: &'a Scope<'a>, dialect: Dialect) -> Self {
        let layout = scope.format.map_or(Layout::NATIVE, crate::EventFormat::layout);
        Self { scope, dialect, layout, given: &[], slots: Vec::new(), depth: 0 }
    }

    pub(crate) fn is_for_user(&self) -> bool {
        self.dialect == Dialect::User
    }

    pub(super) fn long(&self, signed: bool) -> Width {
        Width { size: self.layout.long_size() as u8, signed }
    }

    pub(super) fn element(&self, width: Width) -> IntField {
        IntField {
            offset: 0,
            size: width.size,
            signed: width.signed,
            big_endian: self.layout.is_big_endian(),
        }
    }

    /// Compiles a whole expression, first copying each variable that it assigns to into a slot.
    pub(super) fn program(&mut self, syntax: &Syntax) -> Lowered {
        let mut targets = Vec::new();
        syntax.walk(&mut |node| match &node.kind {
            Kind::Assign(both) => targets.push(&both[0]),
            Kind::Step { target, .. } => targets.push(target),
            _ => {}
        });
        let mut prelude = Vec::new();
        for target in targets {
            let (Kind::Name(name) | Kind::Field(name)) = &target.kind else {
                return Err(Fault::new(target.at, "only an integer variable can be assigned to"));
            };
            if self.slots.iter().all(|slot| slot.0 != *name) {
                if self.slots.len() == MAX_SLOTS {
                    return Err(Fault::new(
                        target.at,
                        format!("at most {MAX_SLOTS} variables can be assigned to"),
                    ));
                }
                let (value, width) = self.int(target)?;
                prelude.push(Int::Store(self.slots.len(), Box::new(value)));
                self.slots.push((name.clone(), width));
            }
        }
        let body = self.lower(syntax)?;
        Ok(after(prelude, body))
    }

    pub(crate) fn lower(&mut self, syntax: &Syntax) -> Lowered {
        let depth = self.depth;
        let lowered = self.deepen(syntax.at).and_then(|()| self.node(syntax));
        self.depth = depth;
        lowered
    }

    fn deepen(&mut self, at: usize) -> Lowered<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Fault::too_deep(at)) } else { Ok(()) }
    }

    fn node(&mut self, syntax: &Syntax) -> Lowered {
        let at = syntax.at;
        match &syntax.kind {
            Kind::Number(number) => Ok(self.number(*number)),
            Kind::Text(text) => Ok(Typed::Text(Text::Literal(text.clone()))),
            Kind::Name(name) if self.dialect == Dialect::Kernel => self.kernel_constant(name, at),
            Kind::Name(name) | Kind::Field(name) => self.variable(name, at),
            Kind::Prefix(mark, operand) => self.prefix(mark, operand),
            Kind::Step { target, by, yields_old } => self.step(target, *by, *yields_old),
            Kind::Chain(first, links) => self.chain(first, links),
            Kind::Choice(three) => self.choice(three),
            Kind::Assign(both) => {
                self.int(&both[1]).and_then(|(value, _)| self.store(&both[0], value))
            }
            Kind::Index(both) => self.index(&both[0], Some(&both[1])),
            Kind::Sequence(list) => self.sequence(list, at),
            Kind::Cast(name, operand) => self.cast(name, operand, at),
            Kind::SizeOfType(name) => self
                .named_type(name, at)
                .map(|width| Typed::Int(Int::Const(width.size.into()), self.size_type())),
            Kind::Call(name, arguments) => self.call(name, arguments, at),
            Kind::Braces(_) | Kind::Opaque => {
                Err(Fault::new(at, "blocks and structures are not supported"))
            }
        }
    }

    fn size_type(&self) -> Width {
        if self.dialect == Dialect::User { Width::I64 } else { self.long(false) }
    }

    pub(crate) fn int(&mut self, syntax: &Syntax) -> Lowered<(Int, Width)> {
        let value = self.lower(syntax)?;
        self.to_int(value, syntax.at)
    }

    pub(crate) fn constant(&mut self, syntax: &Syntax) -> Option<i64> {
        if let Ok((Int::Const(value), _)) = self.int(syntax) { Some(value) } else { None }
    }

    pub(super) fn to_int(&self, value: Typed, at: usize) -> Lowered<(Int, Width)> {
        match value {
            Typed::Int(code, width) => Ok((code, width)),
            Typed::Address(code, _) => Ok((code, self.long(false))),
            Typed::Pointer(_, Width { size: 2.., .. }) => Err(Fault::new(
                at,
                "this is an array, but a number is needed; pick an element, as in `args[0]`",
            )),
            _ => Err(Fault::new(at, "this is text, but a number is needed")),
        }
    }

    pub(crate) fn text(&mut self, syntax: &Syntax) -> Lowered<Text> {
        let value = self.lower(syntax)?;
        self.to_text(value, syntax.at)
    }

    pub(super) fn to_text(&self, value: Typed, at: usize) -> Lowered<Text> {
        match value {
            Typed::Text(text) => Ok(text),
            Typed::Pointer(place, Width { size: 1, .. }) => Ok(Text::At(place)),
            Typed::Address(code, _) => Ok(Text::Lookup(Lookup::KernelString, Box::new(code))),
            Typed::Int(code, _) if self.dialect == Dialect::Kernel => {
                Ok(Text::Lookup(Lookup::KernelString, Box::new(code)))
            }
            _ => Err(Fault::new(
                at,
                "text is needed here, such as a string field or \"a quoted string\"",
            )),
        }
    }

    pub(crate) fn place(&mut self, syntax: &Syntax) -> Lowered<Place> {
        match self.lower(syntax)? {
            Typed::Pointer(place, _) => Ok(place),
            _ => Err(Fault::new(syntax.at, "an array of the event is needed here")),
        }
    }

    fn truth(&mut self, syntax: &Syntax) -> Lowered<Int> {
        match self.lower(syntax)? {
            Typed::Text(_) | Typed::Pointer(..) if self.dialect == Dialect::Kernel => {
                Ok(Int::Const(1))
            }
            other => Ok(self.to_int(other, syntax.at)?.0),
        }
    }

    fn number(&self, Number { value, unsigned, longs, decimal }: Number) -> Typed {
        let least = match longs {
            _ if self.dialect == Dialect::User => 8,
            0 => 4,
            1 => self.long(true).size,
            _ => 8,
        };
        let fitting = [(4, true), (4, false), (8, true)]
            .into_iter()
            .map(|(size, signed)| Width { size, signed })
            .find(|width| {
                let allowed = if width.signed { !unsigned } else { unsigned || !decimal };
                allowed
                    && width.size >= least
                    && i64::try_from(value).is_ok_and(|value| width.wrap(value) == value)
            });
        Typed::Int(Int::Const(value as i64), fitting.unwrap_or(Width { size: 8, signed: false }))
    }

    pub(super) fn field(&self, name: &str) -> Option<Typed> {
        let field = self.scope.format?.find_field(name)?;
        Some(match field.shape {
            Shape::Int(handle) if field.is_pointer() => {
                Typed::Address(Int::Field(handle), self.target_size(field.type_name()))
            }
            Shape::Int(handle) => match self.given.iter().find(|given| given.0 == name) {
                Some(&(_, value)) => Typed::Int(Int::Const(value), handle.into()),
                None => Typed::Int(Int::Field(handle), handle.into()),
            },
            Shape::Float(_) => return None,
            Shape::Text(text) => Typed::Pointer(
                Place::start_of(text.0),
                Width { size: 1, signed: field.is_signed() },
            ),
            Shape::Array(extent, element) => {
                Typed::Pointer(Place::start_of(extent), element.into())
            }
        })
    }

    fn target_size(&self, pointer_type: &str) -> Option<u8> {
        let target = pointer_type.strip_suffix('*')?.trim();
        if target.ends_with("void") { Some(1) } else { Some(integer_type(target, self.layout)?.0) }
    }

    fn named_type(&self, name: &str, at: usize) -> Lowered<Width> {
        let known =
            integer_type(name, self.layout).or(name.starts_with("enum ").then_some((4, false)));
        known
            .map(|(size, signed)| Width { size, signed })
            .ok_or_else(|| Fault::new(at, format!("unknown type `{name}`")))
    }

    fn cast(&mut self, name: &str, operand: &Syntax, at: usize) -> Lowered {
        let value = self.lower(operand)?;
        if let Some(target) = name.strip_suffix('*') {
            return Ok(match value {
                Typed::Pointer(place, _) => {
                    let byte = Width { size: 1, signed: false };
                    let untyped = self.dialect == Dialect::Kernel || target.contains("void");
                    let known = self.named_type(target.trim(), at);
                    Typed::Pointer(place, if untyped { known.unwrap_or(byte) } else { known? })
                }
                Typed::Int(code, _) | Typed::Address(code, _) => {
                    Typed::Address(code.wrapped(self.long(false)), self.target_size(name))
                }
                text @ Typed::Text(_) => text,
            });
        }
        let (code, from) = self.to_int(value, operand.at)?;
        if matches!(name, "bool" | "_Bool") {
            return Ok(Typed::Int(code.negated().negated(), Width { size: 1, signed: false }));
        }
        let to = match self.named_type(name, at) {
            // A typedef that we do not know is all but always there to please the type checker.
            Err(_) if self.dialect == Dialect::Kernel => from,
            known => known?,
        };
        Ok(Typed::Int(convert(code, from, to), to))
    }

    fn promoted(&self, width: Width) -> Width {
        let least = if self.dialect == Dialect::User { Width::I64 } else { Width::INT };
        if width.size < least.size { least } else { width }
    }

    fn common(&self, a: Width, b: Width) -> Width {
        let (a, b) = (self.promoted(a), self.promoted(b));
        let size = a.size.max(b.size);
        Width { size, signed: [a, b].iter().all(|width| width.signed || width.size < size) }
    }

    fn prefix(&mut self, mark: &str, operand: &Syntax) -> Lowered {
        match mark {
            "!" => Ok(Typed::Int(self.truth(operand)?.negated(), Width::INT)),
            "*" => self.index(operand, None),
            "&" => match self.lower(operand)? {
                Typed::Int(Int::Field(field), width) => Ok(Typed::Pointer(
                    Place::start_of(Extent::Tail { offset: field.offset }),
                    width,
                )),
                Typed::Int(Int::Load(place, _), width) | Typed::Pointer(place, width) => {
                    Ok(Typed::Pointer(place, width))
                }
                _ => Err(Fault::new(operand.at, "only a field of the event has an address")),
            },
            "sizeof" => {
                let size = match self.lower(operand)? {
                    Typed::Int(_, width) => Int::Const(width.size.into()),
                    Typed::Pointer(Place { within: Extent::Fixed { size, .. }, .. }, _) => {
                        Int::Const(size.into())
                    }
                    Typed::Pointer(place, _) => Int::LengthOf(place.within),
                    Typed::Text(Text::Literal(text)) => Int::Const(text.len() as i64 + 1),
                    _ => Int::Const(self.layout.long_size() as i64),
                };
                Ok(Typed::Int(size, self.size_type()))
            }
            _ => {
                let (code, width) = self.int(operand)?;
                let width = self.promoted(width);
                let (op, with) = match mark {
                    "-" => (Op::Mul, -1),
                    "~" => (Op::BitXor, -1),
                    _ => return Ok(Typed::Int(code, width)),
                };
                Ok(Typed::Int(Int::binary(op, true, code, Int::Const(with)).wrapped(width), width))
            }
        }
    }

    fn index(&mut self, base: &Syntax, index: Option<&Syntax>) -> Lowered {
        let index = index.map_or(Ok(Int::Const(0)), |index| Ok(self.int(index)?.0))?;
        match self.lower(base)? {
            Typed::Pointer(place, width) => {
                let place = advance(place, Op::Add, index, width);
                let element = self.element(width);
                let code = match (place.within, &*place.offset) {
                    (Extent::Fixed { offset, size }, &Int::Const(inside)) => {
                        let inside = u32::try_from(inside)
                            .ok()
                            .filter(|inside| inside.saturating_add(width.size.into()) <= size);
                        let fault = || {
                            Fault::new(base.at, format!("this reads past the array's {size} bytes"))
                        };
                        Int::Field(IntField {
                            offset: offset + inside.ok_or_else(fault)?,
                            ..element
                        })
                    }
                    _ => Int::Load(place, element),
                };
                Ok(Typed::Int(code, width))
            }
            Typed::Text(text) => Ok(Typed::Int(
                Int::ByteOf(Box::new(text), Box::new(index)),
                Width { size: 1, signed: false },
            )),
            _ => Err(Fault::new(
                base.at,
                "this does not point into the event, and no other memory can be read",
            )),
        }
    }

    fn store(&mut self, target: &Syntax, value: Int) -> Lowered {
        match self.lower(target)? {
            Typed::Int(Int::Slot(slot), width) => {
                Ok(Typed::Int(Int::Store(slot, Box::new(value.wrapped(width))), width))
            }
            _ => Err(Fault::new(target.at, "only an integer variable can be assigned to")),
        }
    }

    fn step(&mut self, target: &Syntax, by: i64, yields_old: bool) -> Lowered {
        let (old, width) = self.int(target)?;
        let stored = self.store(target, Int::binary(Op::Add, true, old, Int::Const(by)))?;
        let (new, _) = self.to_int(stored, target.at)?;
        Ok(Typed::Int(
            if yields_old {
                Int::binary(Op::Sub, true, new, Int::Const(by)).wrapped(width)
            } else {
                new
            },
            width,
        ))
    }

    fn sequence(&mut self, list: &[Syntax], at: usize) -> Lowered {
        let (last, before) = list.split_last().ok_or_else(|| Fault::new(at, "expected a value"))?;
        let steps = before.iter().map(|step| Ok(self.int(step)?.0)).collect::<Lowered<_>>()?;
        Ok(after(steps, self.lower(last)?))
    }

    fn choice(&mut self, [test, then, otherwise]: &[Syntax; 3]) -> Lowered {
        let condition = self.truth(test)?;
        if let (Int::Const(known), Dialect::Kernel) = (&condition, self.dialect) {
            // The branch not taken is often beyond us, as in the expansion of `ntohs`.
            return self.lower(if *known != 0 { then } else { otherwise });
        }
        match (self.lower(then)?, self.lower(otherwise)?) {
            (
                a @ (Typed::Int(..) | Typed::Address(..)),
                b @ (Typed::Int(..) | Typed::Address(..)),
            ) => {
                let ((a, a_width), (b, b_width)) =
                    (self.to_int(a, then.at)?, self.to_int(b, otherwise.at)?);
                let width = self.common(a_width, b_width);
                let three = [condition, convert(a, a_width, width), convert(b, b_width, width)];
                Ok(Typed::Int(Int::Choice(Box::new(three)), width))
            }
            (a, b) => {
                let both = [self.to_text(a, then.at)?, self.to_text(b, otherwise.at)?];
                Ok(Typed::Text(Text::Choice(Box::new(condition), Box::new(both))))
            }
        }
    }

    fn chain(&mut self, first: &Syntax, links: &[(Infix, usize, Syntax)]) -> Lowered {
        if let Some((logic @ (Infix::And | Infix::Or), ..)) = links.first() {
            let operands = std::iter::once(first).chain(links.iter().map(|link| &link.2));
            let tests: Vec<_> =
                operands.map(|operand| self.truth(operand)).collect::<Lowered<_>>()?;
            let decisive = *logic == Infix::Or;
            let known =
                |test: &Int| if let Int::Const(value) = test { Some(*value != 0) } else { None };
            let code = match tests.iter().map(known).find(|&value| value != Some(!decisive)) {
                None => Int::Const((!decisive).into()),
                Some(Some(_)) => Int::Const(decisive.into()),
                Some(None) if decisive => Int::Any(tests),
                Some(None) => Int::All(tests),
            };
            return Ok(Typed::Int(code, Width::INT));
        }
        // The first operand ends up below every link, so it is charged for those that will not fold away.
        let is_literal = |operand: &Syntax| {
            let mut literal = true;
            operand.walk(&mut |node| {
                literal &= !matches!(node.kind, Kind::Name(_) | Kind::Field(_) | Kind::Call(..))
            });
            literal
        };
        let folds = self.dialect == Dialect::Kernel
            && links
                .iter()
                .all(|link| link.0 == Infix::Arithmetic(Op::BitOr) && is_literal(&link.2))
            && is_literal(first);
        self.depth += if folds { 0 } else { links.len() - 1 };
        let mut left = self.lower(first)?;
        for (infix, at, operand) in links {
            let right = self.lower(operand)?;
            left = match infix {
                Infix::Arithmetic(op) => {
                    self.binary(*op, (left, first.at), (right, operand.at), *at)?
                }
                _ => {
                    let both = [self.to_text(left, first.at)?, self.to_text(right, operand.at)?];
                    Typed::Int(Int::Glob(Box::new(both)), Width::INT)
                }
            };
            if folds && !matches!(left, Typed::Int(Int::Const(_), _)) {
                return Err(Fault::new(*at, "a constant is needed here"));
            }
        }
        Ok(left)
    }

    fn binary(
        &mut self,
        op: Op,
        (left, left_at): (Typed, usize),
        (right, right_at): (Typed, usize),
        at: usize,
    ) -> Lowered {
        let is_text = |value: &Typed| {
            matches!(value, Typed::Text(_) | Typed::Pointer(_, Width { size: 1, .. }))
        };
        let (left, right) = match (op, left, right) {
            (Op::Add | Op::Sub, Typed::Pointer(place, width), Typed::Int(by, _))
            | (Op::Add, Typed::Int(by, _), Typed::Pointer(place, width)) => {
                return Ok(Typed::Pointer(advance(place, op, by, width), width));
            }
            (Op::Add | Op::Sub, Typed::Address(base, size), by)
                if self.dialect == Dialect::Kernel =>
            {
                let (Some(scale), Typed::Int(by, _)) = (size, by) else {
                    return Err(Fault::new(at, "the size of what this points to is not known"));
                };
                let by = Int::binary(Op::Mul, true, by, Int::Const(scale.into()));
                return Ok(Typed::Address(
                    Int::binary(op, false, base, by).wrapped(self.long(false)),
                    size,
                ));
            }
            (Op::Eq | Op::Ne, left, right) if is_text(&left) || is_text(&right) => {
                let same =
                    Int::same_text(self.to_text(left, left_at)?, self.to_text(right, right_at)?);
                return Ok(Typed::Int(
                    if op == Op::Eq { same } else { same.negated() },
                    Width::INT,
                ));
            }
            (_, left, right) => (self.to_int(left, left_at)?, self.to_int(right, right_at)?),
        };
        let shifts = matches!(op, Op::Shl | Op::Shr);
        let width = if shifts { self.promoted(left.1) } else { self.common(left.1, right.1) };
        let right = if shifts { right.0 } else { convert(right.0, right.1, width) };
        let code = Int::binary(op, width.signed, convert(left.0, left.1, width), right);
        Ok(match op {
            _ if op.compares() => Typed::Int(code, Width::INT),
            Op::Add | Op::Sub | Op::Mul | Op::Shl => Typed::Int(code.wrapped(width), width),
            _ => Typed::Int(code, width),
        })
    }
}

pub(super) fn convert(code: Int, from: Width, to: Width) -> Int {
    let keeps_value = from == to || (from.size < to.size && (to.signed || !from.signed));
    if keeps_value { code } else { code.wrapped(to) }
}

fn advance(place: Place, op: Op, elements: Int, width: Width) -> Place {
    let bytes = Int::binary(Op::Scale, true, elements, Int::Const(width.size.into()));
    Place { within: place.within, offset: Box::new(Int::binary(op, true, *place.offset, bytes)) }
}

/// Runs `steps` for their effects, then yields `value`.
fn after(mut steps: Vec<Int>, value: Typed) -> Typed {
    if steps.is_empty() {
        return value;
    }
    let mut then = |last| {
        steps.push(last);
        Int::Sequence(std::mem::take(&mut steps))
    };
    match value {
        Typed::Int(code, width) => Typed::Int(then(code), width),
        Typed::Address(code, size) => Typed::Address(then(code), size),
        Typed::Pointer(place, width) => Typed::Pointer(
            Place { within: place.within, offset: Box::new(then(*place.offset)) },
            width,
        ),
        Typed::Text(text) => {
            Typed::Text(Text::After(Box::new(then(Int::Const(0))), Box::new(text)))
        }
    }
}
