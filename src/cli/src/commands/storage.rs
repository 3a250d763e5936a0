//! `mq cli storage`.

use anyhow::Result;
use clap::Subcommand;
use mq_client::{
    Client, RetentionPlan, RetentionQuery, SegmentInfo, SegmentList, TieringQuery,
    TieringReadiness, WhenFull, build,
};

use super::{LARGEST_PAGE, all_pages};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum StorageCommand {
    /// Say what a retention would remove, and who would lose unread records
    DryRun {
        /// The stream's name
        stream: String,
        /// The age limit to try [default: the stream's]
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        max_age: Option<u64>,
        /// The size limit to try, for each partition [default: the stream's]
        #[arg(long, value_name = "SIZE", value_parser = values::size)]
        max_bytes: Option<u64>,
    },
    /// Say which segments could be archived, and what blocks the others
    #[command(visible_alias = "readiness")]
    Tiering {
        /// The stream's name
        stream: String,
        /// How old a segment must be [default: the stream's --archive-after]
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        max_age: Option<u64>,
    },
    /// List a stream's segments
    #[command(visible_alias = "segments")]
    Catalog {
        /// The stream's name
        stream: String,
    },
    /// Compact a stream now
    Compact {
        /// The stream's name
        stream: String,
    },
}

impl StorageCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::DryRun { stream, max_age, max_bytes } => output.show(
                &client
                    .retention_dry_run(
                        &stream,
                        &build!(RetentionQuery { max_age_ms: max_age, max_bytes }),
                    )
                    .await?,
                describe_plan,
            ),
            Self::Tiering { stream, max_age } => {
                let mut query =
                    build!(TieringQuery { max_age_ms: max_age, max_records: Some(LARGEST_PAGE) });
                let mut report = client.tiering_readiness(&stream, &query).await?;
                while let Some(page) = report.next_page.take() {
                    query.page = Some(page);
                    let more = client.tiering_readiness(&stream, &query).await?;
                    report.segments.extend(more.segments);
                    report.manifest.extend(more.manifest);
                    report.next_page = more.next_page;
                }
                output.show(&report, describe_readiness)
            }
            Self::Catalog { stream } => {
                let segments = all_pages(async |query| {
                    client.segments(&stream, query).await.map(|it| (it.segments, it.next_page))
                })
                .await?;
                output.show(&build!(SegmentList { segments }), |list| {
                    describe_segments(&list.segments)
                })
            }
            Self::Compact { stream } => output.show(&client.compact(&stream).await?, |it| {
                format!(
                    "Removed {}, which freed {}.",
                    output::count(it.removed_records, "record"),
                    output::size(it.freed_bytes)
                )
            }),
        }
    }
}

fn describe_plan(plan: &RetentionPlan) -> String {
    let mut lines = vec![format!(
        "Keeping {} or {} a partition would remove {} ({}) from {}. Nothing has changed.",
        output::duration(plan.retention.max_age_ms),
        output::size(plan.retention.max_bytes),
        output::count(plan.removed_records, "record"),
        output::size(plan.removed_bytes),
        plan.stream
    )];
    if plan.when_full == WhenFull::Reject {
        lines.push(
            "Its when_full is reject, so the size limit refuses publishes and removes nothing."
                .to_owned(),
        );
    }
    lines.extend(plan.consumers.iter().map(|it| {
        format!(
            "{} would lose {}.",
            it.component,
            output::count(it.unread_records, "unread record")
        )
    }));
    lines.join("\n")
}

fn describe_readiness(it: &TieringReadiness) -> String {
    let total = |segments, bytes| {
        format!("{}, {}", output::count(segments, "segment"), output::size(bytes))
    };
    let summary = output::fields([
        ("blockers", if it.ready { "none".to_owned() } else { it.blockers.join(", ") }),
        ("archive after", output::duration(it.max_age_ms)),
        ("eligible", total(it.eligible_segments, it.eligible_bytes)),
        ("archived", total(it.archived_segments, it.archived_bytes)),
    ]);
    format!("{summary}\n\n{}", describe_segments(&[&it.manifest[..], &it.segments].concat()))
}

fn describe_segments(all: &[SegmentInfo]) -> String {
    if all.is_empty() {
        return "The stream has no segments.".to_owned();
    }
    let row = |it: &SegmentInfo| {
        let place = it
            .blocker
            .as_ref()
            .map_or(it.location.to_string(), |blocker| format!("{}, {blocker}", it.location));
        [
            it.partition.to_string(),
            format!("{}-{}", it.first_offset, it.end_offset.saturating_sub(1)),
            it.records.to_string(),
            output::size(it.bytes),
            output::time(it.last_time),
            it.checksum.clone(),
            place,
        ]
    };
    output::table(
        ["PARTITION", "OFFSETS", "RECORDS", "SIZE", "NEWEST", "CHECKSUM", "WHERE"],
        all.iter().map(row),
    )
}
