//! Runs an analyzer over a script, and reads its answer as a user of JSON would.

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::{Analyzer, Run};
use perfscope_core::{Script, Target};
use perfscope_testkit::Value;

pub(crate) struct Played(Vec<Value>);

impl Played {
    pub(crate) fn new(script: Script, analyzer: impl Analyzer) -> Self {
        Self::by(Run::new(Target::machine()), script, analyzer)
    }

    pub(crate) fn by(run: Run, mut script: Script, mut analyzer: impl Analyzer) -> Self {
        let mut output = Renderer::new(Vec::new(), Format::Json);
        run.source(&mut script, &mut analyzer, &mut output).expect("the run");
        output.flush().expect("the output");
        let rows = serde_json::Deserializer::from_slice(output.get_ref()).into_iter();
        Self(rows.map(|row| row.expect("JSON")).collect())
    }

    /// Each row of a table, as the values of some columns with spaces between them.
    pub(crate) fn rows(&self, table: &str, columns: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let line = |row: &Value| {
            let cell = |column| row.get(column).unwrap_or_else(|| panic!("no {column} in {row}"));
            columns.split(' ').map(cell).map(text).collect::<Vec<_>>().join(" ")
        };
        self.0.iter().filter(|row| row["table"] == table).map(line).collect()
    }

    #[track_caller]
    pub(crate) fn assert_note(&self, part: &str) {
        let notes: Vec<_> = self.0.iter().filter(|row| row["table"] == "note").collect();
        assert!(notes.iter().any(|note| note.to_string().contains(part)), "{part} in {notes:?}");
    }

    #[track_caller]
    pub(crate) fn assert_no_notes(&self) {
        assert_eq!(self.0.iter().find(|row| row["table"] == "note"), None);
    }
}
