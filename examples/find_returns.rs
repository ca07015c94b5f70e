//! Lists where the functions of a program or library return, as a return probe finds them.
//!
//! `cargo run --example find_returns -- /usr/bin/ls`. With no path it reads its own `main`.
#![allow(clippy::print_stdout)]

use perfscope_symbols::Binary;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1);
    let mut binary = Binary::open(path.as_deref().unwrap_or("/proc/self/exe"))?;
    let functions =
        if path.is_some() { binary.functions() } else { binary.functions_named("main") };
    for function in functions {
        // The cold part of a function is read with the function itself.
        if !binary.is_function_start(function.address) {
            continue;
        }
        print!("{:#x} {}:", function.address, function.name);
        match binary.endings(function.address) {
            Ok(endings) => {
                endings.returns.iter().for_each(|address| print!(" returns at {address:#x};"));
                // After a tail call, it is the other function that returns.
                endings
                    .jumps
                    .iter()
                    .for_each(|jump| print!(" jumps at {:#x} to {:x?};", jump.address, jump.to));
                println!();
            }
            Err(why) => println!(" cannot be probed, as {why}"),
        }
    }
    Ok(())
}
