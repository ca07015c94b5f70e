//! Synthetic files, laid out by hand, for the machines that we have no recording of.

use perfscope_testkit::{Run, require, scratch};
use perfscope_tracefs::recording::{Describer, Entry, Reader};

use crate::sample;

struct Machine {
    big_endian: bool,
    long: usize,
}

impl Machine {
    fn int(&self, value: u64, size: usize) -> Vec<u8> {
        if self.big_endian {
            value.to_be_bytes()[8 - size..].to_vec()
        } else {
            value.to_le_bytes()[..size].to_vec()
        }
    }

    fn counted(&self, bytes: &[u8], size: usize) -> Vec<u8> {
        [&self.int(bytes.len() as u64, size), bytes].concat()
    }

    fn header(&self, kind: u64, delta: u64) -> Vec<u8> {
        self.int(if self.big_endian { kind << 27 | delta } else { delta << 5 | kind }, 4)
    }

    fn event(&self, delta: u64, mut payload: Vec<u8>) -> Vec<u8> {
        payload.resize(payload.len().next_multiple_of(4), 0);
        match payload.len() as u64 {
            size @ ..=112 => [self.header(size / 4, delta), payload].concat(),
            size => [self.header(0, delta), self.int(size + 4, 4), payload].concat(),
        }
    }

    fn page(&self, time: u64, missed: Option<u64>, events: &[Vec<u8>]) -> Vec<u8> {
        let events = events.concat();
        let commit = events.len() as u64 | missed.map_or(0, |_| 3 << 30);
        let mut page = [
            self.int(time, 8),
            self.int(commit, self.long),
            events,
            self.int(missed.unwrap_or(0), self.long),
        ]
        .concat();
        page.resize(4096, 0);
        page
    }

    fn file(&self) -> Vec<u8> {
        let (long, big) = (self.long, self.big_endian);
        let field = |name: &str, offset: usize, size: usize| {
            format!("\tfield:{name};\toffset:{offset};\tsize:{size};\tsigned:0;\n")
        };
        let header_page = [
            field("u64 timestamp", 0, 8),
            field("local_t commit", 8, long),
            field("char data", 8 + long, 4088 - long),
        ];
        let bprint = format!(
            "name: bprint\nID: 6\nformat:\n{}{}\n{}{}{}\nprint fmt: \"%ps: %s\", (void *)REC->ip, REC->fmt\n",
            field("unsigned short common_type", 0, 2),
            field("int common_pid", 4, 4),
            field("unsigned long ip", 8, long),
            field("const char * fmt", 8 + long, long),
            field("u32 buf", 8 + 2 * long, 0),
        );
        let start = [
            self.int(6, 2),
            vec![0, 0],
            self.int(42, 4),
            self.int(0x1004, long),
            self.int(0x9000, long),
        ]
        .concat();
        let message = [start, b"hi\0\0".to_vec(), self.int(7, long), self.int(1 << 40, 8)].concat();
        let sample = || sample::payload_for(big);
        let padding = [self.header(29, 1), self.int(8, 4), vec![0; 4]].concat();
        let extend = [self.header(30, 5), self.int(2, 4)].concat();
        let cpus = [
            self.page(
                1000,
                None,
                &[
                    self.event(0, sample()),
                    padding,
                    extend,
                    self.event(10, [sample(), vec![0; 100]].concat()),
                ],
            ),
            self.page(2000, Some(12), &[self.event(3, message)]),
        ];
        let mut file = [
            [b"\x17\x08\x44tracing6\0".to_vec(), vec![big.into(), long as u8], self.int(4096, 4)]
                .concat(),
            [
                b"header_page\0".to_vec(),
                self.counted(header_page.concat().as_bytes(), 8),
                b"header_event\0".to_vec(),
                self.counted(b"", 8),
            ]
            .concat(),
            [self.int(1, 4), self.counted(bprint.as_bytes(), 8)].concat(),
            [
                self.int(1, 4),
                b"test\0".to_vec(),
                self.int(1, 4),
                self.counted(sample::format().text(), 8),
            ]
            .concat(),
            self.counted(b"00001000 t caller\n00002000 t other\n", 4),
            self.counted(b"0x9000 : \"%s %lu %llx\\n\"\n", 4),
            self.counted(b"42 waker\n", 8),
            [self.int(2, 4), b"flyrecord\0".to_vec()].concat(),
            [4096, 4096, 8192, 4096].map(|number| self.int(number, 8)).concat(),
        ]
        .concat();
        file.resize(4096, 0);
        [file, cpus.concat()].concat()
    }
}

const MACHINES: [Machine; 4] = [
    Machine { big_endian: false, long: 8 },
    Machine { big_endian: false, long: 4 },
    Machine { big_endian: true, long: 8 },
    Machine { big_endian: true, long: 4 },
];

fn read(file: Vec<u8>, lines: &mut Vec<String>) -> perfscope_tracefs::Result<()> {
    let mut reader = Reader::from_bytes(file)?;
    let mut describer = Describer::new(reader.metadata());
    while let Some(entry) = reader.next_entry()? {
        let mut text = Vec::new();
        lines.push(match entry {
            Entry::Event(event) => {
                describer.describe(&event, &mut text);
                format!(
                    "{} cpu{} {}: {}",
                    event.time_ns,
                    event.cpu,
                    event.tid,
                    String::from_utf8_lossy(&text)
                )
            }
            Entry::Missed(gap) => format!("{} cpu{} missed {:?}", gap.time_ns, gap.cpu, gap.count),
            _ => continue,
        });
    }
    Ok(())
}

#[test]
fn every_byte_order_and_word_size_reads_alike() {
    let text = "name=bash pid=1234 prio=-05 state=S|D+ path=/a b;c";
    let expected = [
        format!("1000 cpu0 42: {text}"),
        "2000 cpu1 missed Some(12)".to_owned(),
        "2003 cpu1 42: caller: hi 7 10000000000".to_owned(),
        format!("{} cpu0 42: {text}", 1000 + 1 + (2 << 27) + 5 + 10),
    ];
    for machine in MACHINES {
        let mut lines = Vec::new();
        read(machine.file(), &mut lines).unwrap();
        assert_eq!(lines, expected);
    }
}

#[test]
fn trace_cmd_reads_the_synthetic_files_as_we_do() {
    require!(program("trace-cmd"));
    let folder = scratch();
    for machine in MACHINES {
        let path = folder.path().join("trace.dat");
        std::fs::write(&path, machine.file()).unwrap();
        let report = Run::new("trace-cmd").words("report -N -t -i").arg(&path).success().stdout;
        for expected in
            ["0.268436472: sample:", "[12 EVENTS DROPPED]", "pid=1234", "caller: hi 7 10000000000"]
        {
            assert!(report.contains(expected), "{expected} in {report}");
        }
    }
}

#[test]
fn a_cut_file_gives_what_it_has_and_then_an_error() {
    let file = MACHINES[0].file();
    for length in (10..file.len()).step_by(13) {
        let mut lines = Vec::new();
        assert!(read(file[..length].to_vec(), &mut lines).is_err(), "{length}");
        assert!(
            length < 8192 || lines.iter().filter(|line| line.contains("cpu0 42")).count() == 2,
            "{length}"
        );
    }
}
