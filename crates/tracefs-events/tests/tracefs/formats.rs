use std::path::Path;

use perfscope_testkit::{corpus, files_in, require, scratch, unpack};
use perfscope_tracefs::{Error, EventFormat, Layout, NoEnvironment, Printer, TraceFs, Value};

use crate::sample;

#[test]
fn fields_read_the_same_in_both_byte_orders() {
    for big_endian in [false, true] {
        let (format, payload) =
            (sample::format_for(Layout::new(big_endian, 4)), sample::payload_for(big_endian));
        let value = |name| format.field(name).unwrap().value(&payload);
        assert_eq!(value("prio"), Value::Signed(-5));
        assert_eq!(value("big"), Value::Unsigned(u64::MAX - 1));
        assert_eq!(
            [value("name"), value("path"), value("tail")],
            [&b"bash"[..], b"/a b;c", b"end"].map(Value::Text)
        );
        assert!(matches!(value("args"), Value::Array(array) if array.iter().eq([7, 9])));
        assert_eq!(format.min_payload_size(), 72);
    }
}

#[test]
fn a_short_payload_reads_as_nothing() {
    let (format, payload) = (sample::format(), sample::payload());
    assert_eq!(format.int_field("pid").unwrap().get(&payload[..27]), None);
    assert_eq!(format.text_field("path").unwrap().read(&payload[..74]), b"/a");
}

#[test]
fn typos_name_the_nearest_field_and_event() {
    assert!(sample::format().field("pdi").unwrap_err().to_string().contains("did you mean `pid`?"));
    let root = scratch();
    let event = root.path().join("events/test/sample");
    std::fs::create_dir_all(&event).unwrap();
    std::fs::write(event.join("format"), sample::format().text()).unwrap();
    let tracefs = TraceFs::at(root.path());
    assert_eq!(
        tracefs.matching("t*", "sample").unwrap(),
        [("test".to_owned(), "sample".to_owned())]
    );
    for (system, name) in [("test", "sampel"), ("tset", "sample"), ("test/../test", "sample")] {
        assert!(
            tracefs
                .format(system, name)
                .unwrap_err()
                .to_string()
                .contains("did you mean `test:sample`?")
        );
    }
    assert!(matches!(TraceFs::at(event).format("test", "sample"), Err(Error::Io { .. })));
}

/// Whether its `print fmt` is followed.
fn exercise(format: &EventFormat) -> bool {
    let printer = Printer::new(format);
    for fill in [0, 1, 0xff] {
        printer.print(&vec![fill; format.min_payload_size()], &mut NoEnvironment, &mut Vec::new());
    }
    printer.follows_print_fmt()
}

fn check_scheduler_states(switch: &EventFormat) {
    let states = switch.flag_table("prev_state");
    assert_eq!(states[..2], [(1, "S".to_owned()), (2, "D".to_owned())]);
    assert!(
        matches!(states.last(), Some((256 | 512 | 1024 | 2048 | 4096, name)) if name == "+"),
        "{states:?}"
    );
}

fn collect(folder: &Path, formats: &mut Vec<EventFormat>) {
    for path in std::fs::read_dir(folder).expect("a folder").flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            collect(&path, formats);
        } else if path.ends_with("format") {
            let parsed = EventFormat::parse(
                "corpus",
                &std::fs::read(&path).expect("a file"),
                Layout::NATIVE,
            );
            formats.push(parsed.unwrap_or_else(|error| panic!("{}: {error}", path.display())));
        }
    }
}

#[test]
fn every_format_in_the_corpus_parses() {
    let mut formats = Vec::new();
    files_in(corpus!("formats")).iter().for_each(|archive| collect(&unpack(archive), &mut formats));
    let followed = formats.iter().filter(|format| exercise(format)).count();
    println!("print fmt is followed for {followed} of {}", formats.len());
    assert!(formats.len() > 3000 && followed * 100 > formats.len() * 93);
    formats
        .iter()
        .filter(|format| format.name() == "sched_switch")
        .for_each(check_scheduler_states);
    for softirq in formats.iter().filter(|format| format.name() == "softirq_entry") {
        assert_eq!(softirq.symbolic_table("vec")[3], (3, "NET_RX".to_owned()));
    }
}

#[test]
fn live_every_format_of_this_kernel_parses() {
    require!(tracepoints);
    let tracefs = TraceFs::find_or_mount().unwrap();
    // Other tests add and remove probes meanwhile.
    let names = tracefs
        .event_names()
        .unwrap()
        .into_iter()
        .filter(|event| !event.0.contains("probe") && !event.0.starts_with("perfscope"));
    let formats: Vec<_> =
        names.map(|(system, name)| tracefs.format(&system, &name).unwrap()).collect();
    let step = if perfscope_testkit::guest_kernel().is_some() { 10 } else { 1 };
    let followed = formats.iter().step_by(step).filter(|format| exercise(format)).count() * step;
    println!("print fmt is followed for {followed} of {}", formats.len());
    assert!(followed * 100 > formats.len() * 90);
    check_scheduler_states(&tracefs.format("sched", "sched_switch").unwrap());
    if let Some(exit) = formats
        .iter()
        .find(|format| format.name() == "kvm_exit" && format.find_field("isa").is_some())
    {
        assert!(
            exit.symbolic_table_when("exit_reason", &[("isa", 1)])
                .contains(&(12, "HLT".to_owned()))
        );
        assert!(
            exit.symbolic_table_when("exit_reason", &[("isa", 2)])
                .contains(&(0x78, "hlt".to_owned()))
        );
    }
}
