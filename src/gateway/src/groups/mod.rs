//! Consumer groups on one stream. A group is created by its first use.

mod kafka;

use mq_actors::{Assignment, BrokerError, Commit, PollStart, Polled, ReadOptions, Start};
use mq_model::{GroupDef, Name, Refusal};
use serde::Serialize;

pub use self::kafka::StoredGroups;
use crate::{Error, OpenStream, operations::GROUP_DELETE};

pub fn check_consumer(id: &str) -> Result<(), Refusal> {
    Refusal::check_label("consumer_id", id.as_bytes())
}

impl OpenStream {
    pub fn group(&self, name: &Name) -> Result<GroupDef, Refusal> {
        self.broker().groups().get(&self.stream, name)
    }

    pub(crate) async fn use_group(&self, name: &Name) -> Result<GroupDef, BrokerError> {
        let by = || self.caller.author_of_group(name);
        self.broker().groups().get_or_create(&self.stream, name, by).await
    }

    /// Creates a group, or changes its lease. Says whether it was created.
    pub async fn put_group(
        &self,
        name: &Name,
        lease_ms: Option<u64>,
        detail: &impl Serialize,
    ) -> Result<(bool, GroupDef), Error> {
        let by = self.caller.author(detail);
        Ok(self.broker().groups().put(&self.stream, name, lease_ms, by).await?)
    }

    /// Deletes a group with its cursors, even if it has members.
    pub async fn delete_group(&self, name: &Name) -> Result<(), Error> {
        debug_assert_eq!(self.caller.policy.need, GROUP_DELETE.need);
        let target = format!("group:{}/{name}", self.stream.name);
        let by = self.caller.author_as((GROUP_DELETE.action, &target), None, &());
        Ok(self.broker().groups().delete(&self.stream, self.group(name)?.name, by).await?)
    }

    /// Moves a group in one partition, or in all.
    pub async fn seek_group(
        &self,
        name: &Name,
        partition: Option<u32>,
        to: Start,
        detail: &impl Serialize,
    ) -> Result<GroupDef, Error> {
        let audit = (|| self.caller.author_of_group(name), self.caller.author(detail).event);
        Ok(self.broker().groups().seek(&self.stream, name, partition, to, audit).await?)
    }

    /// Joins a group or stays in it, reads the member's partitions, and charges for the records.
    pub async fn poll(
        &self,
        name: &Name,
        consumer: &str,
        start: PollStart,
        options: &ReadOptions,
    ) -> Result<Polled, Error> {
        check_consumer(consumer)?;
        self.use_group(name).await?;
        let polled =
            self.broker().groups().poll(&self.stream, name, consumer, start, options).await?;
        self.caller.has_read(polled.pages.iter().flat_map(|(_, page)| &page.records));
        Ok(polled)
    }

    /// Renews a member's lease.
    pub async fn heartbeat(
        &self,
        group: &GroupDef,
        consumer: &str,
        lease_ms: Option<u64>,
    ) -> Result<Assignment, Error> {
        check_consumer(consumer)?;
        Ok(self.broker().groups().heartbeat(&self.stream, group, consumer, lease_ms).await?)
    }

    pub async fn leave(&self, group: &GroupDef, consumer: String) -> Result<(), Error> {
        check_consumer(&consumer)?;
        Ok(self.broker().groups().leave(&self.stream, group, consumer).await?)
    }

    /// Moves a group's cursor in one partition, and gives the group.
    pub async fn commit(&self, name: &Name, commit: Commit) -> Result<GroupDef, Error> {
        match (&commit.consumer, commit.generation) {
            (Some(id), _) => check_consumer(id)?,
            (None, Some(_)) => {
                return Err(Error::invalid(
                    "a commit with a generation needs the consumer_id of its poll",
                ));
            }
            (None, None) => {}
        }
        let (broker, stream) = (self.broker(), &self.stream);
        // A new group holds records, so a commit that is refused must not leave one behind.
        let place = stream.locate(commit.partition)?;
        if commit.kafka.is_none() {
            if self.group(name).is_err() {
                broker.cluster().catch_up(&[place.0]).await?;
            }
            let offset = Start::Offset(commit.next_offset);
            broker.records().resolve(stream, commit.partition, offset).await?;
        }
        let group = match commit.generation {
            Some(_) => self.group(name)?,
            None => self.use_group(name).await?,
        };
        broker.groups().commit(stream, &group, commit).await?;
        self.caller.count(1, 0);
        Ok(group)
    }
}
