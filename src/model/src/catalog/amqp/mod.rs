//! The catalog's exchanges and bindings, the streams that are queues, and who consumes from those.

mod clients;
mod exchanges;
mod queues;
mod routing;
#[cfg(test)]
pub(crate) mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::{
    clients::{Client, ConsumerDef, Incarnation},
    exchanges::{Destination, ExchangeBinding, ExchangeDef, ExchangeKind},
    queues::QueueDef,
    routing::Route,
};
use super::Catalog;
use crate::{
    AuditLog, IdSeed, Name, NodeId, PrincipalId, Refusal, Reply, RowKey, ShardId, StreamDef,
    StreamId, Timestamp, amqp::Table, limits,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "the catalog's command boxes all of it")]
pub enum AmqpCommand {
    DeclareExchange(ExchangeDef),
    DeleteExchange {
        tenant: Name,
        name: Arc<str>,
        if_unused: bool,
    },
    Bind(ExchangeBinding),
    Unbind(ExchangeBinding),
    DeclareQueue {
        tenant: Name,
        def: QueueDef,
        id_seed: IdSeed,
        data_shards: u32,
        shard_order: Vec<ShardId>,
    },
    DeleteQueue {
        stream: StreamId,
        if_unused: bool,
    },
    /// The queue is in use, so its `x-expires` starts again.
    Touch(StreamId),
    /// Deletes the queue if it is still unused.
    Expire(StreamId),
    Consume(ConsumerDef),
    /// With the consumer's number.
    Cancel(Client, u64),
    Disconnect(Client),
    /// Ends the node's earlier incarnation. The nonce tells its processes apart.
    Start {
        node: NodeId,
        nonce: u64,
    },
    /// Its node has gone, and all its clients with it.
    End(u64),
}

/// The hash of what makes a row distinct.
pub type RowId = [u64; 2];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AmqpRow {
    Exchange(Arc<ExchangeDef>),
    Binding(Arc<ExchangeBinding>),
    Consumer(ConsumerDef),
    Incarnation(Incarnation),
}

impl AmqpRow {
    fn id(&self) -> RowId {
        let mut bytes = Vec::new();
        match self {
            Self::Exchange(it) => crate::row::encode_into(&(0, &it.tenant, &it.name), &mut bytes),
            Self::Binding(it) => crate::row::encode_into(&(1, it), &mut bytes),
            Self::Consumer(it) => crate::row::encode_into(&(2, it.client, it.number), &mut bytes),
            Self::Incarnation(it) => crate::row::encode_into(&(3, it.id), &mut bytes),
        }
        let hash = Sha256::digest(bytes);
        let words = hash.as_chunks().0;
        [u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1])]
    }
}

type Bindings = BTreeSet<Arc<ExchangeBinding>>;

/// One tenant's.
#[derive(Clone, Debug, Default)]
struct Host {
    exchanges: BTreeMap<Arc<str>, Arc<ExchangeDef>>,
    /// By source and routing key.
    bindings: BTreeMap<Arc<str>, BTreeMap<Arc<str>, Bindings>>,
    by_destination: BTreeMap<Destination, Bindings>,
    binding_count: usize,
}

/// The rows, and the ways to find them.
#[derive(Clone, Debug, Default)]
pub(super) struct Topology {
    rows: BTreeMap<RowId, AmqpRow>,
    hosts: BTreeMap<Name, Host>,
    /// By their order.
    consumers: BTreeMap<StreamId, BTreeMap<u64, ConsumerDef>>,
    by_client: BTreeMap<(Client, u64), ConsumerDef>,
    exclusive_queues: BTreeSet<(Client, StreamId)>,
    incarnations: BTreeMap<u64, Incarnation>,
}

/// Changes an entry of `map`, and takes it out if `change` says that it is empty then.
fn shrink<K: Ord, V>(map: &mut BTreeMap<K, V>, key: &K, change: impl FnOnce(&mut V) -> bool) {
    if map.get_mut(key).is_some_and(change) {
        map.remove(key);
    }
}

impl Topology {
    fn insert(&mut self, row: AmqpRow) -> RowKey {
        match row.clone() {
            AmqpRow::Exchange(it) => {
                self.hosts
                    .entry(it.tenant.clone())
                    .or_default()
                    .exchanges
                    .insert(it.name.clone(), it);
            }
            AmqpRow::Binding(it) => {
                let host = self.hosts.entry(it.tenant.clone()).or_default();
                let by_key = host.bindings.entry(it.source.clone()).or_default();
                host.binding_count +=
                    usize::from(by_key.entry(it.key.clone()).or_default().insert(it.clone()));
                host.by_destination.entry(it.destination.clone()).or_default().insert(it);
            }
            AmqpRow::Consumer(it) => {
                self.consumers.entry(it.stream).or_default().insert(it.order, it);
                self.by_client.insert((it.client, it.number), it);
            }
            AmqpRow::Incarnation(it) => drop(self.incarnations.insert(it.id, it)),
        }
        let id = row.id();
        self.rows.insert(id, row);
        RowKey::Amqp(id)
    }

    /// Gives `None` if it is not there.
    fn remove(&mut self, row: &AmqpRow) -> Option<RowKey> {
        let id = row.id();
        match self.rows.remove(&id)? {
            AmqpRow::Exchange(it) => {
                drop(self.hosts.get_mut(&it.tenant)?.exchanges.remove(&it.name))
            }
            AmqpRow::Binding(it) => {
                let host = self.hosts.get_mut(&it.tenant)?;
                let without = |set: &mut Bindings| set.remove(&it) && set.is_empty();
                shrink(&mut host.bindings, &it.source, |by_key| {
                    shrink(by_key, &it.key, without);
                    by_key.is_empty()
                });
                shrink(&mut host.by_destination, &it.destination, without);
                host.binding_count -= 1;
            }
            AmqpRow::Consumer(it) => {
                shrink(&mut self.consumers, &it.stream, |all| {
                    all.remove(&it.order).is_some() && all.is_empty()
                });
                self.by_client.remove(&(it.client, it.number));
            }
            AmqpRow::Incarnation(it) => drop(self.incarnations.remove(&it.id)),
        }
        Some(RowKey::Amqp(id))
    }

    pub fn row(&self, id: RowId) -> Option<AmqpRow> {
        self.rows.get(&id).cloned()
    }

    pub fn row_keys(&self) -> impl Iterator<Item = RowKey> {
        self.rows.keys().copied().map(RowKey::Amqp)
    }

    pub fn note_stream(&mut self, def: &StreamDef) {
        self.exclusive_queues.extend(def.queue.as_ref().and_then(|it| Some((it.owner?, def.id))));
    }

    pub fn has_definitions(&self, tenant: &Name) -> bool {
        self.hosts.get(tenant).is_some_and(|it| !it.exchanges.is_empty() || it.binding_count > 0)
    }
}

fn check_arguments(arguments: &Table) -> Result<(), Refusal> {
    let mut bytes = Vec::new();
    arguments.iter().for_each(|(name, it)| it.encode_field(name, &mut bytes));
    Refusal::check_size("the table of arguments", bytes.len(), limits::ARGUMENTS_BYTES)?;
    let cut =
        || Refusal::Invalid("the arguments are nested too deeply, or a name is too long".into());
    (crate::amqp::Value::decode_table(&bytes).as_ref() == Ok(arguments))
        .then_some(())
        .ok_or_else(cut)
}

/// Refuses a declaration that differs from what exists, in RabbitMQ's words.
fn check_same<T: PartialEq + std::fmt::Display>(
    what: std::fmt::Arguments<'_>,
    field: &str,
    given: Option<T>,
    current: Option<T>,
) -> Result<(), Refusal> {
    if given == current {
        return Ok(());
    }
    let [given, current] =
        [given, current].map(|it| it.map_or("none".into(), |it| format!("'{it}'")));
    Err(Refusal::Inequivalent(format!(
        "inequivalent arg '{field}' for {what}: received {given} but current is {current}"
    )))
}

fn check_same_arguments(
    what: std::fmt::Arguments<'_>,
    given: &Table,
    current: &Table,
) -> Result<(), Refusal> {
    let names = given.keys().chain(current.keys());
    let is_compared = |name: &&String| {
        name.starts_with("x-") && !matches!(name.as_str(), "x-queue-type" | "x-ha-policy")
            || *name == "alternate-exchange"
    };
    names
        .filter(is_compared)
        .try_for_each(|name| check_same(what, name, given.get(name), current.get(name)))
}

impl Catalog {
    pub(crate) fn restore_amqp(&mut self, row: AmqpRow) {
        self.topology.insert(row);
    }

    pub(super) fn change_amqp(
        &mut self,
        now: Timestamp,
        command: AmqpCommand,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        match command {
            AmqpCommand::DeclareExchange(def) => return self.declare_exchange(def, dirty),
            AmqpCommand::Bind(binding) => return self.bind(binding, dirty),
            AmqpCommand::DeclareQueue { tenant, def, id_seed, data_shards, shard_order } => {
                return self.declare_queue(
                    now,
                    (tenant, def),
                    (id_seed, (data_shards, &shard_order)),
                    by,
                    dirty,
                );
            }
            AmqpCommand::DeleteExchange { tenant, name, if_unused } => {
                self.delete_exchange(&tenant, &name, if_unused, dirty)?
            }
            AmqpCommand::Unbind(binding) => self.unbind(vec![binding.into()], dirty),
            AmqpCommand::DeleteQueue { stream, if_unused } => {
                self.delete_queue(stream, if_unused, dirty)?
            }
            AmqpCommand::Touch(stream) => self.touch(now, stream, dirty),
            AmqpCommand::Expire(stream) if self.has_expired(stream, now) => {
                self.delete_queue(stream, true, dirty)?
            }
            AmqpCommand::Expire(_) => {}
            AmqpCommand::Consume(def) => self.add_consumer(def, dirty)?,
            AmqpCommand::Cancel(client, number) => {
                let consumer = self.topology.by_client.get(&(client, number)).copied();
                consumer.into_iter().for_each(|it| self.cancel(now, it, false, dirty));
            }
            AmqpCommand::Disconnect(client) => self.disconnect(now, client..=client, false, dirty),
            AmqpCommand::Start { node, nonce } => self.start_incarnation(now, node, nonce, dirty),
            AmqpCommand::End(incarnation) => self.end_incarnation(now, incarnation, dirty),
        }
        Ok(Reply::Done)
    }

    /// The streams whose definitions the command may change or has changed.
    pub fn streams_concerned(&self, command: &AmqpCommand) -> Vec<Arc<StreamDef>> {
        let ids = match *command {
            AmqpCommand::DeclareQueue { ref tenant, ref def, .. } => {
                return Vec::from_iter(self.stream(&def.stream(tenant)).ok().cloned());
            }
            AmqpCommand::DeleteQueue { stream, .. }
            | AmqpCommand::Expire(stream)
            | AmqpCommand::Consume(ConsumerDef { stream, .. }) => vec![stream],
            AmqpCommand::Cancel(client, number) => {
                Vec::from_iter(self.topology.by_client.get(&(client, number)).map(|it| it.stream))
            }
            AmqpCommand::Disconnect(client) => self.streams_of_clients(client..=client),
            AmqpCommand::End(id) => self.streams_of_clients(Client::all_of(id)),
            AmqpCommand::Start { node, .. } => {
                let earlier = self.incarnations().filter(|it| it.node == node);
                earlier.flat_map(|it| self.streams_of_clients(Client::all_of(it.id))).collect()
            }
            _ => Vec::new(),
        };
        ids.into_iter().filter_map(|id| self.stream_by_id(id).cloned()).collect()
    }

    /// Where the command's audit event goes, and whether only if it deletes a queue.
    /// Temporary queues come and go so fast that they would push the lasting changes out.
    pub(crate) fn audit_log_of(&self, command: &AmqpCommand) -> (AuditLog, bool) {
        let is_temporary = |id| self.stream_by_id(id).is_some_and(|it| it.is_temporary());
        let is_traffic = match command {
            AmqpCommand::DeclareExchange(_) | AmqpCommand::DeleteExchange { .. } => false,
            AmqpCommand::DeclareQueue { def, .. } => def.is_temporary(),
            AmqpCommand::DeleteQueue { stream, .. } | AmqpCommand::Expire(stream) => {
                is_temporary(*stream)
            }
            AmqpCommand::Bind(it) | AmqpCommand::Unbind(it) => {
                matches!(it.destination, Destination::Queue(id) if is_temporary(id))
            }
            _ => return (AuditLog::Traffic, true),
        };
        (if is_traffic { AuditLog::Traffic } else { AuditLog::Changes }, false)
    }
}
