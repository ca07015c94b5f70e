//! Prints a function's instructions under their source lines.
//!
//! `cargo run --example disassemble -- [FILE FUNCTION]`; with no arguments, a function of its own.
#![allow(clippy::print_stdout)]

use std::error::Error;

use perfscope_symbols::Binary;

#[inline(never)]
fn triangle(side: usize) -> usize {
    side.wrapping_mul(side + 1) / 2
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    std::hint::black_box(triangle(arguments.len()));
    let (path, name) = match &arguments[..] {
        [path, name] => (path.as_str(), name.as_str()),
        [] => ("/proc/self/exe", "disassemble::triangle"),
        _ => return Err("give a file and a function, or nothing".into()),
    };

    let mut binary = Binary::open(path)?;
    let function =
        binary.functions_named(name).pop().ok_or(format!("{path} has no function {name}"))?;
    let mut shown = None;
    for instruction in binary.disassemble(&function)? {
        let frame = instruction.frames.innermost();
        let place = frame.file().zip(frame.line()).map(|(file, line)| format!("{file}:{line}"));
        if let Some(place) = place.as_ref().filter(|_| place != shown) {
            println!("{place}");
        }
        shown = place;
        println!("  {:8x}  {}", instruction.address, instruction.text);
    }
    Ok(())
}
