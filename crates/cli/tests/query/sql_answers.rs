//! SQL on scripted events, where every answer is exact.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::query::Sql;
use perfscope_analyzers::report::Role;
use perfscope_core::{ErrorKind, Script};

use crate::query::planted::{lines, play};

/// Request i comes at i ms from thread i % 3, and its reply i % 10 + 1 microseconds later.
fn requests(count: i64) -> Script {
    let mut script = Script::default();
    script.define("app:request", &["id", "comm"]).unwrap();
    script.define("app:reply", &["id"]).unwrap();
    for id in 0..count {
        let (time_ns, tid) = (id as u64 * 1_000_000, 1 + id as u32 % 3);
        let comm = ["it's; -- a", "b"][id as usize % 2];
        script
            .event("app:request", time_ns, 0, tid, &[("id", id.into()), ("comm", comm.into())])
            .unwrap();
        script
            .event("app:reply", time_ns + (id as u64 % 10 + 1) * 1000, 1, tid, &[("id", id.into())])
            .unwrap();
    }
    script
}

fn sql(query: &str) -> Sql {
    Sql::new(
        TypedEvent::parse_list("app:request//index=id/,app:reply", "sql", Sql::ATTRIBUTES).unwrap(),
    )
    .query(query)
}

/// The rows of every statement in every interval, verified against plain tables.
fn ask(query: &str, interval_ns: Option<u64>) -> Vec<String> {
    let output = play(&requests(100), &mut sql(query).verify(true), interval_ns).unwrap();
    let tables = output.reports.iter().flat_map(|report| report.tables());
    tables.filter(|table| table.name() == "query").flat_map(lines).collect()
}

#[test]
fn shortcuts_change_no_answer() {
    for (query, expected) in [
        ("SELECT comm, count(*) FROM request GROUP BY 1", &["b 50", "it's; -- a 50"][..]),
        (
            "SELECT count(*) FROM request WHERE id BETWEEN 10 AND 19 AND comm = 'b' OR id IN (0, 98)",
            &["7"],
        ),
        ("SELECT count(*) FROM request WHERE comm = 'it''s; -- a'", &["50"]),
        ("SELECT count(*) FROM reply WHERE id < 5; SELECT max(id) FROM reply", &["5 1", "99 2"]),
        ("SELECT count(*) FROM request JOIN reply USING (id)", &["100"]),
        ("SELECT count(*) FROM request NATURAL JOIN reply", &["0"]),
        ("SELECT * FROM reply WHERE id = 4", &["2 2 4005000 1 1 2 4"]),
        (
            "SELECT event_system, field_count, sample_count, last_sample_time FROM event_metadata \
             WHERE table_name = 'reply' AND EXISTS (SELECT 1 FROM reply WHERE id = 1)",
            &["app 1 100 99010000"],
        ),
    ] {
        assert_eq!(ask(query, None), expected, "{query}");
    }
}

#[test]
fn tables_are_emptied_each_interval_but_the_users_own_are_kept() {
    let query =
        "CREATE TABLE IF NOT EXISTS past (n); INSERT INTO past SELECT count(*) FROM request;
        SELECT count(*), min(id), (SELECT sum(n) FROM past) FROM request";
    assert_eq!(ask(query, Some(40_000_000)), ["40 0 40 3", "40 40 80 3", "20 80 100 3"]);
}

#[test]
fn percentiles_are_exact() {
    let query =
        "SELECT median(id), percentile(id, 25), percentile_cont(id, 0.5), percentile_disc(id, 0.5),
        percentile(id, 100), median(NULL) FROM reply";
    assert_eq!(ask(query, None), ["49.5 24.75 49.5 49 99 -"]);
    let moving = "SELECT median(id) OVER (ORDER BY id ROWS 1 PRECEDING) FROM reply WHERE id < 3";
    assert_eq!(ask(moving, None), ["0", "0.5", "1.5"]);
}

#[test]
fn addresses_are_spelled_or_marked_as_bad() {
    let uuid = "x'000102030405060708090a0b0c0d0e0f'";
    for (call, expected) in [
        ("ipv4_str(x'7f000001')", "127.0.0.1"),
        ("ipv4_hstr(x'0100007f')", "127.0.0.1"),
        ("ipv4_str(0x0100007f)", "127.0.0.1"),
        ("ipv6_str(x'20010db8000000000000000000000001')", "2001:db8::1"),
        ("ipsa_str(x'02001f900a0000010000000000000000')", "10.0.0.1:8080"),
        ("ipsa_hstr(x'02001f900100000a0000000000000000')", "10.0.0.1:8080"),
        ("ipsa_str(x'0a00005000000000000000000000000000000000000000010000')", "[::1]:80"),
        (&format!("uuid_str({uuid})"), "00010203-0405-0607-0809-0a0b0c0d0e0f"),
        (&format!("guid_str({uuid})"), "03020100-0504-0706-0809-0a0b0c0d0e0f"),
        ("mac_str(x'02ab00000001')", "02:ab:00:00:00:01"),
        ("mac_str(x'02') || ipv4_str('text') || ipsa_str(x'0200')", "??????"),
        ("syscall(99999)", "99999"),
    ] {
        assert_eq!(ask(&format!("SELECT {call}"), None), [expected], "{call}");
    }
}

/// Without an index each of these compares 20,000 rows with 7,000 others, which would take minutes.
#[test]
fn time_window_joins_use_an_index() {
    let query = "SELECT count(*), sum(b._time - a._time) FROM request a JOIN reply b
            ON b._tid = a._tid AND b._time BETWEEN a._time AND a._time + 50000;
        SELECT sum(_time - (SELECT max(a._time) FROM request a WHERE a._tid = b._tid AND a._time < b._time))
            FROM reply b";
    let cpu_seconds = || rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).tv_sec;
    let start = cpu_seconds();
    let output = play(&requests(20_000), &mut sql(query), None).unwrap();
    let rows: Vec<_> = output.reports[0].tables().flat_map(lines).collect();
    assert_eq!(rows, ["20000 110000000 1", "110000000 2"]);
    assert!(cpu_seconds() - start < 8);
}

#[test]
fn counts_add_up_over_intervals_and_other_numbers_do_not() {
    use Role::{Counter, Gauge, Key};
    let cases: [(_, &[Role]); 6] = [
        (
            "SELECT _cpu, comm, count(*), sum(id) AS ids, sum(id) / count(*) AS mean, count(DISTINCT id) FROM request GROUP BY 1, 2",
            &[Key, Key, Counter, Counter, Gauge, Gauge],
        ),
        (
            "SELECT r._cpu cpu, count(*) n, sum(abs(id)) \"all\", max(id) id FROM request r GROUP BY cpu",
            &[Key, Counter, Counter, Gauge],
        ),
        (
            "SELECT id / 2 AS pair, id % 2, abs(id) size, sum(id) - sum(1) FROM request GROUP BY 1, id % 2, size ORDER BY 4",
            &[Key, Key, Key, Gauge],
        ),
        ("SELECT r.id, _tid AS thread, 2 * id FROM request r", &[Key, Key, Gauge]),
        ("SELECT * FROM (SELECT id, count(*) AS n FROM request GROUP BY 1)", &[Key, Counter]),
        ("WITH c AS (SELECT count(*) n FROM request GROUP BY id) SELECT max(n) n FROM c", &[Gauge]),
    ];
    for (query, expected) in cases {
        let output = play(&requests(4), &mut sql(query), None).unwrap();
        let columns = output.table("query").unwrap().columns();
        let roles: Vec<_> = columns.iter().map(|column| column.role()).collect();
        assert_eq!(roles, expected, "{query}");
    }
}

#[test]
fn bad_queries_are_refused_with_their_fix() {
    for (query, expected) in [
        ("SELEC 1", "syntax error"),
        ("SELECT 1; SELECT com FROM request", "did you mean comm?"),
        ("SELECT 1 FROM requests", "did you mean request?"),
        ("SELECT _stack FROM request", "add -g"),
        ("SELECT symbolic(id) FROM request", "no names"),
        ("SELECT ?", "parameters"),
        ("SELECT id FROM reply WHERE id\0 AND id = 1", "NUL character"),
        ("COMMIT", "must begin with"),
        ("DROP TABLE reply", "drops an event's table"),
        ("SELECT 'open", "unrecognized token"),
        (" ; -- nothing", "no query"),
    ] {
        let error = play(&requests(1), &mut sql(query), None).unwrap_err();
        assert!(
            error.to_string().contains(expected) && error.kind() == ErrorKind::Usage,
            "{query}: {error}"
        );
    }
}

#[test]
fn verify_notices_a_difference_and_a_late_error_fails_the_run() {
    let failure = |mut sql: Sql| play(&requests(9), &mut sql, None).unwrap_err().to_string();
    assert!(failure(sql("SELECT random()").verify(true)).contains("differs"));
    assert!(failure(sql("SELECT percentile(id, 101) FROM reply")).contains("from 0 to 100"));
}

/// A condition of `depth` levels, chosen by a generator that is the same in every run.
fn condition(state: &mut u64, depth: u32) -> String {
    const SIMPLE: [&str; 12] = [
        "id = 3",
        "7 > id",
        "id >= 05",
        "id <> 0x2",
        "id IN (1, 4, 9)",
        "id BETWEEN 2 AND 6",
        "id NOT BETWEEN 3 AND 8",
        "id = 1 + 1",
        "comm = 'b'",
        "request.comm != 'b'",
        "common_pid < 3",
        "id % 3",
    ];
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    let choice = (*state >> 33) as usize;
    if depth == 0 {
        return SIMPLE[choice % SIMPLE.len()].into();
    }
    let (a, b) = (condition(state, depth - 1), condition(state, depth - 1));
    match choice % 8 {
        0 | 1 => format!("{a} AND {b}"),
        2 | 3 => format!("{a} OR {b}"),
        4 => format!("({a}) AND ({b})"),
        5 => format!("NOT {a} AND {b}"),
        6 => format!("({a}) = ({b})"),
        _ => format!("id BETWEEN ({a}) AND {b}"),
    }
}

#[test]
fn no_mix_of_terms_changes_an_answer() {
    let (script, mut state) = (requests(12), 1);
    for round in 0..120 {
        let query =
            format!("SELECT id FROM request WHERE {}", condition(&mut state, round % 3 + 1));
        let output = play(&script, &mut sql(&query).verify(true), None).expect(&query);
        assert_eq!(lines(output.table("verify").unwrap()), ["1 0"], "{query}");
    }
}
