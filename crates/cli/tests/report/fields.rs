//! `perf script -F`: whichever fields are printed, the profile is the same, or the error says what is missing.

use std::collections::BTreeMap;
use std::path::Path;

use perfscope_analyzers::report::FrameKind;
use perfscope_analyzers::samples::{Filter, StackText, Weigh};
use perfscope_testkit::{Run, Workload, require, scratch};

/// Its names can be taken for an address, a number, or both.
const WORKLOAD: &str = r#"
    #include <sys/mman.h>
    #include <sys/prctl.h>
    __attribute__((noinline)) void add(char *page) { *page = 1; }
    __attribute__((noinline)) void touch(int pages) {
        char *area = mmap(0, pages * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        while (pages--) add(area + pages * 4096);
    }
    int main(void) { prctl(PR_SET_NAME, "dd"); touch(9); prctl(PR_SET_NAME, "Pool 2"); touch(5); }"#;

/// The samples of each stack, leaf first, with or without the task at its root.
fn stacks(text: &StackText, with_tasks: bool) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    for profile in text.samples.iter().map(|samples| samples.profile(Some(Weigh::Samples), &[])) {
        for stack in profile.stacks() {
            let frames = stack.frames.iter().map(|&frame| profile.resolve(frame));
            let frames = frames.filter(|frame| with_tasks || frame.kind != FrameKind::Task);
            // Code without a name goes by its binary, if the text has that.
            let names = frames
                .map(|frame| if frame.name.starts_with(b"[") { b"?" } else { &frame.name[..] });
            let names =
                String::from_utf8_lossy(&names.collect::<Vec<_>>().join(&b';')).into_owned();
            *sums.entry(names).or_default() += stack.weight;
        }
    }
    sums
}

fn read(text: &str) -> perfscope_core::Result<StackText> {
    let mut text = StackText::read(text.as_bytes(), &Filter::default())?;
    text.damage.take().map_or(Ok(text), Err)
}

fn perf(home: &Path, words: &str) -> String {
    Run::new("perf").words(words).env("HOME", home).current_dir(home).success().stdout
}

#[test]
fn any_choice_of_fields_gives_the_same_stacks_or_names_what_is_missing() {
    require!(root(), program("perf"), program("cc"));
    let (folder, program) = (scratch(), Workload::c("toucher", WORKLOAD).flag("-O0").build());
    let all = "-q -N --no-bpf-event -k mono -e page-faults:u -c 1 -d -W -I --phys-data --data-page-size --sample-cpu";
    perf(folder.path(), &format!("record {all} -o perf.data -g {}", program.display()));
    for layout in ["", "--hide-call-graph"] {
        let script = |fields: &str| perf(folder.path(), &format!("script {layout} {fields}"));
        let plain = read(&script("")).unwrap();
        let leaves = |start: &str, task: &str| {
            let stacks = stacks(&plain, true).into_iter();
            stacks
                .filter(|(stack, _)| stack.starts_with(start) && stack.ends_with(task))
                .map(|(_, n)| n)
                .sum::<u64>()
        };
        assert_eq!([leaves("add;", ";dd"), leaves("add;", ";Pool_2")], [9u64, 5]);
        for fields in [
            "ip,sym",
            "comm,ip,sym",
            "addr,ip,sym,dso",
            "data_src,weight,ip,sym",
            "weight,ins_lat,ip,sym",
            "comm,weight,ip,sym",
            "comm,time,misc,tod,weight,ip,sym",
            "tid,ip,sym,dso",
            "period,ip,sym,symoff",
            "event,ip,sym",
            "cpu,time,ip,sym",
            "comm,period,ip,sym,phys_addr",
            "comm,tid,event,ip,sym",
            "comm,time,ip,sym,dso",
            "comm,pid,tid,period,addr,ip,sym",
            "+misc,+tod,+flags",
            "+addr,+data_src,+weight",
            "+iregs,+insn,+insnlen,+phys_addr,+data_page_size",
        ] {
            let text = read(&script(&format!("-F {fields}")))
                .unwrap_or_else(|error| panic!("{fields}: {error}"));
            let with_tasks = fields.starts_with(['+', 'c']) && !fields.starts_with("cpu");
            assert_eq!(
                stacks(&text, with_tasks),
                stacks(&plain, with_tasks),
                "{layout} -F {fields}"
            );
        }
        for (fields, lacking) in [
            ("comm,tid", "no addresses"),
            ("comm,tid,time,event,addr,sym,dso", "no addresses"),
            ("ip", "no symbols"),
            ("comm,tid,time,ip,dso", "no symbols"),
        ] {
            let error = read(&script(&format!("-F {fields}"))).unwrap_err().to_string();
            assert!(error.contains(lacking), "{layout} -F {fields}: {error}");
        }
    }
}

/// As perf 6.1 and 7.3 print the fields that are slow, or need hardware or a newer perf.
#[test]
fn source_lines_branches_and_offsets_change_no_name() {
    let heading = "app    4711   590.515620:     250000 cycles: ";
    let stack = |leaf: &str, end: &str| {
        format!("{heading}\n\t            11c3 {leaf}\n\t            11c3 add+0x4a (/w)\n{end}\n")
    };
    let one_line = |rest: &str| format!("             {heading}     5632d6e931b5 add+0x3c{rest}\n");
    for (text, expected) in [
        (stack("tiny+0x4a\n  w.c:6 (inlined)", ""), "tiny;add"),
        (stack("tiny+0x4a (inlined)", "\n|6        tiny: 1 2"), "tiny;add"),
        (
            stack("tiny+0x4a (inlined)", " 0x4005/0x4010/P/-/-/0  0x4001/0x4002/M/-/-/3 "),
            "tiny;add",
        ),
        (one_line(" (/w+0x11b5)"), "add"),
        (one_line(" (/w)\n  w.c:6 insn: 83 c0 01"), "add"),
        (one_line(" (/w) 0x4005 (/w)/0x4010 ([vdso])/P/-/-/0/COND/- "), "add"),
        (one_line(" main+0x5/add+0x0/P/-/-/0 \t IPC: 0.50 (1/2) "), "add"),
        (one_line(" (/w)\t\taddl $1, %eax"), "add"),
    ] {
        let read = read(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(stacks(&read, false), BTreeMap::from([(expected.into(), 1)]), "{text}");
        let profile = read.samples[0].profile(None, &[]);
        let kinds = profile.frames().map(|frame| (&frame.name[..], frame.kind, &frame.module[..]));
        let mut kinds = kinds.filter(|frame| frame.1 != FrameKind::Task);
        assert!(
            kinds.all(|frame| matches!(
                frame,
                (b"tiny", FrameKind::Inlined, _) | (b"add", _, b"/w" | b"")
            )),
            "{text}"
        );
    }
    let apart = stack("f (/w)", "") + "app    4711   590.515700: DEFERRED CALLCHAIN [cookie: 3]\n";
    assert!(read(&apart).unwrap_err().to_string().contains("--no-merge-callchains"));
}

#[test]
fn stacks_without_headings_are_counted_even_if_empty() {
    let text = read("\n\n\n\t            11c3 add\n\n\n\n").unwrap();
    assert_eq!(stacks(&text, true), BTreeMap::from([("?".into(), 2), ("add".into(), 1)]));
    assert!(text.notices.iter().all(|notice| notice.code() == "text_lacks_fields"));
    assert_eq!(text.notices.len(), 3);
}
