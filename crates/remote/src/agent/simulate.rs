//! A load test: one real profile, sent again and again as if by many hosts.

use std::sync::atomic::Ordering;
use std::sync::mpsc::channel;
use std::time::Duration;

use futures_util::future::try_join_all;
use perfscope_analyzers::report::{Cell, Column, Report, Table};
use perfscope_analyzers::{Output, row};
use perfscope_core::{Error, Notice, Result};
use tokio::time::{Instant, sleep};

use super::offers::Identities;
use super::sampler::{Plan, sample};
use super::{Agent, Log};
use crate::moment::{nanos, now_ns};
use crate::token::random_id;
use crate::wire::{FileKey, FileQuestion, Host, MAX_FILES_IN_QUESTION, Profile};

impl Agent {
    /// Profiles the target, which must be a command, once. Then `hosts` agents named `HOST-NUMBER`,
    /// each with a connection of its own, send that profile every interval for the duration.
    ///
    /// It reports the table `simulation`. The profiles are stored as real ones, so use a store made for the purpose.
    #[doc(hidden)]
    pub fn simulate(&self, hosts: u32, output: &mut dyn Output) -> Result<()> {
        let plan = self.plan().filter(|plan| plan.target.follows_command());
        let (Some(plan), Some(duration)) = (plan, self.duration) else {
            return Err(Error::usage("a simulation needs --duration, and a command to profile"));
        };
        let (mut log, (batches, sampled)) = (Log::new(output), channel());
        let plan = Plan { duration: None, interval: None, ..plan };
        log.during(|teller| sample(self, &plan, &self.stop, &batches, &teller))?;
        let batch = sampled.try_iter().find(|batch| !batch.profile.is_blank());
        let batch = batch.ok_or_else(|| Error::input("the command gave no samples"))?;
        let (profile, offers) = Identities::default().complete(batch);
        let files: Vec<_> =
            offers.iter().take(MAX_FILES_IN_QUESTION).map(|offer| offer.key.to_wire()).collect();
        self.send_files(offers, &mut log)?;

        let rounds = (nanos(duration) / nanos(self.interval)).max(1);
        let each = (0..hosts).map(|number| {
            self.play(
                number,
                self.interval.mul_f64(f64::from(number) / f64::from(hosts)),
                rounds,
                &profile,
                &files,
            )
        });
        let outcomes: Vec<_> =
            self.client.wait(try_join_all(each))?.into_iter().flatten().collect();
        outcomes
            .iter()
            .find_map(|outcome| outcome.as_ref().err())
            .into_iter()
            .for_each(|error| log.notice(&Notice::new("collector_unreachable", error)));
        let mut times: Vec<u64> = outcomes.iter().flatten().copied().collect();
        times.sort_unstable();
        let at = |percent: usize| {
            times
                .get(times.len().saturating_sub(1) * percent / 100)
                .map_or(Cell::Null, |&ns| Cell::Nanos(ns))
        };
        let (sent, failed) = (times.len() as u64, (outcomes.len() - times.len()) as u64);
        let mut table = Table::new("simulation")
            .with_columns(
                ["hosts", "profiles", "failed", "samples", "stacks_each"].map(Column::counter),
            )
            .with_columns(["p50_ns", "p99_ns", "max_ns"].map(Column::gauge));
        let (samples, stacks) = (sent * profile.samples(), profile.stacks.len() as u64);
        table.push(row![hosts, sent, failed, samples, stacks, at(50), at(99), at(100)]);
        log.output.report(&Report::new().with(table))
    }

    /// One host. Gives how long each profile took to be acknowledged.
    async fn play(
        &self,
        number: u32,
        offset: Duration,
        rounds: u64,
        profile: &Profile,
        files: &[FileKey],
    ) -> Result<Vec<Result<u64, String>>> {
        let (link, run, mut due) =
            (self.client.another_link(), random_id()?, Instant::now() + offset);
        let host = Host {
            name: format!("{}-{number}", self.host),
            mode: "continuous".into(),
            ..self.introduction()?
        };
        let mut outcomes = Vec::new();
        for sequence in 0..rounds {
            while Instant::now() < due && !self.stop.load(Ordering::Relaxed) {
                sleep((due - Instant::now()).min(Duration::from_secs(1))).await;
            }
            if self.stop.load(Ordering::Relaxed) {
                break;
            }
            due += self.interval;
            let end_unix_ns = now_ns();
            let start_unix_ns = end_unix_ns.saturating_sub(nanos(self.interval));
            let packed = Profile {
                host: host.name.clone(),
                run: run.into(),
                sequence,
                start_unix_ns,
                end_unix_ns,
                ..profile.clone()
            }
            .pack()
            .map_err(|cause| Error::io("pack a profile", cause))?;
            let round = async {
                link.heartbeat(host.clone()).await?;
                if sequence == 0 {
                    link.find_missing(FileQuestion { files: files.into(), agent: Vec::new() })
                        .await?;
                }
                let sent = Instant::now();
                link.put_profile(packed).await.map(|()| nanos(sent.elapsed()))
            };
            outcomes.push(round.await.map_err(|status| self.client.error(&status).to_string()));
        }
        Ok(outcomes)
    }
}
