//! Consumer groups.

use std::{sync::Arc, time::Duration};

use mq_model::{Author, CatalogCommand, GroupDef, Name, Offset, Refusal, Reply, StreamDef, limits};
use mq_store::Page;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Broker, ReadOptions, Start,
    errands::{Errand, GroupErrand},
    records::is_blank,
};
use crate::{
    Assignment, BrokerError, Member,
    core::Answer,
    group::{GroupActor, GroupMessage, GroupRef, Renewal, Step},
    supervision::Mailbox,
    throttle::THROTTLE_NAP,
};

#[derive(Clone, Copy, Debug)]
pub struct CursorInfo {
    pub partition: u32,
    pub next_offset: Offset,
    pub end_offset: Offset,
    pub lag: u64,
    pub lost: u64,
}

#[derive(Clone, Debug)]
pub struct GroupInfo {
    pub def: GroupDef,
    pub members: Vec<Member>,
    pub cursors: Vec<CursorInfo>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Polled {
    /// Its positions are those after the pages.
    pub assignment: Assignment,
    pub pages: Vec<(u32, Page)>,
}

impl Broker {
    pub fn group(&self, stream: &StreamDef, name: &Name) -> Result<GroupDef, Refusal> {
        self.0.core.with_catalog(|catalog| catalog.group(stream.id, name).cloned())
    }

    /// Up to `count` of a stream's groups by name, from just after `after`.
    pub fn groups(&self, stream: &StreamDef, after: Option<&Name>, count: usize) -> Vec<GroupDef> {
        self.0.core.with_catalog(|catalog| {
            catalog
                .groups(stream.id)
                .filter(|group| Some(&group.name) > after)
                .take(count)
                .cloned()
                .collect()
        })
    }

    /// Creates or updates a group. Says whether it was created.
    pub async fn put_group(
        &self,
        stream: &StreamDef,
        name: &Name,
        lease_ms: Option<u64>,
        by: Author,
    ) -> Result<(bool, GroupDef), BrokerError> {
        let (reply, _) = self
            .change(
                CatalogCommand::PutGroup {
                    stream: stream.name.clone(),
                    group: name.clone(),
                    lease_ms,
                },
                by,
            )
            .await?;
        Ok((reply == Reply::Created, self.group(stream, name)?))
    }

    /// The group, which is created if this is its first use.
    pub async fn use_group(
        &self,
        stream: &StreamDef,
        name: &Name,
        by: impl FnOnce() -> Author,
    ) -> Result<GroupDef, BrokerError> {
        match self.group(stream, name) {
            Err(Refusal::GroupNotFound(_)) => Ok(self.put_group(stream, name, None, by()).await?.1),
            found => Ok(found?),
        }
    }

    pub async fn delete_group(
        &self,
        stream: &StreamDef,
        group: Name,
        by: Author,
    ) -> Result<(), BrokerError> {
        self.change(CatalogCommand::DeleteGroup { stream: stream.name.clone(), group }, by)
            .await
            .map(drop)
    }

    pub fn cursor(
        &self,
        stream: &StreamDef,
        group: &GroupDef,
        partition: u32,
    ) -> Result<CursorInfo, BrokerError> {
        let (shard, key) = stream.locate(partition)?;
        let look = |it: &mq_model::Partition| {
            (it.resume_offset(group.id), it.end_offset(), it.lost(group.id))
        };
        let (next_offset, end_offset, lost) = self.0.core.with_partition((shard, key), look)?;
        Ok(CursorInfo {
            partition,
            next_offset,
            end_offset,
            lag: self.0.core.store.shard(shard)?.visible_from(key, next_offset)?,
            lost,
        })
    }

    pub async fn describe_group(
        &self,
        stream: &Arc<StreamDef>,
        def: GroupDef,
    ) -> Result<GroupInfo, BrokerError> {
        let mut members = self.members(stream, &def).await?;
        members.extend(self.kafka_members(stream, &def.name).await?);
        let cursors = (0..stream.config.partitions)
            .filter_map(|partition| self.cursor(stream, &def, partition).ok());
        Ok(GroupInfo { members, cursors: cursors.collect(), def })
    }

    pub(super) async fn members(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
    ) -> Result<Vec<Member>, BrokerError> {
        match self.delegate_group(stream, group, || GroupErrand::Members).await? {
            Some(members) => Ok(members),
            None => self.ask_group(stream, group, |answer| GroupMessage::Members { answer }).await,
        }
    }

    async fn delegate_group<T: serde::de::DeserializeOwned>(
        &self,
        stream: &StreamDef,
        group: &GroupDef,
        errand: impl FnOnce() -> GroupErrand,
    ) -> Result<Option<T>, BrokerError> {
        self.delegate_for(stream, || Errand::Group(stream.id, group.clone(), errand())).await
    }

    /// Joins the group or stays in it, and reads on from the member's last poll.
    pub async fn poll(
        &self,
        stream: &StreamDef,
        name: &Name,
        consumer: &str,
        from_cursor: bool,
        options: &ReadOptions,
    ) -> Result<Polled, BrokerError> {
        let errand = || GroupErrand::Poll {
            consumer: consumer.to_owned(),
            from_cursor,
            options: options.clone(),
        };
        if let Some(polled) =
            self.delegate_group(stream, &self.group(stream, name)?, errand).await?
        {
            return Ok(polled);
        }
        let (deadline, mut watch) = (Instant::now() + options.wait, self.watch(stream));
        let mut renewal = Renewal::Join { from_cursor };
        let mut polled = Polled::default();
        loop {
            let stream = self.refreshed(stream)?;
            let group = self.group(&stream, name)?;
            let Some(assignment) = self.renew(&stream, &group, consumer, renewal).await? else {
                polled.assignment.positions.clear();
                return Ok(polled);
            };
            renewal = Renewal::Stay;
            let room =
                self.0.core.throttles.room(group.id.0, group.control).min(options.max_records);
            polled = match room {
                0 => Polled { assignment, pages: Vec::new() },
                max_records => {
                    self.read_assigned(
                        &stream,
                        &group,
                        consumer,
                        assignment,
                        &ReadOptions { max_records, ..options.clone() },
                    )
                    .await?
                }
            };
            self.0.core.throttles.charge(
                group.id.0,
                group.control,
                polled.pages.iter().map(|(_, page)| page.records.len()).sum(),
            );
            if !polled.pages.iter().all(|(_, page)| is_blank(page))
                || !watch.may_wait_until(deadline)
            {
                return Ok(polled);
            }
            // Waking early keeps this lease, and picks up the partitions of a member that has died.
            let nap = polled.assignment.next_expiry.min(Duration::from_millis(group.lease_ms / 3));
            let nap = if room == 0 && !group.control.is_paused { THROTTLE_NAP } else { nap };
            watch.changed(deadline.min(Instant::now() + nap)).await;
        }
    }

    /// A read that names a group, and so is held by its pause and its throttle.
    pub async fn read_as(
        &self,
        stream: &StreamDef,
        name: &Name,
        (partition, mut from): (u32, Offset),
        options: &ReadOptions,
    ) -> Result<Page, BrokerError> {
        let (deadline, mut watch, throttles) =
            (Instant::now() + options.wait, self.watch(stream), &self.0.core.throttles);
        loop {
            let group = self.group(stream, name)?;
            let page = match throttles.room(group.id.0, group.control).min(options.max_records) {
                0 => self.0.core.with_partition(stream.locate(partition)?, |it| Page {
                    next_offset: from,
                    first_offset: it.first_offset(),
                    end_offset: it.end_offset(),
                    ..Page::default()
                })?,
                max_records => {
                    self.read_now(
                        stream,
                        partition,
                        from,
                        &ReadOptions { max_records, ..options.clone() },
                    )
                    .await?
                }
            };
            throttles.charge(group.id.0, group.control, page.records.len());
            if !is_blank(&page) || !watch.may_wait_until(deadline) {
                return Ok(page);
            }
            from = page.next_offset;
            watch
                .changed(
                    group
                        .control
                        .per_second
                        .map_or(deadline, |_| deadline.min(Instant::now() + THROTTLE_NAP)),
                )
                .await;
        }
    }

    async fn read_assigned(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        mut assignment: Assignment,
        options: &ReadOptions,
    ) -> Result<Polled, BrokerError> {
        let (mut room, mut pages, mut steps) = (options.clone(), Vec::new(), Vec::new());
        let count = assignment.positions.len();
        // Starting anywhere keeps one busy partition from starving the others.
        for &(partition, from) in
            assignment.positions.iter().cycle().skip(fastrand::usize(..=count)).take(count)
        {
            let page = self.read_now(stream, partition, from, &room).await?;
            if page.bytes > room.max_bytes && room.max_records < options.max_records {
                break;
            }
            room.max_records -= page.records.len();
            room.max_bytes = room.max_bytes.saturating_sub(page.bytes);
            if page.next_offset > from {
                steps.push(Step { partition, from, to: page.next_offset });
                pages.push((partition, page));
            }
            if room.max_records == 0 || room.max_bytes == 0 {
                break;
            }
        }
        if !steps.is_empty() {
            let (consumer, generation) = (consumer.to_owned(), assignment.generation);
            let taken = self
                .ask_group(stream, group, |answer| GroupMessage::Advance {
                    consumer,
                    generation,
                    steps,
                    answer,
                })
                .await?;
            pages.retain(|(partition, _)| taken.contains(partition));
        }
        for (partition, position) in &mut assignment.positions {
            *position = pages
                .iter()
                .find(|(read, _)| read == partition)
                .map_or(*position, |(_, page)| page.next_offset);
        }
        Ok(Polled { assignment, pages })
    }

    pub async fn heartbeat(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        lease_ms: Option<u64>,
    ) -> Result<Assignment, BrokerError> {
        let lease_ms = lease_ms.unwrap_or(group.lease_ms);
        Refusal::check_range("lease_ms", lease_ms, limits::MIN_LEASE_MS..=limits::LEASE_MS)?;
        let group = GroupDef { lease_ms, ..group.clone() };
        match self
            .delegate_group(stream, &group, || GroupErrand::Heartbeat(consumer.to_owned()))
            .await?
        {
            Some(assignment) => Ok(assignment),
            None => Ok(self
                .renew(stream, &group, consumer, Renewal::Stay)
                .await?
                .ok_or(Refusal::NotAMember)?),
        }
    }

    pub async fn leave(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: String,
    ) -> Result<(), BrokerError> {
        match self.delegate_group(stream, group, || GroupErrand::Leave(consumer.clone())).await? {
            Some(()) => Ok(()),
            None => {
                self.ask_group(stream, group, |answer| GroupMessage::Leave { consumer, answer })
                    .await
            }
        }
    }

    /// Moves a cursor.
    pub async fn commit(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        commit: crate::Commit,
    ) -> Result<(), BrokerError> {
        match self.delegate_group(stream, group, || GroupErrand::Commit(commit.clone())).await? {
            Some(()) => Ok(()),
            None => self
                .ask_group(stream, group, |answer| GroupMessage::Commit(commit, answer))
                .await
                .map(drop),
        }
    }

    /// Moves the cursor of one partition or of all, creating the group if this is its first use.
    pub async fn seek(
        &self,
        stream: &Arc<StreamDef>,
        name: &Name,
        only: Option<u32>,
        to: Start,
        by: impl FnOnce() -> Author,
    ) -> Result<GroupDef, BrokerError> {
        let offsets = self.resolve_each(stream, only, to).await?;
        let group = self.use_group(stream, name, by).await?;
        // Before, so that no commit undoes the move, and after, for one that was quick to join again.
        self.dismiss_kafka_members(stream, name).await?;
        self.move_cursors(stream, &group, offsets).await?;
        self.dismiss_kafka_members(stream, name).await.map(|()| group)
    }

    pub(super) async fn move_cursors(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        offsets: Vec<(u32, Offset)>,
    ) -> Result<(), BrokerError> {
        match self.delegate_group(stream, group, || GroupErrand::Seek(offsets.clone())).await? {
            Some(()) => Ok(()),
            None => {
                self.ask_group(stream, group, |answer| GroupMessage::Seek { offsets, answer }).await
            }
        }
    }

    async fn renew(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        renewal: Renewal,
    ) -> Result<Option<Assignment>, BrokerError> {
        self.ask_group(stream, group, |answer| GroupMessage::Renew {
            consumer: consumer.to_owned(),
            renewal,
            answer,
        })
        .await
    }

    pub(super) fn group_mailbox(
        &self,
        stream: &StreamDef,
        group: &GroupDef,
    ) -> Arc<Mailbox<GroupActor>> {
        self.0.groups.get((stream.name.tenant.clone(), group.name.clone()), || {
            format!("group:{}", group.name)
        })
    }

    async fn ask_group<T>(
        &self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        message: impl FnOnce(Answer<T>) -> GroupMessage,
    ) -> Result<T, BrokerError> {
        let mailbox = self.group_mailbox(stream, group);
        mailbox.keep_for(Duration::from_millis(group.lease_ms));
        let of = GroupRef { stream: Arc::clone(stream), group: group.clone() };
        mailbox.ask(0, |answer| (of, message(answer))).await
    }
}
