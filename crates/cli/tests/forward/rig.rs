//! Workloads, and a pusher whose events and clock the test chooses.

use std::path::PathBuf;
use std::sync::Arc;

use perfscope_core::forward::{LinkOptions, Pusher};
use perfscope_core::{Catalog, CatalogEvent, Event, Notice, Origin, Sink, monotonic_ns};
use perfscope_testkit::{Running, Workload};
use perfscope_tracefs::{EventFormat, Layout};

pub(crate) const ASK: &str = "syscalls:sys_enter_getpgid";
pub(crate) const ANSWER: &str = "syscalls:sys_enter_getsid";

/// Calls `getpgid(n)`, and 5 ms later `getsid(n)`, for 20 values of n from 7000.
pub(crate) fn twenty_pairs() -> PathBuf {
    let source = r#"
        #include <sys/prctl.h>
        #include <unistd.h>
        int main(void) {
            prctl(PR_SET_NAME, "twenty");
            for (int n = 7000; n < 7020; n++) { getpgid(n); usleep(5000); getsid(n); }
        }"#;
    Workload::c("twenty-pairs", source).build()
}

/// Where a run with `push=` listens.
pub(crate) fn address_of(pusher: &Running) -> String {
    perfscope_testkit::wait_until("the pusher to listen", || {
        assert!(!pusher.has_exited(), "{}", pusher.stderr());
        pusher.stderr().split_once("pushing at ").is_some_and(|(_, rest)| rest.contains('\n'))
    });
    let told = pusher.stderr();
    let (_, rest) = told.split_once("pushing at ").expect("it was seen");
    rest.lines().next().expect("a whole line").into()
}

/// Offers `app:tick`, which no kernel has, from a host whose clock is ahead of ours.
pub(crate) struct Planted {
    pub(crate) pusher: Pusher,
    ahead_ns: u64,
    pub(crate) sent: u64,
}

impl Planted {
    pub(crate) fn open(endpoint: &str, ahead_ns: u64, options: &LinkOptions) -> Self {
        let text = "name: tick\nID: 9\nformat:\n\
            \tfield:int common_pid;\toffset:0;\tsize:4;\tsigned:1;\n\n\
            \tfield:u64 n;\toffset:8;\tsize:8;\tsigned:0;\n\
            \tfield:void * site;\toffset:16;\tsize:8;\tsigned:0;\n\n\
            print fmt: \"n=%llu site=%ps\", REC->n, REC->site\n";
        let format = EventFormat::parse("app", text.as_bytes(), Layout::NATIVE).expect("a format");
        let mut origin = Origin::this_machine().expect("an origin");
        origin.hostname = "elsewhere".into();
        origin.wall_clock_offset_ns = origin.wall_clock_offset_ns.map(|ns| ns - ahead_ns as i64);
        let catalog = Catalog::new(vec![CatalogEvent::tracepoint(Arc::new(format))], origin);
        let endpoint = endpoint.parse().expect("an endpoint");
        let mut pusher = Pusher::open(&endpoint, options, &catalog).expect("a pusher");
        pusher.wait_for_puller();
        pusher.started(monotonic_ns() + ahead_ns);
        Self { pusher, ahead_ns, sent: 0 }
    }

    /// Sends `count` events of thread 1, with `size` bytes each, and gives their time on our clock.
    pub(crate) fn ticks(&mut self, count: u64, size: usize, site: u64) -> u64 {
        let (time_ns, mut payload) = (monotonic_ns(), vec![0; size.max(24)]);
        payload[16..24].copy_from_slice(&site.to_ne_bytes());
        for _ in 0..count {
            payload[8..16].copy_from_slice(&self.sent.to_ne_bytes());
            let _ = self.pusher.event(&Event::new(0, time_ns + self.ahead_ns, 0, 1, 1, &payload));
            self.sent += 1;
        }
        self.pusher.flush(time_ns + self.ahead_ns);
        time_ns
    }

    /// Keeps the link alive, with no events, until `condition` holds.
    pub(crate) fn idle_until(&mut self, what: &str, mut condition: impl FnMut() -> bool) {
        perfscope_testkit::wait_until(what, || {
            self.ticks(0, 0, 0);
            condition()
        });
    }

    /// Idles until the pusher has said `text`.
    pub(crate) fn hear(&mut self, text: &str) {
        perfscope_testkit::wait_until(text, || {
            self.ticks(0, 0, 0);
            self.pusher.take_notices().iter().any(|notice| notice.contains(text))
        });
    }

    pub(crate) fn finish(self) -> Vec<Notice> {
        self.pusher.finish(monotonic_ns() + self.ahead_ns)
    }
}
