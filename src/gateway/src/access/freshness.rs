//! In a cluster, what a node catches up with before it serves a request. That is what makes any
//! node's answer reflect every write that any other has acknowledged.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use mq_actors::Broker;
use mq_model::{Name, ShardId, StreamName};

use super::{
    Caller,
    policy::{Kind, Need, Policy},
};
use crate::Error;

/// An operator's view is worth more late than never, but not much later.
const OPERATORS_PATIENCE: Duration = Duration::from_millis(300);

fn is_for_outages(policy: &Policy) -> bool {
    matches!(policy.action, "cluster.status" | "metrics" | "diagnostics" | "whoami")
}

/// A lease covers the definitions, but not the notes and audit logs that lie beside them.
fn has_lease_for(broker: &Broker, policy: &Policy) -> bool {
    matches!(policy.kind, Kind::Traffic | Kind::Waiting)
        && !policy.action.starts_with("message.")
        && broker.cluster().has_read_lease()
}

/// It comes before the caller is identified, so that a key that was revoked elsewhere is so here.
pub fn of_definitions<'a>(
    broker: &'a Broker,
    policy: &'a Policy,
) -> BoxFuture<'a, Result<(), Error>> {
    // Raft's futures are large and deep, and every request's would otherwise contain them.
    catch_up_with_definitions(broker, policy).boxed()
}

async fn catch_up_with_definitions(broker: &Broker, policy: &Policy) -> Result<(), Error> {
    if is_for_outages(policy) {
        let _ = tokio::time::timeout(
            OPERATORS_PATIENCE,
            broker.cluster().catch_up(&broker.cluster().shard_ids()),
        )
        .await;
    } else if policy.need != Need::Nothing && !has_lease_for(broker, policy) {
        broker.cluster().catch_up(&[ShardId::CATALOG]).await?;
    }
    Ok(())
}

/// A request that gives or settles records fails if a shard does. One that only counts them
/// goes on, unless another node could give the true count.
pub async fn of_records(caller: &Caller) -> Result<(), Error> {
    let (broker, policy) = (&caller.gateway.broker, caller.policy);
    // A publish is ordered by its shard's log, and a read of one partition sees to that itself.
    let needs_none = [
        "records.publish",
        "records.read",
        "signal.",
        "cluster.",
        "key.",
        "audit.",
        "proxy.request",
        "transaction.commit",
        "transaction.show",
        "transaction.abort",
    ]
    .iter()
    .any(|start| policy.action.starts_with(start));
    if needs_none || is_for_outages(policy) {
        return Ok(());
    }
    let shards = match Name::new("stream", &caller.on_path) {
        Ok(name) => broker
            .stream(&StreamName { tenant: caller.tenant().clone(), name })
            .map(|it| it.shards.clone())
            .unwrap_or_default(),
        Err(_) => broker.cluster().shard_ids().split_off(1),
    };
    let is_lenient = matches!(policy.kind, Kind::Look | Kind::Definition)
        && !matches!(policy.action, "message.trace" | "replay.start");
    Ok(match is_lenient {
        true => broker.cluster().catch_up_where_served(&shards).await,
        false => broker.cluster().catch_up(&shards).await,
    }?)
}
