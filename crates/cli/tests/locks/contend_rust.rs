//! As `contend turns` of contend.c, for Rust.

use std::hint::black_box;
use std::sync::{Condvar, Mutex, RwLock, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

static MUTEX: Mutex<()> = Mutex::new(());
static TABLE: RwLock<()> = RwLock::new(());

#[inline(never)]
fn hold_mutex(keep: &mut dyn FnMut()) {
    let held = MUTEX.lock();
    keep();
    black_box(drop(held));
}

#[inline(never)]
fn wait_mutex() {
    black_box(drop(MUTEX.lock()));
}

#[inline(never)]
fn hold_reader(keep: &mut dyn FnMut()) {
    let held = TABLE.write();
    keep();
    black_box(drop(held));
}

#[inline(never)]
fn wait_reader() {
    black_box(drop(TABLE.read()));
}

#[inline(never)]
fn hold_writer(keep: &mut dyn FnMut()) {
    let held = TABLE.read();
    keep();
    black_box(drop(held));
}

#[inline(never)]
fn wait_writer() {
    black_box(drop(TABLE.write()));
}

#[inline(never)]
fn idle_on_channel() {
    let (_sender, work) = mpsc::channel::<()>();
    black_box(work.recv().is_ok());
}

#[inline(never)]
fn idle_on_condition() {
    let queue = Mutex::new(());
    drop(Condvar::new().wait_while(queue.lock().unwrap(), |()| true));
}

fn take(name: &str, hold: fn(&mut dyn FnMut()), wait: fn()) {
    let mut waited = Duration::ZERO;
    for _ in 0..5 {
        let mut waiter = None;
        hold(&mut || {
            let (tell, task) = mpsc::channel();
            waiter = Some(thread::spawn(move || {
                tell.send(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
                let start = Instant::now();
                wait();
                start.elapsed()
            }));
            let place = task.recv().unwrap().join("wchan");
            while !fs::read_to_string(&place).unwrap().contains("futex") {
                thread::sleep(Duration::from_micros(200));
            }
            thread::sleep(Duration::from_millis(4));
        });
        waited += waiter.unwrap().join().unwrap();
    }
    println!(r#"{{"table":"planted","name":"{name}","waited_ns":{}}}"#, waited.as_nanos());
}

fn main() {
    thread::spawn(idle_on_channel);
    thread::spawn(idle_on_condition);
    take("mutex", hold_mutex, wait_mutex);
    take("reader", hold_reader, wait_reader);
    take("writer", hold_writer, wait_writer);
}
