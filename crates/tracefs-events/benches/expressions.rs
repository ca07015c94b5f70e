//! The cost for one event of reading a field, running an expression and printing.

use std::hint::black_box;

use criterion::Criterion;
use perfscope_tracefs::{Expression, Input, NoEnvironment, Printer, Result, Scope};

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/tracefs/sample.rs"]
mod sample;

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let (format, payload) = (sample::format(), sample::payload());

    let pid = format.int_field("pid")?;
    criterion
        .bench_function("field", |bench| bench.iter(|| black_box(&pid).read(black_box(&payload))));
    for (name, expression) in [
        ("key", Expression::compile("pid", &Scope::of(&format))?),
        ("arithmetic", Expression::compile("(pid << 8 | state) + args[1]", &Scope::of(&format))?),
        ("filter", Expression::filter("prio < 100 && pid != 0", &format)?),
        ("glob", Expression::filter("name ~ \"ba*\"", &format)?),
    ] {
        criterion.bench_function(name, |bench| {
            bench.iter(|| expression.eval(&Input::new(black_box(&payload)), &mut NoEnvironment))
        });
    }
    let (printer, mut out) = (Printer::new(&format), Vec::new());
    criterion.bench_function("print", |bench| {
        bench.iter(|| {
            out.clear();
            printer.print(black_box(&payload), &mut NoEnvironment, &mut out);
        });
    });
    criterion.final_summary();
    Ok(())
}
