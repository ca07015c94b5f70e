//! A perf.data, printed with every record that is not a sample.
#![no_main]

use perfscope_analyzers::Run;
use perfscope_analyzers::record::{PerfScript, ScriptRecords as Kind};
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_core::recording::Recording;
use perfscope_core::{Target, perf_data};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if !perf_data::is_perf_data(data) {
        return;
    }
    let recording = Recording::from_bytes(data, "input").and_then(|it| it.with_records(true));
    let Ok(mut recording) = recording else { return };
    let kinds = vec![
        Kind::Task,
        Kind::Mmap,
        Kind::Switch,
        Kind::Lost,
        Kind::Round,
        Kind::Namespace,
        Kind::Cgroup,
        Kind::Bpf,
        Kind::TextPoke,
    ];
    let mut script = PerfScript::new().records(kinds).relative_times(true).max_depth(0);
    let mut output = Renderer::new(std::io::sink(), Format::Text);
    let _ = Run::new(Target::machine()).max_events(1000).source(
        &mut recording,
        &mut script,
        &mut output,
    );
});
