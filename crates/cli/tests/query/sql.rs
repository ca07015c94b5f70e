//! `sql` on the kernel.

use std::fs;

use perfscope_testkit::{Run, perfscope, require, scratch};

use crate::query::planted::{SEEK, calls, seeker};

fn sql(events: &str, query: &str, options: &str, calls: u64) -> Run {
    let run = perfscope!("sql", "-e", events, "--query", query, "--format", "json");
    run.words(options).arg("--").arg(seeker()).arg(calls.to_string())
}

#[test]
fn host_sql_counts_every_call() {
    require!(tracepoint(SEEK), program("cc"));
    let query = "SELECT count(*) AS n, sum(offset) AS sum, syscall(__syscall_nr) AS name FROM sys_enter_lseek";
    let row = sql(SEEK, query, "", calls()).success().row("query");
    assert_eq!([&row["n"], &row["sum"]], [calls(), calls() * (calls() - 1) / 2]);
    assert_eq!(row["name"], "lseek");
}

#[test]
fn live_where_terms_keep_events_in_the_kernel() {
    require!(tracepoint(SEEK), program("cc"));
    let events = format!("{SEEK}/offset>=100/alias=seek/");
    let query = "SELECT count(*) AS n FROM seek WHERE fd = 701 AND offset % 8 = 1";
    for (options, events_read) in [("", 100), ("--verify", 400), ("-N 9999", 400)] {
        let output = sql(&events, query, options, 500).success();
        assert_eq!(
            [&output.row("query")["n"], &output.row("summary")["events"]],
            [50, events_read],
            "{options}"
        );
    }
}

#[test]
fn stacks_are_a_column_and_kernel_addresses_have_names() {
    require!(tracepoint("kmem:kmem_cache_alloc"), tracepoint(SEEK), program("cc"));
    let query = "SELECT _stack, count(*) AS seeks FROM sys_enter_lseek WHERE _stack LIKE '%planted_seek;%' GROUP BY 1;
        SELECT count(*) AS allocations, sum(ksymbol(call_site) NOT LIKE '0x%') AS named FROM kmem_cache_alloc";
    let output = sql(&format!("{SEEK}//stack/,kmem:kmem_cache_alloc"), query, "", 100).success();
    let stacks = output.row_where("query", "statement", 1);
    assert_eq!(stacks["seeks"], 100);
    assert!(stacks["_stack"].as_array().unwrap().contains(&"planted_seek".into()), "{stacks}");
    let symbols = output.row_where("query", "statement", 2);
    assert!(
        symbols["allocations"].as_u64() > Some(0) && symbols["named"] == symbols["allocations"],
        "{symbols}"
    );
}

#[test]
fn host_symbolic_names_come_from_the_print_format() {
    require!(tracepoint("irq:softirq_entry"), program("cc"));
    let query = "SELECT symbolic(1) || ' ' || symbolic('vec', 3) || ' ' || symbolic('softirq_entry.vec', 99) AS names";
    assert_eq!(
        sql("irq:softirq_entry", query, "", 0).success().row("query")["names"],
        "TIMER NET_RX UNKNOWN"
    );
}

#[test]
fn a_database_file_holds_every_event_and_spares_the_old_one() {
    require!(tracepoint(SEEK), program("cc"), program("sqlite3"));
    let folder = scratch();
    let file = folder.path().join("events.db");
    fs::write(&file, "earlier").unwrap();
    let query = "SELECT count(*) AS n FROM sys_enter_lseek WHERE fd = 700";
    let output =
        sql(SEEK, query, "-i 5 --output2 events.db", 20_000).current_dir(&folder).success();
    assert_eq!(
        output.table("query").iter().map(|row| row["n"].as_u64().unwrap()).sum::<u64>(),
        5000
    );
    assert_eq!(output.row("inserts")["rows"], 20_000);
    let check = "PRAGMA integrity_check; PRAGMA user_version; SELECT count(DISTINCT offset), (SELECT sample_count FROM event_metadata) FROM sys_enter_lseek";
    assert_eq!(Run::new("sqlite3").arg(&file).arg(check).success().stdout, "ok\n1\n20000|20000\n");
    assert_eq!(fs::read(folder.path().join("events.db.old")).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);

    let output = perfscope!("sql", "-e", SEEK, "--output2", file, "--", seeker(), "7").success();
    assert!(output.stdout.contains("Total Inserts: 7"), "{output}");
}

#[test]
fn a_bad_query_is_refused_before_the_command_runs() {
    require!(tracepoint(SEEK));
    let folder = scratch();
    perfscope!(
        "sql",
        "-e",
        SEEK,
        "--query",
        "SELECT ofset FROM sys_enter_lseek",
        "--output2",
        "db",
        "--",
        "touch",
        "ran"
    )
    .current_dir(&folder)
    .exits(2)
    .says("did you mean offset?");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
