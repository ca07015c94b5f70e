//! Asks why a command is slow, and reads the findings as data. As root it sees the most.

use perfscope_analyzers::diagnose::Diagnose;
use perfscope_analyzers::report::Cell;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::Target;

#[allow(clippy::print_stdout)]
fn main() -> perfscope_core::Result<()> {
    // The shell only waits, and so does cat. The critical path leads through both to the sleep.
    let script = "(sleep 0.2; echo) | cat > /dev/null";
    let mut diagnose = Diagnose::new().target_words(format!("-- sh -c '{script}'"));
    let mut output = Collected::default();
    Run::new(Target::command(["sh", "-c", script])).live(&mut diagnose, &mut output)?;

    let Some(findings) = output.table("finding") else { return Ok(()) };
    for row in 0..findings.rows().len() {
        let text = |column| findings.get(row, column).and_then(Cell::as_str).unwrap_or_default();
        let share = findings.get(row, "share").and_then(Cell::as_f64).unwrap_or_default();
        println!("{:3.0}% {}: {}", 100.0 * share, text("kind"), text("summary"));
        println!("     next: {}", text("next"));
    }
    // These say what could not be seen.
    findings.notes().iter().for_each(|note| println!("note: {note}"));
    Ok(())
}
