//! `completions` and `man-pages`: the files that a package installs beside the binary.

mod completions;

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use perfscope_base::files::{self, Readers};
use perfscope_core::Error;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a script that completes commands, options and event names in a shell
    #[command(after_help = "For example, in ~/.bashrc:\n  source <(perfscope completions bash)")]
    Completions(completions::Args),
    /// Write a manual page for each command
    ManPages {
        /// Where to, such as /usr/local/share/man/man1
        folder: PathBuf,
    },
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Completions(args) => args.run(),
            Self::ManPages { folder } => {
                let mut command = crate::command_line(None).disable_help_subcommand(true);
                command.build();
                files::create_folder(&folder, Readers::Umask)
                    .and_then(|()| write_pages(&command, &folder))
                    .map_err(|cause| Error::io(format!("write to {}", folder.display()), cause))?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn write_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    let page = clap_mangen::Man::new(command.clone());
    page.render(&mut files::create(folder.join(page.get_filename()))?)?;
    let mut shown = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    shown.try_for_each(|inner| write_pages(inner, folder))
}
