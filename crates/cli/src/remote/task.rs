//! `perfscope task`.

use std::process::ExitCode;
use std::time::Duration;

use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::{Output, row};
use perfscope_remote::{Client, Task, parse_span};

use super::agent::SamplingArgs;
use super::{ConnectionArgs, PrintArgs};
use crate::failure::{Outcome, notice};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Have agents sample, and print the task's id
    Start(Box<StartArgs>),
    /// End a task early
    Stop {
        /// As `start` and `list` print it
        id: String,
        #[command(flatten)]
        connection: Box<ConnectionArgs>,
    },
    /// List the tasks, with how many hosts run, have done or have failed each
    List(Box<ListArgs>),
    /// List the hosts that have registered
    Hosts(Box<ListArgs>),
}

impl Command {
    pub(super) fn run(self) -> Outcome {
        match self {
            Self::Start(args) => args.run(),
            Self::Stop { id, connection } => {
                Ok(connection.client()?.stop_task(&id).map(|()| ExitCode::SUCCESS)?)
            }
            Self::List(args) => args.print(Client::tasks),
            Self::Hosts(args) => args.print(Client::hosts),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct StartArgs {
    /// Only these hosts, as globs [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    host: Vec<String>,
    /// The processes of these names, as globs [default: the whole machine]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    process: Vec<String>,
    /// These processes
    #[arg(short, long, alias = "pid", value_name = "LIST", value_delimiter = ',')]
    pids: Vec<u32>,
    /// These cgroups, by path or regular expression
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with_all = ["pids", "process"])]
    cgroups: Vec<String>,
    /// End this long from now. Agents take up to 5 s to begin
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_span)]
    duration: Duration,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    shared: ListArgs,
}

impl StartArgs {
    fn run(self) -> Outcome {
        let mut task = Task::new(self.duration);
        (task.hosts, task.processes, task.pids, task.cgroups) =
            (self.host, self.process, self.pids, self.cgroups);
        (task.rate, task.max_depth) = (self.sampling.rate(), self.sampling.max_stack);
        let client = self.shared.connection.client()?;
        self.shared.print.with_outputs(|outputs| {
            let id = client.start_task(&task)?;
            let mut table = Table::new("task").column(Column::key("id")).hidden_in_text();
            table.push(row![&id]);
            outputs.line(id.as_bytes())?;
            outputs.report(&Report::new().with(table))?;
            notice(format!("to see it: perfscope report --collector {} --task {id}", client.url()));
            Ok(None)
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    print: PrintArgs,
}

impl ListArgs {
    fn print(&self, ask: impl FnOnce(&Client) -> perfscope_core::Result<Table>) -> Outcome {
        let client = self.connection.client()?;
        self.print.with_outputs(|outputs| {
            let table = ask(&client)?;
            if table.is_empty() {
                notice(format!("the collector has no {}s", table.name()));
            }
            Ok(outputs.report(&Report::new().with(table)).map(|()| None)?)
        })
    }
}
