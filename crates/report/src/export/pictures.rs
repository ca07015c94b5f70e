//! Adds up the profiles, heat maps and timelines of a run.

use std::ops::Range;

use super::run_notices::RunNotices;
use crate::Notice;
use crate::model::{
    EventRow, Frame, FrameId, FrameKind, HeatMap, Item, Profile, Report, Timeline, Unit, WallClock,
};
use crate::render::printable;

#[derive(Debug)]
pub(super) struct Pictures {
    reported: Vec<Profile>,
    /// The stacks of streamed events, which stand in until a report brings a profile.
    streamed: Profile,
    keep_times: bool,
    pub(super) heat_maps: Vec<HeatMap>,
    pub(super) timelines: Vec<Timeline>,
    pub(super) span: Option<Range<u64>>,
    /// The date at the end of the span.
    pub(super) wall_clock: Option<WallClock>,
    pub(super) notices: RunNotices,
    frame: Frame,
    stack: Vec<FrameId>,
}

impl Pictures {
    pub(super) fn new(keep_times: bool) -> Self {
        Self {
            reported: Vec::new(),
            streamed: Profile::new("events", Unit::Count),
            keep_times,
            heat_maps: Vec::new(),
            timelines: Vec::new(),
            span: None,
            wall_clock: None,
            notices: RunNotices::default(),
            frame: Frame::default(),
            stack: Vec::new(),
        }
    }

    pub(super) fn report(&mut self, report: &Report) {
        if let Some(new) = &report.span {
            let old = self.span.take().unwrap_or(new.clone());
            self.span = Some(old.start.min(new.start)..old.end.max(new.end));
        }
        self.wall_clock = report.wall_clock.or(self.wall_clock);
        for item in &report.items {
            match item {
                Item::Profile(new) => {
                    let same = |old: &Profile| (old.name(), old.unit()) == (new.name(), new.unit());
                    add_up(&mut self.reported, new, same, Profile::merge);
                }
                Item::HeatMap(new) if !new.is_empty() => {
                    let same = |old: &HeatMap| (old.name(), old.unit()) == (new.name(), new.unit());
                    add_up(&mut self.heat_maps, new, same, HeatMap::merge);
                }
                Item::Timeline(new) if !new.is_empty() => {
                    add_up(
                        &mut self.timelines,
                        new,
                        |old| old.name() == new.name(),
                        Timeline::merge,
                    );
                }
                _ => {}
            }
        }
    }

    pub(super) fn event(&mut self, event: &EventRow<'_>) {
        let Some(frames) = event.stack.filter(|_| self.reported.is_empty()) else { return };
        self.stack.clear();
        frames(&mut |frame| {
            let kernel = frame.address >> 63 == 1 || frame.module.starts_with(b"[kernel");
            let kind = if kernel { FrameKind::Kernel } else { FrameKind::User };
            self.push_frame(frame.name_or_unknown(), frame.module, kind);
        });
        let pid = event.pid.unwrap_or(event.tid);
        let mut digits = itoa::Buffer::new();
        let task = if event.comm.is_empty() { digits.format(pid).as_bytes() } else { event.comm };
        self.push_frame(task, b"", FrameKind::Task);
        let stack = self.streamed.stack(&self.stack);
        if self.keep_times {
            self.streamed.add_sample(stack, 1, event.time_ns, pid, event.tid);
        } else {
            self.streamed.add(stack, 1);
        }
    }

    fn push_frame(&mut self, name: &[u8], module: &[u8], kind: FrameKind) {
        name.clone_into(&mut self.frame.name);
        module.clone_into(&mut self.frame.module);
        self.frame.kind = kind;
        self.stack.push(self.streamed.frame_like(&self.frame));
    }

    /// The profiles that hold something. Formats with room for one take the first.
    pub(super) fn profiles(&self) -> impl Iterator<Item = &Profile> {
        let streamed = self.reported.is_empty().then_some(&self.streamed);
        self.reported.iter().chain(streamed).filter(|profile| !profile.is_empty())
    }

    /// Empties the profiles, and remembers their order.
    pub(super) fn clear_profiles(&mut self) {
        for profile in self.reported.iter_mut().chain([&mut self.streamed]) {
            *profile = Profile::new(profile.name(), profile.unit());
        }
    }

    pub(super) fn only_first_profile_notice(&self) -> Option<Notice> {
        let names: Vec<_> = self.profiles().map(|p| printable(p.name().as_bytes())).collect();
        let (first, others) = names.split_first().filter(|(_, others)| !others.is_empty())?;
        let others = others.join("`, `");
        Some(Notice::new(
            "export_partial",
            format!("holds the profile `{first}`; an .html export also shows `{others}`"),
        ))
    }

    /// When the run began, in nanoseconds since 1970.
    pub(super) fn start_unix_ns(&self) -> Option<u64> {
        Some(self.wall_clock?.unix_ns().saturating_sub(self.duration_ns()))
    }

    pub(super) fn duration_ns(&self) -> u64 {
        self.span.as_ref().map_or(0, |span| span.end.saturating_sub(span.start))
    }
}

fn add_up<T: Clone>(all: &mut Vec<T>, new: &T, same: impl Fn(&T) -> bool, merge: fn(&mut T, &T)) {
    match all.iter_mut().find(|old| same(old)) {
        Some(old) => merge(old, new),
        None => all.push(new.clone()),
    }
}

/// What is lacking from a timeline, as a sentence.
pub(super) fn timeline_notice(timeline: &Timeline) -> Option<Notice> {
    let resolution =
        crate::render::number::scaled(timeline.resolution_ns().into(), Unit::Nanoseconds);
    let merged = format!("timeline spans within {resolution} are merged under their main label");
    let dropped = format!("{} spans and instants are left out of the timeline", timeline.dropped());
    let text = match (timeline.resolution_ns(), timeline.dropped()) {
        (0, 0) => return None,
        (_, 0) => merged,
        (0, _) => dropped,
        _ => format!("{merged}, and {dropped}"),
    };
    Some(Notice::new("export_partial", text))
}
