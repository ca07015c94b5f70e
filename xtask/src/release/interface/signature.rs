//! Signatures from rustdoc's JSON, without what a caller cannot see: parameters' names, lifetimes' names, and the
//! module that defines a type.

use serde_json::Value;

/// One crate's JSON.
#[derive(Clone, Copy)]
pub(super) struct Crate<'a>(pub(super) &'a Value);

pub(super) fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The name and the content of an enum's variant.
pub(super) fn tagged(value: &Value) -> (&str, &Value) {
    let entry = value.as_object().and_then(|object| object.iter().next());
    entry.map_or((text(value), &Value::Null), |(tag, content)| (tag, content))
}

/// The parts that are not empty, between `open` and `close`; or nothing if there is none.
fn list([open, between, close]: [&str; 3], parts: impl Iterator<Item = String>) -> String {
    let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
    if parts.is_empty() { String::new() } else { format!("{open}{}{close}", parts.join(between)) }
}

const COMMAS: [&str; 3] = ["", ", ", ""];
const ANGLES: [&str; 3] = ["<", ", ", ">"];

fn when(flag: &Value, word: &'static str) -> &'static str {
    if flag == true { word } else { "" }
}

impl<'a> Crate<'a> {
    pub(super) fn item(self, id: &Value) -> &'a Value {
        &self.0["index"][id.to_string()]
    }

    pub(super) fn summary(self, id: &Value) -> &'a Value {
        &self.0["paths"][id.to_string()]
    }

    pub(super) fn signature(self, item: &Value) -> String {
        let (kind, inner) = tagged(&item["inner"]);
        let generics = self.generics(&inner["generics"]);
        match kind {
            "function" => {
                let prefix = [("is_unsafe", "unsafe "), ("is_async", "async ")]
                    .map(|(flag, word)| when(&inner["header"][flag], word));
                format!("{}fn{generics}{}", prefix.concat(), self.call(&inner["sig"]))
            }
            "struct_field" => self.type_(inner),
            "constant" | "assoc_const" | "static" => {
                format!("const {}", self.type_(&inner["type"]))
            }
            "type_alias" => format!("type{generics} = {}", self.type_(&inner["type"])),
            "variant" => {
                let (_, shape) = tagged(&inner["kind"]);
                let field = |id| {
                    let field = self.item(id);
                    format!("{}: {}", text(&field["name"]), self.signature(field))
                };
                let fields = each(if shape.is_array() { shape } else { &shape["fields"] });
                format!("variant{}", list([" {", ", ", "}"], fields.map(field)))
            }
            _ => format!("{kind}{generics}{}", self.bounds(": ", &inner["bounds"])),
        }
    }

    fn generics(self, generics: &Value) -> String {
        let parameter = |parameter: &Value| match tagged(&parameter["kind"]) {
            ("lifetime", _) => String::new(),
            (_, kind) if kind["is_synthetic"] == true => String::new(),
            (_, kind) => text(&parameter["name"]).to_owned() + &self.bounds(": ", &kind["bounds"]),
        };
        let predicate = |predicate: &Value| {
            let (_, predicate) = tagged(predicate);
            self.type_(&predicate["type"]) + &self.bounds(": ", &predicate["bounds"])
        };
        let predicates = each(&generics["where_predicates"]).map(predicate);
        list(ANGLES, each(&generics["params"]).map(parameter).chain(predicates))
    }

    fn bounds(self, open: &str, bounds: &Value) -> String {
        let bound = |bound| match tagged(bound) {
            ("trait_bound", bound) => self.path(&bound["trait"]),
            (_, lifetime) if lifetime == "'static" => "'static".into(),
            _ => String::new(),
        };
        list([open, " + ", ""], each(bounds).map(bound))
    }

    fn call(self, call: &Value) -> String {
        // A function's inputs have names, and those of `Fn` have none.
        let input = |input: &Value| self.type_(if input.is_array() { &input[1] } else { input });
        let output = list([" -> ", "", ""], [self.type_(&call["output"])].into_iter());
        format!("({}){output}", list(COMMAS, each(&call["inputs"]).map(input)))
    }

    pub(super) fn path(self, path: &Value) -> String {
        let defined = each(&self.summary(&path["id"])["path"]).last().map(text);
        let name = defined.or_else(|| text(&path["path"]).rsplit("::").next()).unwrap_or_default();
        let arguments = match tagged(&path["args"]) {
            ("parenthesized", call) => self.call(call),
            (_, angled) => {
                let types = each(&angled["args"]).map(|argument| self.type_(&argument["type"]));
                let bound = each(&angled["constraints"]).map(|it| {
                    let type_ = self.type_(&it["binding"]["equality"]["type"]);
                    format!("{} = {type_}", text(&it["name"]))
                });
                list(ANGLES, types.chain(bound))
            }
        };
        format!("{name}{arguments}")
    }

    fn type_(self, type_: &Value) -> String {
        let (kind, inner) = tagged(type_);
        let pointee =
            || format!("{}{}", when(&inner["is_mutable"], "mut "), self.type_(&inner["type"]));
        match kind {
            "resolved_path" => self.path(inner),
            "generic" | "primitive" => text(inner).into(),
            "borrowed_ref" if inner["lifetime"] == "'static" => format!("&'static {}", pointee()),
            "borrowed_ref" => format!("&{}", pointee()),
            "raw_pointer" => format!("*{}", pointee()),
            "slice" => format!("[{}]", self.type_(inner)),
            "array" => format!("[{};{}]", self.type_(&inner["type"]), text(&inner["len"])),
            "tuple" => format!("({})", list(COMMAS, each(inner).map(|part| self.type_(part)))),
            "impl_trait" => self.bounds("impl ", inner),
            "dyn_trait" => {
                list(["dyn ", " + ", ""], each(&inner["traits"]).map(|it| self.path(&it["trait"])))
            }
            "function_pointer" => format!("fn{}", self.call(&inner["sig"])),
            "qualified_path" => {
                format!("{}::{}", self.type_(&inner["self_type"]), text(&inner["name"]))
            }
            other => other.into(),
        }
    }
}
