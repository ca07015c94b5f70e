//! From rustdoc's JSON to facts. A re-export from one of the libraries counts as the item itself.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::signature::{Crate, each, tagged, text};
use super::{IMPL, ITEM, Interface};

/// Traits that the compiler implements, and that programs hardly rely on.
const UNTOLD: [&str; 6] =
    ["Freeze", "UnsafeUnpin", "Unpin", "UnwindSafe", "RefUnwindSafe", "StructuralPartialEq"];

type Item<'a> = (Crate<'a>, &'a Value);

/// An item's kind and the path of its definition, which are the same in every crate's JSON.
type Key = String;

struct Walk<'a> {
    definitions: HashMap<Key, Item<'a>>,
    /// A trait's own crate can implement it for a type of another.
    impls: HashMap<Key, Vec<Item<'a>>>,
    interface: Interface,
}

impl Interface {
    /// The interface of those of the crates that have a file `CRATE.json` in `folder`.
    pub(in crate::release) fn from_rustdoc(folder: &Path, crates: &[String]) -> Result<Self> {
        let mut documents = Vec::new();
        for file in crates.iter().map(|name| folder.join(format!("{name}.json"))) {
            if file.exists() {
                let document = serde_json::from_slice::<Value>(&fs::read(&file)?);
                documents.push(document.with_context(|| file.display().to_string())?);
            }
        }
        let mut walk =
            Walk { definitions: HashMap::new(), impls: HashMap::new(), interface: Self::default() };
        documents.iter().for_each(|document| walk.learn(Crate(document)));
        for document in &documents {
            let root = Crate(document).item(&document["root"]);
            walk.item(text(&root["name"]), (Crate(document), root));
        }
        Ok(walk.interface)
    }
}

fn key(krate: Crate, id: &Value) -> Key {
    format!("{} {}", krate.summary(id)["kind"], krate.summary(id)["path"])
}

fn is_exhaustive(item: &Value) -> bool {
    !each(&item["attrs"]).any(|attribute| attribute == "non_exhaustive")
}

impl<'a> Walk<'a> {
    fn learn(&mut self, krate: Crate<'a>) {
        let items = krate.0["index"].as_object().into_iter().flat_map(|index| index.values());
        for item in items.filter(|item| item["crate_id"] == 0) {
            match tagged(&item["inner"]) {
                ("impl", block) if block["blanket_impl"].is_null() => {
                    let owner = key(krate, &block["for"]["resolved_path"]["id"]);
                    self.impls.entry(owner).or_default().push((krate, block));
                }
                _ if krate.summary(&item["id"]).is_null() => {}
                _ => drop(self.definitions.insert(key(krate, &item["id"]), (krate, item))),
            }
        }
    }

    fn item(&mut self, path: &str, (krate, item): Item<'a>) {
        let (kind, inner) = tagged(&item["inner"]);
        self.interface.add(path, ITEM, &krate.signature(item));
        if path.split("::").next() != krate.item(&krate.0["root"])["name"].as_str() {
            self.interface.reexported.insert(path.into());
        }
        let members = match kind {
            "module" => return self.contents(path, (krate, item)),
            "struct" => {
                let (_, shape) = tagged(&inner["kind"]);
                if shape.is_array() { shape } else { &shape["fields"] }
            }
            "enum" => &inner["variants"],
            "trait" => &inner["items"],
            _ => return,
        };
        let members: Vec<_> = each(members).map(|id| krate.item(id)).collect();
        members.iter().for_each(|member| self.member(path, (krate, member)));

        // What a program has to list in full: to add to it is a break too.
        let is_stripped = inner["kind"]["plain"]["has_stripped_fields"] == true
            || inner["has_stripped_variants"] == true
            || members.iter().any(|member| member.is_null());
        if is_exhaustive(item) && !is_stripped {
            let is_listed = |member: &&&Value| member["inner"]["function"]["has_body"] != true;
            let mut names: Vec<_> =
                members.iter().filter(is_listed).map(|member| text(&member["name"])).collect();
            names.sort_unstable();
            self.interface.add(path, ITEM, &format!("exactly {{{}}}", names.join(", ")));
        }
        if inner["is_dyn_compatible"] == true {
            self.interface.add(path, ITEM, "dyn");
        }

        for (krate, block) in self.impls.get(&key(krate, &item["id"])).cloned().unwrap_or_default()
        {
            if block["trait"].is_null() {
                each(&block["items"]).for_each(|id| self.member(path, (krate, krate.item(id))));
            } else if block["is_negative"] != true {
                let name = krate.path(&block["trait"]);
                if !UNTOLD.contains(&&*name) {
                    self.interface.add(path, IMPL, &name);
                }
            }
        }
    }

    fn member(&mut self, path: &str, (krate, member): Item<'a>) {
        if let Some(name) = member["name"].as_str() {
            self.interface.add(path, name, &krate.signature(member));
        }
    }

    fn contents(&mut self, path: &str, (krate, module): Item<'a>) {
        for item in each(&module["inner"]["module"]["items"]).map(|id| krate.item(id)) {
            let ("use", import) = tagged(&item["inner"]) else {
                self.item(&format!("{path}::{}", text(&item["name"])), (krate, item));
                continue;
            };
            let inside = format!("{path}::{}", text(&import["name"]));
            let local =
                Some((krate, krate.item(&import["id"]))).filter(|(_, it)| it["crate_id"] == 0);
            match local.or_else(|| self.definitions.get(&key(krate, &import["id"])).copied()) {
                Some(found) if import["is_glob"] == true => self.contents(path, found),
                Some(found) => self.item(&inside, found),
                None => self.interface.add(&inside, ITEM, "of another package"),
            }
        }
    }
}
