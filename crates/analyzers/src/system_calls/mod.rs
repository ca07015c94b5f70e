//! Single system calls with their arguments, for the domains that show or sum them.
//!
//! eBPF copies what the arguments point at, and names the descriptors, while the call is made. Without it the rings
//! give the registers alone. Either way a reader hands out whole calls.

mod call;
mod choice;
mod constants;
mod decode;
mod kind;
mod line;
mod reader;
mod signal;
mod structures;
mod table;

pub(crate) use self::call::{Call, Length, Outcome};
pub use self::choice::CallList;
pub(crate) use self::line::CallPrinter;
pub(crate) use self::reader::{CallReader, UNDECODED};
pub(crate) use self::table::Flow;

/// The entries of one of the two tables, each as its words. An indented line carries on the one before.
fn entries(text: &'static str) -> Vec<Vec<&'static str>> {
    let mut entries: Vec<Vec<_>> = Vec::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match entries.last_mut().filter(|_| line.starts_with(' ')) {
            Some(entry) => entry.extend(line.split_whitespace()),
            None => entries.push(line.split_whitespace().collect()),
        }
    }
    entries
}
