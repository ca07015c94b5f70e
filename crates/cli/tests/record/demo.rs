//! The recording that `demo` falls back on.

use std::fs::{self, File};
use std::path::Path;

use perfscope_analyzers::report::Report;
use perfscope_analyzers::{Analyzer, Collected, Context, Needs};
use perfscope_core::attr::sample;
use perfscope_core::perf_data::Writer;
use perfscope_core::{
    Catalog, Event, EventKind, EventRequest, Mapping, Origin, Privilege, SideBand, Slot, Source,
    Target, Words, recording,
};
use perfscope_testkit::{Run, Workload, scratch};

#[test]
fn the_demo_shows_names_where_the_kernel_permits_nothing() {
    let source = r#"
        #include <errno.h>
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(int count, char **words) {
            struct sock_filter code[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
            };
            struct sock_fprog program = {4, code};
            if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) return 99;
            return execv(words[1], words + 1);
        }"#;
    let (folder, container) = (scratch(), Workload::c("like-a-container", source).build());
    let demo = Run::new(container).args([env!("CARGO_BIN_EXE_perfscope"), "demo"]);
    let output = demo.current_dir(folder.path()).success().says("a recording of the same workload");
    let share = |function| {
        let row = output.stdout.lines().find(|line| line.ends_with(function)).unwrap();
        row.split_whitespace().nth(1).unwrap().trim_end_matches('%').parse::<f64>().unwrap()
    };
    assert!(
        (70.0..80.0).contains(&share("::parse_request"))
            && (20.0..30.0).contains(&share("::render_reply"))
    );
    let row = output.stdout.lines().find(|line| line.starts_with("syscalls:sys_enter")).unwrap();
    assert_eq!(row.split_whitespace().nth(2), Some("50"));
    assert!(
        fs::read_to_string(folder.path().join("perfscope-demo.svg"))
            .unwrap()
            .contains("parse_request")
    );
}

const PID: u32 = 100;
const FUNCTION_SIZE: u64 = 16;

/// Copies a recording with each stack unwound, and each function at an address of its own in a perf map.
struct Condenser {
    writer: Writer,
    functions: Vec<String>,
    end_ns: u64,
}

impl Analyzer for Condenser {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([EventRequest::new(EventKind::Recorded)])
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let frames = cx.stack(event).map(|stack| cx.frames(stack)).unwrap_or_default();
        let names: Vec<_> =
            frames.iter().map(|frame| String::from_utf8_lossy(&frame.name).into_owned()).collect();
        // The program's start-up is not the workload.
        let Some(root) = names.iter().position(|name| name.ends_with("::serve_requests")) else {
            return;
        };
        self.end_ns = event.time_ns;
        let addresses = names[..=root].iter().map(|name| {
            let known = self.functions.iter().position(|known| known == name);
            let number = known.unwrap_or_else(|| {
                self.functions.push(name.clone());
                self.functions.len() - 1
            });
            (number as u64 + 1) * FUNCTION_SIZE + 1
        });
        let callchain: Vec<u8> = addresses.flat_map(u64::to_ne_bytes).collect();
        let mut copy = Event::new(slot.index, event.time_ns, event.cpu, PID, PID, event.payload);
        (copy.callchain, copy.privilege, copy.period) =
            (Words::new(&callchain), Privilege::User, event.period);
        copy.ip = copy.callchain.get(0).unwrap();
        self.writer.event(&copy).unwrap();
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }
}

/// Makes `demo.data` and `demo.map` from the recording that `DEMO_RECORDING` names. Record it in a guest with
/// `perfscope record --call-graph dwarf,32768 -e cpu-clock/freq=997,name=cpu-clock/ -e 'syscalls:sys_*_clock_nanosleep'
/// -- perfscope demo --workload`.
#[test]
#[ignore = "it rewrites source files"]
fn condense_a_new_recording() {
    let mut raw = recording::open(std::env::var_os("DEMO_RECORDING").unwrap()).unwrap();
    let mut catalog = Catalog::new(raw.catalog().events.clone(), Origin::default());
    catalog.origin.arch.clone_from(&raw.catalog().origin.arch);
    for event in &mut catalog.events {
        event.attr.sample_type &= !(sample::REGS_USER | sample::STACK_USER);
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/record");
    let file = File::create(folder.join("demo.data")).unwrap();
    let mut writer = Writer::builder().compress(19).create(file, "demo.data", &catalog).unwrap();
    let mut code = Mapping::default();
    (code.pid, code.tid, code.len, code.path, code.executable) =
        (PID, PID, 1 << 20, b"//anon", true);
    writer
        .side_band(0, &SideBand::Name { pid: PID, tid: PID, name: b"perfscope", exec: false })
        .unwrap();
    writer.side_band(0, &SideBand::Map(code)).unwrap();

    let mut condenser = Condenser { writer, functions: Vec::new(), end_ns: 0 };
    let run = perfscope_analyzers::Run::new(Target::machine());
    run.source(&mut raw, &mut condenser, &mut Collected::default()).unwrap();
    condenser.writer.finish(condenser.end_ns).unwrap();
    let line = |(name, number): (&String, u64)| {
        format!("{:x} {FUNCTION_SIZE:x} {name}\n", number * FUNCTION_SIZE)
    };
    fs::write(
        folder.join("demo.map"),
        condenser.functions.iter().zip(1..).map(line).collect::<String>(),
    )
    .unwrap();
}
