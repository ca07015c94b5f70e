use perfscope_tracefs::recording::{Entry, Reader};
use perfscope_tracefs::{NoEnvironment, Printer};

/// Each entry, printed from its made-up format and payload; then the warnings.
pub(crate) fn read(text: impl Into<Vec<u8>>) -> Vec<String> {
    let mut reader = Reader::from_bytes(text.into()).expect("a trace");
    let metadata = reader.metadata().clone();
    let mut lines = Vec::new();
    while let Some(entry) = reader.next_entry().expect("an entry") {
        let mut text = Vec::new();
        match entry {
            Entry::Event(event) => {
                let format = &metadata.formats()[event.format];
                Printer::new(format).print(event.payload, &mut NoEnvironment, &mut text);
                lines.push(format!("{format} {}", String::from_utf8_lossy(&text)));
            }
            Entry::Missed(gap) => lines.push(format!("missed {:?} by {}", gap.count, gap.time_ns)),
            _ => {}
        }
    }
    [&lines, metadata.warnings()].concat()
}

#[test]
fn fields_are_recovered_from_each_style_of_text() {
    let switch = "sched:sched_switch prev_comm=a b=c prev_pid=7 prev_prio=120 prev_state=D|K next_comm=k/0:1 next_pid=9 next_prio=-1";
    for (text, fields) in [
        (
            "sched_switch: prev_comm=a b=c prev_pid=7 prev_prio=120 prev_state=D|K ==> next_comm=k/0:1 next_pid=9 next_prio=-1",
            switch,
        ),
        ("sched_switch:   a b=c:7 [120] D|K ==> k/0:1:9 [-1]", switch),
        (
            "sched_wakeup: cat:43 [120] success=1 CPU:010",
            "sched:sched_wakeup comm=cat pid=43 prio=120 success=1 target_cpu=10",
        ),
        ("softirq_entry: vec=3 [action=NET_RX]", "irq:softirq_entry vec=3 action=NET_RX"),
        (
            "sched_stat_runtime: comm=12 pid=1 runtime=50 [ns]",
            "sched:sched_stat_runtime comm=12 pid=1 runtime=50",
        ),
        ("sys_read(fd: 3, count: 10)", "syscalls:sys_enter_read fd=3 count=16"),
        ("sys_read -> 0xfffffffffffffff5", "syscalls:sys_exit_read ret=-11"),
        (
            "sys_enter: NR 1 (a, 0, 0, 0, 0, 1)",
            "raw_syscalls:sys_enter id=1 args={0xa,0x0,0x0,0x0,0x0,0x1}",
        ),
        (
            "block_rq_issue: 8,16 WS 4096 () 99 + 8 [dd]",
            "block:block_rq_issue dev=8388624 rwbs=WS sector=99 nr_sector=8 bytes=4096 comm=dd",
        ),
        ("tracing_mark_write: B|1|x=1", "ftrace:tracing_mark_write buf=B|1|x=1"),
        ("vfs_read <-ksys_read", "ftrace:function function=vfs_read caller=ksys_read"),
    ] {
        for heading in [
            "  a-[1]-b-7   [001] 5.000123:",
            "<...>-7 (    6) [001] d.h2. 5.000123456:",
            "x-7 (-----) [001] .... 51:",
        ] {
            assert_eq!(read(format!("{heading} {text}\n")), [fields]);
        }
    }
}

#[test]
fn the_made_up_format_declares_the_states() {
    let line = "a-7 [0] 1.0: sched_switch: prev_comm=a prev_pid=7 prev_prio=1 prev_state=R+ ==> next_comm=b next_pid=9 next_prio=1";
    let mut reader = Reader::from_bytes(line.into()).unwrap();
    let metadata = reader.metadata().clone();
    let Some(Entry::Event(event)) = reader.next_entry().unwrap() else { panic!("no event") };
    let state = metadata.formats()[0].int_field("prev_state").unwrap().read(event.payload);
    assert!(metadata.formats()[0].flag_table("prev_state").contains(&(state, "+".to_owned())));
    assert_eq!(metadata.task_name(9), Some(&b"b"[..]));
}

#[test]
fn the_flags_column_gives_the_common_fields() {
    let mut reader = Reader::from_bytes("a-7 [0] dNh21 1.0: my_event: x=1".into()).unwrap();
    let Some(Entry::Event(event)) = reader.next_entry().unwrap() else { panic!("no event") };
    assert_eq!(event.payload[2..4], [0x2d, 0x12]);
}

#[test]
fn lines_are_sorted_and_nothing_is_invented_or_dropped_in_silence() {
    let text = "a-1 [0] 2.0: my_event: x=2 y=5\nnoise\nCPU:1 [LOST 4 EVENTS]\na-1 [1] 1.0: my_event: x=1\na-1 [1] 3.0: my_event: ";
    let expected = [
        "missed Some(4) by 1000000000",
        "my:my_event x=1 text=x=1",
        "my:my_event x=2 text=x=2 y=5",
        "skipped 2 line(s) that are not whole events, the first being line 2",
    ];
    assert_eq!(read(text), expected);
    assert_eq!(read(format!("\u{feff}{}", text.replace('\n', "\r\n"))), expected);
    assert_eq!(
        read(
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()
        ),
        expected
    );
}

#[test]
fn other_files_are_refused() {
    for bytes in
        [&b""[..], b"hello\n", b"\x7fELF\0\0", b"# tracer: function_graph\n 0)  1.0 us | f();\n"]
    {
        assert!(Reader::from_bytes(bytes.to_vec()).is_err());
    }
    assert!(read("# tracer: nop\n#\n").is_empty());
}

#[test]
fn trace_cmds_letters_mean_what_the_kernel_meant() {
    let states = |wakeup: &str, letters: &str| {
        let switch =
            |state| format!("a-7 [0] 2.0: sched_switch: a:7 [120] {state} ==> b:9 [120]\n");
        let switches: String = letters.split(' ').map(switch).collect();
        let lines = read(format!("a-7 [0] 1.0: sched_wakeup: b:9 [120] {wakeup}\n{switches}"));
        let state =
            |line: &String| Some(line.split_once("prev_state=")?.1.split(' ').next()?.to_owned());
        lines.iter().filter_map(state).collect::<Vec<_>>().join(" ")
    };
    // The old plugin on a new kernel, with and without an idle thread; on an old kernel; and the new plugin.
    assert_eq!(states("success=1 CPU:000", "R S D x X Z W"), "R S D P Z X I");
    assert_eq!(states("CPU:000", "S x"), "S P");
    assert_eq!(states("success=1 CPU:000", "S D|W x"), "S D|K x");
    assert_eq!(states("CPU:000", "X Z P I"), "X Z P I");
}
