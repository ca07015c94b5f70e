//! A whole analyzer: bytes written, by task. It runs unchanged on a recording. Live, it needs root.

use std::collections::BTreeMap;

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::{Analyzer, Context, Needs, Run, TaskName, row};
use perfscope_core::{Event, EventRequest, Result, Slot, Target};
use perfscope_tracefs::IntField;

#[derive(Default)]
struct Writers {
    returned: Option<IntField>,
    bytes: BTreeMap<TaskName, i64>,
}

impl Analyzer for Writers {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([
            EventRequest::tracepoint("syscalls", "sys_exit_write").with_filter("ret > 0")
        ])
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        self.returned = Some(slots[0].require_format()?.int_field("ret")?);
        Ok(())
    }

    fn event(&mut self, _slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let written = self.returned.map_or(0, |field| field.read(event.payload));
        *self.bytes.entry(cx.task_name(event.tid)).or_default() += written;
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        let mut table =
            Table::new("writer").column(Column::key("comm")).column(Column::counter("bytes"));
        for (name, bytes) in std::mem::take(&mut self.bytes) {
            table.push(row![name, bytes]);
        }
        Report::new().with(table)
    }
}

fn main() -> Result<()> {
    let target = Target::command(["sh", "-c", "head -c 5000 /dev/zero | wc -c"]);
    Run::new(target)
        .live(&mut Writers::default(), &mut Renderer::new(std::io::stdout(), Format::Text))?;
    Ok(())
}
