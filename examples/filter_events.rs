//! Parses an event's format, compiles a filter and a key once, and runs them on payloads.
//!
//! On a live kernel, `TraceFs::find_or_mount()?.format("sched", "sched_wakeup")` gives the format.
#![allow(clippy::print_stdout)]

use perfscope_tracefs::{EventFormat, Expression, Input, Layout, NoEnvironment, Printer, Scope};

const FORMAT: &str = r#"name: wakeup
ID: 1
format:
    field:char comm[8]; offset:0; size:8; signed:0;
    field:int prio; offset:8; size:4; signed:1;

print fmt: "%s is %s", REC->comm, REC->prio < 100 ? "real-time" : "ordinary"
"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let format = EventFormat::parse("demo", FORMAT.as_bytes(), Layout::NATIVE)?;
    let filter = Expression::filter("comm ~ irq* || prio > 130", &format)?;
    let nice = Expression::compile("prio < 100 ? 0 : prio - 120", &Scope::of(&format))?;
    let printer = Printer::new(&format);
    println!("the kernel would be given: {:?}", filter.kernel_filter());

    let mut text = Vec::new();
    for (comm, prio) in [(b"irq/9\0\0\0", 49), (b"bash\0\0\0\0", 120), (b"backup\0\0", 139)] {
        let payload = [&comm[..], &i32::to_ne_bytes(prio)].concat();
        let input = Input::new(&payload);
        if filter.eval(&input, &mut NoEnvironment)? != 0 {
            text.clear();
            printer.print(&payload, &mut NoEnvironment, &mut text);
            println!(
                "{}, nice {}",
                String::from_utf8_lossy(&text),
                nice.eval(&input, &mut NoEnvironment)?
            );
        }
    }
    Ok(())
}
