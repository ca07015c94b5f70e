//! Keeps a run's probes in the files that its target maps as it goes on, and out of those that are overwritten.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use perfscope_core::{
    Catalog, Error, Event, LiveSource, Loss, Mapping, Notice, Progress, Result, SideBand, Sink,
    Snapshot, Source, Stage, Staged, Target, TargetTasks, WriteLease,
};
use rustc_hash::FxHashMap;

use super::InstalledProbes;
use super::file::{CodeFile, add_distinct};
use super::heap::HeapGap;
use super::placed::{Found, Placed};
use super::subject::Subject;
use super::target_code::mapped_file;

/// The most files that one probe remembers to have no business in, or to have failed in.
const MAX_REMEMBERED: usize = 4096;
/// The most times that one probe is added to more files. Each takes descriptors for every thread on every CPU.
const MAX_PARTS: usize = 64;

impl InstalledProbes {
    /// Whether [`following`](Self::following) needs the source to report mappings.
    pub(crate) fn need_mappings(&self) -> bool {
        self.placed.iter().any(|placed| placed.subject.is_some())
    }

    /// `source`, with the probes' notices, and with the probes added to the files that turn up.
    pub(crate) fn following<'a>(
        &'a mut self,
        source: &'a mut LiveSource,
    ) -> Result<impl Source + 'a> {
        self.is_followed = true;
        let mut watch = Watch {
            target: TargetTasks::new(source.catalog(), &Target::machine())?,
            indexes: self.placed.iter().map(|placed| index_of(placed, source.catalog())).collect(),
            probes: self,
            waiting: Vec::new(),
            gaps: Vec::new(),
            told: Vec::new(),
            probed: FxHashMap::default(),
            leases: Vec::new(),
            written: Vec::new(),
        };
        Following { source: &mut *source, watch: &mut watch }.take_leases();
        Ok(Staged::new(source, watch))
    }
}

/// Where the probe's last event is in the catalog.
fn index_of(placed: &Placed, catalog: &Catalog) -> usize {
    let tracepoint = placed.parts[0].events.last().map(|event| event.tracepoint);
    let id = |event: &perfscope_core::CatalogEvent| event.format.as_ref().map(|it| it.id().into());
    catalog.events.iter().position(|event| id(event) == tracepoint).unwrap_or(0)
}

/// What is done between two batches.
struct Following<'a, 'b> {
    source: &'a mut LiveSource,
    watch: &'a mut Watch<'b>,
}

/// What is learnt from the stream.
struct Watch<'a> {
    probes: &'a mut InstalledProbes,
    target: TargetTasks,
    indexes: Vec<usize>,
    /// The files that a probe is yet to be put in: its position, and the processes that have the file.
    waiting: Vec<(usize, Found, Vec<u32>)>,
    /// What the heap's analyzer is yet to be told: from what time on, of which probe and of which process.
    gaps: Vec<(u64, usize, u32, HeapGap)>,
    told: Vec<Notice>,
    /// Where each process has a file with breakpoints: the addresses, the file's number and the offset in it.
    probed: FxHashMap<u32, Vec<(Range<u64>, u32, u64)>>,
    leases: Vec<(CodeFile, Option<WriteLease>)>,
    /// The files that a probe was taken out of, with its position, until their writers are done.
    written: Vec<(usize, CodeFile)>,
}

impl Watch<'_> {
    fn mapped(&mut self, time_ns: u64, mapping: &Mapping<'_>, sink: &mut dyn Sink) {
        let name = mapping.path.strip_suffix(b" (deleted)").unwrap_or(mapping.path);
        let is_memory =
            [&b"/dev/zero"[..], b"/SYSV", b"/anon_hugepage"].iter().any(|it| name.starts_with(it));
        let addresses = mapping.start..mapping.start.saturating_add(mapping.len);
        let inode = mapping.inode.map(|it| it.2).filter(|&inode| inode != 0 && !is_memory);
        self.look_for_copies(mapping, &addresses, inode.map(|inode| inode as u32), sink);
        let Some(inode) = inode else { return };
        let name = Path::new(OsStr::from_bytes(name));
        let mut opened = None;
        for position in 0..self.probes.placed.len() {
            let placed = &self.probes.placed[position];
            let Some(subject) = &placed.subject else { continue };
            let mut own = placed.parts.iter().flat_map(|part| &part.files);
            if !subject.may_concern(name, inode as u32)
                && own.all(|file| file.number() != inode as u32)
            {
                if self.probes.is_strict() && subject.resembles(name) {
                    let text =
                        format!("the target also runs {}, which is not probed", name.display());
                    self.tell(Notice::new("probe_other_file", text).about(&placed.title), sink);
                }
                continue;
            }
            let file = opened
                .get_or_insert_with(|| mapped_file(mapping.tid, addresses.clone(), name, inode));
            match self.judge(position, (file.as_ref(), name, inode as u32), time_ns, mapping.pid) {
                Ok(None) => {}
                Ok(Some(notice)) => {
                    self.tell(notice.about(&self.probes.placed[position].title), sink);
                    self.gaps.push((time_ns, position, mapping.pid, HeapGap::Late));
                }
                Err(error) => self.give_up(position, &error, &[mapping.pid], sink),
            }
        }
    }

    /// Other memory in the place of a probed file may be a copy of it, on huge pages.
    fn look_for_copies(
        &mut self,
        &Mapping { pid, file_offset, .. }: &Mapping<'_>,
        new: &Range<u64>,
        number: Option<u32>,
        sink: &mut dyn Sink,
    ) {
        let mut copied = Vec::new();
        for (old, old_number, old_offset) in self.probed.get(&pid).into_iter().flatten() {
            let both = old.start.max(new.start)..old.end.min(new.end);
            if both.is_empty() || number == Some(*old_number) {
                continue;
            }
            for (position, placed) in self.probes.placed.iter().enumerate() {
                let offset = old_offset + (both.start - old.start);
                let own = placed.breakpoints().filter(|it| it.number == *old_number);
                copied.extend(own.filter(|it| it.clear_copy(pid, &both, offset)).map(|_| position));
            }
        }
        for position in copied {
            let why =
                format!("process {pid} has copied its code, and no probe can fire in the copy");
            self.give_up(position, &Error::input(why), &[pid], sink);
        }
        let mut all = self.probes.placed.iter().flat_map(Placed::breakpoints);
        if let Some(number) = number.filter(|&number| all.any(|it| it.number == number)) {
            let known = self.probed.entry(pid).or_default();
            known.retain(|(old, ..)| old.start < new.start || old.end > new.end);
            known.truncate(MAX_REMEMBERED - 1);
            known.push((new.clone(), number, file_offset));
        }
    }

    /// Gives a notice if a process ran a file of the probe's before the probe was in it, and fails if it never
    /// will be. A file that is gone is known by its number alone.
    fn judge(
        &mut self,
        position: usize,
        (file, name, number): (Option<&CodeFile>, &Path, u32),
        time_ns: u64,
        pid: u32,
    ) -> Result<Option<Notice>> {
        let placed = &mut self.probes.placed[position];
        let is_it = |other: &CodeFile| file.map_or(other.number() == number, |file| file.is(other));
        let is_same =
            |other: &CodeFile| is_it(other) && file.is_none_or(|file| file.has_content_of(other));
        let late = || {
            let text = format!(
                "{} ran before it could be probed, and what it did until then is missing",
                name.display()
            );
            Ok(Some(Notice::loss("probe_late", text)))
        };
        if let Some(part) = placed.parts.iter().find(|part| part.files.iter().any(is_it)) {
            placed.is_mapped = true;
            return if time_ns < part.since_ns { late() } else { Ok(None) };
        }
        let mut waiting = self.waiting.iter_mut();
        if let Some((_, _, pids)) =
            waiting.find(|(at, found, _)| *at == position && is_it(&found.file))
        {
            pids.push(pid);
            return late();
        }
        if placed.unrelated.iter().any(is_same) {
            return Ok(None);
        } else if let Some((_, why)) = placed.failed.iter().find(|(other, _)| is_same(other)) {
            return Err(Error::input(why));
        } else if file
            .is_some_and(|file| placed.subject.as_ref().is_some_and(|it| !it.concerns(file)))
        {
            return Ok(None);
        }
        let gone = || Error::input(format!("{} was gone before it could be read", name.display()));
        let file = file.ok_or_else(gone)?;
        placed.unrelated.truncate(MAX_REMEMBERED - 1);
        placed.failed.truncate(MAX_REMEMBERED - 1);
        let found = placed
            .find_in(file)
            .inspect_err(|why| placed.failed.push((file.clone(), why.to_string())))?;
        let Some(found) = found else {
            placed.unrelated.push(file.clone());
            return Ok(None);
        };
        placed.is_mapped = true;
        self.waiting.push((position, found, vec![pid]));
        late()
    }

    fn give_up(&mut self, position: usize, why: &Error, pids: &[u32], sink: &mut dyn Sink) {
        let placed = &mut self.probes.placed[position];
        placed.is_mapped = true;
        let text = format!("{}: a file that the target runs is not probed: {why}", placed.title);
        self.tell(Notice::loss("probe_file_left_out", text), sink);
        self.gaps.extend(pids.iter().map(|&pid| (0, position, pid, HeapGap::Hidden)));
    }

    fn tell(&mut self, notice: Notice, sink: &mut dyn Sink) {
        if self.told.len() < MAX_REMEMBERED && !self.told.contains(&notice) {
            sink.notice(&notice);
            self.told.push(notice);
        }
    }

    /// Passes on the gaps that are due at `time_ns`. Time 0 stands for before the start, where they have no place.
    fn tell_gaps(&mut self, time_ns: u64, sink: &mut dyn Sink) {
        for (_, position, pid, gap) in self.gaps.extract_if(.., |gap| gap.0.max(1) <= time_ns) {
            if let Some(Subject::Heap(..)) = self.probes.placed[position].subject {
                sink.snapshot(&Snapshot::new(
                    self.indexes[position],
                    time_ns,
                    &[pid.into()],
                    &[gap as u64],
                ));
            }
        }
    }
}

impl Following<'_, '_> {
    fn take_leases(&mut self) {
        let parts = self.watch.probes.placed.iter().flat_map(|placed| &placed.parts);
        for file in parts.flat_map(|part| &part.files) {
            if !self.watch.leases.iter().any(|(other, _)| other.is(file)) {
                self.watch.leases.push((file.clone(), WriteLease::take(&file.path)));
            }
        }
    }

    /// The kernel would set the old breakpoints in a file's new code, and so corrupt it. Its writer waits for this.
    fn leave_overwritten(&mut self, until_ns: u64, sink: &mut dyn Sink) {
        let is_broken = |(_, lease): &mut (_, Option<WriteLease>)| {
            lease.as_ref().is_some_and(WriteLease::is_broken)
        };
        let broken: Vec<_> = self.watch.leases.extract_if(.., is_broken).collect();
        let is_written = |file: &CodeFile| broken.iter().any(|(other, _)| other.is(file));
        let mut notices = Vec::new();
        for (position, placed) in self.watch.probes.placed.iter_mut().enumerate() {
            let mut others = Vec::new();
            for part in placed.parts.iter_mut().filter(|part| part.files.iter().any(is_written)) {
                for event in part.events.iter_mut().rev() {
                    self.source.close_tracepoint(event.tracepoint);
                    event.trial = None;
                }
                for file in part.files.drain(..) {
                    if is_written(&file) {
                        let text = format!(
                            "{} was opened for writing, so the probe was out of it until it was closed",
                            file.name.display()
                        );
                        notices.push(Notice::loss("probe_file_written", text).about(&placed.title));
                        self.watch.written.push((position, file));
                    } else {
                        add_distinct(&mut others, &file);
                    }
                }
            }
            let found = others.iter().filter_map(|file| placed.find_in(&file.again()?).ok()?);
            self.watch.waiting.extend(found.map(|found| (position, found, Vec::new())));
        }
        if !broken.is_empty() {
            drop(broken);
            self.place_waiting(sink);
            notices.into_iter().for_each(|notice| self.watch.tell(notice, sink));
            sink.lost(&Loss::new(until_ns, self.source.now_ns(), Event::UNKNOWN, 0));
        }
    }

    /// Looks the probes up afresh in the files that nobody writes any more, which are those that give a lease.
    fn return_to_written(&mut self, until_ns: u64, sink: &mut dyn Sink) {
        if self.watch.written.is_empty() {
            return;
        }
        for (position, old) in std::mem::take(&mut self.watch.written) {
            let placed = &self.watch.probes.placed[position];
            let own = placed.parts.iter().flat_map(|part| &part.files);
            let waiting = self.watch.waiting.iter().filter(|it| it.0 == position);
            let mut known = own.chain(waiting.map(|it| &it.1.file));
            let Some(file) = old.again().filter(|file| !known.any(|it| it.is(file))) else {
                continue;
            };
            let Some(lease) = WriteLease::take(&file.path) else {
                self.watch.written.push((position, old));
                continue;
            };
            match placed.find_in(&file) {
                Ok(None) => {}
                Ok(Some(found)) => {
                    self.watch.waiting.push((position, found, Vec::new()));
                    self.watch.leases.push((file, Some(lease)));
                }
                Err(why) => self.watch.give_up(position, &why, &[], sink),
            }
        }
        self.place_waiting(sink);
        sink.lost(&Loss::new(until_ns, self.source.now_ns(), Event::UNKNOWN, 0));
    }

    fn place_waiting(&mut self, sink: &mut dyn Sink) {
        while let Some(&(position, ..)) = self.watch.waiting.first() {
            let own = self.watch.waiting.extract_if(.., |waiting| waiting.0 == position);
            let (found, pids): (Vec<_>, Vec<_>) = own.map(|(_, found, pids)| (found, pids)).unzip();
            let files: Vec<_> = found.iter().map(|found| found.file.clone()).collect();
            let pids = pids.concat();
            match self.place(position, found) {
                Ok(since_ns) => {
                    self.watch
                        .gaps
                        .extend(pids.iter().map(|&pid| (since_ns, position, pid, HeapGap::Late)));
                    self.take_leases();
                }
                Err(why) => {
                    let failed = files.into_iter().map(|file| (file, why.to_string()));
                    self.watch.probes.placed[position].failed.extend(failed);
                    self.watch.give_up(position, &why, &pids, sink);
                }
            }
        }
    }

    /// Gives the time from which the files are probed.
    fn place(&mut self, position: usize, found: Vec<Found>) -> Result<u64> {
        #[cfg(feature = "bpf")]
        let hooks = self.watch.probes.heap_hooks.clone();
        let InstalledProbes { placed, group: Some(group), .. } = self.watch.probes else {
            return Ok(0);
        };
        let (placed, needed) = (&mut placed[position], found.len());
        if placed.parts.len() > MAX_PARTS {
            return Err(Error::input(format!(
                "files have been added {MAX_PARTS} times, which is the most"
            )));
        }
        let mut part = group.define_part(found, needed)?;
        let pairs = placed.parts[0].events.iter().zip(&part.events);
        let pairs: Vec<_> =
            pairs.map(|(model, event)| (model.tracepoint, event.tracepoint)).collect();
        #[cfg(feature = "bpf")]
        let hooked = placed.hook(&part, hooks.as_ref());
        #[cfg(not(feature = "bpf"))]
        let hooked = Ok(());
        if let Err(error) = hooked.and_then(|()| self.source.open_alike(&pairs)) {
            group.remove(part.events);
            return Err(error);
        }
        part.since_ns = self.source.now_ns();
        let since_ns = part.since_ns;
        placed.parts.push(part);
        Ok(since_ns)
    }
}

impl Stage<LiveSource> for Watch<'_> {
    fn is_idle(&self) -> bool {
        !self.probes.need_mappings()
    }

    fn starting(&mut self, sink: &mut dyn Sink) {
        self.probes.notices().iter().for_each(|notice| sink.notice(notice));
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, sink: &mut dyn Sink) {
        sink.side_band(time_ns, record);
        self.target.observe(record);
        match *record {
            SideBand::Exit { pid, tid } if pid == tid => _ = self.probed.remove(&pid),
            SideBand::Name { pid, exec: true, .. } => _ = self.probed.remove(&pid),
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                let inherited = self.probed.get(&parent_pid).cloned();
                self.probed.extend(inherited.map(|inherited| (pid, inherited)));
            }
            _ => {}
        }
        if let SideBand::Map(mapping) = record
            && mapping.executable
            && mapping.pid != std::process::id()
            && (self.target.has_thread(mapping.tid) || self.probes.has_process(mapping.pid))
        {
            self.mapped(time_ns, mapping, sink);
            self.tell_gaps(time_ns, sink);
        }
    }

    fn lost(&mut self, loss: &Loss, sink: &mut dyn Sink) {
        self.probes.is_followed &= !loss.side_band;
        sink.lost(loss);
    }

    fn advanced(&mut self, source: &mut LiveSource, progress: Progress, sink: &mut dyn Sink) {
        match progress {
            Progress::Until(until_ns) => {
                let mut following = Following { source, watch: &mut *self };
                following.return_to_written(until_ns, sink);
                following.leave_overwritten(until_ns, sink);
                following.place_waiting(sink);
                self.tell_gaps(until_ns, sink);
            }
            Progress::Ended(end_ns) => {
                self.gaps.iter_mut().for_each(|gap| gap.0 = 0);
                self.tell_gaps(end_ns, sink);
                self.probes.final_notices().iter().for_each(|notice| sink.notice(notice));
            }
        }
    }
}
