//! Declaring, binding and deleting. Each method checks the grants that it needs.
//!
//! Declaring what exists already needs only some grant on it, so that a worker can run with `consume` alone.

use std::sync::Arc;

use mq_actors::clock;
use mq_model::{
    Action::{Consume, Manage, Publish},
    Author, Refusal, StreamDef,
    amqp::{
        AmqpCommand, Client, Destination, ExchangeBinding, ExchangeDef, QueueDef, QueueKind, Table,
        Value, stream_name,
    },
};
use serde_json::json;

use crate::{
    Caller, Error, Policy, Scope,
    access::caller::forbidden,
    operations::{ANY_GRANT, Operation, PURGE, STREAM_DELETE, STREAM_UPDATE},
};

static DELETE: Policy = Operation { action: "queue.delete", ..STREAM_DELETE }.at("queue.delete");
static DELETE_TEMPORARY: Policy =
    Operation { action: "queue.delete", ..STREAM_UPDATE }.at("queue.delete");
static PURGE_QUEUE: Policy = PURGE.at("queue.purge");
static PURGE_TEMPORARY: Policy =
    Operation { action: PURGE.action, ..STREAM_UPDATE }.at("queue.purge");

#[derive(Clone, Copy)]
pub enum BindTo<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

pub struct NewBinding<'a> {
    pub source: &'a str,
    pub to: BindTo<'a>,
    pub key: &'a str,
    pub arguments: Table,
}

impl Caller {
    fn sign_for(
        &self,
        action: &'static str,
        (kind, name): (&str, &str),
        detail: &serde_json::Value,
    ) -> Author {
        self.author_as((action, &format!("{kind}:{}", stream_name(name))), None, detail)
    }

    pub fn may_see(&self, name: &str) -> bool {
        self.principal().may(ANY_GRANT, stream_name(name).as_str())
    }

    pub fn exchange(&self, name: &str) -> Result<Arc<ExchangeDef>, Error> {
        self.require_any(ANY_GRANT, &stream_name(name))?;
        Ok(self.broker().with_catalog(|it| it.exchange(self.tenant(), name))?)
    }

    /// The stream that is this queue.
    pub fn queue(&self, name: &str) -> Result<Arc<StreamDef>, Error> {
        self.require_any(ANY_GRANT, &stream_name(name))?;
        Ok(self.broker().with_catalog(|it| it.queue(self.tenant(), name).cloned())?)
    }

    /// Whoever has messages sent on from `source` needs the grants to do that by hand.
    /// Without a `key`, the default exchange leads to every queue.
    fn require_forwarding(
        &self,
        source: &str,
        exchange: &str,
        key: Option<&str>,
    ) -> Result<(), Error> {
        self.require(Consume, &stream_name(source))?;
        match (exchange, key) {
            ("", None) if self.principal().may(&[Publish], "*") => Ok(()),
            ("", None) => Err(forbidden(
                self.principal(),
                "the grant publish on *, to send to the default exchange",
            )),
            ("", Some(name)) | (name, _) => self.require(Publish, &stream_name(name)),
        }
    }

    /// Says whether it was created.
    pub async fn declare_exchange(&self, def: ExchangeDef) -> Result<bool, Error> {
        if let Ok(existing) = self.exchange(&def.name) {
            return Ok(existing.check_same(&def).map(|()| false)?);
        }
        self.require(Manage, &stream_name(&def.name))?;
        def.alternate().map_or(Ok(()), |it| self.require_forwarding(&def.name, it, None))?;
        let detail = json!({"name": def.name, "type": def.type_name(), "arguments": Value::table_to_json(&def.arguments)});
        let by = self.sign_for("exchange.declare", ("exchange", &def.name), &detail);
        Ok(self.broker().amqp().change(AmqpCommand::DeclareExchange(def), by).await?)
    }

    pub async fn delete_exchange(&self, name: &str, if_unused: bool) -> Result<(), Error> {
        self.require(Manage, &stream_name(name))?;
        let by = self.sign_for("exchange.delete", ("exchange", name), &json!({"name": name}));
        let command = AmqpCommand::DeleteExchange {
            tenant: self.tenant().clone(),
            name: name.into(),
            if_unused,
        };
        Ok(self.broker().amqp().change(command, by).await.map(drop)?)
    }

    fn to_binding(
        &self,
        NewBinding { source, to, key, arguments }: NewBinding<'_>,
    ) -> Result<ExchangeBinding, Error> {
        if source.is_empty() || matches!(to, BindTo::Exchange("")) {
            return Err(Refusal::on_default_exchange().into());
        }
        let (source, destination) = match to {
            BindTo::Queue(name) => {
                (self.exchange(source)?, Destination::Queue(self.queue(name)?.id))
            }
            BindTo::Exchange(name) => {
                (self.exchange(source)?, Destination::Exchange(self.exchange(name)?.name.clone()))
            }
        };
        Ok(ExchangeBinding {
            tenant: self.tenant().clone(),
            source: source.name.clone(),
            destination,
            key: key.into(),
            arguments,
        })
    }

    /// Says whether it was created, or removed. Nothing is changed if it is as asked already.
    /// An AMQP `client` can't change those of another's exclusive queue.
    pub async fn set_binding(
        &self,
        new: NewBinding<'_>,
        is_bound: bool,
        client: Option<Client>,
    ) -> Result<bool, Error> {
        let (source, to) = (new.source, new.to);
        let binding = self.to_binding(new)?;
        let exists = self.broker().with_catalog(|it| it.has_binding(&binding));
        if let (BindTo::Queue(name), Some(_), true) = (to, client, exists || is_bound) {
            self.queue(name)?.check_owner(client)?;
        }
        if exists == is_bound {
            return Ok(false);
        }
        let (field, name) = match to {
            BindTo::Queue(name) => ("queue", name),
            BindTo::Exchange(name) => ("exchange", name),
        };
        self.require(Consume, &stream_name(source))?;
        [Manage, Publish].into_iter().try_for_each(|it| self.require(it, &stream_name(name)))?;
        let detail = json!({"source": source, field: name, "routing_key": binding.key});
        let (action, command) = match is_bound {
            true => ("exchange.bind", AmqpCommand::Bind(binding)),
            false => ("exchange.unbind", AmqpCommand::Unbind(binding)),
        };
        self.broker()
            .amqp()
            .change(command, self.sign_for(action, ("exchange", source), &detail))
            .await?;
        Ok(true)
    }

    /// Says whether it was created.
    pub async fn declare_queue(&self, def: QueueDef) -> Result<(bool, Arc<StreamDef>), Error> {
        let (name, tenant) = (Arc::clone(&def.name), self.tenant());
        let mut is_new = false;
        if !self.may_see(&name) || !self.broker().with_catalog(|it| it.is_declared(tenant, &def))? {
            self.require(Manage, &stream_name(&name))?;
            if let Some(exchange) = &def.settings.dead_letter_exchange {
                self.require_forwarding(&name, exchange, def.settings.dead_letter_key.as_deref())?;
            }
            let detail = json!({"name": name, "arguments": Value::table_to_json(&def.arguments)});
            let by = self.sign_for("queue.declare", ("stream", &name), &detail);
            is_new = self.broker().amqp().declare_queue(tenant.clone(), def, by).await?;
        }
        let stream = self.queue(&name)?;
        self.touch(&stream).await.map(|()| (is_new, stream))
    }

    /// Keeps a queue with `x-expires` from expiring.
    pub(crate) async fn touch(&self, stream: &StreamDef) -> Result<(), Error> {
        if stream.queue.as_ref().is_some_and(|it| it.needs_touch(clock::now())) {
            self.broker().amqp().change(AmqpCommand::Touch(stream.id), Author::default()).await?;
        }
        Ok(())
    }

    /// What a temporary queue holds goes anyway, so removing it takes `manage` and not `purge`.
    fn as_remover(
        &self,
        stream: &StreamDef,
        policies: [&'static Policy; 2],
    ) -> Result<Self, Error> {
        let scope = Scope {
            tenant: self.named_tenant.clone(),
            reason: self.reason.clone(),
            ..Scope::of_stream(&stream.name.name)
        };
        self.session().authorize(policies[usize::from(stream.is_temporary())], scope)
    }

    /// Gives how many messages were waiting in it.
    pub async fn delete_queue(
        &self,
        stream: &Arc<StreamDef>,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<u64, Error> {
        let (caller, amqp) =
            (self.as_remover(stream, [&DELETE, &DELETE_TEMPORARY])?, self.broker().amqp());
        let census = amqp.count(stream).await?;
        if if_empty && census.ready + census.delayed > 0 {
            return Err(Refusal::PreconditionFailed(format!(
                "queue '{}' not empty",
                stream.queue_name()
            ))
            .into());
        }
        let by = caller.author(
            &json!({"name": stream.queue_name(), "records": census.ready + census.delayed}),
        );
        amqp.change(AmqpCommand::DeleteQueue { stream: stream.id, if_unused }, by).await?;
        Ok(census.ready)
    }

    /// Gives how many messages were waiting. Those in flight stay.
    pub async fn purge_queue(&self, stream: &Arc<StreamDef>) -> Result<u64, Error> {
        let (caller, amqp) =
            (self.as_remover(stream, [&PURGE_QUEUE, &PURGE_TEMPORARY])?, self.broker().amqp());
        let is_log = stream.queue_settings().is_some_and(|it| it.kind == QueueKind::Stream);
        let subscription = amqp.subscription(stream).filter(|_| !is_log).ok_or_else(|| {
            Error::invalid(format!(
                "queue '{}' is a stream; purge it with `mq cli control purge`",
                stream.queue_name()
            ))
        })?;
        let census = amqp.count(stream).await?;
        let records = census.ready + census.delayed;
        amqp.purge(&subscription, caller.author(&json!({"records": records})).event).await?;
        Ok(records)
    }
}
