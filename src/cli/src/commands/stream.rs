//! `mq cli stream`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Cleanup, Client, DurabilityMode, RetentionSettings, StreamInfo, StreamList, StreamSettings,
    TieringSettings, WhenFull, build,
};

use super::{all_pages, confirm};
use crate::{
    output::{self, Output},
    removal, values,
};

#[derive(Debug, Subcommand)]
pub enum StreamCommand {
    /// Create a stream; it is no error if it exists with these settings
    Create {
        /// The stream's name
        stream: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the streams
    #[command(visible_alias = "ls")]
    List,
    /// Show a stream's settings and offsets
    #[command(visible_alias = "get")]
    Show {
        /// The stream's name
        stream: String,
    },
    /// Change the given settings of a stream
    #[command(mut_group("Settings", |group| group.required(true)))]
    Update {
        /// The stream's name
        stream: String,
        #[command(flatten)]
        settings: Settings,
        /// Don't ask first, even if the change removes records
        #[arg(long, short)]
        yes: bool,
    },
    /// Delete a stream with its records, groups and subscriptions
    Delete {
        /// The stream's name
        stream: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct Settings {
    /// How many partitions; it can only grow [default: 1]
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,
    /// Remove records older than this, unless a consumer holds them [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    max_age: Option<u64>,
    /// The most that each partition holds [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_bytes: Option<u64>,
    /// drop_oldest or reject [default: reject, or drop_oldest with --max-bytes and --cleanup delete]
    #[arg(long, value_name = "WHAT")]
    when_full: Option<WhenFull>,
    /// delete; acked to also remove what every consumer has passed; compact to keep each key's last record [default: delete]
    #[arg(long, value_name = "HOW")]
    cleanup: Option<Cleanup>,
    /// How long a message id is remembered [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    dedup_window: Option<u64>,
    /// The largest payload, up to 16MiB [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_record_bytes: Option<u64>,
    /// The size of a segment file [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    segment_bytes: Option<u64>,
    /// The weakest mode that a publish gets: local-append, local-fsync or quorum
    #[arg(long, value_name = "MODE")]
    durability: Option<DurabilityMode>,
    /// How many nodes hold each partition
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// Refuse to delete, purge or erase the stream, or to have it keep less; undo it with --protected=false
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    protected: Option<bool>,
    /// With --cleanup compact, how long a tombstone stays [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    tombstone_grace: Option<u64>,
    /// Move older segments to the broker's archive; undo it with --tiering=false
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    tiering: Option<bool>,
    /// How long a segment stays local; it turns --tiering on [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    archive_after: Option<u64>,
}

impl From<Settings> for StreamSettings {
    fn from(given: Settings) -> Self {
        build!(StreamSettings {
            partitions: given.partitions,
            retention: Some(build!(RetentionSettings {
                max_age_ms: given.max_age,
                max_bytes: given.max_bytes
            })),
            when_full: given.when_full,
            cleanup: given.cleanup,
            dedup_window_ms: given.dedup_window,
            max_record_bytes: given.max_record_bytes,
            segment_bytes: given.segment_bytes,
            durability_mode: given.durability,
            replicas: given.replicas,
            protected: given.protected,
            tombstone_grace_ms: given.tombstone_grace,
            tiering: Some(build!(TieringSettings {
                enabled: given.tiering,
                max_age_ms: given.archive_after
            })),
        })
    }
}

impl StreamCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { stream, settings } => {
                output.show(&client.create_stream(&stream, &settings.into()).await?, describe)
            }
            Self::Update { stream, settings, yes } => {
                let settings = settings.into();
                if !yes {
                    let removals = removal::by_update(client, &stream, &settings).await?;
                    if !removals.is_empty() {
                        let most = removal::most(client, &stream, &removals).await?;
                        let removals = removal::join(&removals);
                        confirm(&format!("Change stream {stream}, and remove {removals}?"))?;
                        let updated = client.update_stream_within(&stream, &settings, most).await?;
                        return output.show(&updated, describe);
                    }
                }
                output.show(&client.update_stream(&stream, &settings).await?, describe)
            }
            Self::Show { stream } => output.show(&client.stream(&stream).await?, describe),
            Self::List => {
                let streams = all_pages(async |query| {
                    client.streams(query).await.map(|it| (it.streams, it.next_page))
                })
                .await?;
                output.show(&build!(StreamList { streams }), describe_list)
            }
            Self::Delete { stream, yes } => {
                if !yes {
                    let info = client.stream(&stream).await?;
                    confirm(&format!(
                        "Delete stream {} and its {}?",
                        info.name,
                        output::count(info.records, "record")
                    ))?;
                }
                client.delete_stream(&stream).await?;
                // The bindings are only for a hint, so a caller who may not list them gets none.
                let bindings =
                    client.replication_status().await.map(|it| it.workers).unwrap_or_default();
                for it in bindings.iter().filter(|it| it.stream == stream) {
                    output::note(format_args!(
                        "Its replica at site {} keeps its records; delete that there.",
                        it.target_site
                    ));
                }
                output.deleted("stream", &stream)
            }
        }
    }
}

fn retention(stream: &StreamInfo) -> String {
    format!(
        "{} or {} a partition",
        output::duration(stream.retention.max_age_ms),
        output::size(stream.retention.max_bytes)
    )
}

fn describe_list(list: &StreamList) -> String {
    if list.streams.is_empty() {
        return "There are no streams. Create one with: mq cli stream create NAME".to_owned();
    }
    let row = |it: &StreamInfo| {
        [
            it.name.clone(),
            it.partitions.to_string(),
            it.records.to_string(),
            output::size(it.stored_bytes),
            retention(it),
        ]
    };
    output::table(
        ["STREAM", "PARTITIONS", "RECORDS", "SIZE", "RETENTION"],
        list.streams.iter().map(row),
    )
}

fn describe(stream: &StreamInfo) -> String {
    let settings = output::fields([
        ("stream", stream.name.clone()),
        ("id", stream.id.to_string()),
        ("created", output::time(stream.created_at)),
        (
            "holds",
            format!(
                "{}, {}",
                output::count(stream.records, "record"),
                output::size(stream.stored_bytes)
            ),
        ),
        ("retention", retention(stream)),
        ("when full", stream.when_full.to_string()),
        (
            "cleanup",
            match stream.cleanup {
                Cleanup::Compact => format!(
                    "compact; tombstones stay {}",
                    output::duration(stream.tombstone_grace_ms)
                ),
                other => other.to_string(),
            },
        ),
        (
            "tiering",
            match stream.tiering.enabled {
                true => format!(
                    "after {}; {} archived",
                    output::duration(stream.tiering.max_age_ms),
                    output::size(stream.archived_bytes)
                ),
                false => "off".to_owned(),
            },
        ),
        ("replica of", output::or_dash(stream.replica_of.as_ref())),
        ("dedup window", output::duration(stream.dedup_window_ms)),
        ("largest record", output::size(stream.max_record_bytes)),
        ("segment size", output::size(stream.segment_bytes)),
        (
            "durability",
            stream
                .durability_mode
                .map_or("as publishers ask; quorum by default".to_owned(), |floor| {
                    format!("at least {floor}")
                }),
        ),
        ("replicas", stream.replicas.to_string()),
        ("protected", stream.protected.to_string()),
    ]);
    let rows = stream.offsets.iter().map(|it| {
        [
            it.partition.to_string(),
            it.first_offset.to_string(),
            it.end_offset.to_string(),
            output::size(it.stored_bytes),
        ]
    });
    let holders = stream.holders.iter().map(|it| {
        [it.component.clone(), output::size(it.bytes), format!("{:.0}%", 100.0 * it.share)]
    });
    let holders = (!stream.holders.is_empty())
        .then(|| format!("\n\n{}", output::table(["HELD FOR", "SIZE", "OF THE LIMIT"], holders)));
    format!(
        "{settings}\n\n{}{}",
        output::table(["PARTITION", "FIRST OFFSET", "END OFFSET", "SIZE"], rows),
        holders.unwrap_or_default()
    )
}
