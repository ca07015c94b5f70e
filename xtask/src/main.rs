//! The project's own commands: tests, guests, benchmarks and fuzzing.

fn main() {}
