//! Queues. Each is a stream with a subscription, unless its type is `stream`.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    AmqpRow, Catalog, Client, Destination, check_arguments, check_same, check_same_arguments,
};
use crate::{
    FlowKind, IdSeed, Name, PrincipalId, Quota, Refusal, Reply, RowKey, StreamDef, StreamId,
    StreamName, Timestamp,
    amqp::{self, QueueKind, QueueSettings, Table},
    catalog::streams::Shards,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueDef {
    pub name: Arc<str>,
    pub is_durable: bool,
    /// It goes with the last of its consumers.
    pub is_auto_delete: bool,
    /// The connection that an exclusive queue is for, and goes with.
    pub owner: Option<Client>,
    pub arguments: Table,
    pub settings: QueueSettings,
    /// Its stream was there before it, and outlasts it.
    pub is_adopted: bool,
    /// It is kept up only if the queue expires, and may lag by a tenth of that time.
    pub used_at: Timestamp,
}

impl QueueDef {
    /// A durable one.
    pub fn new(name: &str, arguments: Table) -> Result<Self, Refusal> {
        amqp::check_short("the queue's name", name)?;
        Refusal::check_label("the queue's name", name.as_bytes())?;
        check_arguments(&arguments)?;
        Ok(Self {
            name: name.into(),
            is_durable: true,
            is_auto_delete: false,
            owner: None,
            settings: QueueSettings::parse(name, &arguments)?,
            arguments,
            is_adopted: false,
            used_at: Timestamp(0),
        })
    }

    pub fn stream(&self, tenant: &Name) -> StreamName {
        StreamName { tenant: tenant.clone(), name: amqp::stream_name(&self.name) }
    }

    pub fn is_temporary(&self) -> bool {
        self.is_auto_delete || self.owner.is_some()
    }

    /// Whether a use at `now` has to be noted.
    pub fn needs_touch(&self, now: Timestamp) -> bool {
        self.settings.expires_ms.is_some_and(|ms| now.ms_since(self.used_at) > ms / 10)
    }

    /// Only a classic queue can be temporary.
    pub fn check_kind(&self) -> Result<(), Refusal> {
        let property = match self {
            _ if self.settings.kind == QueueKind::Classic => return Ok(()),
            Self { is_auto_delete: true, .. } => "auto-delete",
            Self { owner: Some(_), .. } => "exclusive-owner",
            Self { is_durable: false, .. } => "non-durable",
            _ => return Ok(()),
        };
        Err(Refusal::Invalid(format!(
            "invalid property '{property}' for queue '{}', whose type is {}",
            self.name,
            self.settings.kind.as_str()
        )))
    }

    fn check_same(&self, given: &Self) -> Result<(), Refusal> {
        if self.owner != given.owner {
            return Err(Refusal::QueueLocked(self.name.to_string()));
        }
        let what = format_args!("queue '{}'", self.name);
        // Nobody has said what an adopted stream is, and an exclusive queue never lasts.
        if !self.is_adopted && self.owner.is_none() {
            check_same(what, "durable", Some(given.is_durable), Some(self.is_durable))?;
        }
        check_same(what, "auto_delete", Some(given.is_auto_delete), Some(self.is_auto_delete))?;
        let kind = |it: &Self| Some(it.settings.kind.as_str());
        check_same(what, "x-queue-type", kind(given), kind(self))?;
        check_same_arguments(what, &given.arguments, &self.arguments)
    }
}

impl StreamDef {
    /// What AMQP's clients know it by.
    pub fn queue_name(&self) -> &str {
        self.queue.as_ref().map_or(self.name.name.as_str(), |it| &it.name)
    }

    pub fn queue_settings(&self) -> Option<&QueueSettings> {
        self.queue.as_ref().map(|it| &it.settings)
    }

    /// Whether it goes with a connection or a consumer.
    pub fn is_temporary(&self) -> bool {
        self.queue.as_ref().is_some_and(|it| it.is_temporary())
    }

    /// Refuses an exclusive queue to all but its own connection.
    pub fn check_owner(&self, client: Option<Client>) -> Result<(), Refusal> {
        match self.queue.as_ref().and_then(|it| it.owner) {
            Some(owner) if Some(owner) != client => {
                Err(Refusal::QueueLocked(self.queue_name().into()))
            }
            _ => Ok(()),
        }
    }
}

impl Catalog {
    /// Any stream can stand for a queue.
    pub fn queue(&self, tenant: &Name, name: &str) -> Result<&Arc<StreamDef>, Refusal> {
        let stream =
            self.stream(&StreamName { tenant: tenant.clone(), name: amqp::stream_name(name) });
        stream
            .ok()
            .filter(|it| it.queue_name() == name)
            .ok_or_else(|| Refusal::QueueNotFound(name.into()))
    }

    /// Whether the queue is there as given. It is refused if another is.
    pub fn is_declared(&self, tenant: &Name, def: &QueueDef) -> Result<bool, Refusal> {
        let Ok(stream) = self.stream(&def.stream(tenant)) else {
            return def.check_kind().map(|()| false);
        };
        let conflict = |cause: &str| {
            Err(Refusal::Inequivalent(format!(
                "queue '{}' can't be stream '{}', {cause}",
                def.name, stream.name
            )))
        };
        match &stream.queue {
            Some(existing) if existing.name != def.name => conflict("which is another queue"),
            Some(existing) => existing.check_same(def).map(|()| true),
            None if def.is_temporary() || def.settings.expires_ms.is_some() => {
                conflict("which exists and would be deleted with it; choose another name")
            }
            None if def.settings.differs_from(&stream.config) => {
                conflict("whose retention differs; change that first")
            }
            None if def.settings.message_ttl_ms.is_some() && self.has_other_consumers(stream) => {
                conflict("whose other consumers would lose records by its TTL")
            }
            None => def.check_kind().map(|()| false),
        }
    }

    pub(super) fn declare_queue(
        &mut self,
        now: Timestamp,
        (tenant, def): (Name, QueueDef),
        (id_seed, shards): (IdSeed, Shards<'_>),
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        if self.is_declared(&tenant, &def)? {
            return Ok(Reply::Done);
        }
        def.owner.map_or(Ok(()), |it| self.check_client(it))?;
        let (name, subscription) = (def.stream(&tenant), amqp::subscription());
        let existing = self.stream(&name).ok().cloned();
        let needs_subscription = def.settings.kind != QueueKind::Stream
            && existing.as_ref().is_none_or(|it| self.subscription(it.id, &subscription).is_err());
        if needs_subscription {
            // Before the stream is made, since a refusal must change nothing.
            self.check_quota(Quota::ConsumerGroups, &tenant, by)?;
        }
        if existing.is_none() {
            let patch = def.settings.stream(self.cluster().map_or(1, |it| it.members().count()));
            self.put_stream(now, (name.clone(), patch), (id_seed, shards, None), by, dirty)?;
        }
        let mut stream = StreamDef::clone(self.stream(&name)?);
        if needs_subscription {
            self.put_subscription(&stream, subscription, def.settings.subscription(), by, dirty)?;
        }
        let is_adopted = existing.is_some();
        stream.queue = Some(QueueDef { is_adopted, used_at: now, ..def }.into());
        dirty.insert(RowKey::Stream(stream.id));
        self.set_stream(stream);
        Ok(Reply::Created)
    }

    pub(super) fn delete_queue(
        &mut self,
        id: StreamId,
        if_unused: bool,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<(), Refusal> {
        let Some(stream) = self.stream_by_id(id).cloned() else { return Ok(()) };
        if if_unused && self.consumer_count(id) > 0 {
            return Err(Refusal::PreconditionFailed(format!(
                "queue '{}' in use",
                stream.queue_name()
            )));
        }
        if stream.queue.as_ref().is_some_and(|it| !it.is_adopted) {
            return self.delete_stream(&stream.name, dirty).map(drop);
        }
        if stream.config.protected {
            return Err(Refusal::Protected(stream.name.name.clone()));
        }
        self.forget_queue(&stream, dirty);
        let _ = self.delete_subscription(id, &amqp::subscription(), dirty);
        dirty.extend(stream.queue.is_some().then_some(RowKey::Stream(id)));
        self.set_stream(StreamDef { queue: None, ..StreamDef::clone(&stream) });
        Ok(())
    }

    /// Removes a stream's bindings and consumers.
    pub(in crate::catalog) fn forget_queue(
        &mut self,
        stream: &StreamDef,
        dirty: &mut BTreeSet<RowKey>,
    ) {
        let bindings = self.bindings_to(&stream.name.tenant, &Destination::Queue(stream.id));
        self.unbind(bindings.cloned().collect(), dirty);
        for consumer in Vec::from_iter(self.consumers(stream.id).copied()) {
            dirty.extend(self.topology.remove(&AmqpRow::Consumer(consumer)));
        }
        if let Some(owner) = stream.queue.as_ref().and_then(|it| it.owner) {
            self.topology.exclusive_queues.remove(&(owner, stream.id));
        }
    }

    pub(super) fn touch(&mut self, now: Timestamp, id: StreamId, dirty: &mut BTreeSet<RowKey>) {
        let Some(mut stream) = self.stream_by_id(id).map(|it| StreamDef::clone(it)) else { return };
        if let Some(queue) = stream.queue.as_mut().filter(|it| it.settings.expires_ms.is_some()) {
            Arc::make_mut(queue).used_at = now;
            dirty.insert(RowKey::Stream(id));
            self.set_stream(stream);
        }
    }

    fn has_other_consumers(&self, stream: &StreamDef) -> bool {
        let StreamName { tenant, name } = &stream.name;
        self.groups(stream.id).next().is_some()
            || self.subscriptions(stream.id).any(|it| it.name.as_str() != amqp::SUBSCRIPTION)
            || self.flows().any(|it| {
                it.kind() == FlowKind::Router && (&it.tenant, &it.routes.source) == (tenant, name)
            })
    }

    /// A queue's subscription goes only with the queue.
    pub(in crate::catalog) fn check_not_of_queue(
        stream: &StreamDef,
        subscription: &Name,
    ) -> Result<(), Refusal> {
        let is_queue = stream.queue_settings().is_some_and(|it| it.kind != QueueKind::Stream);
        match is_queue && subscription.as_str() == amqp::SUBSCRIPTION {
            true => Err(Refusal::Invalid(format!(
                "this subscription is the AMQP queue '{}'; remove it with `mq cli queue delete`",
                stream.queue_name()
            ))),
            false => Ok(()),
        }
    }

    pub fn has_expired(&self, id: StreamId, now: Timestamp) -> bool {
        let Some(stream) = self.stream_by_id(id).filter(|it| !it.config.protected) else {
            return false;
        };
        let is_over = |it: &Arc<QueueDef>| {
            it.settings.expires_ms.is_some_and(|ms| now.ms_since(it.used_at) >= ms + ms / 10)
        };
        stream.queue.as_ref().is_some_and(is_over)
            && self.consumer_count(id) == 0
            && !self.has_other_consumers(stream)
    }
}
