//! Reading as a member of a group, or in its name.

use std::{sync::Arc, time::Duration};

use mq_model::{GroupDef, Name, Offset, Reader, StreamDef};
use mq_store::Page;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Groups,
    message::{Assignment, GroupMessage, PollId, PollStart, Renewal, Step},
};
use crate::{
    Bounds, BrokerError, ReadOptions,
    broker::{GroupRpc, is_blank},
    throttle::THROTTLE_NAP,
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Polled {
    pub id: u64,
    /// Its positions are where the next poll starts, after `pages`.
    pub assignment: Assignment,
    pub pages: Vec<(u32, Page)>,
}

impl Groups<'_> {
    /// Joins the group or stays in it, and reads on from the member's last poll.
    pub async fn poll(
        self,
        stream: &StreamDef,
        name: &Name,
        consumer: &str,
        start: PollStart,
        options: &ReadOptions,
    ) -> Result<Polled, BrokerError> {
        let rpc =
            || GroupRpc::Poll { consumer: consumer.to_owned(), start, options: options.clone() };
        if self.broker.is_clustered() {
            options.memory.await_room(options.max_bytes as usize).await?;
        }
        if let Some(polled) = self.delegate::<Polled>(stream, &self.get(stream, name)?, rpc).await?
        {
            // The leader has read the records. If there is no memory for them here, the next poll
            // gets them again, as it would after a lost answer.
            let bytes: u64 = polled.pages.iter().map(|(_, page)| page.bytes).sum();
            return options.memory.grow(2 * bytes as usize).await.map(|()| polled);
        }
        let (deadline, mut watch) =
            (Instant::now() + options.wait, self.broker.records().watch(stream));
        let poll = PollId::random();
        let mut renewal = Renewal::Join { poll, start, admits: !self.broker.speaks_kafka() };
        let mut polled = Polled { id: poll.0, ..Polled::default() };
        loop {
            let stream = self.broker.refreshed(stream)?;
            let group = self.get(&stream, name)?;
            let renewed = match self.renew(&stream, &group, consumer, renewal).await? {
                None if renewal != Renewal::Wait(poll) => {
                    self.admit(&stream, &group, consumer, (poll, start)).await?
                }
                renewed => renewed,
            };
            let Some(assignment) = renewed else {
                polled.assignment.positions.clear();
                return Ok(polled);
            };
            renewal = Renewal::Wait(poll);
            let room = self
                .broker
                .core()
                .throttles
                .room(group.id.0, group.control)
                .min(options.max_records);
            polled = match room {
                0 => Polled { id: poll.0, assignment, pages: Vec::new() },
                max_records => {
                    self.read_assigned(
                        &stream,
                        &group,
                        (consumer, poll),
                        assignment,
                        &ReadOptions {
                            max_records,
                            reader: Reader::Group(group.id),
                            ..options.clone()
                        },
                    )
                    .await?
                }
            };
            self.broker.core().throttles.charge(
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

    /// Adds a member, unless the group has Kafka members: both kinds would get the same records.
    async fn admit(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        consumer: &str,
        (poll, start): (PollId, PollStart),
    ) -> Result<Option<Assignment>, BrokerError> {
        self.broker.kafka_groups().check_has_no_members(stream, &group.name).await?;
        let assignment = self
            .renew(stream, group, consumer, Renewal::Join { poll, start, admits: true })
            .await?;
        // Check again, since a Kafka member may have joined in between.
        if let Err(error) =
            self.broker.kafka_groups().check_has_no_members(stream, &group.name).await
        {
            return self.leave(stream, group, consumer.to_owned()).await.and(Err(error));
        }
        Ok(assignment)
    }

    /// Reads in a group's name without joining it. The group's pause and throttle apply.
    pub async fn read(
        self,
        stream: &StreamDef,
        name: &Name,
        (partition, mut from): (u32, Offset),
        options: &ReadOptions,
    ) -> Result<Page, BrokerError> {
        let (deadline, mut watch, throttles) = (
            Instant::now() + options.wait,
            self.broker.records().watch(stream),
            &self.broker.core().throttles,
        );
        loop {
            let group = self.get(stream, name)?;
            let page = match throttles.room(group.id.0, group.control).min(options.max_records) {
                0 => {
                    let Bounds { first_offset, stable_end: end_offset, .. } =
                        self.broker.records().bounds(stream, partition).await?;
                    Page { next_offset: from, first_offset, end_offset, ..Page::default() }
                }
                max_records => {
                    self.broker
                        .records()
                        .read_now(
                            stream,
                            partition,
                            from,
                            &ReadOptions {
                                max_records,
                                reader: Reader::Group(group.id),
                                ..options.clone()
                            },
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
                        .throttle()
                        .map_or(deadline, |_| deadline.min(Instant::now() + THROTTLE_NAP)),
                )
                .await;
        }
    }

    async fn read_assigned(
        self,
        stream: &Arc<StreamDef>,
        group: &GroupDef,
        (consumer, poll): (&str, PollId),
        mut assignment: Assignment,
        options: &ReadOptions,
    ) -> Result<Polled, BrokerError> {
        let (mut room, mut pages, mut steps) = (options.clone(), Vec::new(), Vec::new());
        let count = assignment.positions.len();
        // Starting at a random partition keeps a busy one from starving the others.
        for &(partition, from) in
            assignment.positions.iter().cycle().skip(fastrand::usize(..=count)).take(count)
        {
            let page = self.broker.records().read_now(stream, partition, from, &room).await?;
            if page.bytes > room.max_bytes && room.max_records < options.max_records {
                break;
            }
            room.max_records -= page.records.len();
            room.max_bytes = room.max_bytes.saturating_sub(page.bytes);
            if page.next_offset > from {
                let last_record = page.records.last().map(|it| it.offset);
                steps.push(Step { partition, from, to: page.next_offset, last_record });
                pages.push((partition, page));
            }
            if room.max_records == 0 || room.max_bytes == 0 {
                break;
            }
        }
        if !steps.is_empty() {
            let (consumer, generation) = (consumer.to_owned(), assignment.generation);
            let taken = self
                .ask(stream, group, |answer| GroupMessage::Advance {
                    consumer,
                    poll,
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
        Ok(Polled { id: poll.0, assignment, pages })
    }
}
