//! `mq cli audit`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use futures_util::TryStreamExt;
use mq_client::{AuditChain, AuditEvent, AuditLog, AuditQuery, Client, build};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::output::{self, Output};

#[derive(Debug, Subcommand)]
pub enum AuditCommand {
    /// Print events, oldest first; --tenant narrows them
    #[command(visible_aliases = ["list", "ls"])]
    Events {
        #[command(flatten)]
        range: Range,
        /// Print the newest first: those before --offset, and 100 unless --count says otherwise
        #[arg(long)]
        newest_first: bool,
    },
    /// Print events as JSON Lines, exactly as they are hashed
    Export(Range),
    /// Check that no event has been changed, removed or put in; fails otherwise
    Verify {
        /// Check an export instead of the broker
        #[arg(long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// The export is of one tenant, so it has gaps
        #[arg(long, requires = "file")]
        partial: bool,
        /// A last hash from an earlier check, which must still be there; may be repeated
        #[arg(long = "expect", value_name = "HASH")]
        expected: Vec<String>,
    },
}

#[derive(Debug, Args)]
pub struct Range {
    /// Only changes, refusals or traffic
    #[arg(long)]
    log: Option<AuditLog>,
    /// Start at this offset
    #[arg(long, value_name = "N")]
    offset: Option<u64>,
    /// Stop after this many events
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u32>,
    /// Only events with this in the principal's name
    #[arg(long, value_name = "TEXT")]
    principal: Option<String>,
    /// Only events with this in their action
    #[arg(long, value_name = "TEXT")]
    action: Option<String>,
    /// Only events with this in their target
    #[arg(long, value_name = "TEXT")]
    about: Option<String>,
    /// Only ok, denied, quota_exceeded or failed
    #[arg(long)]
    outcome: Option<String>,
}

impl Range {
    fn into_query(self) -> AuditQuery {
        let Self { log, offset, count, principal, action, about, outcome } = self;
        build!(AuditQuery {
            log,
            start_offset: offset,
            max_records: count,
            principal,
            action,
            target: about,
            outcome
        })
    }

    async fn print_newest(
        self,
        client: &Client,
        show: impl Fn(&AuditEvent) -> Result<String>,
    ) -> Result<()> {
        let (mut left, mut query) =
            (self.count.unwrap_or(100), self.into_query().newest_first(true));
        while left > 0 {
            let page = client
                .audit_events(&query.clone().max_records(left.min(super::LARGEST_PAGE)))
                .await?;
            for event in &page.events {
                let shown = show(event)?;
                output::to_stdout(|out| writeln!(out, "{shown}"))?;
            }
            left = if page.end_of_log { 0 } else { left - page.events.len() as u32 };
            query.start_offset = Some(page.next_offset);
        }
        Ok(())
    }

    async fn print(self, client: &Client, show: impl Fn(String) -> Result<String>) -> Result<()> {
        let mut lines = client.export_audit(&self.into_query()).await?;
        while let Some(line) = lines.try_next().await? {
            let shown = show(line)?;
            output::to_stdout(|out| writeln!(out, "{shown}"))?;
        }
        Ok(())
    }
}

impl AuditCommand {
    pub async fn run(self, client: &Client, output: Output, is_narrowed: bool) -> Result<()> {
        let (file, partial, expected) = match self {
            Self::Export(range) => return range.print(client, Ok).await,
            Self::Events { range, newest_first } => {
                let show = |event: &AuditEvent| {
                    Ok(if output.json {
                        output::json_line(event)?
                    } else {
                        output::printable(&describe(event))
                    })
                };
                return match newest_first {
                    true => range.print_newest(client, show).await,
                    false => range.print(client, |line| show(&serde_json::from_str(&line)?)).await,
                };
            }
            Self::Verify { file, partial, expected } => (file, partial, expected),
        };
        let mut check = Check { expected, is_partial: partial, ..Check::default() };
        match file {
            Some(path) => {
                let file = File::open(&path).with_context(|| format!("cannot read {path:?}"))?;
                for (line, number) in
                    BufReader::new(mq_gateway::text::decode(file)).lines().zip(1..)
                {
                    line.map_err(Into::into)
                        .and_then(|line| check.add(&line))
                        .with_context(|| format!("line {number}"))?;
                }
                ensure!(!check.chains.is_empty(), "{path:?} has no events");
            }
            None => check.add_from(client, is_narrowed).await?,
        }
        check.finish()?;
        output.show(&check, Check::describe)
    }
}

fn describe(it: &AuditEvent) -> String {
    let who = it
        .principal
        .as_ref()
        .zip(it.tenant.as_ref())
        .map_or("(unknown)".to_owned(), |(principal, tenant)| format!("{principal} in {tenant}"));
    let notes = [
        it.code.clone(),
        it.requests.map(|count| output::count(count, "request")),
        it.records.filter(|count| *count > 0).map(|count| output::count(count, "record")),
        it.address.as_ref().map(|address| format!("from {address}")),
        it.reason.as_ref().map(|reason| format!("reason: {reason}")),
    ];
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    format!(
        "{:<6} {}  {:<7} {:<21} {}  by {who}; {}",
        it.offset,
        output::time(it.at),
        it.outcome,
        it.action,
        it.target,
        notes.join(", ")
    )
}

#[derive(Debug, Serialize)]
struct Chain {
    events: u64,
    first_sequence: u64,
    last_sequence: u64,
    last_hash: String,
}

#[derive(Debug, Default, Serialize)]
struct Check {
    chains: BTreeMap<&'static str, Chain>,
    /// Only each event's own hash, and the links between neighbours, can then be checked.
    #[serde(rename = "partial")]
    is_partial: bool,
    #[serde(skip)]
    expected: Vec<String>,
    /// Where events are missing: the log, and the sequence of the next one that is there.
    #[serde(skip)]
    gaps: Vec<(AuditLog, u64)>,
}

impl Check {
    fn add(&mut self, line: &str) -> Result<()> {
        let line = line.trim();
        if line.is_empty() {
            return Ok(());
        }
        let event: AuditEvent =
            serde_json::from_str(line).context("it is not an event as `audit export` prints it")?;
        let (offset, hashed) =
            (event.offset, line.strip_suffix(&format!(r#","hash":"{}"}}"#, event.hash)));
        ensure!(
            hashed.is_some_and(|it| hex::encode(Sha256::digest(it)) == event.hash),
            "the event at offset {offset} does not match its hash, so it has been changed"
        );
        let (events, first_sequence) = match self.chains.get(event.log.as_str()) {
            None => (1, event.sequence),
            Some(chain) if event.sequence <= chain.last_sequence => {
                bail!("the event at offset {offset} is repeated or out of order")
            }
            Some(chain) => {
                match event.sequence - 1 == chain.last_sequence {
                    true => ensure!(
                        event.previous_hash == chain.last_hash,
                        "the event at offset {offset} does not follow from the one before it, so one of them has been changed"
                    ),
                    false => {
                        self.gaps.extend((!self.is_partial).then_some((event.log, event.sequence)))
                    }
                }
                (chain.events + 1, chain.first_sequence)
            }
        };
        self.expected.retain(|hash| !hash.trim().eq_ignore_ascii_case(&event.hash));
        self.chains.insert(
            event.log.as_str(),
            Chain { events, first_sequence, last_sequence: event.sequence, last_hash: event.hash },
        );
        Ok(())
    }

    async fn add_from(&mut self, client: &Client, is_narrowed: bool) -> Result<()> {
        let ends = async || {
            anyhow::Ok(
                client.audit_events(&AuditQuery::default().start_offset(u64::MAX)).await?.chains,
            )
        };
        let before = ends().await?;
        self.is_partial = is_narrowed || before.is_empty();
        let heads: Vec<_> = before
            .into_iter()
            .filter(|it| !is_narrowed && it.first_sequence < it.next_sequence)
            .collect();
        self.expected.extend(heads.iter().map(|it| it.last_hash.clone()));
        let mut lines = client.export_audit(&AuditQuery::default()).await?;
        while let Some(line) = lines.try_next().await? {
            self.add(&line)?;
        }
        // Events that retention removed during the check don't count as missing.
        for AuditChain { log, first_sequence, .. } in
            ends().await?.into_iter().filter(|_| !is_narrowed)
        {
            self.gaps
                .extend(self.chains.get(log.as_str()).map(|chain| (log, chain.first_sequence)));
            self.gaps.retain(|(of, resumes_at)| *of != log || *resumes_at > first_sequence);
            let removed =
                heads.iter().find(|it| it.log == log && it.next_sequence <= first_sequence);
            self.expected.retain(|hash| removed.is_none_or(|it| it.last_hash != *hash));
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        if let Some((log, sequence)) = self.gaps.first() {
            bail!("events are missing from the log '{log}' before sequence {sequence}");
        }
        match self.expected.first() {
            Some(hash) => bail!(
                "no event has the hash {hash}, so the log has been cut or rewritten, or retention has removed that event"
            ),
            None => Ok(()),
        }
    }

    fn describe(&self) -> String {
        let row = |(log, it): (&&str, &Chain)| {
            [
                (*log).to_owned(),
                it.events.to_string(),
                format!("{} to {}", it.first_sequence, it.last_sequence),
                it.last_hash.clone(),
            ]
        };
        let verdict = match self.is_partial {
            true => {
                "Each event matches its hash. These are one tenant's, so a missing event would not show."
            }
            false => {
                "The audit log is intact. Keep the last hashes elsewhere, and give them to --expect next time."
            }
        };
        format!(
            "{}\n\n{verdict}",
            output::table(["LOG", "EVENTS", "SEQUENCES", "LAST HASH"], self.chains.iter().map(row))
        )
    }
}
