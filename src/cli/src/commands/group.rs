//! `mq cli group`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Client, CommitRequest, Group, GroupInfo, GroupList, GroupSettings, HeartbeatRequest, ListQuery,
    PollRequest, Position, build,
};

use super::{LARGEST_PAGE, confirm, consume::Consume};
use crate::{
    output::{self, Output},
    values::{self, PayloadArgs, SeekArgs},
};

#[derive(Debug, Args)]
pub struct GroupName {
    /// The stream's name
    pub stream: String,
    /// The group's name
    group: String,
}

impl GroupName {
    pub fn of(&self, client: &Client) -> Group {
        client.group(&self.stream, &self.group)
    }
}

#[derive(Debug, Args)]
pub struct Member {
    #[command(flatten)]
    name: GroupName,
    /// The member's name
    #[arg(long, value_name = "ID")]
    consumer_id: String,
}

#[derive(Debug, Subcommand)]
pub enum GroupCommand {
    /// Print the records that the group has not read, and commit them
    Consume(Consume),
    /// List a stream's groups with their lag
    #[command(visible_alias = "ls")]
    List {
        /// The stream's name
        stream: String,
    },
    /// Show a group's members, cursors and lag
    #[command(visible_alias = "get")]
    Show(GroupName),
    /// Create a group
    Create(Definition),
    /// Change the settings of a group that exists
    Update(Definition),
    /// Delete a group and its cursors
    Delete {
        #[command(flatten)]
        name: GroupName,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Move a group, to replay records or to skip them
    Seek {
        #[command(flatten)]
        name: GroupName,
        #[command(flatten)]
        to: SeekArgs,
    },
    /// Poll once as a member, without committing
    Poll {
        #[command(flatten)]
        member: Member,
        /// At most this many records [default: 100]
        #[arg(long, short = 'n', value_name = "N")]
        count: Option<u32>,
        /// How long to wait if there is no record
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        wait: Option<u64>,
        /// Start again at the cursors
        #[arg(long)]
        from_cursor: bool,
        /// The id of the last poll that you saw; if another came after it, start at the cursors
        #[arg(long, value_name = "ID", conflicts_with = "from_cursor")]
        after_poll: Option<u64>,
    },
    /// Move one partition's cursor
    Commit {
        #[command(flatten)]
        name: GroupName,
        /// The offset after the last record that is done with
        #[arg(long, value_name = "N")]
        next_offset: u64,
        #[arg(long, short, value_name = "N", default_value_t = 0)]
        partition: u32,
        /// The member that commits
        #[arg(long, value_name = "ID")]
        consumer_id: Option<String>,
        /// The generation of that member's poll
        #[arg(long, value_name = "N", requires = "consumer_id")]
        generation: Option<u64>,
    },
    /// Keep a member's lease
    Heartbeat {
        #[command(flatten)]
        member: Member,
        /// For this long [default: the group's lease]
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        lease: Option<u64>,
    },
    /// Take a member out, so that its partitions move on at once
    Leave(Member),
}

#[derive(Debug, Args)]
pub struct Definition {
    #[command(flatten)]
    name: GroupName,
    /// How long a silent member keeps its partitions [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    lease: Option<u64>,
}

impl GroupCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Consume(consume) => consume.run(client, output).await,
            Self::List { stream } => {
                // A stream has no more groups than fit in one such page.
                output.show(
                    &client
                        .groups(&stream, &ListQuery::default().max_records(LARGEST_PAGE))
                        .await?,
                    describe_list,
                )
            }
            Self::Show(name) => output.show(&name.of(client).info().await?, describe),
            Self::Create(Definition { name, lease }) | Self::Update(Definition { name, lease }) => {
                let settings = build!(GroupSettings { lease_ms: lease });
                let defined = super::define(
                    (client, is_update),
                    &settings,
                    async |client| name.of(client).info().await,
                    async |client| name.of(client).put(&settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Delete { name, yes } => delete(client, &name, yes, output).await,
            Self::Seek { name, to } => {
                output.show(&name.of(client).seek(&to.into()).await?, describe)
            }
            Self::Poll {
                member: Member { name, consumer_id },
                count,
                wait,
                from_cursor,
                after_poll,
            } => {
                let request = build!(PollRequest {
                    consumer_id,
                    max_records: count,
                    wait_ms: wait,
                    after_poll
                })
                .from_cursor(from_cursor);
                let polled = name.of(client).poll(&request).await?;
                if !output.json {
                    output.records(&polled.records, PayloadArgs::default())?;
                }
                output.show(&polled, |polled| {
                    let positions = describe_positions(polled.generation, &polled.partitions);
                    format!("{}\nPoll id: {}", positions.trim_end(), polled.poll_id)
                })
            }
            Self::Commit { name, next_offset, partition, consumer_id, generation } => {
                let request = build!(CommitRequest {
                    partition: Some(partition),
                    next_offset,
                    consumer_id,
                    generation
                });
                output.show(&name.of(client).commit(&request).await?, |cursor| {
                    format!(
                        "Partition {partition} goes on at offset {}, with a lag of {}.",
                        cursor.next_offset, cursor.lag
                    )
                })
            }
            Self::Heartbeat { member: Member { name, consumer_id }, lease } => output.show(
                &name
                    .of(client)
                    .heartbeat(build!(HeartbeatRequest { consumer_id, lease_ms: lease }))
                    .await?,
                |held| describe_positions(held.generation, &held.partitions),
            ),
            Self::Leave(Member { name, consumer_id }) => {
                output.show(&name.of(client).leave(&consumer_id).await?, describe)
            }
        }
    }
}

async fn delete(
    client: &Client,
    name: &GroupName,
    is_confirmed: bool,
    output: Output,
) -> Result<()> {
    let group = name.of(client);
    if !is_confirmed {
        let info = group.info().await?;
        confirm(&format!(
            "Delete group {} of stream {}, and forget how far it has read?",
            info.name, info.stream
        ))?;
    }
    group.delete().await?;
    output.deleted("group", &name.group)
}

fn describe_list(list: &GroupList) -> String {
    if list.groups.is_empty() {
        return "The stream has no groups. Start one with: mq cli group consume STREAM GROUP"
            .to_owned();
    }
    let row = |it: &GroupInfo| [it.name.clone(), it.members.len().to_string(), it.lag.to_string()];
    output::table(["GROUP", "MEMBERS", "LAG"], list.groups.iter().map(row))
}

fn describe(group: &GroupInfo) -> String {
    let summary = output::fields([
        ("group", format!("{} of stream {}", group.name, group.stream)),
        ("lag", group.lag.to_string()),
        ("lost", group.lost.to_string()),
        ("lease", output::duration(group.lease_ms)),
        ("members", group.members.len().to_string()),
    ]);
    let rows = group.partitions.iter().map(|it| {
        let owner = group.members.iter().find(|member| member.partitions.contains(&it.partition));
        let owner = owner.map_or_else(|| "-".to_owned(), |member| member.consumer_id.clone());
        [
            it.partition.to_string(),
            it.next_offset.to_string(),
            it.end_offset.to_string(),
            it.lag.to_string(),
            owner,
        ]
    });
    format!(
        "{summary}\n\n{}",
        output::table(["PARTITION", "NEXT OFFSET", "END OFFSET", "LAG", "MEMBER"], rows)
    )
}

fn describe_positions(generation: u64, positions: &[Position]) -> String {
    let row = |it: &Position| {
        [
            it.partition.to_string(),
            it.next_offset.to_string(),
            it.skipped_records.to_string(),
            generation.to_string(),
        ]
    };
    output::table(["PARTITION", "NEXT OFFSET", "SKIPPED", "GENERATION"], positions.iter().map(row))
}
