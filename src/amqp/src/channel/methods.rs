//! The methods that a channel carries out one at a time.

use std::sync::Arc;

use amq_protocol::{
    protocol::{AMQPClass, basic, channel, confirm, exchange, queue, tx},
    types::{FieldTable, ShortString},
};
use mq_api::ErrorCode;
use mq_gateway::{
    Caller, Error, Kind, Need, Policy,
    amqp::{BindTo, NewBinding, REPLY_TO},
    operations::ANY_GRANT,
};
use mq_model::{
    Refusal, StreamDef,
    amqp::{ExchangeDef, QueueDef, QueueKind, RESERVED_PREFIX},
};

use super::{Channel, End, consumers::random_name, publishing::Mode};
use crate::{
    failure::{Code, Failure, Outcome},
    frames::to_table,
    output::method,
};

/// The gateway checks the grants that each needs.
macro_rules! policies {
    ($($name:ident = $action:literal, $route:literal;)+) => {
        $(static $name: Policy = Policy { action: $action, kind: Kind::Definition, need: Need::Somewhere(ANY_GRANT), route: $route };)+
    };
}

policies! {
    DECLARE_EXCHANGE = "exchange.declare", "exchange.declare";
    DELETE_EXCHANGE = "exchange.delete", "exchange.delete";
    BIND = "exchange.bind", "queue.bind";
    UNBIND = "exchange.unbind", "queue.unbind";
    DECLARE_QUEUE = "queue.declare", "queue.declare";
    DELETE_QUEUE = "queue.delete", "queue.delete";
    PURGE_QUEUE = "control.purge", "queue.purge";
}

fn count(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// Records a refusal. What does not exist counts as deleted, and as unbound.
fn unless_missing<T: Default>(caller: &Caller, outcome: Result<T, Error>) -> Outcome<T> {
    match outcome {
        Err(error)
            if matches!(error.0.code, ErrorCode::StreamNotFound | ErrorCode::ExchangeNotFound) =>
        {
            Ok(T::default())
        }
        other => recorded(caller, other),
    }
}

fn recorded<T>(caller: &Caller, outcome: Result<T, impl Into<Error>>) -> Outcome<T> {
    outcome.map_err(|error| caller.refused(error).into())
}

impl Channel {
    pub(super) fn queue_name(&self, given: &ShortString) -> Outcome<String> {
        let name = Some(given.as_str()).filter(|it| !it.is_empty()).or(self.last_queue.as_deref());
        name.map(Into::into).ok_or_else(|| Code::NotFound.because("no previously declared queue"))
    }

    pub(super) async fn handle(&mut self, method: AMQPClass) -> Result<(), End> {
        if is_close(&method) {
            return Err(End::ByClient);
        }
        let id = (method.get_amqp_class_id(), method.get_amqp_method_id());
        // Few channels are ever in here, and all would otherwise be as large.
        let answer = Box::pin(self.answer(method)).await.map_err(|it| it.during(id))?;
        answer.iter().for_each(|it| self.send(it));
        Ok(())
    }

    async fn answer(&mut self, method: AMQPClass) -> Outcome<Option<AMQPClass>> {
        use AMQPClass::{Access, Basic, Confirm, Exchange, Queue, Tx};
        let (nowait, answer) = match method {
            Exchange(method) => self.on_exchange(method).await?,
            Queue(method) => self.on_queue(method).await?,
            Basic(basic::AMQPMethod::Consume(it)) => return self.consume(it).await.map(|()| None),
            Basic(basic::AMQPMethod::Get(it)) => return self.get(it).await.map(|()| None),
            Basic(basic::AMQPMethod::Cancel(it)) => {
                self.cancel(it.consumer_tag.as_str()).await?;
                (it.nowait, method!(Basic, basic, CancelOk { consumer_tag: it.consumer_tag }))
            }
            // Some clients answer a notice that asks for none.
            Basic(basic::AMQPMethod::CancelOk(_)) => return Ok(None),
            Basic(basic::AMQPMethod::Qos(it)) => {
                self.set_prefetch(it);
                (false, method!(Basic, basic, QosOk {}))
            }
            Basic(basic::AMQPMethod::Recover(it)) => {
                (self.recover(it.requeue).map(|()| false)?, method!(Basic, basic, RecoverOk {}))
            }
            Basic(basic::AMQPMethod::RecoverAsync(it)) => {
                return self.recover(it.requeue).map(|()| None);
            }
            Confirm(confirm::AMQPMethod::Select(it)) => (
                self.set_mode(Mode::Confirm(0)).map(|()| it.nowait)?,
                method!(Confirm, confirm, SelectOk {}),
            ),
            Tx(tx::AMQPMethod::Select(_)) => {
                (self.set_mode(Mode::Transaction).map(|()| false)?, method!(Tx, tx, SelectOk {}))
            }
            Tx(tx::AMQPMethod::Commit(_)) => return self.end_transaction(true).map(|()| None),
            Tx(tx::AMQPMethod::Rollback(_)) => return self.end_transaction(false).map(|()| None),
            AMQPClass::Channel(channel::AMQPMethod::Flow(it)) if it.active => {
                (false, method!(Channel, channel, FlowOk { active: true }))
            }
            AMQPClass::Channel(channel::AMQPMethod::Flow(_)) => {
                return Err(Code::NotImplemented.because("active=false"));
            }
            Access(_) => (false, method!(Access, access, RequestOk {})),
            _ => return Err(not_for_clients()),
        };
        Ok((!nowait).then_some(answer))
    }

    fn recover(&mut self, requeues: bool) -> Outcome<()> {
        if !requeues {
            return Err(Code::NotImplemented.because("requeue=false"));
        }
        let open = self.unacked.take_open();
        self.settle(open);
        Ok(())
    }

    /// Gives whether the client wants no answer, and the answer.
    async fn on_exchange(&mut self, method: exchange::AMQPMethod) -> Outcome<(bool, AMQPClass)> {
        let client = &self.shared.client;
        Ok(match method {
            exchange::AMQPMethod::Declare(it) => (
                self.declare_exchange(&it).await.map(|()| it.nowait)?,
                method!(Exchange, exchange, DeclareOk {}),
            ),
            exchange::AMQPMethod::Delete(it) => {
                let caller =
                    client.enter(&DELETE_EXCHANGE, "exchange", it.exchange.as_str()).await?;
                unless_missing(
                    &caller,
                    caller.delete_exchange(it.exchange.as_str(), it.if_unused).await,
                )?;
                (it.nowait, method!(Exchange, exchange, DeleteOk {}))
            }
            exchange::AMQPMethod::Bind(it) => {
                let to = BindTo::Exchange(it.destination.as_str());
                self.set_binding((&it.source, to, it.routing_key.as_str()), &it.arguments, true)
                    .await?;
                (it.nowait, method!(Exchange, exchange, BindOk {}))
            }
            exchange::AMQPMethod::Unbind(it) => {
                let to = BindTo::Exchange(it.destination.as_str());
                self.set_binding((&it.source, to, it.routing_key.as_str()), &it.arguments, false)
                    .await?;
                (it.nowait, method!(Exchange, exchange, UnbindOk {}))
            }
            _ => return Err(not_for_clients()),
        })
    }

    async fn declare_exchange(&mut self, asked: &exchange::Declare) -> Outcome<()> {
        let (client, name) = (&self.shared.client, asked.exchange.as_str());
        let caller = client.enter(&DECLARE_EXCHANGE, "exchange", name).await?;
        if name.is_empty() {
            return Err(Refusal::on_default_exchange().into());
        }
        if asked.passive {
            return Ok(caller.exchange(name).map(drop)?);
        }
        let def = recorded(
            &caller,
            ExchangeDef::new(
                client.tenant().clone(),
                name,
                asked.kind.as_str(),
                to_table(&asked.arguments)?,
            ),
        )?;
        let def = ExchangeDef {
            is_durable: asked.durable,
            is_auto_delete: asked.auto_delete,
            is_internal: asked.internal,
            ..def
        };
        recorded(&caller, caller.declare_exchange(def).await.map(drop))
    }

    async fn set_binding(
        &mut self,
        (source, to, key): (&ShortString, BindTo<'_>, &str),
        arguments: &FieldTable,
        is_bound: bool,
    ) -> Outcome<()> {
        let (client, source) = (&self.shared.client, source.as_str());
        let caller =
            client.enter(if is_bound { &BIND } else { &UNBIND }, "exchange", source).await?;
        let changed = caller
            .set_binding(
                NewBinding { source, to, key, arguments: to_table(arguments)? },
                is_bound,
                Some(client.id),
            )
            .await
            .map(drop);
        if is_bound { recorded(&caller, changed) } else { unless_missing(&caller, changed) }
    }

    async fn bind_queue(
        &mut self,
        (queue, exchange, key): (&ShortString, &ShortString, &ShortString),
        arguments: &FieldTable,
        is_bound: bool,
    ) -> Outcome<()> {
        let name = &*self.queue_name(queue)?;
        let key = if queue.is_empty() && key.is_empty() { name } else { key.as_str() };
        self.set_binding((exchange, BindTo::Queue(name), key), arguments, is_bound).await
    }

    async fn on_queue(&mut self, method: queue::AMQPMethod) -> Outcome<(bool, AMQPClass)> {
        let client = &self.shared.client;
        Ok(match method {
            queue::AMQPMethod::Declare(it) => (it.nowait, self.declare_queue(&it).await?),
            queue::AMQPMethod::Bind(it) => {
                self.bind_queue((&it.queue, &it.exchange, &it.routing_key), &it.arguments, true)
                    .await?;
                (it.nowait, method!(Queue, queue, BindOk {}))
            }
            queue::AMQPMethod::Unbind(it) => {
                self.bind_queue((&it.queue, &it.exchange, &it.routing_key), &it.arguments, false)
                    .await?;
                (false, method!(Queue, queue, UnbindOk {}))
            }
            queue::AMQPMethod::Purge(it) => {
                let name = &*self.queue_name(&it.queue)?;
                let caller = client.enter(&PURGE_QUEUE, "stream", name).await?;
                let stream = recorded(&caller, client.queue(&caller, name))?;
                if stream.queue_settings().is_some_and(|it| it.kind == QueueKind::Stream) {
                    return Err(Code::NotImplemented
                        .because(format!("queue.purge not supported by stream queue '{name}'")));
                }
                let purged = recorded(&caller, caller.purge_queue(&stream).await)?;
                (it.nowait, method!(Queue, queue, PurgeOk { message_count: count(purged) }))
            }
            queue::AMQPMethod::Delete(it) => {
                let name = &*self.queue_name(&it.queue)?;
                let caller = client.enter(&DELETE_QUEUE, "stream", name).await?;
                let deleted = async {
                    caller
                        .delete_queue(&client.queue(&caller, name)?, it.if_unused, it.if_empty)
                        .await
                };
                (
                    it.nowait,
                    method!(
                        Queue,
                        queue,
                        DeleteOk { message_count: count(unless_missing(&caller, deleted.await)?) }
                    ),
                )
            }
            _ => return Err(not_for_clients()),
        })
    }

    async fn declare_queue(&mut self, asked: &queue::Declare) -> Outcome<AMQPClass> {
        let client = Arc::clone(&self.shared.client);
        let name = match asked.queue.as_str() {
            "" if !asked.passive => random_name("amq.gen")?,
            _ => self.queue_name(&asked.queue)?,
        };
        let declared = |messages: u64, consumers: usize| {
            method!(
                Queue,
                queue,
                DeclareOk {
                    queue: ShortString::truncated(&*name),
                    message_count: count(messages),
                    consumer_count: count(consumers)
                }
            )
        };
        match client.is_listened_to(&name).await {
            None if name != REPLY_TO => {}
            Some(false) => return Err(Refusal::QueueNotFound(name.clone()).into()),
            _ => return Ok(declared(0, 1)),
        }
        let caller = client.enter(&DECLARE_QUEUE, "stream", &name).await?;
        let (is_new, stream) = match asked.passive {
            true => (false, client.find_queue(&caller, &name).await?),
            false => self.create_queue(&caller, &name, asked).await?,
        };
        let (amqp, wants_count) = (client.broker().amqp(), !is_new && !asked.nowait);
        let ready = match wants_count || stream.queue.as_ref().is_some_and(|it| it.is_adopted) {
            true => amqp.count(&stream).await.map_err(Error::from)?.ready,
            false => 0,
        };
        let answer =
            declared(ready, client.broker().with_catalog(|it| it.consumer_count(stream.id)));
        self.last_queue = Some(name.clone());
        Ok(answer)
    }

    async fn create_queue(
        &mut self,
        caller: &Caller,
        name: &str,
        asked: &queue::Declare,
    ) -> Outcome<(bool, Arc<StreamDef>)> {
        if asked.queue.as_str().starts_with(RESERVED_PREFIX) {
            return Err(Code::AccessRefused
                .because(format!("queue name '{name}' contains reserved prefix 'amq.*'")));
        }
        let (client, def) = (
            &self.shared.client,
            recorded(caller, QueueDef::new(name, to_table(&asked.arguments)?))?,
        );
        if asked.exclusive {
            client.note_belongings();
        }
        let owner = asked.exclusive.then_some(client.id);
        let def = QueueDef {
            is_durable: asked.durable && !asked.exclusive,
            is_auto_delete: asked.auto_delete,
            owner,
            ..def
        };
        recorded(caller, caller.declare_queue(def).await)
    }
}

pub fn is_close(method: &AMQPClass) -> bool {
    matches!(method, AMQPClass::Channel(channel::AMQPMethod::Close(_)))
}

fn not_for_clients() -> Failure {
    Code::CommandInvalid.because("a client does not send this method on a channel")
}
