//! Small libraries through this toolchain's rustdoc, so that a change in its JSON is noticed.

use std::fs;
use std::process::Command;

use super::Interface;
use crate::process::Checked;

const OLD: &str = "
    pub mod report { pub struct Table { pub rows: u32 } impl Table { pub fn len(&self) -> usize { 0 } } }
    pub trait Sink { fn notice(&mut self, text: &str) {} }
    impl Sink for report::Table {}
    pub enum Closed { A(u8) }
    #[non_exhaustive] pub enum Open { A }
    #[derive(Clone)] pub struct Handle(u8);
    pub fn gone() {}";

/// The interface of `upper`, which can use `lower`.
fn interface(lower: &str, upper: &str) -> Interface {
    let folder = tempfile::tempdir().unwrap();
    let run = |tool: &str, line: &str| {
        let mut tool = Command::new(tool);
        tool.current_dir(&folder).env("RUSTC_BOOTSTRAP", "1").args(line.split(' '));
        tool.args(["--edition=2024", "--crate-type=lib", "-L."]).read().unwrap();
    };
    fs::write(folder.path().join("lower.rs"), lower).unwrap();
    fs::write(folder.path().join("upper.rs"), upper).unwrap();
    run("rustc", "lower.rs --emit=metadata");
    run("rustdoc", "lower.rs -Zunstable-options --output-format=json -o.");
    run("rustdoc", "upper.rs -Zunstable-options --output-format=json -o. --extern=lower");
    Interface::from_rustdoc(folder.path(), &["lower".into(), "upper".into()]).unwrap()
}

fn breaks(lower: &str, upper: &str) -> Vec<String> {
    let old = Interface::parse(&interface("", OLD).to_string());
    old.broken_by(&interface(lower, upper)).iter().map(ToString::to_string).collect()
}

#[test]
fn a_move_to_another_library_and_an_addition_break_nothing() {
    let lower =
        "pub mod model { mod table { pub struct Table { pub rows: u32 } } pub use table::Table;
        impl Table { pub fn len(&self) -> usize { 0 } pub fn more() {} } }";
    let (_, rest) = OLD.trim_start().split_once('\n').unwrap();
    let upper = format!("pub use lower::model as report; {}", rest.replace("{ A }", "{ A, B }"));
    assert_eq!(breaks(lower, &upper), [""; 0]);
}

#[test]
fn each_kind_of_break_is_found() {
    let new = OLD
        .replace("pub fn gone", "fn gone")
        .replace("&str) {}", "&String) {} fn required() where Self: Sized;")
        .replace("Table {}", "Table { fn required() {} }")
        .replace("A(u8)", "A(u8), B")
        .replace("rows: u32", "rows: u64")
        .replace("pub fn len", "fn len")
        .replace("Handle(u8)", "Handle(std::rc::Rc<u8>)");
    let expected = [
        "upper::Closed was `exactly {A}`, and is `exactly {A, B}`",
        "upper::Handle no longer implements Send",
        "upper::Handle no longer implements Sync",
        "upper::Sink::notice was `fn(&mut Self, &str)`, and is `fn(&mut Self, &String)`",
        "upper::Sink was `exactly {}`, and is `exactly {required}`",
        "upper::gone is gone",
        "upper::report::Table::len is no longer `fn(&Self) -> usize`",
        "upper::report::Table::rows was `u32`, and is `u64`",
    ];
    assert_eq!(breaks("", &new), expected);
}
