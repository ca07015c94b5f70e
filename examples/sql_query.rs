//! Pairs requests with their replies in SQL. The events are synthetic, so it needs no privilege;
//! `Run::live` would take them from the kernel.

use perfscope_analyzers::query::Sql;
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::{Run, TypedEvent};
use perfscope_core::{Result, Script, Target};

const QUERY: &str = "
    SELECT request.port, count(*) AS calls, percentile(reply._time - request._time, 99) AS p99_ns
    FROM request JOIN reply
        ON reply._tid = request._tid AND reply._time BETWEEN request._time AND request._time + 900000
    GROUP BY request.port";

fn main() -> Result<()> {
    let mut script = Script::default();
    script.define("app:request", &["port"])?;
    script.define("app:reply", &[])?;
    for number in 0..1000 {
        let (port, latency_ns) = if number % 4 == 0 { (443, 700_000) } else { (80, 20_000) };
        let start_ns = number * 1_000_000;
        script.event("app:request", start_ns, 0, 42, &[("port", port.into())])?;
        script.event("app:reply", start_ns + latency_ns, 0, 42, &[])?;
    }

    let events = TypedEvent::parse_list("app:request,app:reply", "sql", Sql::ATTRIBUTES)?;
    let mut output = Renderer::new(std::io::stdout(), Format::Text);
    Run::new(Target::machine()).source(
        &mut script,
        &mut Sql::new(events).query(QUERY),
        &mut output,
    )?;
    Ok(())
}
