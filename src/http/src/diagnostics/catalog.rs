//! The definitions in a bundle. Each field is chosen here, so a new one stays out until it is.

use mq_actors::{Broker, PartitionInfo};
use mq_model::{Catalog, FlowDef, Name, PrincipalDef, StreamDef, SubscriptionDef};
use serde_json::{Value, json};

use crate::{json::to_time, redact::Redactor, routes::tenants::show_quotas};

pub async fn describe(broker: &Broker, redactor: &mut Redactor) -> Value {
    let catalog = broker.with_catalog(Catalog::clone);
    let streams = Vec::from_iter(catalog.all_streams().cloned());
    let partitions = broker.streams().partitions_of_each(&streams).await;
    let tenants: Vec<_> = catalog
        .tenants()
        .map(|it| json!({"name": redactor.name(&it.name), "quotas": show_quotas(&it.quotas)}))
        .collect();
    json!({
        "tenants": tenants,
        "principals": catalog.principals().map(|it| principal(it, redactor)).collect::<Vec<_>>(),
        "streams": streams.iter().zip(partitions).map(|(def, partitions)| stream(&catalog, def, partitions.ok(), redactor)).collect::<Vec<_>>(),
        "flows": catalog.flows().map(|it| flow(it, redactor)).collect::<Vec<_>>(),
    })
}

fn principal(def: &PrincipalDef, redactor: &mut Redactor) -> Value {
    let grants: Vec<_> = def
        .grants
        .iter()
        .map(|it| json!({"action": it.action.as_str(), "streams": redactor.scope(&it.scope)}))
        .collect();
    let keys: Vec<_> = def.keys.iter().map(|it| json!({"expires_at": it.expires_at.map(to_time), "hash": redactor.hide("key_hashes", true)})).collect();
    json!({"name": redactor.name(&def.name), "tenant": redactor.name(&def.tenant), "grants": grants, "quotas": show_quotas(&def.quotas), "keys": keys})
}

fn stream(
    catalog: &Catalog,
    def: &StreamDef,
    partitions: Option<Vec<PartitionInfo>>,
    redactor: &mut Redactor,
) -> Value {
    let describe = |it: PartitionInfo| json!({"partition": it.partition, "first_offset": it.first_offset, "end_offset": it.end_offset, "stored_bytes": it.bytes});
    json!({
        "id": def.id,
        "tenant": redactor.name(&def.name.tenant),
        "name": redactor.name(&def.name),
        "settings": def.config,
        "shards": def.shards,
        "is_replica": !def.upstream().is_empty(),
        "control": def.control,
        "partitions": partitions.map(|all| Vec::from_iter(all.into_iter().map(describe))),
        "groups": catalog.groups(def.id).map(|it| json!({"name": redactor.name(&it.name), "lease_ms": it.lease_ms})).collect::<Vec<_>>(),
        "subscriptions": catalog.subscriptions(def.id).map(|it| subscription(it, redactor)).collect::<Vec<_>>(),
    })
}

fn subscription(
    SubscriptionDef { name, config, push, .. }: &SubscriptionDef,
    redactor: &mut Redactor,
) -> Value {
    json!({
        "name": redactor.name(name),
        "filter": redactor.hide("filters", !config.filter.matches_all()),
        "lease_ms": config.lease_ms,
        "max_deliveries": config.max_deliveries,
        "backoff_ms": config.backoff_ms,
        "max_in_flight": config.max_in_flight,
        "prefetch": config.prefetch,
        "ordered_by_key": config.ordered_by_key,
        "fair_by_key": config.fair_by_key,
        "max_in_flight_per_key": config.max_in_flight_per_key,
        "push": redactor.hide("addresses", push.is_some()),
        "holds_records": config.holds_records,
        "dead_letter_expired": config.dead_letter_expired,
    })
}

fn flow(def: &FlowDef, redactor: &mut Redactor) -> Value {
    let names = |names: &[Name], redactor: &mut Redactor| {
        names.iter().map(|it| redactor.name(it)).collect::<Vec<_>>()
    };
    let rules = def.routes.rules.iter();
    let rules: Vec<_> = rules.map(|it| json!({"filter": redactor.hide("filters", !it.filter.matches_all()), "to": names(&it.to, redactor)})).collect();
    json!({
        "tenant": redactor.name(&def.tenant),
        "name": redactor.name(&def.name),
        "kind": def.kind().as_str(),
        "control": def.control,
        "source": redactor.name(&def.routes.source),
        "rules": rules,
        "unmatched": def.routes.unmatched.as_ref().map(|it| redactor.name(it)),
    })
}
