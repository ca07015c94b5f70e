//! Profile a warm JVM at 99 Hz, under 200 frames and at a large program: its slowdown, our CPU and memory, and the time to attach.

use anyhow::{Result, ensure};

use crate::measure::Bench;
use crate::measure::warm_server::WarmServer;

/// It has 200 idle threads. It works under 200 frames, or else runs the Java compiler over and over.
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
    let source = bench.scratch("Server.java");
    std::fs::write(&source, SERVER)?;
    let start = |kind| {
        WarmServer::start(|run| run.words("java -XX:+UseG1GC").arg(&source).arg(kind).arg(&source))
    };
    start("deep").profile_split(bench, "deep java")?;
    // The compiler's own pace drifts by more than the loss.
    let large = start("large").profile(bench, "large java", |folded| {
        ensure!(std::fs::read_to_string(folded)?.contains(";Server.main;"), "no Java frames");
        Ok(())
    });
    large.map(drop)
}
