//! The caps of agents and the collector, each passed under a limit on memory.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use perfscope_remote::{Client, Task};
use perfscope_testkit::{Run, Workload, patience, require, wait_until};

use crate::remote::grpc::{TAKEN, ZSTD, call, field, now_ns, number, post, profile, put_profile};
use crate::remote::outages::dead_end;
use crate::remote::rig::{Place, busy, curl, id};

#[test]
fn what_is_too_large_is_refused_before_it_is_held() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.bounded_collector("");
    let url = &collector.url;
    // Each of these blocks is 128 KiB of one byte.
    let gibibyte = [&ZSTD[..], &[2, 0, 16, 0].repeat(8192), &[1, 0, 0]].concat();
    let said_to_be_long = [&[0], &(33u32 << 20).to_be_bytes()[..]].concat();
    let file = [field(2, id(1)), number(5, (4 << 30) + 1)].concat();
    let deep_stack = field(13, field(2, vec![0; 3_000_000]));
    let empty_threads = field(12, "").repeat(2 << 20);
    for (answer, text) in [
        (call(&place, url, "PutProfile", &[field(1, gibibyte)]), "unpacks to more than 33554432"),
        (post(&place, url, "PutProfile", &said_to_be_long), "33554432 bytes"),
        (put_profile(&place, url, &[profile(1, now_ns(), 1, 1), empty_threads]), "2097152 entries"),
        (put_profile(&place, url, &[profile(1, now_ns(), 1, 1), deep_stack]), "65536 frames"),
        (call(&place, url, "Upload", &[file]), "more than 4294967296 bytes"),
    ] {
        assert!(answer.contains(text), "{text}: {answer}");
    }
    let collector = place.bounded_collector("--max-file-size 1K");
    let of_no_size = [field(2, id(1)), field(4, [0; 1000]), field(4, [0; 25])];
    assert!(call(&place, &collector.url, "Upload", &of_no_size).contains("more than 1024 bytes"));
    assert_eq!(place.files("store"), ["layout"]);
}

#[test]
fn of_33_uploads_at_once_one_is_put_off() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.bounded_collector("");
    let begin = |_| {
        let mut upload = TcpStream::connect(collector.address()).unwrap();
        let head = "POST /perfscope.collector.v1.Ingest/Upload HTTP/1.1\r\nhost: test\r\n\
                    content-type: application/grpc\r\ncontent-length: 99\r\n\r\n";
        upload.write_all(head.as_bytes()).map(|()| upload).unwrap()
    };
    let stalled: Vec<_> = (0..33).map(begin).collect();
    let refused = || collector.metric("refusals_total{reason=\"rate\"}");
    wait_until("one is refused", || refused() > 0);
    collector.process.wait_for_stderr("32 uploads are under way");
    assert_eq!(refused(), 1);
    drop(stalled);
    wait_until("there is room again", || {
        call(&place, &collector.url, "Upload", &[field(2, id(1))]).contains("not an ELF file")
    });
}

#[test]
fn connections_far_past_the_limit_are_closed() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.bounded_collector("--max-connections 1");
    let mut held: Vec<_> =
        (0..1 + 64 + 5).map(|_| TcpStream::connect(collector.address()).unwrap()).collect();
    held[69].set_read_timeout(Some(patience())).unwrap();
    assert_eq!(held[69].read(&mut [0]).unwrap(), 0);
    collector.process.wait_for_stderr("raise its --max-connections");
    drop(held);
    wait_until("there is room again", || {
        curl(&format!("{}/healthz", collector.url)).run().stdout.ends_with("200")
    });
}

#[test]
fn a_collector_runs_64_tasks_and_an_agent_4() {
    let place = Place::new();
    let collector = place.bounded_collector("");
    let (client, idler) =
        (Client::builder(&collector.url).build().unwrap(), Run::new("sleep").arg("600").spawn());
    let start = |host: &str| {
        let mut task = Task::new(Duration::from_secs(3600));
        (task.hosts, task.pids) = (vec![host.into()], vec![idler.pid()]);
        client.start_task(&task)
    };
    let ids: Vec<_> = (0..64).map(|n| start(if n < 5 { "web" } else { "none" }).unwrap()).collect();
    assert!(start("none").unwrap_err().to_string().contains("64 tasks are running"));
    client.stop_task(&ids[63]).unwrap();
    start("none").unwrap();

    let agent = place.agent(&collector.url, "--on-demand --no-kernel-callchain --host-name web");
    let told = agent.within(512, 120).spawn().wait_for_stderr("running 4 tasks already");
    assert!(told.contains(&format!("task {} failed", ids[4])), "{told}");
    assert_eq!(told.matches("starts").count(), 4, "{told}");
}

#[test]
fn a_huge_function_is_listed_by_its_samples_and_symbols_give_way() {
    require!(program("cc"), program("curl"));
    let source = r#"__asm__(".text\n.globl _start\n.type _start, %function\n"
        "_start: .skip (4 << 20) + 4\n.size _start, . - _start");"#;
    let flags =
        ["-nostdlib", "-static", "-Wl,-Ttext=0x800000", &format!("-Wl,--build-id=0x{}", id(7))];
    let huge = Workload::c("huge", source).no_default_flags().flags(flags).build();
    let place = Place::new();
    let collector = place.bounded_collector("--cache-size 4M");
    let url = &collector.url;
    place.agent(url, "--upload").arg(huge).success();
    let module = field(10, [field(1, "huge"), field(2, id(7))].concat());
    let parts =
        [profile(1, now_ns(), 5, 5), module, field(11, number(2, 0x80_0010)), field(12, "")];
    assert!(put_profile(&place, url, &parts).contains(TAKEN));

    let listing = place.ask("annotate", url, "_start").success();
    assert_eq!(listing.row("instruction")["samples"], 5);
    assert!(listing.to_string().contains("more than 4194304 bytes"), "{listing}");
    assert_eq!(collector.metric("symbol_loads_total"), 2, "once to name it, and once to list it");
}

#[test]
fn the_symbols_of_128_builds_are_kept() {
    require!(program("curl"));
    let place = Place::new();
    place.take_stored("store");
    let path = |build| place.path(&format!("store/v1/files/{}/code-symbols-dwarf", id(build)));
    let mut file = std::fs::read(path(5)).unwrap();
    let at = file.windows(20).position(|bytes| bytes == [5; 20]).unwrap();
    for build in 100..=228 {
        file[at..at + 20].fill(build);
        std::fs::create_dir(path(build).parent().unwrap()).unwrap();
        std::fs::write(path(build), &file).unwrap();
    }
    let collector = place.bounded_collector("");
    let loads = |run: u8, builds: std::ops::Range<u8>| {
        let mut parts =
            vec![profile(run, now_ns(), 1, 1), field(4, format!("h{run}")), field(12, "")];
        for (index, build) in (0..).zip(builds) {
            parts.extend([field(10, field(2, id(build))), field(11, number(1, index))]);
            parts.push(field(13, [number(2, index), number(3, 1)].concat()));
        }
        assert!(put_profile(&place, &collector.url, &parts).contains(TAKEN));
        place.report(&collector.url, &format!("--host h{run}"));
        collector.metric("symbol_loads_total")
    };
    assert_eq!([loads(1, 100..228), loads(2, 100..228)], [128, 128]);
    assert_eq!([loads(3, 228..229), loads(4, 101..102), loads(5, 100..101)], [129, 129, 130]);
}

#[test]
fn files_get_three_quarters_of_the_spool() {
    require!(program("cc"));
    let (place, size) = (Place::new(), busy(1).metadata().unwrap().len());
    let upload = |spool_bytes: u64| {
        let options = format!("--spool spool --spool-size {spool_bytes} --upload");
        place.agent(&dead_end(), &options).arg(busy(1)).within(256, 120).exits(1)
    };
    upload(size / 3 * 4 - 100).says("it is full; see --spool-size");
    assert_eq!(place.files("spool"), [""; 0]);
    upload(size / 3 * 4 + 10_000);
    assert_eq!(place.files("spool").len(), 2, "the file and its path");
}
