//! `num-dist` and `expr`.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::export::Metrics;
use perfscope_analyzers::query::NumDist;
use perfscope_core::Script;
use perfscope_testkit::{perfscope, require};

use crate::query::planted::{SEEK, calls, lines, play, seeker};

#[test]
fn negative_numbers_stay_negative_on_each_cpu() {
    let mut script = Script::default();
    script.define("app:step", &["size"]).unwrap();
    for size in -50..=50i64 {
        script.event("app:step", 1, u32::from(size > 0), 7, &[("size", size.into())]).unwrap();
    }
    let analyzer =
        |list| NumDist::new(TypedEvent::parse_list(list, "num-dist", NumDist::ATTRIBUTES).unwrap());
    let rows = |mut analyzer: NumDist| {
        lines(play(&script, &mut analyzer, None).unwrap().table("distribution").unwrap())
    };
    assert_eq!(
        rows(analyzer("app:step//num=size/").larger_than(-10)),
        ["app:step 101 0 -50 0 0 45 49 50 60"]
    );
    assert_eq!(
        rows(analyzer("app:step//num=size/alias=s/").per_instance(true)),
        ["0 s 51 -1275 -50 -25 -25 -2 0 0", "1 s 50 1275 1 25.5 25 48 50 50"]
    );
    assert!(
        play(&script, &mut analyzer("app:step"), None)
            .unwrap_err()
            .to_string()
            .contains("num=FIELD")
    );
}

#[test]
fn prometheus_gets_no_histogram_that_lacks_some_intervals() {
    let page = |sizes: [i64; 3]| {
        let mut script = Script::default();
        script.define("app:step", &["size"]).unwrap();
        for (time_ns, size) in [0, 1500, 2500].into_iter().zip(sizes) {
            script.event("app:step", time_ns, 0, 7, &[("size", size.into())]).unwrap();
        }
        let events = TypedEvent::parse_list("app:step//num=size/", "", NumDist::ATTRIBUTES);
        let output = play(&script, &mut NumDist::new(events.unwrap()), Some(1000)).unwrap();
        let mut metrics = Metrics::new();
        output.reports.iter().for_each(|report| metrics.add(report));
        metrics.to_string()
    };
    assert!(page([5, 9, 7]).contains("values_sum{event=\"app:step\"} 21\n"));
    let signed = page([5, -9, 7]);
    assert!(signed.contains("total_value{event=\"app:step\"} 3\n"), "{signed}");
    assert!(!signed.contains("_values"), "{signed}");
}

#[test]
fn host_num_dist_sums_offsets_and_errors() {
    require!(tracepoint(SEEK), program("cc"));
    let (calls, list) = (
        calls() as i64,
        format!("{SEEK}//num=offset/,syscalls:sys_exit_lseek//num=ret/alias=ret/"),
    );
    let than = (calls - 4).to_string();
    let output = perfscope!(
        "num-dist",
        "-e",
        list,
        "--than",
        than,
        "--format",
        "json",
        "--",
        seeker(),
        calls.to_string()
    )
    .success();
    let offsets = output.row_where("distribution", "event", SEEK);
    assert_eq!(
        [&offsets["count"], &offsets["total"], &offsets["max"]],
        [calls, calls * (calls - 1) / 2, calls - 1]
    );
    let errors = output.row_where("distribution", "event", "ret");
    assert_eq!([&errors["total"], &errors["min"], &errors["max"]], [-9 * calls, -9, -9]);
    assert_eq!(output.table("event").len(), 3);
}

#[test]
fn expr_gives_each_result_and_survives_a_division_by_zero() {
    require!(tracepoint(SEEK), program("cc"));
    let output = perfscope!(
        "expr",
        "-e",
        SEEK,
        "-12 / (long)offset",
        "--format",
        "json",
        "--",
        seeker(),
        "5"
    )
    .success();
    let results: Vec<_> = output.table("event").iter().map(|row| row["result"].clone()).collect();
    assert_eq!(results, [-12, -6, -4, -3]);
    output.says("division by zero");
}
