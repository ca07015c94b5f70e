//! Prints how many CPUs this process may use.

fn main() -> std::io::Result<()> {
    println!("{}", std::thread::available_parallelism()?);
    Ok(())
}
