//! `top`, and `profile -i` on a terminal: the hottest functions, as they are sampled.
//!
//! The browser has a thread of its own, so that neither a slow terminal nor a large tree holds up the rings.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use perfscope_core::{Error, ErrorKind, Event, Result, Slot, Target};
use rustc_hash::FxHashMap;

use super::browser::{Browser, Choices, Leave};
use super::display::Display;
use super::whole_run::WholeRun;
use super::{Key, Screen};
use crate::render::{Format, Renderer, time_of};
use crate::report::{FrameKind, Item, Profile, Report, Table, Unit};
use crate::samples::{Annotate, Filter, SampledThread, Samples, SamplesBuilder, View, Weight};
use crate::{Analyzer, Context, CpuProfile, Gives, Needs, StackEntry, StackId};

const REFRESH_NS: u64 = 1_000_000_000;
/// The last table's headings and notes, and the prompt after it.
const LINES_AROUND_ROWS: usize = 9;
/// The sampled addresses that are kept for annotations.
const MAX_PLACES: usize = 1 << 20;

/// Shows a [`CpuProfile`] on a screen while it runs. At the end it prints the table of the whole run.
pub struct LiveProfile {
    profile: CpuProfile,
    /// With an interval the ticks refresh the view; without, it does so itself.
    has_interval: bool,
    screen: Option<Box<dyn Screen>>,
    browsing: Option<Browsing>,
    whole: WholeRun,
    passed_over: u64,
    places: FxHashMap<StackEntry, Weight>,
    /// When the run began, and when the view was last refreshed.
    times_ns: Option<(u64, u64)>,
    /// The lines that the screen had as it was opened.
    height: usize,
}

/// The run's side of the browser's thread.
struct Browsing {
    thread: JoinHandle<Result<()>>,
    mailbox: Arc<Mailbox>,
    questions: Receiver<Question>,
}

/// The filter of an annotation, and where to send that.
type Question = (Filter, Sender<Result<Report>>);

#[derive(Default)]
struct Mailbox(Mutex<Option<News>>);

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Option<News>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum News {
    Samples(Box<Refresh>),
    Ended,
}

struct Refresh {
    /// The latest interval and the whole run, each with its length.
    spans: [(Profile, u64); 2],
    /// What their weights count.
    what: &'static str,
    lost: u64,
}

impl std::fmt::Debug for LiveProfile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LiveProfile").field("profile", &self.profile).finish_non_exhaustive()
    }
}

impl LiveProfile {
    /// A view that is refreshed every second.
    pub fn new(profile: CpuProfile, screen: impl Screen + 'static) -> Self {
        Self {
            profile,
            has_interval: false,
            screen: Some(Box::new(screen)),
            browsing: None,
            whole: WholeRun::new(""),
            passed_over: 0,
            places: FxHashMap::default(),
            times_ns: None,
            height: 0,
        }
    }

    /// Says that the run has an interval, which then refreshes the view.
    #[must_use]
    pub fn has_interval(mut self, has_interval: bool) -> Self {
        self.has_interval = has_interval;
        self
    }

    fn times_ns(&self, cx: &Context<'_>) -> (u64, u64) {
        self.times_ns.unwrap_or((cx.span().start, cx.span().start))
    }

    /// Shows what was sampled since the last call, and gives that for exports. Text shows none of it.
    fn refresh(&mut self, cx: &mut Context<'_>) -> Report {
        let ((start_ns, since_ns), now_ns) = (self.times_ns(cx), cx.span().end);
        self.times_ns = Some((start_ns, now_ns));
        self.passed_over += self.profile.passed_over();
        let mut report = Report::new();
        report.span = Some(since_ns..now_ns);
        for item in self.profile.tick(cx).items {
            match item {
                Item::Table(table) if self.has_interval => report.push(table.hidden_in_text()),
                Item::Profile(recent) => {
                    self.whole.add(&recent);
                    if let Some(browsing) = &self.browsing {
                        let spans = [(&recent, since_ns), (&self.whole.profile, start_ns)];
                        let spans =
                            spans.map(|(it, from_ns)| (it.clone(), now_ns.saturating_sub(from_ns)));
                        let what =
                            if recent.unit() == Unit::Samples { "samples" } else { "events" };
                        let refresh = Refresh { spans, what, lost: cx.totals().lost };
                        *browsing.mailbox.lock() = Some(News::Samples(Box::new(refresh)));
                    }
                    report.push(recent);
                }
                _ => {}
            }
        }
        report
    }

    /// Gives the terminal back.
    fn close(&mut self) -> Result<()> {
        let Some(Browsing { thread, mailbox, questions }) = self.browsing.take() else {
            return Ok(());
        };
        *mailbox.lock() = Some(News::Ended);
        // The browser may be waiting for an answer.
        drop(questions);
        thread.join().unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "the view has failed")))
    }

    fn whole_table(&self) -> Table {
        let table = self.profile.table(&self.whole.profile, self.whole.cut, self.passed_over);
        // The hottest rows come first, and must not scroll out of view.
        let mut table = table.top(self.height.saturating_sub(LINES_AROUND_ROWS).max(5));
        if let weight @ 1.. = self.whole.shortened {
            let share = 100.0 * weight as f64 / self.whole.profile.total() as f64;
            table.note(format!(
                "there were too many distinct stacks, so {share:.1}% count for no caller"
            ));
        }
        table
    }
}

impl Drop for LiveProfile {
    fn drop(&mut self) {
        // Only a run that has failed already gets here with the view open.
        let _ = self.close();
    }
}

impl Analyzer for LiveProfile {
    fn gives(&self) -> Gives {
        self.profile.gives()
    }

    fn needs(&self, target: &Target) -> Needs {
        self.profile.needs(target)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.profile.bind(slots, cx)?;
        self.whole = WholeRun::new(slots.first().map_or("", |slot| slot.name.as_str()));
        let Some(screen) = self.screen.take() else { return Ok(()) };
        let (display, mailbox) = (Display::open(screen)?, Arc::<Mailbox>::default());
        self.height = display.height;
        let (ask, questions) = mpsc::channel();
        let (theirs, sampled) = (Arc::clone(&mailbox), self.profile.sampled().to_owned());
        let thread = std::thread::Builder::new().name("perfscope-view".into());
        let thread = thread.spawn(move || browse(display, &sampled, &theirs, &ask));
        let thread = thread.map_err(|cause| Error::io("start a thread", cause))?;
        self.browsing = Some(Browsing { thread, mailbox, questions });
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let passed_over = self.profile.passed_over();
        self.profile.event(slot, event, cx);
        let leaf = cx.leaf(event);
        let place = cx.stack_entries(leaf)[0];
        let has_room = self.places.len() < MAX_PLACES || self.places.contains_key(&place);
        if has_room && self.profile.passed_over() == passed_over {
            *self.places.entry(place).or_default() += Weight::new(1, self.profile.weight_of(event));
        }
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        if !self.has_interval && cx.span().end.saturating_sub(self.times_ns(cx).1) >= REFRESH_NS {
            let report = self.refresh(cx);
            cx.print_report(&report);
        }
        let Some(browsing) = &self.browsing else { return };
        for (filter, reply) in browsing.questions.try_iter().take(1) {
            let report =
                Annotate::new(filter, 0.0).of_places(self.whole.profile.name(), &self.places, cx);
            // The user may have quit.
            let _ = reply.send(report);
        }
        if browsing.thread.is_finished() {
            cx.stop();
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        self.profile.release_stacks()
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.refresh(cx)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.close().unwrap_or_else(|error| cx.fail(error));
        let report = self.refresh(cx);
        if !self.has_interval {
            return report.with(self.whole_table());
        }
        // Exports have had each interval's table, and must not get their sum as well.
        let text = Renderer::to_string(&Report::new().with(self.whole_table()), Format::Text);
        text.lines().for_each(|line| cx.print_line(line));
        report
    }
}

fn samples_of(profile: &Profile) -> Samples {
    let mut samples = SamplesBuilder::new(profile.name());
    let ids: Vec<_> = (profile.frames())
        .map(|frame| (frame.kind != FrameKind::Task).then(|| samples.frame(frame.clone())))
        .collect();
    let mut frames = Vec::new();
    for stack in profile.stacks() {
        frames.clear();
        frames.extend(stack.frames.iter().filter_map(|frame| ids[frame.index()]));
        samples.add(&frames, &SampledThread::default(), Weight::new(stack.weight, stack.weight));
    }
    samples.finish(&Filter::default())
}

/// Runs until the user quits or the run ends.
fn browse(
    mut display: Display,
    sampled: &str,
    mailbox: &Mailbox,
    ask: &Sender<Question>,
) -> Result<()> {
    let mut annotate = |filter: Filter| {
        let (reply, answer) = mpsc::channel();
        // If the run is over, this drops `reply`.
        let _ = ask.send((filter, reply));
        answer.recv().unwrap_or_else(|_| Err(Error::input("the run is over")))
    };
    let view = View { children: false, ..View::default() };
    let mut choices = Choices::new(view, Filter::default(), true);
    let (mut shown, mut shows_whole, mut is_frozen) = (None::<Box<Refresh>>, false, false);
    loop {
        match mailbox.lock().take_if(|news| !is_frozen || matches!(news, News::Ended)) {
            Some(News::Ended) => return Ok(()),
            Some(News::Samples(refresh)) => shown = Some(refresh),
            None => {}
        }
        let (samples, title) = match &shown {
            Some(refresh) => {
                let (profile, length_ns) = &refresh.spans[usize::from(shows_whole)];
                let span = if shows_whole { "all" } else { "the last" };
                let lost = if refresh.lost > 0 {
                    format!("LOST {} so far; ", refresh.lost)
                } else {
                    String::new()
                };
                let (count, length) = (profile.total(), time_of(*length_ns));
                (
                    samples_of(profile),
                    format!("{lost}{count} {} of {sampled} in {span} {length}", refresh.what),
                )
            }
            None => (
                SamplesBuilder::new("").finish(&Filter::default()),
                format!("Sampling {sampled}..."),
            ),
        };
        let title = title + if is_frozen { ", frozen" } else { "" };
        let has_news = || {
            mailbox.lock().as_ref().is_some_and(|news| !is_frozen || matches!(news, News::Ended))
        };
        let leave = Browser::new(&samples, title, &mut choices, &mut annotate)
            .run(&mut display, has_news)?;
        match leave {
            Leave::Quit => return Ok(()),
            Leave::Key(Key::Char('t')) => shows_whole ^= true,
            Leave::Key(_) => is_frozen ^= true,
            Leave::Outdated => {}
        }
    }
}
