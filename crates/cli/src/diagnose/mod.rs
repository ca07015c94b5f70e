//! The `diagnose` command.

use std::ffi::OsStr;

use perfscope_analyzers::diagnose::Diagnose;
use perfscope_analyzers::requests::BlockDevice;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Say where the wall-clock time went, and what to run next
    Diagnose(DiagnoseArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Diagnose(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct DiagnoseArgs {
    #[command(flatten)]
    shared: Shared,
}

impl DiagnoseArgs {
    fn run(self) -> Outcome {
        self.shared.filters.refuse("the findings are shares of all the target's time")?;
        if self.shared.target.exclude()?.is_some() {
            return Err(Failure::usage(
                "diagnose accounts for all of a thread's time, so no level can be left out; profile takes --exclude-*",
            ));
        }
        if self.shared.stacks.options().kernel == Some(false) {
            return Err(Failure::usage(
                "diagnose tells system calls, faults and waits apart by their kernel frames, so it cannot do without them",
            ));
        }
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let diagnose = Diagnose::new().target_words(self.target_words());
        self.shared.run(diagnose.disk_names(hostname, BlockDevice::disks()))
    }

    /// The options that give another command the same target, as a shell must be given them.
    fn target_words(&self) -> String {
        let (shared, target) = (&self.shared, &self.shared.target);
        let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let options = [
            ("--input", shared.files.input.as_ref().map(|path| quoted(path.as_os_str()))),
            ("-C", target.cpus.as_ref().map(ToString::to_string)),
            ("-p", Some(list(&target.pids))),
            ("-t", Some(list(&target.tids))),
            (
                "--cgroups",
                (!target.cgroups.is_empty()).then(|| quoted(target.cgroups.join(",").as_ref())),
            ),
        ];
        let mut words: Vec<_> = options
            .into_iter()
            .filter_map(|(option, value)| {
                Some(format!("{option} {}", value.filter(|it| !it.is_empty())?))
            })
            .collect();
        if target.all_cpus || words.is_empty() && shared.words.is_empty() {
            words.push("-a".into());
        }
        if !shared.words.is_empty() {
            words.push("--".into());
            words.extend(shared.words.iter().map(|word| quoted(word)));
        } else if shared.files.input.is_none() {
            let milliseconds = shared.duration.map_or(10_000, |nanos| nanos.div_ceil(1_000_000));
            words.push(format!("--duration {}", milliseconds as f64 / 1000.0));
        }
        words.join(" ")
    }
}

/// One word for a shell. Control characters and bytes that are not UTF-8 take bash's `$'...'`.
fn quoted(word: &OsStr) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./:,=+@%".contains(&byte);
    match word.to_str() {
        Some(text) if !text.is_empty() && text.bytes().all(is_plain) => text.into(),
        Some(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", word.as_encoded_bytes().escape_ascii()),
    }
}
