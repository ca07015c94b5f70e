//! What each thread was doing, in bounded memory.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

const MAX_SPANS: usize = 200_000;
const MAX_MARKS: usize = 50_000;
const MAX_TRACKS: usize = 10_000;
const MAX_LABELS: usize = 10_000;

/// A stretch of one thread's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// When it began.
    pub start_ns: u64,
    /// When it ended.
    pub end_ns: u64,
    /// Its place in [`Timeline::labels`].
    pub label: usize,
    /// Whether it stands for several short spans, under the label that took most of their time.
    pub merged: bool,
}

/// An instant on one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mark {
    /// When it happened.
    pub time_ns: u64,
    /// Its place in [`Timeline::labels`].
    pub label: usize,
}

/// One thread of a [`Timeline`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Track {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The task's name, or nothing.
    pub name: Vec<u8>,
    /// The spans.
    pub spans: Vec<Span>,
    /// The instants.
    pub marks: Vec<Mark>,
}

/// Labelled spans and instants for each thread.
///
/// Past 200,000 spans, short neighbours are merged, so that a long run keeps its whole length at
/// a lower [resolution](Timeline::resolution_ns).
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    name: String,
    tracks: BTreeMap<u32, Track>,
    labels: Vec<Vec<u8>>,
    label_ids: FxHashMap<Vec<u8>, usize>,
    spans: usize,
    marks: usize,
    resolution_ns: u64,
    dropped: u64,
}

impl Timeline {
    /// An empty timeline. Exports join the timelines that share a name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Says which process a thread belongs to and what it is called, before or after its spans.
    pub fn name_thread(&mut self, pid: u32, tid: u32, name: impl AsRef<[u8]>) {
        if let Some(track) = self.track(tid) {
            track.pid = pid;
            name.as_ref().clone_into(&mut track.name);
        }
    }

    /// Adds a span. Labels are few: a state, or the name of a system call.
    pub fn span(&mut self, tid: u32, start_ns: u64, end_ns: u64, label: impl AsRef<[u8]>) {
        let label = self.label(label.as_ref());
        self.add_span(tid, Span { start_ns, end_ns: end_ns.max(start_ns), label, merged: false });
    }

    /// Adds a span, or lengthens the thread's last one if that ends here under the same label.
    pub fn extend(&mut self, tid: u32, start_ns: u64, end_ns: u64, label: &str) {
        let label = self.label(label.as_bytes());
        match self.tracks.get_mut(&tid).and_then(|track| track.spans.last_mut()) {
            Some(last) if (last.end_ns, last.label, last.merged) == (start_ns, label, false) => {
                last.end_ns = end_ns.max(start_ns);
            }
            _ => self.add_span(tid, Span { start_ns, end_ns, label, merged: false }),
        }
    }

    /// Adds an instant.
    pub fn mark(&mut self, tid: u32, time_ns: u64, label: impl AsRef<[u8]>) {
        let (label, room) = (self.label(label.as_ref()), self.marks < MAX_MARKS);
        match self.track(tid) {
            Some(track) if room => {
                track.marks.push(Mark { time_ns, label });
                self.marks += 1;
            }
            _ => self.dropped += 1,
        }
    }

    fn add_span(&mut self, tid: u32, span: Span) {
        let Some(track) = self.track(tid) else {
            self.dropped += 1;
            return;
        };
        track.spans.push(span);
        self.spans += 1;
        if self.spans > MAX_SPANS {
            self.coarsen();
        }
    }

    fn track(&mut self, tid: u32) -> Option<&mut Track> {
        if self.tracks.len() >= MAX_TRACKS {
            return self.tracks.get_mut(&tid);
        }
        Some(self.tracks.entry(tid).or_insert_with(|| Track { pid: tid, tid, ..Track::default() }))
    }

    fn label(&mut self, mut text: &[u8]) -> usize {
        if self.labels.len() >= MAX_LABELS && !self.label_ids.contains_key(text) {
            text = b"[other]";
        }
        if let Some(&label) = self.label_ids.get(text) {
            return label;
        }
        self.label_ids.insert(text.to_vec(), self.labels.len());
        self.labels.push(text.to_vec());
        self.labels.len() - 1
    }

    /// Lowers the resolution until half of the spans are gone.
    #[cold]
    fn coarsen(&mut self) {
        let mut time_by_label = vec![0; self.labels.len()];
        self.resolution_ns = self.resolution_ns.max(1000);
        loop {
            for track in self.tracks.values_mut() {
                track.spans.sort_by_key(|span| span.start_ns);
                track.spans = merge_short(&track.spans, self.resolution_ns, &mut time_by_label);
            }
            self.spans = self.tracks.values().map(|track| track.spans.len()).sum();
            if self.spans <= MAX_SPANS / 2 {
                return;
            }
            self.resolution_ns = self.resolution_ns.saturating_mul(2);
        }
    }

    /// Adds the spans and instants of another timeline.
    pub fn merge(&mut self, other: &Timeline) {
        let labels: Vec<_> = other.labels.iter().map(|text| self.label(text)).collect();
        self.resolution_ns = self.resolution_ns.max(other.resolution_ns);
        self.dropped += other.dropped;
        for track in other.tracks() {
            if !track.name.is_empty() {
                self.name_thread(track.pid, track.tid, &track.name);
            }
            for span in &track.spans {
                self.add_span(track.tid, Span { label: labels[span.label], ..*span });
            }
            for mark in &track.marks {
                self.mark(track.tid, mark.time_ns, &other.labels[mark.label]);
            }
        }
    }

    /// The title.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether there are neither spans nor instants.
    pub fn is_empty(&self) -> bool {
        self.spans == 0 && self.marks == 0
    }

    /// The threads, by id.
    pub fn tracks(&self) -> impl Iterator<Item = &Track> {
        self.tracks.values()
    }

    /// The distinct labels.
    pub fn labels(&self) -> &[Vec<u8>] {
        &self.labels
    }

    /// The longest that a merged span can be, or 0 if none was merged.
    pub fn resolution_ns(&self) -> u64 {
        self.resolution_ns
    }

    /// How many spans and instants were left out, past the caps on threads and instants.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}

/// Joins each run of sorted spans that fits within `resolution_ns`.
fn merge_short(mut spans: &[Span], resolution_ns: u64, time_by_label: &mut [u64]) -> Vec<Span> {
    let mut merged = Vec::new();
    while let Some(&first) = spans.first() {
        let fits = |span: &&Span| span.end_ns - first.start_ns <= resolution_ns;
        let (run, rest) = spans.split_at(spans.iter().take_while(fits).count().max(1));
        let mut joined = Span { merged: first.merged || run.len() > 1, ..first };
        for span in run {
            let time = &mut time_by_label[span.label];
            *time = time.saturating_add(span.end_ns - span.start_ns);
            if time_by_label[span.label] > time_by_label[joined.label] {
                joined.label = span.label;
            }
            joined.end_ns = joined.end_ns.max(span.end_ns);
        }
        for span in run {
            time_by_label[span.label] = 0;
        }
        merged.push(joined);
        spans = rest;
    }
    merged
}
