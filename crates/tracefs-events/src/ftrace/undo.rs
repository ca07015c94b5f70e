//! Taking back changes to settings that others share, even after the process that made them is killed.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use perfscope_base::files::{self, Readers};

use super::Instance;
use super::instance::entries;
use crate::control_file::Mode;
use crate::{Result, TraceFs, owner};

/// Like ftrace's settings, what is here ends with a reboot.
pub(crate) const JOURNALS: &str = "/run/perfscope/ftrace";

/// Writes that restore what was there before, made in reverse when it is dropped.
#[derive(Debug, Default)]
pub(crate) struct Undo {
    steps: Vec<(Instance, String, String, Mode)>,
    journal: Option<Journal>,
}

impl Undo {
    /// One that [`sweep`] runs if this process does not live to. Even with no steps, it tells the next
    /// command that a sweep is due, which may not have tracefs mounted to see for itself.
    pub(crate) fn journaled() -> Self {
        let journal = Journal(Path::new(JOURNALS).join(owner::temporary_name()));
        journal.expect("");
        Self { steps: Vec::new(), journal: Some(journal) }
    }

    pub(super) fn remember(&mut self, instance: &Instance, file: &str, text: String, mode: Mode) {
        if let Some(journal) = &self.journal {
            let verb = if mode == Mode::Append { "append" } else { "replace" };
            journal.add([verb, instance.name(), file, &text]);
        }
        self.steps.push((instance.clone(), file.to_owned(), text, mode));
    }

    /// Writes `text`, and remembers what `old` makes of the file's present text.
    pub(super) fn set(
        &mut self,
        instance: &Instance,
        file: &str,
        text: &str,
        old: fn(&str) -> String,
    ) -> Result<()> {
        // Our private instance is removed whole.
        if !owner::is_ours(instance.name()) {
            self.remember(instance, file, old(&instance.read(file)?), Mode::Replace);
        }
        instance.write(file, text, Mode::Replace)
    }

    /// Remembers a list as it is now.
    pub(super) fn keep(&mut self, instance: &Instance, file: &str) -> Result<()> {
        if instance.has(file) {
            self.remember(instance, file, same_list(&instance.read(file)?), Mode::Replace);
        }
        Ok(())
    }

    /// Notes how the top level now stands, by which a sweep can tell that somebody else has taken it over.
    pub(super) fn seal(&self, tracefs: &TraceFs) {
        if let Some(journal) = self.journal.as_ref().filter(|_| !self.steps.is_empty()) {
            journal.expect(&shared_state(tracefs));
        }
    }

    /// Lets the changes stand.
    pub(super) fn forget(&mut self) {
        self.steps.clear();
    }

    /// Takes everything back, and gives the first failure.
    pub(super) fn run(&mut self) -> Result<()> {
        let journal = self.journal.take().filter(|journal| journal.0.exists());
        journal.iter().for_each(|journal| journal.expect(""));
        let steps = self.steps.drain(..).rev();
        let outcomes: Vec<_> =
            steps.map(|(instance, file, text, mode)| instance.write(&file, &text, mode)).collect();
        journal.iter().for_each(Journal::remove);
        outcomes.into_iter().collect()
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        // Only reached on a path that has an error to report already, or nobody to report one to.
        let _ = self.run();
    }
}

/// A file of records, each of four words that end in NUL: a verb, an instance, a file and a text.
#[derive(Debug)]
struct Journal(PathBuf);

impl Journal {
    /// Where /run cannot be written, recording goes on without this safety net.
    fn add(&self, record: [&str; 4]) {
        let _ = files::create_folder(JOURNALS, Readers::Owner).and_then(|()| {
            files::append(&self.0)?.write_all((record.join("\0") + "\0").as_bytes())
        });
    }

    /// The steps are to be taken only from this state, or from any if it is empty.
    fn expect(&self, state: &str) {
        self.add(["expect", "", "", state]);
    }

    fn remove(&self) {
        // Another sweep may have been quicker.
        let _ = fs::remove_file(&self.0);
    }
}

fn shared_state(tracefs: &TraceFs) -> String {
    let top = tracefs.top_instance();
    ["current_tracer", "set_event", "set_graph_function", "max_graph_depth"]
        .map(|file| top.read(file).unwrap_or_default())
        .join("\n")
}

fn abandoned_journals() -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(JOURNALS).into_iter().flatten().flatten();
    let stale = files.filter(|file| file.file_name().to_str().is_some_and(owner::is_stale));
    stale.map(|file| file.path())
}

/// How many changes a sweep has to take back.
pub(crate) fn abandoned_steps() -> usize {
    let steps = |text: String| {
        text.split('\0').step_by(4).filter(|verb| matches!(*verb, "append" | "replace")).count()
    };
    abandoned_journals().flat_map(fs::read_to_string).map(steps).sum()
}

/// Takes back what runs that are gone had changed.
pub(super) fn sweep(tracefs: &TraceFs) {
    for path in abandoned_journals() {
        // Commands that start together take turns, and the later ones find the journal gone.
        let _turn = File::open(&path).and_then(|file| file.lock().map(|()| file));
        let Ok(text) = fs::read_to_string(&path) else { continue };
        let mut undo = Undo { steps: Vec::new(), journal: Some(Journal(path)) };
        let mut expected = "";
        for &[verb, name, file, text] in text.split('\0').collect::<Vec<_>>().as_chunks().0 {
            let instance =
                if name.is_empty() { Ok(tracefs.top_instance()) } else { tracefs.instance(name) };
            let mode = if verb == "append" { Mode::Append } else { Mode::Replace };
            match (verb, instance) {
                ("expect", _) => expected = text,
                (_, Ok(instance)) => undo.steps.push((instance, file.into(), text.into(), mode)),
                (_, Err(_)) => {}
            }
        }
        if !expected.is_empty() && expected != shared_state(tracefs) {
            undo.forget();
        }
    }
}

/// An event that a trigger watches reads as `0*`.
pub(super) fn same_value(text: &str) -> String {
    text.trim().trim_end_matches('*').to_owned()
}

/// A function in a module is listed as `name [module]`.
pub(super) fn same_list(text: &str) -> String {
    entries(text).flat_map(|entry| [entry.split(' ').next().unwrap_or_default(), "\n"]).collect()
}
