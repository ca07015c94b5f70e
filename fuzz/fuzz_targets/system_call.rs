//! The record of one system call, shown as a line, as JSON and in the sums of I/O.
#![no_main]

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::requests::IoTimes;
use perfscope_analyzers::{Analyzer, CallTrace, Run};
use perfscope_core::attr::{pmu, software};
use perfscope_core::system_calls::{CallRecord, EVENT};
use perfscope_core::{
    Attr, Catalog, CatalogEvent, Event, Origin, Progress, Result, Sink, Source, Target,
};

/// The record under every number, so that each kind of argument meets its pieces.
struct EveryCall(Catalog, Vec<u8>);

impl Source for EveryCall {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        for number in 0..=512u32 {
            let _ = sink.event(&Event::new(0, 1, 0, 7, 7, &self.1));
            self.1[8..12].copy_from_slice(&number.to_le_bytes());
        }
        Ok(Progress::Ended(2))
    }

    fn stop(&mut self) {}
}

libfuzzer_sys::fuzz_target!(|record: &[u8]| {
    if CallRecord::parse(record).is_none() {
        return;
    }
    let analyzers: [(Box<dyn Analyzer>, Format); 3] = [
        (Box::new(CallTrace::new()), Format::Text),
        (Box::new(CallTrace::new()), Format::Json),
        (Box::new(IoTimes::new()), Format::Text),
    ];
    for (mut analyzer, format) in analyzers {
        let event = CatalogEvent::new(EVENT, Attr::new(pmu::SOFTWARE, software::BPF_OUTPUT));
        let mut source = EveryCall(Catalog::new(vec![event], Origin::default()), record.to_vec());
        let mut output = Renderer::new(std::io::sink(), format);
        Run::new(Target::machine()).source(&mut source, &mut *analyzer, &mut output).unwrap();
    }
});
