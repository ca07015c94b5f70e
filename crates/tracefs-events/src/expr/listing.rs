//! Shows compiled code, one operation a line, operands indented below it.

use std::fmt::{Formatter, Result};

use super::code::{Int, Place, Text, Width};
use crate::IntField;
use crate::format::handle::Extent;
use crate::print::template::{Piece, Template};

#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    Int(&'a Int),
    Text(&'a Text),
    Place(&'a Place),
    Template(&'a Template),
}

fn type_name(width: Width) -> String {
    format!("{}{}", if width.signed { 's' } else { 'u' }, 8 * width.size)
}

fn load(field: IntField) -> String {
    format!("{} at {}", type_name(field.into()), field.offset)
}

fn extent(extent: &Extent) -> String {
    match extent {
        Extent::Fixed { offset, size } => format!("{size} bytes at {offset}"),
        Extent::Tail { offset } => format!("the bytes from {offset}"),
        Extent::Located { word, .. } => format!("the dynamic array at {}", word.offset),
    }
}

fn ints(list: &[Int]) -> Vec<Node<'_>> {
    list.iter().map(Node::Int).collect()
}

impl<'a> Node<'a> {
    pub(super) fn list(self, depth: usize, out: &mut Formatter<'_>) -> Result {
        let (label, operands) = match self {
            Self::Int(code) => Self::int(code),
            Self::Text(code) => Self::text(code),
            Self::Place(place) => {
                (format!("offset into {}", extent(&place.within)), vec![Self::Int(&place.offset)])
            }
            Self::Template(template) => (
                "format".to_owned(),
                template.steps.iter().filter_map(|step| Self::piece(&step.piece)).collect(),
            ),
        };
        writeln!(out, "{:indent$}{label}", "", indent = 2 * depth)?;
        operands.into_iter().try_for_each(|operand| operand.list(depth + 1, out))
    }

    fn piece(piece: &'a Piece) -> Option<Self> {
        match piece {
            Piece::Nothing => None,
            Piece::Int(code) => Some(Self::Int(code)),
            Piece::Text(code) => Some(Self::Text(code)),
            Piece::Bytes(place) => Some(Self::Place(place)),
        }
    }

    fn int(code: &'a Int) -> (String, Vec<Self>) {
        let op_name =
            |op, signed| format!("{op:?}{}", if signed { "" } else { " unsigned" }).to_lowercase();
        match code {
            Int::Const(value) => (format!("const {value}"), vec![]),
            Int::Field(field) => (format!("load {}", load(*field)), vec![]),
            Int::FieldOp(op, signed, field, value) => {
                (format!("{} {}, {value}", op_name(op, *signed), load(*field)), vec![])
            }
            Int::Cpu => ("cpu".into(), vec![]),
            Int::Pid => ("pid".into(), vec![]),
            Int::Variable(index) => (format!("variable {index}"), vec![]),
            Int::Slot(slot) => (format!("slot {slot}"), vec![]),
            Int::Store(slot, value) => (format!("store slot {slot}"), vec![Self::Int(value)]),
            Int::OffsetOf(within) => (format!("offset of {}", extent(within)), vec![]),
            Int::LengthOf(within) => (format!("length of {}", extent(within)), vec![]),
            Int::Load(place, element) => {
                (format!("load {}", type_name((*element).into())), vec![Self::Place(place)])
            }
            Int::ByteOf(text, index) => {
                ("byte of".into(), vec![Self::Text(text), Self::Int(index)])
            }
            Int::Binary(op, signed, both) => (op_name(op, *signed), ints(&both[..])),
            Int::Wrap(width, value) => {
                (format!("cast to {}", type_name(*width)), vec![Self::Int(value)])
            }
            Int::SwapBytes(size, value) => (format!("swap {size} bytes"), vec![Self::Int(value)]),
            Int::All(list) => ("all".into(), ints(list)),
            Int::Any(list) => ("any".into(), ints(list)),
            Int::Choice(three) => ("if".into(), ints(&three[..])),
            Int::Sequence(list) => ("sequence".into(), ints(list)),
            Int::Compare(both, most) => (
                "strncmp".into(),
                vec![Self::Text(&both[0]), Self::Text(&both[1]), Self::Int(most)],
            ),
            Int::Glob(both) => ("glob".into(), both.iter().map(Self::Text).collect()),
            Int::Printf(template) => ("printf".into(), vec![Self::Template(template)]),
            Int::System(words) => ("system".into(), words.iter().map(Self::Template).collect()),
        }
    }

    fn text(code: &'a Text) -> (String, Vec<Self>) {
        match code {
            Text::Literal(text) => (format!("text \"{}\"", text.escape_ascii()), vec![]),
            Text::At(place) => ("text at".into(), vec![Self::Place(place)]),
            Text::Choice(test, both) => {
                ("if".into(), vec![Self::Int(test), Self::Text(&both[0]), Self::Text(&both[1])])
            }
            Text::After(first, then) => {
                ("sequence".into(), vec![Self::Int(first), Self::Text(then)])
            }
            Text::Lookup(kind, key) => (format!("look up {kind:?}"), vec![Self::Int(key)]),
            Text::ExitReason(both) => ("exit reason".into(), ints(&both[..])),
            Text::Flags(value, _, table) => {
                (format!("flags, {} names", table.len()), vec![Self::Int(value)])
            }
            Text::Symbolic(value, table) => {
                (format!("symbolic, {} names", table.len()), vec![Self::Int(value)])
            }
            Text::Hex(place, count, _) => {
                ("hex".into(), vec![Self::Place(place), Self::Int(count)])
            }
            Text::Array(place, count, _) => {
                ("array".into(), vec![Self::Place(place), Self::Int(count)])
            }
            Text::Bitmask(within, _) => (format!("bitmask of {}", extent(within)), vec![]),
        }
    }
}
