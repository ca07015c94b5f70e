//! Names addresses of a running process: here, some of our own.
//!
//! A profiler does the same with the addresses in its samples. It locates each at once, while the
//! mappings are as they were, and resolves it later, even after the process has gone.
#![allow(clippy::print_stdout)]

use perfscope_symbols::{Error, Symbolizer};

fn main() -> Result<(), Error> {
    let pid = std::process::id();
    let mut symbolizer = Symbolizer::builder().live(true).inlines(true).source_lines(true).build();
    symbolizer.scan_process(pid)?;

    let addresses = [main as *const () as u64, std::process::id as *const () as u64 + 4, 0x10];
    let locations = addresses.map(|address| symbolizer.locate(pid, address));
    symbolizer.exit(pid);

    for (address, location) in addresses.into_iter().zip(locations) {
        println!(
            "{address:#x} in {}",
            symbolizer.module(location).map_or("no module", |module| module.name())
        );
        for frame in &symbolizer.resolve(location) {
            let (name, file) = (frame.name().unwrap_or("?"), frame.file().unwrap_or("?"));
            let inlined = if frame.is_inlined() { " (inlined)" } else { "" };
            println!("    {name}{inlined} at {file}:{}", frame.line().unwrap_or(0));
        }
    }
    symbolizer.take_notices().iter().for_each(|notice| println!("note: {notice}"));
    Ok(())
}
