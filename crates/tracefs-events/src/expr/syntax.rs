//! Parses C expressions into an untyped tree.

use super::code::Op;
use super::token::{Number, Token, tokenize};
use super::{Fault, MAX_DEPTH};
use crate::Layout;
use crate::format::field::integer_type;

#[derive(Clone, Debug)]
pub(crate) struct Syntax {
    pub(crate) at: usize,
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Number(Number),
    Text(Vec<u8>),
    /// A bare name: a variable to a user, and in `print fmt` a constant that the kernel left unexpanded.
    Name(String),
    /// `REC->name`.
    Field(String),
    Prefix(&'static str, Box<Syntax>),
    /// `++` or `--`.
    Step {
        target: Box<Syntax>,
        by: i64,
        yields_old: bool,
    },
    /// Operators of one precedence, applied left to right. Flat, so that a long list is not a deep tree.
    Chain(Box<Syntax>, Vec<(Infix, usize, Syntax)>),
    /// `a ? b : c`.
    Choice(Box<[Syntax; 3]>),
    Assign(Box<[Syntax; 2]>),
    Index(Box<[Syntax; 2]>),
    Sequence(Vec<Syntax>),
    Cast(String, Box<Syntax>),
    SizeOfType(String),
    Call(String, Vec<Syntax>),
    /// `{ value, "name" }`.
    Braces(Vec<Syntax>),
    /// C that only the kernel can run: a statement block, or a member of a structure.
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Infix {
    Arithmetic(Op),
    Glob,
    And,
    Or,
}

impl Syntax {
    /// Calls `visit` on this node and all below it, in source order.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Syntax)) {
        visit(self);
        self.children().into_iter().for_each(|child| child.walk(visit));
    }

    pub(crate) fn children(&self) -> Vec<&Syntax> {
        match &self.kind {
            Kind::Prefix(_, one) | Kind::Cast(_, one) | Kind::Step { target: one, .. } => vec![one],
            Kind::Chain(first, rest) => {
                std::iter::once(&**first).chain(rest.iter().map(|link| &link.2)).collect()
            }
            Kind::Choice(three) => three.iter().collect(),
            Kind::Assign(two) | Kind::Index(two) => two.iter().collect(),
            Kind::Sequence(many) | Kind::Call(_, many) | Kind::Braces(many) => {
                many.iter().collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether the value depends on the field `name`.
    pub(crate) fn mentions(&self, name: &str) -> bool {
        let mut found = false;
        self.walk(&mut |node| {
            found |= matches!(&node.kind, Kind::Field(field) | Kind::Name(field) if field == name)
        });
        found
    }
}

/// Parses expressions separated by commas.
pub(crate) fn parse_list(source: &str) -> Result<Vec<Syntax>, Fault> {
    let mut parser = Parser { tokens: tokenize(source)?, next: 0, depth: 0 };
    let list = parser.list()?;
    match parser.peek(0) {
        Token::End => Ok(list),
        Token::Punct(".") => {
            Err(parser.fault("there are no fractions: every number is an integer"))
        }
        _ => Err(parser.fault("expected an operator or the end")),
    }
}

struct Parser<'a> {
    tokens: Vec<(usize, Token<'a>)>,
    next: usize,
    depth: usize,
}

fn infix(token: &Token<'_>) -> Option<(u8, Infix)> {
    let Token::Punct(mark) = token else { return None };
    let (precedence, op) = match *mark {
        "||" => return Some((1, Infix::Or)),
        "&&" => return Some((2, Infix::And)),
        "~" => return Some((7, Infix::Glob)),
        "|" => (3, Op::BitOr),
        "^" => (4, Op::BitXor),
        "&" => (5, Op::BitAnd),
        "==" => (6, Op::Eq),
        "!=" => (6, Op::Ne),
        "<" => (7, Op::Lt),
        "<=" => (7, Op::Le),
        ">" => (7, Op::Gt),
        ">=" => (7, Op::Ge),
        "<<" => (8, Op::Shl),
        ">>" => (8, Op::Shr),
        "+" => (9, Op::Add),
        "-" => (9, Op::Sub),
        "*" => (10, Op::Mul),
        "/" => (10, Op::Div),
        "%" => (10, Op::Rem),
        _ => return None,
    };
    Some((precedence, Infix::Arithmetic(op)))
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> &Token<'a> {
        self.tokens.get(self.next + ahead).map_or(&Token::End, |token| &token.1)
    }

    fn at(&self) -> usize {
        self.tokens.get(self.next).or(self.tokens.last()).map_or(0, |token| token.0)
    }

    fn fault(&self, reason: &str) -> Fault {
        Fault::new(self.at(), reason)
    }

    fn eat(&mut self, mark: &'static str) -> bool {
        let found = *self.peek(0) == Token::Punct(mark);
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, mark: &'static str) -> Result<(), Fault> {
        if self.eat(mark) { Ok(()) } else { Err(self.fault(&format!("expected `{mark}`"))) }
    }

    fn deepen(&mut self) -> Result<(), Fault> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Fault::too_deep(self.at())) } else { Ok(()) }
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<T, Fault> {
        let depth = self.depth;
        self.deepen()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }

    fn list(&mut self) -> Result<Vec<Syntax>, Fault> {
        let mut list = vec![self.assignment()?];
        while self.eat(",") && *self.peek(0) != Token::Punct("}") {
            list.push(self.assignment()?);
        }
        Ok(list)
    }

    fn list_until(&mut self, close: &'static str) -> Result<Vec<Syntax>, Fault> {
        if self.eat(close) {
            return Ok(Vec::new());
        }
        let list = self.nested(Self::list)?;
        self.expect(close).map(|()| list)
    }

    fn sequence_until(&mut self, close: &'static str) -> Result<Syntax, Fault> {
        let at = self.at();
        let mut list = self.list_until(close)?;
        match list.len() {
            0 => Err(Fault::new(at, "expected a value")),
            1 => Ok(list.remove(0)),
            _ => Ok(Syntax { at, kind: Kind::Sequence(list) }),
        }
    }

    fn assignment(&mut self) -> Result<Syntax, Fault> {
        let left = self.binary(1)?;
        let at = self.at();
        let kind = if self.eat("?") {
            let then = self.sequence_until(":")?;
            Kind::Choice(Box::new([left, then, self.nested(Self::assignment)?]))
        } else if self.eat("=") {
            Kind::Assign(Box::new([left, self.nested(Self::assignment)?]))
        } else {
            return Ok(left);
        };
        Ok(Syntax { at, kind })
    }

    fn binary(&mut self, loosest: u8) -> Result<Syntax, Fault> {
        let mut left = self.prefix()?;
        while let Some((precedence, _)) = infix(self.peek(0)).filter(|found| found.0 >= loosest) {
            let mut links = Vec::new();
            while let Some((_, op)) = infix(self.peek(0)).filter(|found| found.0 == precedence) {
                let at = self.at();
                self.next += 1;
                links.push((op, at, self.nested(|parser| parser.binary(precedence + 1))?));
            }
            left = Syntax { at: left.at, kind: Kind::Chain(Box::new(left), links) };
        }
        Ok(left)
    }

    fn prefix(&mut self) -> Result<Syntax, Fault> {
        let at = self.at();
        let kind = match *self.peek(0) {
            Token::Punct(mark @ ("+" | "-" | "!" | "~" | "*" | "&" | "++" | "--")) => {
                self.next += 1;
                let target = Box::new(self.nested(Self::prefix)?);
                match mark {
                    "++" | "--" => Kind::Step {
                        target,
                        by: if mark == "++" { 1 } else { -1 },
                        yields_old: false,
                    },
                    _ => Kind::Prefix(mark, target),
                }
            }
            Token::Word("sizeof") => {
                self.next += 1;
                match self.type_in_parentheses() {
                    Some(name) => Kind::SizeOfType(name),
                    None => Kind::Prefix("sizeof", Box::new(self.nested(Self::prefix)?)),
                }
            }
            _ => match self.type_in_parentheses() {
                Some(name) => Kind::Cast(name, Box::new(self.nested(Self::prefix)?)),
                None => {
                    let depth = self.depth;
                    let parsed = self.postfix();
                    self.depth = depth;
                    return parsed;
                }
            },
        };
        Ok(Syntax { at, kind })
    }

    /// Takes `(type)` if that comes next. Typedefs are not declared, so their shape has to give them away.
    fn type_in_parentheses(&mut self) -> Option<String> {
        if *self.peek(0) != Token::Punct("(") {
            return None;
        }
        let mut words = Vec::new();
        while let Token::Word(word) = *self.peek(1 + words.len()) {
            words.push(word);
        }
        if let ["typeof" | "__typeof__"] = words[..] {
            self.skip_brackets();
            return Some("typeof".to_owned());
        }
        let named = words.len();
        while named > 0 && *self.peek(1 + words.len()) == Token::Punct("*") {
            words.push("*");
        }
        if named == 0 || *self.peek(1 + words.len()) != Token::Punct(")") {
            return None;
        }
        let operand_follows = matches!(
            self.peek(2 + words.len()),
            Token::Word(_) | Token::Number(_) | Token::Punct("(" | "!")
        );
        let name = words.join(" ");
        (words.len() > 1 || operand_follows || integer_type(&name, Layout::NATIVE).is_some()).then(
            || {
                self.next += 2 + words.len();
                name
            },
        )
    }

    fn skip_brackets(&mut self) {
        let mut open = 0;
        loop {
            match self.peek(0) {
                Token::Punct("(") => open += 1,
                Token::Punct(")") => open -= 1,
                Token::End => return,
                _ => {}
            }
            self.next += 1;
            if open == 0 {
                return;
            }
        }
    }

    fn postfix(&mut self) -> Result<Syntax, Fault> {
        let mut value = self.primary()?;
        loop {
            let at = value.at;
            let Token::Punct(mark) = *self.peek(0) else { return Ok(value) };
            let kind = match (mark, self.peek(1)) {
                ("[", _) => {
                    self.next += 1;
                    Kind::Index(Box::new([value, self.sequence_until("]")?]))
                }
                ("++" | "--", _) => {
                    self.next += 1;
                    Kind::Step {
                        target: Box::new(value),
                        by: if mark == "++" { 1 } else { -1 },
                        yields_old: true,
                    }
                }
                ("->" | ".", &Token::Word(member)) => {
                    self.next += 2;
                    match value.kind {
                        Kind::Name(name) if name == "REC" => Kind::Field(member.to_owned()),
                        Kind::Field(name) | Kind::Name(name) if mark == "." => {
                            Kind::Field(format!("{name}.{member}"))
                        }
                        _ => Kind::Opaque,
                    }
                }
                _ => return Ok(value),
            };
            self.deepen()?;
            value = Syntax { at, kind };
        }
    }

    fn primary(&mut self) -> Result<Syntax, Fault> {
        let at = self.at();
        if *self.peek(0) == Token::Punct("(") && *self.peek(1) == Token::Punct("{") {
            self.skip_brackets();
            return Ok(Syntax { at, kind: Kind::Opaque });
        }
        let token = self.peek(0).clone();
        self.next += 1;
        let kind = match token {
            Token::Number(number) => Kind::Number(number),
            Token::Text(text) => Kind::Text(text),
            Token::Word(name) if self.eat("(") => {
                Kind::Call(name.to_owned(), self.list_until(")")?)
            }
            Token::Word(name) => Kind::Name(name.to_owned()),
            Token::Punct("(") => return self.sequence_until(")"),
            Token::Punct("{") => Kind::Braces(self.list_until("}")?),
            _ => return Err(Fault::new(at, "expected a value")),
        };
        Ok(Syntax { at, kind })
    }
}
