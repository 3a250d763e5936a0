//! Exchanges, and the bindings from them to queues and to other exchanges.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{AmqpRow, Catalog, check_arguments, check_same, check_same_arguments};
use crate::{
    Name, Refusal, Reply, RowKey, StreamId,
    amqp::{RESERVED_PREFIX, Table, Value, check_short},
    limits,
};

const DELAYED: &str = "x-delayed-message";
/// Every tenant has these.
const BUILT_IN: [(&str, ExchangeKind); 5] = [
    ("amq.direct", ExchangeKind::Direct),
    ("amq.fanout", ExchangeKind::Fanout),
    ("amq.headers", ExchangeKind::Headers),
    ("amq.match", ExchangeKind::Headers),
    ("amq.topic", ExchangeKind::Topic),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
}

impl ExchangeKind {
    fn as_str(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
        }
    }

    fn parse(text: &str) -> Option<Self> {
        [Self::Direct, Self::Fanout, Self::Topic, Self::Headers]
            .into_iter()
            .find(|it| it.as_str() == text)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExchangeDef {
    pub tenant: Name,
    pub name: Arc<str>,
    pub kind: ExchangeKind,
    /// It holds a message back by its header `x-delay`.
    pub is_delayed: bool,
    pub is_durable: bool,
    /// It goes with the last of its bindings.
    pub is_auto_delete: bool,
    /// Only other exchanges can send to it.
    pub is_internal: bool,
    pub arguments: Table,
}

impl ExchangeDef {
    /// A durable one, of the type that RabbitMQ calls `kind`.
    pub fn new(tenant: Name, name: &str, kind: &str, arguments: Table) -> Result<Self, Refusal> {
        check_short("the exchange's name", name)?;
        check_arguments(&arguments)?;
        let refuse = |argument: &str, cure: &str| {
            Refusal::Invalid(format!("invalid arg '{argument}' for exchange '{name}': {cure}"))
        };
        let is_delayed = kind == DELAYED;
        let kind = match is_delayed {
            true => (arguments
                .get("x-delayed-type")
                .and_then(Value::as_text)
                .and_then(ExchangeKind::parse))
            .ok_or_else(|| refuse("x-delayed-type", "give direct, fanout, topic or headers"))?,
            false => ExchangeKind::parse(kind)
                .ok_or_else(|| Refusal::UnknownExchangeType(kind.into()))?,
        };
        for (argument, value) in &arguments {
            match argument.as_str() {
                "alternate-exchange" if value.as_text().is_none() => {
                    return Err(refuse(argument, "give its name"));
                }
                "x-delayed-type" if is_delayed => {}
                other if other.starts_with("x-") => {
                    return Err(refuse(other, "it can't be honoured; leave it out"));
                }
                _ => {}
            }
        }
        Ok(Self { is_delayed, arguments, ..Self::plain(tenant, name, kind) })
    }

    fn plain(tenant: Name, name: &str, kind: ExchangeKind) -> Self {
        let (is_delayed, is_auto_delete, is_internal, arguments) = Default::default();
        Self {
            tenant,
            name: name.into(),
            kind,
            is_delayed,
            is_durable: true,
            is_auto_delete,
            is_internal,
            arguments,
        }
    }

    pub fn type_name(&self) -> &'static str {
        if self.is_delayed { DELAYED } else { self.kind.as_str() }
    }

    /// It gets the messages that no binding of this one takes.
    pub fn alternate(&self) -> Option<&str> {
        self.arguments.get("alternate-exchange")?.as_text()
    }

    pub fn is_built_in(&self) -> bool {
        self.name.starts_with(RESERVED_PREFIX)
    }

    pub fn check_same(&self, given: &Self) -> Result<(), Refusal> {
        let what = format_args!("exchange '{}'", self.name);
        check_same(what, "type", Some(given.type_name()), Some(self.type_name()))?;
        check_same(what, "durable", Some(given.is_durable), Some(self.is_durable))?;
        check_same(what, "auto_delete", Some(given.is_auto_delete), Some(self.is_auto_delete))?;
        check_same(what, "internal", Some(given.is_internal), Some(self.is_internal))?;
        check_same_arguments(what, &given.arguments, &self.arguments)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Destination {
    Queue(StreamId),
    Exchange(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ExchangeBinding {
    pub tenant: Name,
    pub source: Arc<str>,
    pub destination: Destination,
    pub key: Arc<str>,
    pub arguments: Table,
}

fn check_not_reserved(name: &str) -> Result<(), Refusal> {
    match name {
        "" => Err(Refusal::on_default_exchange()),
        _ if name.starts_with(RESERVED_PREFIX) => Err(Refusal::Reserved(format!(
            "exchange name '{name}' contains reserved prefix 'amq.*'"
        ))),
        _ => Ok(()),
    }
}

impl Catalog {
    /// The default exchange, whose name is empty, is none.
    pub fn exchange(&self, tenant: &Name, name: &str) -> Result<Arc<ExchangeDef>, Refusal> {
        let own = self.topology.hosts.get(tenant).and_then(|it| it.exchanges.get(name)).cloned();
        let built_in = || {
            let (_, kind) = BUILT_IN.iter().find(|it| it.0 == name)?;
            Some(ExchangeDef::plain(tenant.clone(), name, *kind).into())
        };
        own.or_else(built_in).ok_or_else(|| Refusal::ExchangeNotFound(name.into()))
    }

    /// By name, with the built-in ones.
    pub fn exchanges(&self, tenant: &Name) -> Vec<Arc<ExchangeDef>> {
        let own = self
            .topology
            .hosts
            .get(tenant)
            .into_iter()
            .flat_map(|it| it.exchanges.values().cloned());
        let built_in =
            BUILT_IN.map(|(name, kind)| ExchangeDef::plain(tenant.clone(), name, kind).into());
        let mut all = Vec::from_iter(own.chain(built_in));
        all.sort_by(|first, second| first.name.cmp(&second.name));
        all
    }

    /// By routing key.
    pub fn bindings_from(
        &self,
        tenant: &Name,
        source: &str,
    ) -> impl Iterator<Item = &Arc<ExchangeBinding>> + use<'_> {
        let by_key = self.topology.hosts.get(tenant).and_then(|it| it.bindings.get(source));
        by_key.into_iter().flat_map(|it| it.values().flatten())
    }

    pub fn bindings_to(
        &self,
        tenant: &Name,
        to: &Destination,
    ) -> impl Iterator<Item = &Arc<ExchangeBinding>> + use<'_> {
        self.topology
            .hosts
            .get(tenant)
            .and_then(|it| it.by_destination.get(to))
            .into_iter()
            .flatten()
    }

    /// How many exchanges of its own a tenant has, and how many bindings.
    pub fn count_exchanges(&self, tenant: &Name) -> (usize, usize) {
        self.topology.hosts.get(tenant).map_or((0, 0), |it| (it.exchanges.len(), it.binding_count))
    }

    pub fn has_binding(&self, binding: &ExchangeBinding) -> bool {
        let host = self.topology.hosts.get(&binding.tenant);
        host.and_then(|it| it.by_destination.get(&binding.destination))
            .is_some_and(|it| it.contains(binding))
    }

    pub(super) fn declare_exchange(
        &mut self,
        def: ExchangeDef,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        if let Ok(existing) = self.exchange(&def.tenant, &def.name) {
            return existing.check_same(&def).map(|()| Reply::Done);
        }
        self.tenant(&def.tenant)?;
        check_not_reserved(&def.name)?;
        check_count("exchanges", self.count_exchanges(&def.tenant).0, limits::EXCHANGES)?;
        dirty.insert(self.topology.insert(AmqpRow::Exchange(def.into())));
        Ok(Reply::Created)
    }

    pub(super) fn delete_exchange(
        &mut self,
        tenant: &Name,
        name: &str,
        if_unused: bool,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<(), Refusal> {
        check_not_reserved(name)?;
        let def = self.exchange(tenant, name)?;
        if if_unused && self.bindings_from(tenant, name).next().is_some() {
            return Err(Refusal::PreconditionFailed(format!("exchange '{name}' in use")));
        }
        let bindings = self.remove_exchange(def, dirty);
        self.unbind(bindings, dirty);
        Ok(())
    }

    /// Gives its bindings, which have to go too.
    fn remove_exchange(
        &mut self,
        def: Arc<ExchangeDef>,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Vec<Arc<ExchangeBinding>> {
        let to = self.bindings_to(&def.tenant, &Destination::Exchange(def.name.clone()));
        let bindings = self.bindings_from(&def.tenant, &def.name).chain(to).cloned().collect();
        dirty.extend(self.topology.remove(&AmqpRow::Exchange(def)));
        bindings
    }

    pub(super) fn bind(
        &mut self,
        binding: ExchangeBinding,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let ExchangeBinding { tenant, source, destination, key, arguments } = &binding;
        self.tenant(tenant)?;
        let source = self.exchange(tenant, source)?;
        match destination {
            Destination::Queue(id) => drop(self.stream_by_id(*id).ok_or(Refusal::StreamDeleted)?),
            Destination::Exchange(name) => drop(self.exchange(tenant, name)?),
        }
        check_short("the routing key", key)?;
        check_arguments(arguments)?;
        if source.kind == ExchangeKind::Headers {
            super::routing::check_match(arguments)?;
        }
        if self.has_binding(&binding) {
            return Ok(Reply::Done);
        }
        check_count("bindings", self.count_exchanges(tenant).1, limits::BINDINGS)?;
        dirty.insert(self.topology.insert(AmqpRow::Binding(binding.into())));
        Ok(Reply::Created)
    }

    /// Also removes the auto-delete exchanges that this leaves without a binding.
    pub(super) fn unbind(
        &mut self,
        mut bindings: Vec<Arc<ExchangeBinding>>,
        dirty: &mut BTreeSet<RowKey>,
    ) {
        while let Some(binding) = bindings.pop() {
            let Some(key) = self.topology.remove(&AmqpRow::Binding(binding.clone())) else {
                continue;
            };
            dirty.insert(key);
            if let Ok(source) = self.exchange(&binding.tenant, &binding.source)
                && source.is_auto_delete
                && self.bindings_from(&source.tenant, &source.name).next().is_none()
            {
                bindings.extend(self.remove_exchange(source, dirty));
            }
        }
    }
}

pub(super) fn check_count(what: &str, count: usize, most: usize) -> Result<(), Refusal> {
    match count >= most {
        true => {
            Err(Refusal::Invalid(format!("there are the most {what} allowed, {most}; remove some")))
        }
        false => Ok(()),
    }
}
