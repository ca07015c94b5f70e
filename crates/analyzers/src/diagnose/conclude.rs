//! Chooses the time that is to be explained, and makes the report.

use rustc_hash::FxHashMap;

use super::blocked;
use super::budget::Part;
use super::cause::{Activity, Cause, CauseId, Rival, Until};
use super::culprit::Namer;
use super::findings::{Line, Verdict, duration};
use super::intake::Intake;
use super::trail::{Piece, Trail};
use crate::report::{Frame, Item, Profile, Report, Unit};
use crate::{Context, StackEntry};

/// Less than this of the time is not worth a note.
const NOTABLE: f64 = 0.05;
/// Tracing adds 5 to 10 µs to a switch, which matters if they come closer together than this.
const CLOSE_SWITCHES_NS: u64 = 100_000;
const MANY_SWITCHES: u64 = 1000;

/// The time by cause that shares are taken of.
#[derive(Default)]
struct Time {
    by_cause: FxHashMap<CauseId, u64>,
    unknown_ns: u64,
}

impl Time {
    fn add(&mut self, cause: CauseId, spent_ns: u64) {
        if spent_ns > 0 {
            let total_ns = self.by_cause.entry(cause).or_default();
            *total_ns = total_ns.saturating_add(spent_ns);
        }
    }

    fn whole_ns(&self) -> u64 {
        self.by_cause.values().fold(self.unknown_ns, |sum, &spent_ns| sum.saturating_add(spent_ns))
    }
}

/// What the caller knows and the events do not.
pub(super) struct Setting<'a> {
    pub(super) target: &'a str,
    pub(super) disks: &'a [(u32, String)],
}

/// Reports on the critical path if the trail of the thread that the run waited for is given.
pub(super) fn report(
    intake: &mut Intake,
    path: impl FnOnce(&mut Intake) -> Option<Trail>,
    setting: &Setting<'_>,
    cx: &mut Context<'_>,
) -> Report {
    let (mut coverage, span) = (intake.flush(cx), cx.span());
    let path = path(intake);
    let sees_wakers = intake.account.sees_wakers;
    let account = &mut intake.account;
    // One gap in a long wait hides the path for all of it, though most of the work was seen.
    let is_mostly_seen = |trail: &Trail| {
        let weigh = |piece: Piece| match account.causes.get(piece.cause).activity {
            Activity::Unknown => -i128::from(piece.spent_ns),
            _ => i128::from(piece.spent_ns),
        };
        trail.within(span.clone()).map(weigh).sum::<i128>() > 0
    };
    let path_is_broken = path.as_ref().is_some_and(|trail| !is_mostly_seen(trail));
    let path = path.filter(|_| !path_is_broken);

    let mut busy = Time::default();
    account.causes.iter().for_each(|(id, _, tally)| busy.add(id, tally.busy_ns));
    let mut chosen = Time::default();
    let title = if let Some(trail) = &path {
        for piece in trail.within(span.clone()) {
            match account.causes.get(piece.cause).activity {
                Activity::Unknown => chosen.unknown_ns += piece.spent_ns,
                _ => chosen.add(piece.cause, piece.spent_ns),
            }
        }
        format!("Where {} went, along the critical path", duration(chosen.whole_ns()))
    } else {
        chosen.by_cause.clone_from(&busy.by_cause);
        // A machine with nothing to do is not waiting for anything.
        let counts_pauses = cx.target().is_tasks();
        let give = |cause, spent_ns| chosen.add(cause, if counts_pauses { spent_ns } else { 0 });
        let unexplained_ns = account.pauses.share_out(span.end, give);
        let blind_ns = (span.end - span.start).saturating_sub(coverage.covered_ns());
        chosen.unknown_ns = blind_ns + if counts_pauses { unexplained_ns } else { 0 };
        let (whole, span) = (duration(chosen.whole_ns()), duration(span.end - span.start));
        format!("Where {whole} of thread time went in {span}, idle threads aside")
    };

    let settled = |cause: Cause| match cause.activity {
        Activity::Queue(_, Some(suspect)) if account.quotas.is_quota(suspect) => {
            Cause { activity: Activity::Throttled, ..cause }
        }
        _ => cause,
    };
    let all: Vec<_> =
        account.causes.iter().map(|(id, cause, tally)| (id, settled(cause), tally)).collect();
    let mut namer = Namer::new(&mut intake.shapes, setting.disks);
    for (_, cause, tally) in all.iter().filter(|(_, cause, _)| cause.activity == Activity::Syscall)
    {
        cause.stack.iter().for_each(|&stack| namer.learn_call(stack, tally.busy_ns, cx));
    }
    let mut lines_of = |time: &Time| -> Vec<Line> {
        let spent = all
            .iter()
            .filter_map(|&(id, cause, tally)| Some((cause, *time.by_cause.get(&id)?, tally)));
        spent
            .map(|(cause, spent_ns, tally)| Line::new(cause, spent_ns, tally, &mut namer, cx))
            .collect()
    };
    let lines = lines_of(&chosen);
    let mut holding = Time::default();
    all.iter()
        .filter(|(_, cause, _)| is_work(cause))
        .for_each(|(id, _, tally)| holding.add(*id, tally.holding_ns));
    let holding = lines_of(&holding);
    let mut aside = Time::default();
    for (&id, &busy_ns) in busy.by_cause.iter().filter(|_| path.is_some()) {
        aside.add(id, busy_ns.saturating_sub(chosen.by_cause.get(&id).copied().unwrap_or(0)));
    }
    let aside_lines = lines_of(&aside);

    let (whole_ns, is_live) = (chosen.whole_ns(), cx.origin().live);
    let verdict = Verdict {
        lines: &lines,
        whole_ns,
        holding: &holding,
        target: setting.target,
        is_live,
        has_samples: intake.has_samples,
        sees_wakers,
    };
    let mut findings = verdict.findings(title, &namer, cx);
    let notable = |time_ns: u64| time_ns > 0 && time_ns as f64 >= NOTABLE * whole_ns as f64;
    let percent = |time_ns: u64| format!("{:.0}%", 100.0 * time_ns as f64 / whole_ns as f64);
    if findings.is_empty() {
        findings.note("the target was not seen to do anything, so there are no findings");
    } else if notable(chosen.unknown_ns) {
        let unknown = percent(chosen.unknown_ns);
        findings.note(format!(
            "{unknown} of the time was not seen, and any share may be that much too low"
        ));
    }
    // Waits behind other programs grow with the time on the CPU, and would hide its cost.
    let is_own =
        |line: &&Line| !matches!(line.cause.activity, Activity::Queue(Rival::Other(..), _));
    let own_ns = lines.iter().filter(is_own).fold(0, |sum, line| line.spent_ns.saturating_add(sum));
    if let switches @ MANY_SWITCHES.. = account.switches
        && own_ns / switches < CLOSE_SWITCHES_NS
    {
        findings.note(format!(
            "the target left a CPU {switches} times, and tracing adds microseconds to each: it ran \
             slower than it does alone, and syscall and run-queue are overstated"
        ));
    }
    if path_is_broken {
        findings.note(
            "events are missing from most of the critical path, so all busy threads count alike",
        );
    }
    if aside.whole_ns() >= whole_ns / 4
        && let Some(sentence) = Line::gist(&aside_lines)
    {
        let aside = duration(aside.whole_ns());
        findings.note(format!(
            "beside the critical path, threads were busy for {aside} more; most of all, {sentence}"
        ));
    }
    let time_of = |activity| {
        lines
            .iter()
            .filter(|it| it.cause.activity == activity && !it.cause.outsider)
            .map(|it| it.spent_ns)
            .sum()
    };
    if !intake.has_samples {
        findings.note("there are no CPU samples that tell user code from the kernel, so all time on a CPU counts as user code");
    } else if notable(time_of(Activity::Unsampled)) {
        let brief = percent(time_of(Activity::Unsampled));
        findings.note(format!(
            "{brief} of the time is of threads too brief to be sampled, and counts as user code"
        ));
    }
    let kernel_is_hidden = account.user_period_ns.is_some();
    if !sees_wakers {
        let kernel = if kernel_is_hidden {
            " Time in the kernel is inferred from gaps between samples."
        } else {
            ""
        };
        let waits =
            if intake.has_wait_stacks { "" } else { " Waits for disks and locks count as sleep." };
        findings.note(format!(
            "the scheduler could not be traced, so wakers, rivals and quotas are not seen.{waits}{kernel} \
             Run as root to see everything"
        ));
    } else if !intake.has_wait_stacks {
        findings.note("the recording has no stacks of waits, so locks and calls are not seen; `diagnose --record` keeps them");
    } else if notable(time_of(Activity::HiddenKernel)) {
        findings.note("the kernel's functions have no names here, so page faults count as system calls, and locks are not seen");
    }
    if account.causes.overflowed {
        findings.note("there were too many distinct stacks, so later ones count under [other]");
    }
    if let forgotten @ 1.. = account.forgotten {
        findings.note(format!(
            "there were too many tasks, so the {forgotten} quietest were forgotten; one that came back \
             has a second row, in which its earlier time is unknown"
        ));
    }
    if account.quotas.is_full() {
        findings.note(
            "there were too many CPU quotas to follow, so some throttling may count as run-queue",
        );
    }
    let at_start = cx.origin().target_tids.iter().flatten().copied();
    if let unseen @ 1.. =
        account.budgets.missing(at_start.filter(|&tid| cx.target().has_thread(tid)))
        && (findings.is_empty() || span.start <= account.started_ns)
    {
        findings.note(format!(
            "{unseen} of the target's threads never ran or woke, so where they wait is not known"
        ));
    }

    let mut report = Report::new();
    let (mut tables, mut later) = (vec![account.budgets.take_table(&account.quotas)], Vec::new());
    tables.extend(blocked::table(account, &mut namer, cx));
    tables.push(verdict.causes());
    // What qualifies the numbers belongs with the findings, where it is read.
    let exact = coverage.report([]).items.into_iter().filter(|item| matches!(item, Item::Table(_)));
    later.extend(exact);
    // A missing wakeup leaves its wait unknown, which is told above. Small doubts are left to the table.
    coverage.missed_wakeups = 0;
    if !notable(coverage.inferred_ns.saturating_add(coverage.unexplained_ns)) {
        (coverage.inferred_switches, coverage.missed_switches) = (0, 0);
    }
    for item in coverage.report([]).items {
        if let Item::Note(note) = item {
            findings.note(note);
        }
    }
    report.push(findings);
    report.items.extend(tables.into_iter().map(Item::from).chain(later));
    let name = if path.is_some() { "Critical path" } else { "Busy threads and pauses" };
    report.push(profile(name, &lines, cx));
    if !aside_lines.is_empty() && notable(aside.whole_ns()) {
        report.push(profile("Beside the critical path", &aside_lines, cx));
    }
    report.items.extend(account.timeline.as_mut().map(|timeline| {
        std::mem::replace(timeline, crate::report::Timeline::new(timeline.name())).into()
    }));
    account.start_afresh();
    report
}

/// Whether a lock's holder can be said to have done this, rather than waited its own turn.
fn is_work(cause: &Cause) -> bool {
    !matches!(
        cause.activity,
        Activity::Unknown | Activity::Lock(_) | Activity::Sleep(Until::Task(_))
    )
}

/// Each stack under its task's name, with what it waited for as the leaf.
fn profile(name: &str, lines: &[Line], cx: &mut Context<'_>) -> Profile {
    let mut profile = Profile::new(name, Unit::Nanoseconds);
    let mut known: FxHashMap<StackEntry, Vec<_>> = FxHashMap::default();
    for Line { cause, spent_ns, .. } in lines {
        let mut frames = Vec::new();
        let is_sample = matches!(
            cause.activity,
            Activity::User | Activity::Syscall | Activity::Fault | Activity::Kernel
        );
        if !is_sample || cause.outsider || cause.stack.is_none() {
            frames.push(
                profile.frame(Frame::task(format!("[{}]", Part::of(cause.activity).label()))),
            );
        }
        let task = profile.frame(Frame::task(cause.task.or_unknown()));
        frames.extend(cause.outsider.then_some(task));
        for &entry in cause.stack.map(|stack| cx.stack_entries(stack)).unwrap_or_default().iter() {
            let name =
                || cx.frames_at(entry).into_iter().map(|frame| profile.frame(frame)).collect();
            frames.extend_from_slice(known.entry(entry).or_insert_with(name));
        }
        frames.push(if cause.outsider {
            profile.frame(Frame::task("[waiting for another process]"))
        } else {
            task
        });
        let stack = profile.stack(&frames);
        profile.add(stack, *spent_ns);
    }
    profile
}
