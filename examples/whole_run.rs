//! A whole run in one call, as the command line makes it: profile a command, keep the recording, print the table and
//! draw a flame graph. The same analyzer then reads the recording.

use perfscope_analyzers::render::Format;
use perfscope_analyzers::session::Session;
use perfscope_analyzers::{CpuProfile, Notice, Run};
use perfscope_core::Target;

#[allow(clippy::print_stderr)]
fn main() -> perfscope_core::Result<()> {
    let busy = Target::command(["sh", "-c", "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done"]);
    let live = Session::new(Run::new(busy))
        .record("busy.data")
        .results("-", Format::Text)
        .export("busy.svg")
        .console(|notice: &Notice| eprintln!("{}: {notice}", notice.code()))
        .run(&mut CpuProfile::new(999).stacks(true))?;

    let again = Session::new(Run::new(Target::machine()))
        .input("busy.data")
        .results("busy.json", Format::Json)
        .run(&mut CpuProfile::new(999).stacks(true))?;
    assert_eq!(again.totals.events, live.totals.events);
    Ok(())
}
