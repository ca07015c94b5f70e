//! Profile a warm JVM at 99 Hz, under 200 frames and at a large program: its slowdown, our CPU and memory, and the time to attach.

use anyhow::{Result, ensure};
use perfscope_testkit::Run;

use super::python_stacks::{heavy_share, pace};
use crate::measure::{Bench, Cmd, close_answer, inputs, median};

const SECONDS: u32 = 20;
/// Has 200 idle threads. It splits its time 75:25 under 200 frames, or else runs the Java compiler over and over. It
/// prints its rounds and the time at each SIGUSR1.
const SERVER: &str = r#"
import java.util.concurrent.locks.LockSupport;

public class Server {
    static volatile long rounds;
    static long x = 3;
    static long spin(long x) { for (int i = 0; i < 8000; i++) x = x * x ^ i; return x; }
    static void heavy() { x = spin(spin(spin(x))); }
    static void light() { x = spin(x); }
    static void descend(int depth) {
        if (depth > 0) descend(depth - 1);
        else for (int round = 0; round < 20; round++) { heavy(); light(); }
    }
    public static void main(String[] words) {
        sun.misc.Signal.handle(new sun.misc.Signal("USR1"), it -> System.out.println(rounds + " " + System.nanoTime() / 1e9));
        for (int count = 0; count < 200; count++) new Thread(() -> { while (true) LockSupport.park(); }).start();
        var compiler = javax.tools.ToolProvider.getSystemJavaCompiler();
        for (boolean isDeep = words[0].equals("deep"); ; ) {
            if (isDeep) descend(200);
            else compiler.run(null, null, java.io.OutputStream.nullOutputStream(), "-d", words[1] + ".out", words[1]);
            if (++rounds == (isDeep ? 5000 : 300)) System.out.println("warm");
        }
    }
}
"#;

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let (source, folded) = (bench.scratch("Server.java"), bench.scratch("java.folded"));
    std::fs::write(&source, SERVER)?;
    for kind in ["deep", "large"] {
        let server = Run::new("taskset").args(["-c", &inputs::WORKLOAD_CPU.to_string(), "java"]);
        let server = server.arg("-XX:+UseG1GC").arg(&source).arg(kind).arg(&source);
        let server = server.timeout(std::time::Duration::from_secs(3600)).spawn();
        server.wait_for_stdout("warm\n");
        let profile = bench.perfscope()?.pin(inputs::TOOL_CPU);
        let profile = profile.words(&format!("profile -g -p {}", server.pid()));
        let ours =
            profile.clone().words(&format!("-F 99 --duration {SECONDS} --export")).arg(&folded);
        let idle = Cmd::new("sleep").arg("5");

        let attach = bench.time(&profile.words("-N 1"))?;
        let work = format!("{kind} java: attach, take one stack and report");
        bench.at_most(&work, 1e3 * attach.wall, 200.0, "ms");
        let mut figures = Vec::new();
        for _ in 0..bench.runs() {
            let (alone, _) = pace(&server, || idle.time_once())?;
            let (watched, usage) = pace(&server, || ours.time_once())?;
            if kind == "deep" {
                close_answer("the share of heavy", heavy_share(&folded)?, 0.75, 0.06)?;
            }
            ensure!(std::fs::read_to_string(&folded)?.contains(";Server.main;"), "no Java frames");
            figures.push([
                100.0 * usage.cpu / usage.wall,
                usage.peak_mb,
                100.0 * (1.0 - watched / alone),
            ]);
        }
        let rows =
            [("CPU", 1.0, "% of a core"), ("memory", 100.0, "MB"), ("the target's loss", 1.0, "%")];
        // The compiler's own pace drifts by more than the loss.
        let rows = rows.into_iter().take(if kind == "deep" { 3 } else { 2 });
        for (column, (what, limit, unit)) in rows.enumerate() {
            let figure = median(figures.iter().map(|run| run[column]));
            bench.at_most(&format!("{kind} java at 99 Hz: {what}"), figure, limit, unit);
        }
    }
    Ok(())
}
