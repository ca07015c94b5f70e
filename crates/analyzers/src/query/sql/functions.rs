//! The functions that put names to an event's numbers.

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use perfscope_tracefs::EventFormat;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, Result};
use rustc_hash::FxHashMap;

use super::calls::CallNames;
use super::{addresses, percentile};

const UNKNOWN: &str = "UNKNOWN";

/// What the functions know of the traced machine.
#[derive(Clone, Debug, Default)]
pub(super) struct Functions {
    symbolic: Vec<Arc<Symbolic>>,
    pub(super) calls: CallNames,
    big_endian: bool,
    kernel_symbols: Arc<Mutex<Option<SymbolLine>>>,
}

/// The names that one field's values have in `print fmt`.
#[derive(Debug)]
struct Symbolic {
    table: String,
    field: String,
    /// `None` where the name depends on another field too, as `kvm_exit`'s reason does on `isa`.
    names: FxHashMap<i64, Option<String>>,
}

/// How `ksymbol` reaches the symbolizer while a query runs.
#[derive(Debug)]
struct SymbolLine {
    ask: mpsc::Sender<u64>,
    answers: mpsc::Receiver<Option<String>>,
    known: FxHashMap<u64, Option<String>>,
}

impl Functions {
    pub(super) fn learn(&mut self, table: &str, format: &EventFormat) {
        self.big_endian = format.layout().is_big_endian();
        for field in format.fields() {
            let mut names = FxHashMap::default();
            for list in format.symbolic_tables(field.name()) {
                // Within one list the first name counts, as in the kernel.
                for (value, name) in list.into_iter().rev().collect::<FxHashMap<_, _>>() {
                    let known = names.entry(value).or_insert_with(|| Some(name.clone()));
                    known.take_if(|known| *known != name);
                }
            }
            if !names.is_empty() {
                let (table, field) = (table.to_owned(), field.name().to_owned());
                self.symbolic.push(Arc::new(Symbolic { table, field, names }));
            }
        }
    }

    /// The functions that serve a table, for `event_metadata`.
    pub(super) fn list(&self, table: &str) -> String {
        let symbolic = self.symbolic.iter().filter(|symbolic| symbolic.table == table);
        let symbolic = symbolic.map(|s| format!("symbolic('{table}.{0}', {0})", s.field));
        let general = ["ksymbol", "syscall"].into_iter();
        let general = general.chain(addresses::FUNCTIONS.map(|(name, _)| name));
        let general = general.chain(percentile::NAMES).map(str::to_owned);
        symbolic.chain(general).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn register(&self, connection: &Connection) -> Result<()> {
        let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
        percentile::register(connection)?;
        for (name, spell) in addresses::FUNCTIONS {
            let big_endian = self.big_endian;
            connection.create_scalar_function(name, 1, flags, move |context| {
                let text = match context.get_raw(0) {
                    ValueRef::Null => return Ok(None),
                    ValueRef::Blob(blob) => spell(blob, big_endian),
                    // Many events keep an IPv4 address in a `__be32`.
                    ValueRef::Integer(value) => u32::try_from(value).ok().and_then(|word| {
                        let bytes =
                            if big_endian { word.to_be_bytes() } else { word.to_le_bytes() };
                        spell(&bytes, big_endian)
                    }),
                    _ => None,
                };
                Ok(Some(text.unwrap_or_else(|| "??".to_owned())))
            })?;
        }
        for arguments in [1, 2] {
            let functions = self.clone();
            connection.create_scalar_function("symbolic", arguments, flags, move |context| {
                functions.symbolic(context)
            })?;
        }
        for arguments in [1, 2] {
            let calls = self.calls.clone();
            connection.create_scalar_function("syscall", arguments, flags, move |context| {
                let pid = if context.len() == 2 { context.get::<Option<i64>>(1)? } else { None };
                let number = context.get::<Option<i64>>(0)?;
                Ok(number.map(|number| calls.name(number, pid.map(|pid| pid as u32))))
            })?;
        }
        let line = Arc::clone(&self.kernel_symbols);
        connection.create_scalar_function("ksymbol", 1, flags, move |context| {
            let Some(address) = context.get::<Option<i64>>(0)? else { return Ok(None) };
            let mut line = line.lock().unwrap_or_else(PoisonError::into_inner);
            let name = line.as_mut().and_then(|line| line.look_up(address as u64));
            Ok(Some(name.unwrap_or_else(|| format!("{address:#x}"))))
        })
    }

    fn symbolic(&self, context: &Context<'_>) -> Result<Option<String>> {
        let fault = |reason: String| Error::UserFunctionError(reason.into());
        let key = if context.len() == 2 { Some(context.get::<String>(0)?) } else { None };
        let symbolic = self.find_symbolic(key.as_deref()).map_err(fault)?;
        let Some(value) = context.get::<Option<i64>>(context.len() - 1)? else { return Ok(None) };
        Ok(Some(match symbolic.names.get(&value) {
            Some(Some(name)) => name.clone(),
            Some(None) => value.to_string(),
            None => UNKNOWN.to_owned(),
        }))
    }

    /// Says why `symbolic(key, v)` would fail, so that a query can be refused before it has rows.
    pub(super) fn check_symbolic(&self, key: Option<&str>) -> Result<(), String> {
        self.find_symbolic(key).map(drop)
    }

    fn find_symbolic(&self, key: Option<&str>) -> Result<&Symbolic, String> {
        let mut found = self.symbolic.iter().filter(|symbolic| {
            let Some(key) = key else { return true };
            let (table, field) = key.split_once('.').unwrap_or((&symbolic.table, key));
            table.eq_ignore_ascii_case(&symbolic.table)
                && field.eq_ignore_ascii_case(&symbolic.field)
        });
        let choices = || {
            let keys =
                self.symbolic.iter().map(|s| format!("symbolic('{}.{}', ...)", s.table, s.field));
            keys.collect::<Vec<_>>().join(" or ")
        };
        match found.next() {
            None if self.symbolic.is_empty() => {
                Err("symbolic() has no names to give: no field of these events has any".into())
            }
            None => Err(format!("'{}' has no names; use {}", key.unwrap_or_default(), choices())),
            Some(first) if found.all(|other| first.names == other.names) => Ok(first),
            Some(_) => Err(format!("several fields have names; use {}", choices())),
        }
    }

    /// Runs `work` with `ksymbol` answered by `look_up`.
    ///
    /// SQLite's functions cannot borrow, so the work moves to a thread while this one answers it.
    pub(super) fn with_kernel_symbols<T: Send>(
        &self,
        mut look_up: impl FnMut(u64) -> Option<String>,
        work: impl FnOnce() -> T + Send,
    ) -> T {
        /// Ends the questions, even if the work panics.
        struct HangUp<'a>(&'a Mutex<Option<SymbolLine>>);
        impl Drop for HangUp<'_> {
            fn drop(&mut self) {
                *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
            }
        }
        let ((ask, questions), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        *self.kernel_symbols.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(SymbolLine { ask, answers, known: FxHashMap::default() });
        let hang_up = HangUp(&self.kernel_symbols);
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || {
                let _hang_up = hang_up;
                work()
            });
            for address in questions {
                let _ = answer.send(look_up(address));
            }
            drop(answer);
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl SymbolLine {
    fn look_up(&mut self, address: u64) -> Option<String> {
        let ask = || self.ask.send(address).ok().and_then(|()| self.answers.recv().ok()).flatten();
        self.known.entry(address).or_insert_with(ask).clone()
    }
}
