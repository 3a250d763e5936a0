//! Numbering this node's AMQP connections, and clearing up after those of nodes that have gone.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use mq_model::{
    Author, Command, NodeId, Refusal, ShardId, StreamDef,
    amqp::{AmqpCommand, Client, Incarnation},
    queue::{Queue, QueueCommand, Slot, State, Verdict},
};
use mq_store::clock;

use super::Amqp;
use crate::{Activity, BrokerError, sign};

/// A node that the catalog's leader can't reach for this long loses its consumers and exclusive queues.
const SILENCE: Duration = Duration::from_secs(5);

pub(super) struct Rounds {
    started: Instant,
    /// Since when each incarnation's node has been out of reach.
    down: HashMap<u64, Instant>,
}

impl Default for Rounds {
    fn default() -> Self {
        Self { started: Instant::now(), down: HashMap::new() }
    }
}

impl Amqp<'_> {
    fn node(self) -> NodeId {
        self.broker.core().cluster.as_ref().map_or(NodeId(0), |it| it.node())
    }

    fn own_incarnation(self) -> Option<u64> {
        let own = (self.node(), self.broker.amqp_state().nonce);
        self.broker.with_catalog(|catalog| {
            Some(catalog.incarnations().find(|it| (it.node, it.nonce) == own)?.id)
        })
    }

    /// Names a new connection.
    pub async fn connect(self) -> Result<Client, BrokerError> {
        let (node, state) = (self.node(), self.broker.amqp_state());
        if self.own_incarnation().is_none() {
            self.change(
                AmqpCommand::Start { node, nonce: state.nonce },
                sign("queue.expire", "broker".into()),
            )
            .await?;
        }
        let incarnation = self.own_incarnation().ok_or(Refusal::Disconnected)?;
        Ok(Client { incarnation, connection: state.last_connection.fetch_add(1, Relaxed) })
    }

    /// For a node that stops, so that the others need not wait to find it gone.
    pub async fn leave(self) {
        join_all(self.own_incarnation().map(|id| self.end(id))).await;
    }

    async fn end(self, incarnation: u64) {
        let _ =
            self.change(AmqpCommand::End(incarnation), sign("queue.expire", "broker".into())).await;
    }

    pub(crate) fn start_round(self) {
        let (broker, state) = (self.broker.clone(), self.broker.amqp_state());
        state.replies.forget_departed();
        state.forwarders.sweep(|ids| broker.core().subscription(*ids).is_err());
        if let Ok(mut rounds) = Arc::clone(&state.rounds).try_lock_owned() {
            tokio::spawn(async move { broker.amqp().run_round(&mut rounds).await });
        }
    }

    /// Whatever fails here is found again in the next round.
    pub(crate) async fn clear_up(self) {
        self.run_round(&mut *self.broker.amqp_state().rounds.lock().await).await;
    }

    async fn run_round(self, rounds: &mut Rounds) {
        let leads = self.broker.core().leader_term(ShardId::CATALOG).is_some();
        join_all(self.find_gone(rounds, leads).into_iter().map(|id| self.end(id))).await;
        self.requeue_orphans().await;
        if leads {
            self.expire_queues(rounds.started.elapsed()).await;
        }
    }

    fn find_gone(self, rounds: &mut Rounds, leads: bool) -> Vec<u64> {
        let (me, nonce) = (self.node(), self.broker.amqp_state().nonce);
        let all = self.broker.with_catalog(|it| Vec::from_iter(it.incarnations().copied()));
        let (own, others): (Vec<Incarnation>, _) = all.into_iter().partition(|it| it.node == me);
        let others = if leads { others } else { Vec::new() };
        let nodes = others.first().and_then(|_| self.broker.cluster().status()).map(|it| it.nodes);
        let is_up = |node| nodes.iter().flatten().any(|it| it.def.id == node && it.is_up);
        let since = |it: &Incarnation| {
            (it.id, rounds.down.get(&it.id).copied().unwrap_or_else(Instant::now))
        };
        rounds.down = others.iter().filter(|it| !is_up(it.node)).map(since).collect();
        let silent =
            rounds.down.iter().filter(|(_, since)| nodes.is_none() || since.elapsed() >= SILENCE);
        own.iter()
            .filter(|it| it.nonce != nonce)
            .map(|it| it.id)
            .chain(silent.map(|(id, _)| *id))
            .collect()
    }

    /// Returns the deliveries of connections whose node has gone.
    async fn requeue_orphans(self) {
        let (core, mut proposed) = (self.broker.core(), Vec::new());
        for shard in core.led_shards() {
            let holders = |it: &Queue| {
                let incarnations =
                    it.entries().consumers().filter_map(|(name, _)| Client::incarnation_of(name));
                Vec::from_iter(incarnations.map(|id| (it.key(), id)))
            };
            let mut held = Vec::from_iter(shard.applied().state.queues().flat_map(holders));
            held.dedup();
            core.with_catalog(|catalog| held.retain(|(_, id)| catalog.has_ended(*id)));
            for (key, incarnation) in held {
                let leases = core.with_queue((shard.id(), key), |queue, _| {
                    Vec::from_iter(queue.entries().from(Slot(0)).filter_map(|(slot, it)| {
                        match &it.state {
                            State::Leased { consumer, token, .. }
                                if Client::incarnation_of(consumer) == Some(incarnation) =>
                            {
                                Some((slot, *token))
                            }
                            _ => None,
                        }
                    }))
                });
                let verdict = Verdict::Nack {
                    reason: Some("the consumer's node went away".into()),
                    delay_ms: Some(0),
                };
                let command =
                    QueueCommand::Settle { verdict, deliveries: leases.unwrap_or_default() };
                proposed.push(core.propose(shard.id(), Command::Queue(key, command)));
            }
        }
        join_all(proposed).await;
    }

    /// Nobody could use a queue while the broker was down, so that time does not count.
    async fn expire_queues(self, uptime: Duration) {
        let now = clock::now();
        let expired = self.broker.with_catalog(|catalog| {
            let may_expire = |ms| u128::from(ms) <= uptime.as_millis();
            let streams = catalog.all_streams().filter(|it| {
                it.queue_settings().and_then(|it| it.expires_ms).is_some_and(may_expire)
            });
            Vec::from_iter(streams.filter(|it| catalog.has_expired(it.id, now)).cloned())
        });
        let expire = async |stream: &Arc<StreamDef>| {
            // A worker of another protocol may be in the middle of a long poll.
            if let Some(subscription) = self.subscription(stream) {
                let workers = self.broker.upkeep(&subscription).await?;
                if workers.iter().any(|it| Client::incarnation_of(it).is_none()) {
                    return self.change(AmqpCommand::Touch(stream.id), Author::default()).await;
                }
            }
            let target = format!("stream:{}", stream.name);
            let activity = Activity::of_broker("queue.expire", Some(&stream.name.tenant), target);
            let event = activity.to_entry(now, &serde_json::json!({}));
            self.change(AmqpCommand::Expire(stream.id), Author { event, ..Author::default() }).await
        };
        join_all(Vec::from_iter(expired.iter().map(|it| expire(it).boxed()))).await;
    }
}
