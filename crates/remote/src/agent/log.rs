//! Brings what the agent's threads have to say to the one that has the output.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use perfscope_analyzers::render::printable;
use perfscope_analyzers::report::{Column, Report, Summary, Table};
use perfscope_analyzers::{Output, row};
use perfscope_core::{Error, Notice, Result, Totals};

use super::offers::Offer;

/// The same notice is not given again within this.
const QUIET_FOR: Duration = Duration::from_secs(600);

pub(super) enum News {
    Notice(Notice),
    Sampled(Totals),
    Sent,
    Dropped,
    Uploaded(Box<Offer>),
    Refused,
}

#[derive(Clone)]
pub(super) struct Teller(Sender<News>);

impl Teller {
    pub(super) fn send(&self, news: News) {
        // The log listens until every teller has gone.
        let _ = self.0.send(news);
    }

    pub(super) fn notice(&self, notice: Notice) {
        self.send(News::Notice(notice));
    }
}

pub(super) struct Log<'a> {
    pub(super) output: &'a mut dyn Output,
    told: HashMap<Notice, Instant>,
    totals: Totals,
    sent: u64,
    uploaded: u64,
    pub(super) dropped: u64,
    pub(super) refused: u64,
    /// The work goes on without its output, which fails the run only at the end.
    failure: Option<Error>,
}

impl<'a> Log<'a> {
    pub(super) fn new(output: &'a mut dyn Output) -> Self {
        let (told, totals) = Default::default();
        Self { output, told, totals, sent: 0, uploaded: 0, dropped: 0, refused: 0, failure: None }
    }

    /// Does `work` on another thread, and meanwhile prints its news.
    pub(super) fn during<T: Send>(&mut self, work: impl FnOnce(Teller) -> T + Send) -> T {
        let (teller, news) = channel();
        std::thread::scope(|scope| {
            let worker = scope.spawn(|| work(Teller(teller)));
            news.iter().for_each(|news| self.take(news));
            super::join(worker)
        })
    }

    pub(super) fn notice(&mut self, notice: &Notice) {
        self.told.retain(|_, when| when.elapsed() < QUIET_FOR);
        if !self.told.contains_key(notice) {
            self.told.insert(notice.clone(), Instant::now());
            self.output.notice(&notice.with_text(printable(notice.as_bytes())));
        }
    }

    fn take(&mut self, news: News) {
        match news {
            News::Notice(notice) => self.notice(&notice),
            News::Sampled(totals) => {
                self.totals.events += totals.events;
                self.totals.lost += totals.lost;
                self.totals.late += totals.late;
                self.totals.throttled += totals.throttled;
            }
            News::Sent => self.sent += 1,
            News::Dropped => self.dropped += 1,
            News::Refused => self.refused += 1,
            News::Uploaded(offer) => {
                self.uploaded += 1;
                let schema = Table::new("upload").with_columns([
                    Column::key("build_id").width(40),
                    Column::counter("bytes").width(10),
                    Column::detail("kinds").width(18),
                    Column::detail("file"),
                ]);
                let Offer { key, origin, binary } = &*offer;
                let size = binary.bytes().len() as u64;
                let cells = row![
                    key.id.to_string(),
                    size,
                    key.kinds.to_string(),
                    origin.as_os_str().as_bytes()
                ];
                let outcome = self.output.row(&schema, &cells).and_then(|()| self.output.flush());
                self.failure = self.failure.take().or(outcome.err());
            }
        }
    }

    /// The last table. `spooled` profiles still wait.
    pub(super) fn summarize(&mut self, spooled: u64) -> Result<()> {
        let Self {
            totals: Totals { events, lost, late, throttled, .. },
            sent,
            uploaded,
            dropped,
            ..
        } = *self;
        let table = Summary::new(events, lost, late, throttled)
            .with("profiles", sent)
            .with("spooled", spooled)
            .with("dropped", dropped)
            .with("files", uploaded)
            .table();
        self.output.line(
            format!("{events} samples taken; sent {sent} profiles and {uploaded} files").as_bytes(),
        )?;
        self.output.report(&Report::new().with(table))?;
        self.failure.take().map_or(Ok(()), Err)
    }
}
