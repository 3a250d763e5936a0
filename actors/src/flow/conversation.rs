//! What a smart proxy adds to copying.
//!
//! It opens a conversation for each request before it forwards that under a correlation id of its
//! own, which names the request's place. A reply with that id goes where the conversation says.

use mq_model::{
    Action, Command, Conversation, FlowDef, Hop, Name, Offset, Origin, PartitionCommand,
    PartitionKey, PlanPart, PrincipalDef, Proxy, RequestKey, Role, Step, Timestamp, format::Record,
    limits,
};
use mq_store::{Shard, StoreError, StoredRecord, clock};
use serde::{Deserialize, Serialize};

use super::copier::{Copier, Decisions, Obstacle, Original, Originals};
use crate::{core::Core, query::Query};

const PREFIX: &str = "mq-proxy.";

pub(crate) fn correlation_id(proxy: &FlowDef, partition: u32, offset: Offset) -> String {
    format!("{PREFIX}{}.{partition}.{offset}", proxy.number)
}

fn request_of(record: &Record<'_>, proxy: &FlowDef) -> Option<RequestKey> {
    let (_, place) = record
        .correlation_id?
        .strip_prefix(PREFIX)?
        .split_once('.')
        .filter(|(id, _)| id.parse() == Ok(proxy.number))?;
    let (partition, offset) = place.split_once('.')?;
    Some((proxy.id, partition.parse().ok()?, Offset(offset.parse().ok()?)))
}

/// A record's `reply_to`. It is ignored on a returned reply, or two proxies could pass it back and
/// forth for ever.
fn reply_to<'a>(record: &Record<'a>) -> Option<&'a str> {
    record.reply_to.filter(|_| Hop::all_of(record).iter().all(|hop| hop.step != Step::Returned))
}

impl Copier<'_> {
    fn proxy(&self) -> Option<&Proxy> {
        if let Role::Proxy(proxy) = &self.def.role { Some(proxy) } else { None }
    }

    pub fn reads_replies(&self) -> bool {
        self.proxy().is_some_and(|proxy| proxy.reply_stream == self.source.name.name)
    }

    /// Whoever first published a request must have the right to publish to its `reply_to`.
    pub fn may_forward(&self, Original { stored, by }: &Original) -> Result<(), ()> {
        let record = stored.content();
        let Some(reply_to) = reply_to(&record) else { return Ok(()) };
        let first = Hop::all_of(&record).into_iter().find(|hop| hop.step.is_copy());
        let requester = first.map_or(by.clone(), |hop| hop.by).ok_or(())?;
        let is_own = self
            .def
            .reads()
            .chain(self.def.routes.destinations())
            .any(|name| name.as_str() == reply_to);
        let may_write = |def: &PrincipalDef| {
            def.is_broker_admin()
                || def.tenant == self.def.tenant && def.may(&[Action::Publish], reply_to)
        };
        let is_allowed = requester.as_str().starts_with(PrincipalDef::RESERVED_PREFIX)
            || self.core.with_catalog(|catalog| {
                // Only the broker's administrators can publish from outside the tenant.
                let own = catalog.principal(&self.def.tenant, &requester);
                own.or_else(|_| catalog.principal(&Name::default_tenant(), &requester))
                    .is_ok_and(|it| may_write(it))
            });
        (is_allowed && !is_own && Name::check("stream", reply_to).is_ok()).then_some(()).ok_or(())
    }

    pub async fn open_conversations(
        &self,
        requests: &Originals,
        origin: Origin,
    ) -> Result<(), Obstacle> {
        let Some(proxy) = self.proxy().filter(|_| !self.reads_replies()) else { return Ok(()) };
        let place = self.destination(&proxy.reply_stream)?.locate(0)?;
        match self.fate_at(place, origin).await? {
            (Some(_), _) => return Ok(()),
            (_, waiting @ limits::CONVERSATIONS..) => {
                return Err(Obstacle(format!(
                    "{waiting} requests wait for their replies; check the service"
                )));
            }
            _ => {}
        }
        let open = |Original { stored, .. }: &Original| {
            let record = stored.content();
            let reply_to = reply_to(&record).and_then(|name| Name::new("stream", name).ok());
            let asked_at =
                record.due_at(stored.time).map_or(stored.time, |due| due.max(stored.time));
            (
                (self.def.id, self.place.1.partition, stored.offset),
                Conversation {
                    reply_to,
                    correlation_id: record.correlation_id.map(str::to_owned),
                    asked_at,
                },
            )
        };
        let command =
            PartitionCommand::OpenConversations(origin, requests.values().map(open).collect());
        Ok(self.core.propose(place.0, Command::Partition(place.1, command)).await.map(drop)?)
    }

    fn conversation(&self, request: RequestKey) -> Option<Conversation> {
        self.core
            .with_partition(self.place, |it| it.conversation(request).cloned())
            .ok()?
            .filter(|_| !self.closed.contains(&request))
    }

    /// Routes a reply to its requester. Lateness is judged by when the reply was stored, not by
    /// when the proxy reads it.
    pub fn route_reply(
        &self,
        proxy: &Proxy,
        reply: &StoredRecord,
        Decisions { totals, closes }: &mut Decisions,
    ) -> Option<PartitionKey> {
        let record = reply.content();
        let Some(request) = request_of(&record, self.def) else {
            totals.unknown += 1;
            return None;
        };
        let conversation = self.conversation(request).filter(|_| !closes.contains(&request));
        let Some(Conversation { reply_to, asked_at, .. }) =
            conversation.filter(|it| reply.time.ms_since(it.asked_at) <= proxy.timeout_ms)
        else {
            totals.late += 1;
            return None;
        };
        closes.insert(request);
        let latency_ms = reply.time.ms_since(asked_at);
        (totals.replied, totals.latency_sum_ms) =
            (totals.replied + 1, totals.latency_sum_ms + latency_ms);
        totals.latency_max_ms = totals.latency_max_ms.max(latency_ms);
        let to = self.destination(&reply_to?).inspect_err(|_| totals.undeliverable += 1).ok()?;
        Some(self.partition_in(&to, &record))
    }

    /// For a proxy's copy: its step, its `reply_to` and its `correlation_id`.
    pub fn readdress(&self, stored: &StoredRecord) -> Option<(Step, Option<Name>, Option<String>)> {
        let proxy = self.proxy()?;
        if !self.reads_replies() {
            let own = correlation_id(self.def, self.place.1.partition, stored.offset);
            return Some((Step::Forwarded, Some(proxy.reply_stream.clone()), Some(own)));
        }
        let conversation =
            request_of(&stored.content(), self.def).and_then(|request| self.conversation(request));
        let (reply_to, correlation_id) =
            conversation.map(|it| (it.reply_to, it.correlation_id)).unwrap_or_default();
        Some((Step::Returned, reply_to, correlation_id))
    }

    /// Whether to drop replies that can't be delivered. A requester whose stream is full or paused
    /// blocks the others only until the timeout.
    pub fn gives_up_on(&self, part: &PlanPart, replies: &Originals) -> bool {
        let Some(proxy) = self.proxy().filter(|_| self.reads_replies()) else { return false };
        let is_old = |offset| {
            replies
                .get(&offset)
                .is_none_or(|it| clock::now().ms_since(it.stored.time) > proxy.timeout_ms)
        };
        self.is_orphan(part) || part.offsets.iter().all(is_old)
    }

    fn overdue(&self, now: Timestamp, most: usize) -> Vec<RequestKey> {
        let Some(proxy) = self.proxy().filter(|_| self.reads_replies()) else { return Vec::new() };
        let overdue = self.core.with_partition(self.place, |partition| {
            let overdue = partition.conversations(self.def.id).filter(|(request, it)| {
                now.ms_since(it.asked_at) > proxy.timeout_ms && !self.closed.contains(request)
            });
            overdue.map(|(request, _)| *request).take(most).collect()
        });
        overdue.unwrap_or_default()
    }

    pub fn has_overdue(&self, now: Timestamp) -> bool {
        !self.overdue(now, 1).is_empty()
    }

    /// Closes the overdue requests and returns their number. Every reply stored by `now` must have
    /// been routed first.
    pub fn time_out(&mut self, now: Timestamp) -> u64 {
        let overdue = self.overdue(now, limits::BATCH_RECORDS);
        self.closed.extend(&overdue);
        overdue.len() as u64
    }
}

/// When an open request was made.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AskedAt(pub RequestKey);

impl Query for AskedAt {
    type Key = PartitionKey;
    type Answer = Option<Timestamp>;

    fn run(&self, _: &Core, shard: &Shard, key: Self::Key) -> Result<Self::Answer, StoreError> {
        Ok(shard.applied().state.partition(key)?.conversation(self.0).map(|it| it.asked_at))
    }
}
