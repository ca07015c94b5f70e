//! Which files are sent, and what the collector makes of them.

use std::fs;

use perfscope_testkit::{Output, Run, require};

use crate::remote::rig::{Place, busy, busy_with, curl, id, number, samples, total, uploads};

#[test]
fn host_each_build_is_sent_once_and_outlasts_its_file() {
    require!(perf_events(), program("cc"), program("curl"), program("debuginfod-find"));
    let place = Place::new();
    let collector = place.collector("");
    let url = &collector.url;
    let mut taken = 0;
    let mut run = |build, name| {
        let output = place.once(url, "", &place.copy(&busy(build), name)).success();
        taken += samples(&output);
        output
    };
    let first = run(1, "app").row("upload");
    assert_eq!(first["build_id"], id(1));
    assert_eq!(first["bytes"], fs::metadata(busy(1)).unwrap().len());
    assert_eq!(uploads(&run(1, "app")), [""; 0], "a second run");
    assert_eq!(uploads(&run(1, "renamed")), [""; 0], "a renamed copy");
    assert_eq!(uploads(&run(2, "app")), [id(2)], "a rebuilt binary");
    ["app", "renamed"].into_iter().for_each(|name| fs::remove_file(place.path(name)).unwrap());

    let report = place.report(url, "");
    assert_eq!(report.table("function").iter().map(|row| number(row, "self")).sum::<u64>(), taken);
    let [hot, hotter, cold] = ["hot", "hotter", "cold"].map(|symbol| total(&report, symbol));
    let share = (hot + hotter) as f64 / (hot + hotter + cold) as f64;
    assert!(hotter > 0 && hot > hotter && (0.6..0.9).contains(&share), "{hot} {hotter} {cold}");
    assert!(total(&report, "main") >= hot + hotter + cold, "the stacks reach main");

    let listing = place.ask("annotate", url, "hotter").success().table("instruction");
    let own = number(&report.row_where("function", "symbol", "hotter"), "self");
    assert_eq!(listing.iter().map(|row| number(row, "samples")).sum::<u64>(), own);
    assert!(listing.iter().all(|row| row["instruction"].is_string() && row["line"].is_u64()));
    let of_cold = place.ask("annotate", url, "cold").success().table("instruction");
    assert!([1, 2].iter().all(|&build| of_cold.iter().any(|row| row["build_id"] == id(build))));
    if cfg!(target_arch = "x86_64") {
        assert!(
            listing.iter().any(|row| row["instruction"].as_str().unwrap().contains("0x5ca1ab1e"))
        );
    }
    assert_eq!(collector.metric("symbol_loads_total"), 2, "each build's symbols are read once");
    assert_eq!(collector.metric("samples_total"), taken);

    for kind in ["executable", "debuginfo"] {
        assert!(
            fetched(&debuginfod_find(&place, url, kind, &id(2)).success())
                == fs::read(busy(2)).unwrap()
        );
    }
    debuginfod_find(&place, url, "executable", &id(3)).exits(1);
}

pub(crate) fn debuginfod_find(place: &Place, url: &str, kind: &str, id: &str) -> Run {
    let find = Run::new("debuginfod-find")
        .arg(kind)
        .arg(id)
        .env("DEBUGINFOD_URLS", url)
        .env("no_proxy", "*");
    find.env("DEBUGINFOD_CACHE_PATH", place.path("debuginfod"))
}

pub(crate) fn fetched(output: &Output) -> Vec<u8> {
    fs::read(output.stdout.trim()).unwrap()
}

#[test]
fn host_a_stripped_copy_does_not_block_a_richer_one() {
    require!(perf_events(), program("cc"), program("objcopy"), program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    let url = &collector.url;
    for (option, name) in
        [("--strip-all", "app"), ("--strip-debug", "named"), ("--only-keep-debug", "dwarf")]
    {
        Run::new("objcopy").arg(option).arg(busy(1)).arg(place.path(name)).success();
    }
    assert_eq!(place.once(url, "", &place.path("app")).success().row("upload")["kinds"], "code");
    assert_eq!(total(&place.report(url, ""), "hot"), 0);

    let upload = |name| place.agent(url, "--upload").arg(name).success();
    assert_eq!(upload("named").row("upload")["kinds"], "code-symbols");
    let report = place.report(url, "--inline");
    assert!(total(&report, "hot") > 0 && total(&report, "stir") == 0);
    let debuginfo = || curl(&format!("{url}/buildid/{}/debuginfo", id(1))).arg("-I").success();
    assert!(debuginfo().stdout.ends_with("404"), "a client would keep that in place of DWARF");
    assert_eq!(upload("dwarf").row("upload")["kinds"], "symbols-dwarf");
    let size = place.path("dwarf").metadata().unwrap().len();
    assert!(debuginfo().stdout.contains(&format!("x-debuginfod-size: {size}\r")));
    assert!(total(&place.report(url, "--inline"), "stir") > 0);
    assert!(uploads(&upload(busy(1).to_str().unwrap())).is_empty(), "it adds nothing to those");
}

#[test]
fn host_a_debug_file_beside_the_binary_goes_with_it() {
    require!(perf_events(), program("cc"), program("objcopy"));
    let place = Place::new();
    let collector = place.collector("");
    for (option, name) in [("--strip-all", "app"), ("--only-keep-debug", "app.debug")] {
        Run::new("objcopy").arg(option).arg(busy(1)).arg(place.path(name)).success();
    }
    assert_eq!(
        uploads(&place.once(&collector.url, "", &place.path("app")).success()),
        [id(1), id(1)]
    );
    assert!(total(&place.report(&collector.url, ""), "hot") > 0);
}

#[test]
fn host_a_file_with_no_build_id_goes_by_its_hash() {
    require!(perf_events(), program("cc"), program("sha256sum"));
    let (place, program) = (Place::new(), busy_with(&["-Wl,--build-id=none"]));
    let collector = place.collector("");
    let hash = format!("sha256-{}", &Run::new("sha256sum").arg(&program).success().stdout[..64]);
    assert_eq!(uploads(&place.once(&collector.url, "", &program).success()), [hash]);
    assert!(
        uploads(&place.once(&collector.url, "", &place.copy(&program, "other")).success())
            .is_empty()
    );
    assert!(total(&place.report(&collector.url, ""), "hot") > 0);
}

#[test]
fn host_a_denied_binary_stays_on_the_host() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    let program = place.copy(&busy(1), "secret");
    std::os::unix::fs::symlink(&program, place.path("link")).unwrap();
    for pattern in ["sec*", &id(1), "link", program.parent().unwrap().to_str().unwrap()] {
        let output = place.once(&collector.url, &format!("--deny {pattern}"), &program).success();
        assert!(uploads(&output).is_empty(), "{pattern}");
    }
    assert_eq!(place.files("store/v1/files"), [""; 0]);
    let report = place.report(&collector.url, "");
    assert_eq!(total(&report, "hot"), 0);
    assert!(
        report.stdout.contains(&format!("/secret ({})", id(1))),
        "the report says what it lacks"
    );
}

#[test]
fn host_retention_removes_profiles_and_then_their_files() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    place.once(&collector.url, "", &busy(1)).success();
    drop(collector);
    let kept = || place.files("store/v1/profiles").len() + place.files("store/v1/files").len();
    assert_eq!(kept(), 2);
    let collector = place.collector("--retain 1s");
    perfscope_testkit::wait_until("both are removed", || kept() == 0);
    place.ask("report", &collector.url, "").exits(1).says("further back than the collector keeps");
}

#[test]
fn host_a_binary_without_a_build_id_that_is_overwritten_lends_no_names_to_its_earlier_run() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    for (name, hot) in [("app", "-DHOT=in_1st"), ("second", "-DHOT=in_2nd")] {
        place.copy(&busy_with(&["-g0", "-Wl,--build-id=none", hot]), name);
    }
    let in_turn = "ln -s app one; ln -s app two; ./one 100; cp second app; ./two 100";
    let agent = place.agent(&collector.url, "--once -F 997 --no-kernel-callchain -- sh -c");
    agent.arg(in_turn).success();
    let second_in = |task| total(&place.report(&collector.url, task), "in_2nd");
    assert!(second_in("--comms one") == 0 && second_in("--comms two") > 0);
}
