//! Profile a warm, stripped Go program at 99 Hz: its slowdown, our CPU and memory, and the time to attach.

use anyhow::Result;

use crate::measure::warm_server::WarmServer;
use crate::measure::{Bench, Cmd};

/// It works under 30 frames.
const SERVER: &str = r#"package main

import ("fmt"; "os"; "os/signal"; "sync/atomic"; "syscall"; "time")

var rounds, x int64 = 0, 3

//go:noinline
func spin() { for i := int64(0); i < 8000; i++ { x = x*x ^ i } }
func heavy() { spin(); spin(); spin() }
func light() { spin() }
func descend(depth int) {
	for depth == 0 { heavy(); light(); atomic.AddInt64(&rounds, 1) }
	descend(depth - 1)
}
func main() {
	asked, start := make(chan os.Signal, 1), time.Now()
	signal.Notify(asked, syscall.SIGUSR1)
	go descend(30)
	fmt.Println("warm")
	for range asked { fmt.Println(atomic.LoadInt64(&rounds), time.Since(start).Seconds()) }
}
"#;

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let (source, program) = (bench.scratch("server.go"), bench.scratch("go-server"));
    std::fs::write(&source, SERVER)?;
    Cmd::new("go")
        .arg("build")
        .arg("-ldflags=-s -w")
        .arg("-o")
        .arg(&program)
        .arg(&source)
        .output()?;
    WarmServer::start(|run| run.arg(&program)).profile_split(bench, "go")
}
