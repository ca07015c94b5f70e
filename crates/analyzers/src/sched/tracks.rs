//! Task states as a timeline, for the exports that draw one.

use crate::Context;
use crate::report::{Report, Timeline};
use crate::task_model::{Interval, Thread};

const TITLE: &str = "Task states";
/// `PID_MAX_LIMIT`. Tasks outside our pid namespace are numbered above it, clear of those inside.
const FOREIGN_TIDS: u32 = 1 << 22;

#[derive(Debug, Default)]
pub(super) struct Tracks(Option<Timeline>);

impl Tracks {
    /// Adds the interval's fresh part, if the output wants a timeline.
    #[inline]
    pub(super) fn add(&mut self, interval: &Interval, thread: &Thread, cx: &Context<'_>) {
        if cx.wants().timeline && interval.fresh_ns > 0 {
            self.draw(interval, thread);
        }
    }

    fn draw(&mut self, interval: &Interval, thread: &Thread) {
        let timeline = self.0.get_or_insert_with(|| Timeline::new(TITLE));
        let tid = thread.tid.unwrap_or(thread.kernel_tid.saturating_add(FOREIGN_TIDS));
        let start_ns = interval.end_ns - interval.fresh_ns;
        timeline.name_thread(thread.pid.unwrap_or(tid), tid, &*thread.name);
        timeline.span(tid, start_ns, interval.end_ns, interval.state.meaning());
    }

    pub(super) fn move_to(&mut self, report: &mut Report) {
        report.items.extend(self.0.take().map(Into::into));
    }
}
