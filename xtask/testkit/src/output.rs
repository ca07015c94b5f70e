//! What a finished run left behind.

use std::fmt;
use std::process::ExitStatus;

use serde_json::Value;

/// The result of a [`Run`](crate::Run). Its `Display` shows all of it, for assertion messages.
#[derive(Clone)]
#[non_exhaustive]
pub struct Output {
    /// How the process ended.
    pub status: ExitStatus,
    /// Standard output, with invalid UTF-8 replaced.
    pub stdout: String,
    /// Standard error, with invalid UTF-8 replaced.
    pub stderr: String,
    /// Standard output as written.
    pub stdout_bytes: Vec<u8>,
    pub(crate) command: String,
}

impl Output {
    /// The exit code. Panics if a signal ended the process.
    #[track_caller]
    pub fn code(&self) -> i32 {
        let Some(code) = self.status.code() else { panic!("ended by a signal\n{self}") };
        code
    }

    /// Asserts that the exit code is 0.
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    /// Asserts the exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.status.code() == Some(code), "expected exit code {code}\n{self}");
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr\n{self}");
        self
    }

    /// Every line of standard output that starts with `{`, parsed. Others are a launched command's own.
    #[track_caller]
    pub fn json(&self) -> Vec<Value> {
        let parse = |line| {
            serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line}\n{self}"))
        };
        self.stdout.lines().filter(|line| line.starts_with('{')).map(parse).collect()
    }

    /// The JSON rows whose `table` is `name`.
    #[track_caller]
    pub fn table(&self, name: &str) -> Vec<Value> {
        self.json().into_iter().filter(|row| row["table"] == name).collect()
    }

    /// The only row of a table, such as `summary`.
    #[track_caller]
    pub fn row(&self, table: &str) -> Value {
        self.only(self.table(table), table)
    }

    /// The only row of a table whose `column` holds `value`.
    #[track_caller]
    pub fn row_where(&self, table: &str, column: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        let rows = self.table(table).into_iter().filter(|row| row[column] == value).collect();
        self.only(rows, &format!("{table} with {column} = {value}"))
    }

    #[track_caller]
    fn only(&self, mut rows: Vec<Value>, what: &str) -> Value {
        assert!(rows.len() == 1, "expected one row of {what}, found {}\n{self}", rows.len());
        rows.remove(0)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 3000;
        writeln!(f, "{}\n{}", self.command, self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            writeln!(f, "--- {name} ---")?;
            if text.len() <= 2 * SHOWN {
                f.write_str(text)?;
            } else {
                let (head, tail) =
                    (text.floor_char_boundary(SHOWN), text.floor_char_boundary(text.len() - SHOWN));
                write!(
                    f,
                    "{}\n[{} bytes left out]\n{}",
                    &text[..head],
                    tail - head,
                    &text[tail..]
                )?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
