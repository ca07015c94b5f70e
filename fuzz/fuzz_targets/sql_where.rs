//! Any WHERE clause: the filter made from it must not change the answer.

#![no_main]

use libfuzzer_sys::fuzz_target;
use perfscope_analyzers::query::Sql;
use perfscope_analyzers::{Collected, Run, TypedEvent};
use perfscope_core::{Script, Target};

/// Words that give a query a chance, an order or no end.
const UNSETTLED: [&str; 7] = ["random", "limit", "with", "blob", "printf", "format", "time"];

fuzz_target!(|clause: &str| {
    let lower = clause.to_ascii_lowercase();
    if clause.len() > 200 || UNSETTLED.iter().any(|word| lower.contains(word)) {
        return;
    }
    let mut script = Script::default();
    script.define("app:t", &["pid", "n", "comm"]).unwrap();
    for (time_ns, n) in (1..).zip(-3i64..9) {
        let comm = ["a", "b", ""][n.rem_euclid(3) as usize];
        let fields = [("pid", (n % 4).into()), ("n", n.into()), ("comm", comm.into())];
        script.event("app:t", time_ns, 0, 1, &fields).unwrap();
    }
    let events = TypedEvent::parse_list("app:t", "sql", &[]).unwrap();
    let mut sql = Sql::new(events).query(&format!("SELECT n FROM t WHERE {clause}")).verify(true);
    let mut output = Collected::default();
    let _ = Run::new(Target::machine()).source(&mut script, &mut sql, &mut output);
    if let Some(table) = output.table("verify") {
        assert_eq!(table.get(0, "differing").unwrap().as_u64(), Some(0));
    }
});
