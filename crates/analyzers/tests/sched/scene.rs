//! Scheduler events written by hand, and what an analyzer makes of them.

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::{Analyzer, Run};
use perfscope_core::{
    Catalog, Loss, Progress, Result, Scope, Script, SideBand, Sink, Source, Target, UnderWay,
};
use perfscope_tracefs::{EventFormat, Layout};
use serde_json::Value;

pub(crate) const R: i64 = 0;
pub(crate) const S: i64 = 1;
pub(crate) const D: i64 = 2;
pub(crate) const DEAD: i64 = 16;
pub(crate) const PREEMPTED: i64 = 256;

const SWITCH: &str = r#"name: sched_switch
ID: 100
format:
	field:unsigned short common_type;	offset:0;	size:2;	signed:0;
	field:int common_pid;	offset:4;	size:4;	signed:1;

	field:char prev_comm[16];	offset:8;	size:16;	signed:0;
	field:pid_t prev_pid;	offset:24;	size:4;	signed:1;
	field:int prev_prio;	offset:28;	size:4;	signed:1;
	field:long prev_state;	offset:32;	size:8;	signed:1;
	field:char next_comm[16];	offset:40;	size:16;	signed:0;
	field:pid_t next_pid;	offset:56;	size:4;	signed:1;
	field:int next_prio;	offset:60;	size:4;	signed:1;

print fmt: "prev_pid=%d prev_state=%s%s next_pid=%d", REC->prev_pid, REC->prev_state & 255 ? __print_flags(REC->prev_state & 255, "|", { 1, "S" }, { 2, "D" }, { 16, "X" }, { 128, "I" }) : "R", REC->prev_state & 256 ? "+" : "", REC->next_pid
"#;

/// Task N is named `tN` and has priority 100 + N. Times are in nanoseconds.
#[derive(Clone)]
pub(crate) struct Scene {
    pub(crate) script: Script,
    /// Whether the events claim to be only those that some tasks fired.
    pub(crate) of_some_tasks: bool,
    wakeup: &'static str,
}

impl Scene {
    pub(crate) fn new() -> Self {
        Self::with_wakeups(&["sched:sched_wakeup"])
    }

    /// [`Scene::wake`] fires the first of `wakeups`.
    pub(crate) fn with_wakeups(wakeups: &[&'static str]) -> Self {
        Self::on_kernel(
            EventFormat::parse("sched", SWITCH.as_bytes(), Layout::NATIVE).unwrap(),
            wakeups,
        )
    }

    pub(crate) fn on_kernel(switch: EventFormat, wakeups: &[&'static str]) -> Self {
        let mut script = Script::default();
        script.add_format(switch);
        for name in wakeups.iter().chain(&["sched:sched_wakeup_new"]) {
            script.define(name, &["comm", "pid", "common_flags"]).unwrap();
        }
        script
            .define("sched:sched_migrate_task", &["comm", "pid", "orig_cpu", "dest_cpu"])
            .unwrap();
        Self { script, of_some_tasks: false, wakeup: wakeups.first().copied().unwrap_or_default() }
    }

    pub(crate) fn switch(
        &mut self,
        time: u64,
        cpu: u32,
        prev: u32,
        state: i64,
        next: u32,
    ) -> &mut Self {
        self.switch_as(time, cpu, prev, [prev, next], state)
    }

    /// A switch whose sample carries `tid`, as in a pid namespace.
    pub(crate) fn switch_as(
        &mut self,
        time: u64,
        cpu: u32,
        tid: u32,
        [prev, next]: [u32; 2],
        state: i64,
    ) -> &mut Self {
        let names = [prev, next].map(|tid| format!("t{tid}"));
        let [prev, next] = [prev, next].map(i64::from);
        let fields = [
            ("common_pid", prev.into()),
            ("prev_comm", names[0].as_str().into()),
            ("prev_pid", prev.into()),
            ("prev_prio", (100 + prev).into()),
            ("prev_state", state.into()),
            ("next_comm", names[1].as_str().into()),
            ("next_pid", next.into()),
            ("next_prio", (100 + next).into()),
        ];
        self.script.event("sched:sched_switch", time, cpu, tid, &fields).unwrap();
        self
    }

    pub(crate) fn wake(&mut self, time: u64, waker: u32, woken: u32) -> &mut Self {
        self.fire(self.wakeup, time, waker, woken, 0)
    }

    pub(crate) fn born(&mut self, time: u64, parent: u32, child: u32) -> &mut Self {
        self.fire("sched:sched_wakeup_new", time, parent, child, 0)
    }

    pub(crate) fn fire(
        &mut self,
        event: &str,
        time: u64,
        waker: u32,
        woken: u32,
        flags: i64,
    ) -> &mut Self {
        let name = format!("t{woken}");
        let fields = [
            ("comm", name.as_str().into()),
            ("pid", i64::from(woken).into()),
            ("common_flags", flags.into()),
        ];
        self.script.event(event, time, 0, waker, &fields).unwrap();
        self
    }

    pub(crate) fn migrate(&mut self, time: u64, tid: u32, from: i64, to: i64) -> &mut Self {
        let name = format!("t{tid}");
        let fields = [
            ("comm", name.as_str().into()),
            ("pid", i64::from(tid).into()),
            ("orig_cpu", from.into()),
            ("dest_cpu", to.into()),
        ];
        self.script.event("sched:sched_migrate_task", time, 0, 0, &fields).unwrap();
        self
    }

    /// `/proc` shows a task in this state, in one kernel function.
    pub(crate) fn found(&mut self, time: u64, tid: u32, state: u8, cpu: u32) -> &mut Self {
        let mut thread = UnderWay::default();
        (thread.pid, thread.tid, thread.state, thread.cpu) = (tid, tid, state, cpu);
        thread.kernel_frames = b"pipe_read\n";
        self.script.side_band(time, SideBand::UnderWay(thread));
        self
    }

    pub(crate) fn lose(&mut self, start: u64, end: u64) -> &mut Self {
        self.script.lost(Loss::new(start, end, 1, 9));
        self
    }

    pub(crate) fn run(&self, analyzer: impl Analyzer) -> Rows {
        self.run_as(Run::new(Target::machine()), analyzer)
    }

    pub(crate) fn run_as(&self, run: Run, analyzer: impl Analyzer) -> Rows {
        let text = self.render(run, analyzer, Format::Json);
        Rows(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    pub(crate) fn render(&self, run: Run, mut analyzer: impl Analyzer, format: Format) -> String {
        let mut output = Renderer::new(Vec::new(), format);
        let mut catalog = self.script.catalog().clone();
        catalog
            .events
            .iter_mut()
            .filter(|_| self.of_some_tasks)
            .for_each(|event| event.scope = Scope::Target);
        run.source(&mut Relabelled(self.script.clone(), catalog), &mut analyzer, &mut output)
            .unwrap();
        output.flush().unwrap();
        String::from_utf8(output.get_ref().clone()).unwrap()
    }
}

struct Relabelled(Script, Catalog);

impl Source for Relabelled {
    fn catalog(&self) -> &Catalog {
        &self.1
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        self.0.advance(sink, wanted_ns)
    }

    fn stop(&mut self) {
        self.0.stop();
    }
}

pub(crate) struct Rows(Vec<Value>);

impl Rows {
    /// These columns of each row of a table, as `a b; a b`.
    pub(crate) fn of(&self, table: &str, columns: &str) -> String {
        let cells = |row: &Value| {
            let cell =
                |name| row.get(name).unwrap_or_else(|| panic!("no {name} in {row}")).to_string();
            columns.split(' ').map(cell).collect::<Vec<_>>().join(" ").replace('"', "")
        };
        self.0.iter().filter(|row| row["table"] == table).map(cells).collect::<Vec<_>>().join("; ")
    }

    pub(crate) fn mention(&self, text: &str) -> bool {
        self.0.iter().any(|row| row["table"] == "note" && row.to_string().contains(text))
    }
}
