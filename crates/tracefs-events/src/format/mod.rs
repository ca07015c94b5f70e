//! An event's `format` file: the layout of its payload, and how the kernel prints it.

pub(crate) mod field;
pub(crate) mod handle;
mod layout;

pub use field::{Field, Float, IntArray, Value};
pub use handle::{IntField, TextField};
pub use layout::Layout;

use crate::error::nearest;
use crate::{Error, Result};

const MAX_TEXT_SIZE: usize = 1 << 20;

/// The description of one kind of event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventFormat {
    system: String,
    name: String,
    id: u32,
    text: Vec<u8>,
    layout: Layout,
    /// The common fields, then the event's own.
    fields: Vec<Field>,
    common_count: usize,
    print_fmt: String,
    /// The positions in `fields` of those that have a recipe, in the order of the recipes.
    recipes: Vec<usize>,
}

impl EventFormat {
    /// A probe's field with this before another's name says that the other holds the bits of a floating-point number.
    /// It is not among the [`fields`](Self::fields).
    pub const FLOAT_PREFIX: &str = "__real_";
    /// The same for a field that says how to work out the other, which the kernel cannot fetch.
    pub const RECIPE_PREFIX: &str = "__from_";

    /// Parses the text of a `format` file from a machine with the given layout.
    pub fn parse(system: &str, text: &[u8], layout: Layout) -> Result<Self> {
        let fault = |line, reason: &str| Error::Format {
            system: system.to_owned(),
            line,
            reason: reason.to_owned(),
        };
        if text.len() > MAX_TEXT_SIZE {
            return Err(fault(1, "the text is longer than 1 MiB"));
        }
        let whole = String::from_utf8_lossy(text);
        // `print fmt` is last, and can span lines.
        let (head, print_fmt) = whole.split_once("\nprint fmt:").unwrap_or((&whole, ""));
        let (mut name, mut id, mut fields) = (None, None, Vec::new());
        for (number, line) in (1..).zip(head.lines()) {
            let Some((key, value)) = line.trim().split_once(':') else { continue };
            match key {
                "name" => name = Some(value.trim()).filter(|name| !name.is_empty()),
                "ID" => {
                    id = Some(
                        value
                            .trim()
                            .parse()
                            .map_err(|_| fault(number, "the ID is not a number"))?,
                    )
                }
                "field" | "field special" => {
                    fields.push(
                        Field::parse(value, layout).map_err(|reason| fault(number, &reason))?,
                    );
                }
                _ => {}
            }
        }
        let count = fields.len();
        let recipes = take_remarks(&mut fields);
        // It would print the remarks, and a floating-point number as its bits.
        let print_fmt = if fields.len() < count { "" } else { print_fmt };
        Ok(Self {
            recipes,
            system: system.to_owned(),
            name: name.ok_or_else(|| fault(1, "there is no `name:` line"))?.to_owned(),
            id: id.ok_or_else(|| fault(2, "there is no `ID:` line"))?,
            text: text.to_owned(),
            layout,
            common_count: fields
                .iter()
                .take_while(|field| field.name().starts_with("common_"))
                .count(),
            fields,
            print_fmt: print_fmt.trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned(),
        })
    }

    /// The event's system, such as `sched`.
    pub fn system(&self) -> &str {
        &self.system
    }

    /// The event's name, such as `sched_switch`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The id on the machine that the format came from.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The text that was parsed.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// The layout of the machine that the format came from.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The event's own fields.
    pub fn fields(&self) -> &[Field] {
        &self.fields[self.common_count..]
    }

    /// The fields that every event starts with, such as `common_pid`.
    pub fn common_fields(&self) -> &[Field] {
        &self.fields[..self.common_count]
    }

    /// The fields that the kernel leaves empty, and that a live source works out.
    pub fn recipes(&self) -> impl Iterator<Item = &Field> {
        self.recipes.iter().map(|&position| &self.fields[position])
    }

    /// Whether an expression may name one of those, so that the kernel cannot evaluate it.
    pub fn names_recipe(&self, expression: &str) -> bool {
        self.recipes().any(|field| expression.contains(field.name()))
    }

    /// What follows `print fmt:`.
    pub fn print_fmt(&self) -> &str {
        &self.print_fmt
    }

    /// A field, own or common, if there is one of that name.
    pub fn find_field(&self, name: &str) -> Option<&Field> {
        self.fields().iter().chain(self.common_fields()).find(|field| field.name() == name)
    }

    /// A field, own or common. The error names the nearest one.
    pub fn field(&self, name: &str) -> Result<&Field> {
        self.find_field(name).ok_or_else(|| Error::UnknownField {
            event: self.to_string(),
            field: name.to_owned(),
            nearest: nearest(name, self.fields.iter().map(Field::name)).map(str::to_owned),
            fields: self.fields().iter().map(|field| field.name().to_owned()).collect(),
        })
    }

    /// A handle on an integer or pointer field.
    pub fn int_field(&self, name: &str) -> Result<IntField> {
        let field = self.field(name)?;
        field.as_int().ok_or_else(|| self.wrong_type(field, "an integer"))
    }

    /// A handle on a string field. Arrays of bytes count, since some events keep text in them.
    pub fn text_field(&self, name: &str) -> Result<TextField> {
        let field = self.field(name)?;
        match field.shape {
            field::Shape::Text(handle) => Ok(handle),
            field::Shape::Array(extent, element) if element.size == 1 => Ok(TextField(extent)),
            _ => Err(self.wrong_type(field, "text")),
        }
    }

    /// The size of a payload that holds every field, dynamic data aside.
    pub fn min_payload_size(&self) -> usize {
        self.fields.iter().map(|field| field.offset() + field.size()).max().unwrap_or(0)
    }

    fn wrong_type(&self, field: &Field, wanted: &'static str) -> Error {
        let (field, type_name) = (field.name().to_owned(), field.type_name().to_owned());
        Error::FieldType { event: self.to_string(), field, type_name, wanted }
    }
}

/// Removes the fields that only say something of another, and gives the positions of those that have a recipe.
fn take_remarks(fields: &mut Vec<Field>) -> Vec<usize> {
    let prefixes = [EventFormat::FLOAT_PREFIX, EventFormat::RECIPE_PREFIX];
    let is_remark = |field: &mut Field| prefixes.iter().any(|it| field.name().starts_with(it));
    let remarks: Vec<_> = fields.extract_if(.., is_remark).collect();
    let mut recipes = Vec::new();
    for remark in &remarks {
        let [float, recipe] = prefixes.map(|prefix| {
            let name = remark.name().strip_prefix(prefix)?;
            fields.iter().position(|field| field.name() == name)
        });
        float.into_iter().for_each(|position| fields[position].make_float());
        recipes.extend(recipe);
    }
    recipes
}

/// Shows `system:name`.
impl std::fmt::Display for EventFormat {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}:{}", self.system, self.name)
    }
}
