//! `perfscope buildid`: the local store.

use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::row;
use perfscope_symbols::{Binary, Error, Store, StoredFile};

use crate::failure::{Outcome, notice};
use crate::notices::{self, tell};
use crate::results::open_output;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the stored files, or show the build ids of the given ones
    List {
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        options: Options,
    },
    /// Copy executables, libraries or debug files into the store
    Add {
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        /// The store's cap, such as 500M; the files used longest ago make room
        #[arg(long, value_name = "SIZE", env = "PERFSCOPE_STORE_SIZE", value_parser = perfscope_base::parse_size)]
        max_size: Option<u64>,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The store's folder [default: ~/.cache/perfscope/store]
    #[arg(long, value_name = "DIR", env = "PERFSCOPE_STORE")]
    store: Option<PathBuf>,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to this file instead of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Command {
    pub(super) fn run(self) -> Outcome {
        let columns = [
            Column::key("build_id"),
            Column::key("kind"),
            Column::gauge("bytes"),
            Column::detail("path"),
        ];
        let mut table = Table::new("build_id").with_columns(columns);
        let (Self::List { files, options } | Self::Add { files, options, .. }) = &self;
        let store =
            || options.store.as_ref().map_or_else(Store::of_user, |folder| Ok(Store::at(folder)));
        let mut status = ExitCode::SUCCESS;
        if files.is_empty() {
            push_stored(&mut table, store()?.list()?);
            if table.is_empty() {
                notice("the store is empty; fill it with `perfscope buildid add FILE`");
            }
        }
        for file in files {
            let outcome = match self {
                Self::List { .. } => {
                    Binary::open(file).and_then(|binary| push_binary(&mut table, binary))
                }
                Self::Add { max_size, .. } => max_size
                    .into_iter()
                    .fold(store()?, Store::capacity)
                    .add(file)
                    .map(|stored| push_stored(&mut table, stored)),
            };
            if let Err(error) = outcome {
                notice(error);
                status = ExitCode::FAILURE;
            }
        }
        let mut renderer = Renderer::new(open_output(options.output.as_deref())?, options.format);
        notices::write(&mut renderer)?;
        if !table.is_empty() {
            renderer.report(&Report::new().with(table))?;
        }
        renderer.flush()?;
        Ok(status)
    }
}

fn push_stored(table: &mut Table, files: Vec<StoredFile>) {
    for file in files {
        table.push(row![
            file.build_id.to_string(),
            file.kind.as_str(),
            file.size,
            file.origin.display().to_string()
        ]);
    }
}

fn push_binary(table: &mut Table, mut binary: Binary) -> Result<(), Error> {
    binary.take_notices().into_iter().for_each(tell);
    let id =
        binary.build_id().ok_or_else(|| Error::NoBuildId { path: binary.path().to_owned() })?;
    for kind in binary.kinds() {
        table.push(row![
            id.to_string(),
            kind.as_str(),
            binary.bytes().len() as u64,
            binary.path().display().to_string()
        ]);
    }
    Ok(())
}
