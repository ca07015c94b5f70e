//! A format file, which also serves as the payload to print.
#![no_main]

use perfscope_tracefs::{EventFormat, Layout, NoEnvironment, Printer};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let layout = Layout::new(data.len() % 2 == 0, if data.len() % 4 < 2 { 4 } else { 8 });
    let Ok(format) = EventFormat::parse("test", data, layout) else { return };
    let printer = Printer::new(&format);
    for payload in [data, &data[data.len() / 2..], &[0; 128], &[0xff; 128], &[]] {
        printer.print(payload, &mut NoEnvironment, &mut Vec::new());
    }
    for field in format.fields().iter().take(8) {
        format.flag_table(field.name());
    }
});
