//! Compiled expressions: typed trees with every name resolved and every constant folded.

use super::EvalError;
use crate::IntField;
use crate::format::handle::Extent;
use crate::print::template::Template;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Op {
    Add,
    Sub,
    Mul,
    /// Multiplies an index. It saturates, or a wild index could wrap back into its array.
    Scale,
    Div,
    Rem,
    Shl,
    Shr,
    BitAnd,
    BitOr,
    BitXor,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Op {
    pub(crate) fn compares(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }

    /// Arithmetic wraps, and a shift by 64 or more shifts everything out.
    #[inline(always)]
    pub(crate) fn apply(self, signed: bool, a: i64, b: i64) -> Result<i64, EvalError> {
        let less = |a: i64, b: i64| if signed { a < b } else { (a as u64) < b as u64 };
        let shift = u32::try_from(b).unwrap_or(u32::MAX);
        Ok(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Scale => a.saturating_mul(b),
            Self::Div | Self::Rem if b == 0 => return Err(EvalError::DivisionByZero),
            Self::Div if signed => a.wrapping_div(b),
            Self::Div => (a as u64 / b as u64) as i64,
            Self::Rem if signed => a.wrapping_rem(b),
            Self::Rem => (a as u64 % b as u64) as i64,
            Self::Shl => a.checked_shl(shift).unwrap_or(0),
            Self::Shr if signed => a >> shift.min(63),
            Self::Shr => (a as u64).checked_shr(shift).unwrap_or(0) as i64,
            Self::BitAnd => a & b,
            Self::BitOr => a | b,
            Self::BitXor => a ^ b,
            Self::Eq => (a == b).into(),
            Self::Ne => (a != b).into(),
            Self::Lt => less(a, b).into(),
            Self::Le => (!less(b, a)).into(),
            Self::Gt => less(b, a).into(),
            Self::Ge => (!less(a, b)).into(),
        })
    }
}

/// An integer type. Values are held extended to 64 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Width {
    pub(crate) size: u8,
    pub(crate) signed: bool,
}

impl Width {
    pub(crate) const INT: Self = Self { size: 4, signed: true };
    pub(crate) const I64: Self = Self { size: 8, signed: true };

    #[inline]
    pub(crate) fn wrap(self, value: i64) -> i64 {
        let unused = 64 - 8 * u32::from(self.size);
        if self.signed {
            value << unused >> unused
        } else {
            ((value as u64) << unused >> unused) as i64
        }
    }
}

impl From<IntField> for Width {
    fn from(field: IntField) -> Self {
        Self { size: field.size, signed: field.signed }
    }
}

/// Code that yields an integer.
#[derive(Clone, Debug)]
pub(crate) enum Int {
    Const(i64),
    Field(IntField),
    /// The commonest shape in filters and in `print fmt`, run without a call.
    FieldOp(Op, bool, IntField, i64),
    Cpu,
    Pid,
    Variable(usize),
    /// A variable that the expression assigns to. The event itself is never changed.
    Slot(usize),
    Store(usize, Box<Int>),
    OffsetOf(Extent),
    LengthOf(Extent),
    Load(Place, IntField),
    ByteOf(Box<Text>, Box<Int>),
    /// The flag says whether the operands are signed.
    Binary(Op, bool, Box<[Int; 2]>),
    Wrap(Width, Box<Int>),
    SwapBytes(u8, Box<Int>),
    All(Vec<Int>),
    Any(Vec<Int>),
    Choice(Box<[Int; 3]>),
    Sequence(Vec<Int>),
    /// `strncmp`.
    Compare(Box<[Text; 2]>, Box<Int>),
    /// Text, then pattern.
    Glob(Box<[Text; 2]>),
    Printf(Template),
    System(Vec<Template>),
}

/// A pointer. It can only point into the payload, so no expression reads any other memory.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub(crate) within: Extent,
    pub(crate) offset: Box<Int>,
}

pub(crate) type Table = Vec<(i64, String)>;

/// Code that yields text.
#[derive(Clone, Debug)]
pub(crate) enum Text {
    Literal(Vec<u8>),
    At(Place),
    Choice(Box<Int>, Box<[Text; 2]>),
    After(Box<Int>, Box<Text>),
    Lookup(Lookup, Box<Int>),
    ExitReason(Box<[Int; 2]>),
    Flags(Box<Int>, Vec<u8>, Table),
    Symbolic(Box<Int>, Table),
    /// Bytes, their count, and whether spaces part them.
    Hex(Place, Box<Int>, bool),
    /// Bytes, the count of elements, and how to read one.
    Array(Place, Box<Int>, IntField),
    /// An array of `long`.
    Bitmask(Extent, IntField),
}

/// What the [`Environment`](super::Environment) knows about a number.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lookup {
    KernelSymbol,
    KernelString,
    TaskName,
    SyscallName,
}

impl Int {
    pub(crate) fn binary(op: Op, signed: bool, left: Int, right: Int) -> Int {
        match (left, right) {
            (Self::Const(a), Self::Const(b)) if op.apply(signed, a, b).is_ok() => {
                Self::Const(op.apply(signed, a, b).unwrap_or(0))
            }
            (Self::Field(field), Self::Const(b)) => Self::FieldOp(op, signed, field, b),
            (left, right) => Self::Binary(op, signed, Box::new([left, right])),
        }
    }

    pub(crate) fn wrapped(self, width: Width) -> Int {
        match self {
            Self::Const(value) => Self::Const(width.wrap(value)),
            same if width.size == 8 => same,
            other => Self::Wrap(width, Box::new(other)),
        }
    }

    pub(crate) fn negated(self) -> Int {
        Self::binary(Op::Eq, true, self, Self::Const(0))
    }

    /// 1 if the two texts are the same.
    pub(crate) fn same_text(left: Text, right: Text) -> Int {
        Self::Compare(Box::new([left, right]), Box::new(Self::Const(-1))).negated()
    }
}

impl Place {
    pub(crate) fn start_of(within: Extent) -> Self {
        Self { within, offset: Box::new(Int::Const(0)) }
    }
}
