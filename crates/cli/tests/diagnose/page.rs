//! The HTML report of a million samples under hostile names, used in headless Chromium.

use std::fs;

use perfscope_analyzers::diagnose::Diagnose;
use perfscope_analyzers::export::Exporter;
use perfscope_analyzers::report::{HeatMap, Report, Unit};
use perfscope_analyzers::{Output, Wants};
use perfscope_core::attr::{flag, pmu, sample, software};
use perfscope_core::{
    Attr, Catalog, CatalogEvent, Event, Notice, Origin, Privilege, Progress, Result, SideBand,
    Sink, Source, Target, Words,
};
use perfscope_testkit::{Run, json, require, scratch};

const SAMPLES: u64 = 1_000_000;
const THREADS: u32 = 50;
const FUNCTIONS: u64 = 40;
const KERNEL: u64 = 0xffff_ffff_8100_0000;
const HOSTILE_TASKS: [&[u8]; 3] = [b"</script><b>\xff\n", b"<img src=x>\x1b[2J", b"\"'&<!--]]>"];

/// Threads take turns of 20 samples of 1 ms, in 64,000 distinct stacks. A quarter are in the system call `read`.
struct Samples(Catalog);

impl Source for Samples {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        for function in 0..=FUNCTIONS {
            let hostile = format!("f{function}</title></script><img src=x onerror=window.owned=1>");
            let name = if function == FUNCTIONS { b"__x64_sys_read" } else { hostile.as_bytes() };
            sink.side_band(
                0,
                &SideBand::KernelSymbol {
                    address: KERNEL + 64 * function,
                    len: 64,
                    name,
                    removed: false,
                },
            );
        }
        for tid in 1..=THREADS {
            sink.side_band(
                0,
                &SideBand::Name { pid: 1, tid, name: HOSTILE_TASKS[tid as usize % 3], exec: false },
            );
        }
        for number in 0..SAMPLES {
            let (time_ns, tid) =
                ((number + 1) * 1_000_000, (number / 20 % u64::from(THREADS)) as u32 + 1);
            let mut functions =
                [number % FUNCTIONS, number / 40 % FUNCTIONS, number / 1600 % FUNCTIONS];
            functions[2] = if number % 20 < 5 { FUNCTIONS } else { functions[2] };
            let chain = functions.map(|function| (KERNEL + 64 * function + 8).to_ne_bytes());
            let mut event = Event::new(0, time_ns, 0, 1, tid, &[]);
            (event.privilege, event.callchain) =
                (Privilege::Kernel, Words::new(chain.as_flattened()));
            let _ = sink.event(&event);
            if number % 20 == 19 {
                let switch = SideBand::Switch {
                    pid: 1,
                    tid,
                    cpu: 0,
                    out: true,
                    preempted: false,
                    other_tid: None,
                };
                sink.side_band(time_ns + 1_000_000, &switch);
            }
        }
        Ok(Progress::Ended((SAMPLES + 1) * 1_000_000))
    }

    fn stop(&mut self) {}
}

struct Page(Exporter);

impl Output for Page {
    fn report(&mut self, report: &Report) -> Result<()> {
        self.0.report(report).unwrap();
        Ok(())
    }

    fn notice(&mut self, _notice: &Notice) {}

    fn wants(&self) -> Wants {
        let mut wants = Wants::default();
        wants.timeline = true;
        wants
    }
}

#[test]
fn host_a_million_samples_make_a_small_page_that_runs_no_hostile_name() {
    require!(program("chromium"));
    let folder = scratch();
    let mut clock = Attr::new(pmu::SOFTWARE, software::CPU_CLOCK);
    (clock.flags, clock.sample_type) = (flag::CONTEXT_SWITCH, sample::CALLCHAIN);
    let mut source =
        Samples(Catalog::new(vec![CatalogEvent::new("cpu-clock", clock)], Origin::default()));
    let mut page = Page(Exporter::new(folder.path().join("page.html")).unwrap());
    perfscope_analyzers::Run::new(Target::machine())
        .source(&mut source, &mut Diagnose::new(), &mut page)
        .unwrap();
    let mut waits = HeatMap::new("waits", Unit::Nanoseconds);
    (0..SAMPLES).for_each(|number| waits.record(number * 1_000_000, 1000 + number % 5000));
    page.report(&Report::new().with(waits)).unwrap();
    page.0.finish().unwrap();
    let size = fs::metadata(folder.path().join("page.html")).unwrap().len();
    assert!(size < 8 << 20, "the page has {size} bytes");

    let driver = format!(
        "<body><iframe width=1300 height=900 src=page.html></iframe><script>{}</script>",
        include_str!("page.js")
    );
    fs::write(folder.path().join("driver.html"), driver).unwrap();
    let output = Run::new("chromium")
        .words("--headless --disable-gpu --disable-background-networking --dump-dom")
        .args(perfscope_testkit::need::root().map(|()| "--no-sandbox"))
        .args(["--allow-file-access-from-files", "--host-resolver-rules=MAP * ~NOTFOUND"])
        .args(["--enable-logging=stderr", "--user-data-dir=profile", "driver.html"])
        .env("HOME", folder.path())
        .current_dir(&folder)
        .success();
    // A script error or a blocked request would be logged.
    assert!(!output.stderr.contains("CONSOLE"), "{output}");
    let seen = output.row("seen");
    assert_eq!(seen["findings"], json!(["75.0% cpu", "25.0% syscall"]), "{seen}");
    assert_eq!(seen["parts"], json!([1, 1, 1]), "a timeline, a flame graph and a heat map");
    assert_eq!(seen["tids"], json!(["50", "1"]), "the first thread, sorted one way and the other");
    assert_eq!((&seen["harm"], &seen["shows_names"]), (&json!(false), &json!(true)));
}
