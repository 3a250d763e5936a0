//! `mq storage`: work on the data directory of a broker that is stopped.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use mq_server::offline::{self, Report};

use crate::output::{self, Output};

#[derive(Debug, Args)]
pub struct Storage {
    #[command(subcommand)]
    command: Command,
    /// The data directory
    #[arg(long, global = true, env = "MQ_DATA_DIR", value_name = "DIR", default_value = "mq-data")]
    data_dir: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the streams and partitions that it holds; it changes nothing
    Inspect,
    /// Check every local record and index; it changes nothing, and fails if it finds a problem
    Verify,
    /// Rebuild lost state and indexes from the segment files, and say what could not be recovered
    Repair,
    /// Make a new data directory from a backup, and verify it
    Restore {
        /// The file that `mq cli backup create` wrote
        backup: PathBuf,
    },
}

impl Storage {
    pub fn run(self) -> Result<()> {
        let (root, output) = (&self.data_dir, Output { json: self.json });
        let (report, verdict) = match &self.command {
            Command::Inspect => (offline::inspect(root, false)?, None),
            Command::Verify => {
                (offline::inspect(root, true)?, Some("Every local record is whole."))
            }
            Command::Repair => (offline::repair(root)?, Some("The broker can be started.")),
            Command::Restore { backup } => {
                (mq_server::restore(backup, root)?, Some("Restored and verified."))
            }
        };
        output.show(&report, |report| describe(report, verdict.filter(|_| report.is_sound())))?;
        ensure!(
            report.is_sound() || verdict.is_none(),
            "{root:?} has problems; `mq storage repair` fixes what it can"
        );
        Ok(())
    }
}

fn describe(report: &Report, verdict: Option<&str>) -> String {
    let partitions = report.partitions.iter().map(|it| {
        [
            it.tenant.to_string(),
            it.stream.to_string(),
            it.partition.to_string(),
            it.first_offset.to_string(),
            it.end_offset.to_string(),
            it.records.to_string(),
            output::size(it.bytes),
            it.segments.to_string(),
            it.archived_segments.to_string(),
        ]
    });
    let mut parts = vec![match report.partitions.is_empty() {
        true => "It has no streams.".to_owned(),
        false => output::table(
            [
                "TENANT",
                "STREAM",
                "PARTITION",
                "FIRST",
                "END",
                "RECORDS",
                "SIZE",
                "SEGMENTS",
                "ARCHIVED",
            ],
            partitions,
        ),
    }];
    let problems: Vec<_> = report
        .problems
        .iter()
        .map(|it| format!("{} ({}): {}", it.file, it.kind, it.message))
        .collect();
    for (title, lines) in [
        ("Problems", &problems),
        ("Repaired", &report.repaired),
        ("Not recovered", &report.not_recovered),
        (
            "Paused, since the original may still be running; resume each with `mq cli control resume`",
            &report.paused,
        ),
    ] {
        parts.extend((!lines.is_empty()).then(|| {
            lines.iter().fold(format!("{title}:"), |all, line| {
                format!("{all}\n- {}", output::printable(line))
            })
        }));
    }
    parts.extend(verdict.map(str::to_owned));
    parts.join("\n\n")
}
