//! The metrics of tenants and of what they have defined.

use std::{collections::BTreeMap, sync::Arc};

use mq_actors::{Broker, PartitionInfo, Subscription, clock};
use mq_model::{GroupDef, Quota, StreamDef, TenantDef, WhenFull};

use super::{Viewer, page::Page};

/// Of each stream, the largest.
const LISTED_HOLDERS: usize = 10;

pub async fn add(page: &mut Page, broker: &Broker, viewer: &Viewer<'_>, limit: usize) {
    let (mut groups, mut subscriptions) = (Vec::new(), Vec::new());
    let (tenants, streams, flows): (Vec<_>, Vec<_>, Vec<_>) = broker.with_catalog(|catalog| {
        let streams =
            catalog.all_streams().filter(|it| viewer.sees_stream(&it.name.tenant, &it.name.name));
        let streams: Vec<_> = streams.cloned().collect();
        for stream in &streams {
            groups.extend(catalog.groups(stream.id).map(|def| (Arc::clone(stream), def.clone())));
            subscriptions.extend(
                catalog
                    .subscriptions(stream.id)
                    .map(|def| Subscription { stream: Arc::clone(stream), def: Arc::clone(def) }),
            );
        }
        let flows = catalog.flows().filter(|it| viewer.sees_stream(&it.tenant, &it.routes.source));
        (
            catalog.tenants().filter(|it| viewer.sees_tenant(&it.name)).cloned().collect(),
            streams,
            flows.cloned().collect(),
        )
    });
    for (kind, count) in [
        ("tenant", tenants.len()),
        ("stream", streams.len()),
        ("group", groups.len()),
        ("subscription", subscriptions.len()),
        ("flow", flows.len()),
    ] {
        page.add(
            "mq_unlisted",
            "Things beyond --metrics-limit, which have no series.",
            &[("kind", kind)],
            count.saturating_sub(limit),
        );
    }
    add_tenants(page, broker, &tenants[..tenants.len().min(limit)]).await;
    for tenant in tenants.iter().take(limit) {
        super::transactions::add(page, broker, &tenant.name).await;
        let ((exchanges, bindings), labels) = (
            broker.with_catalog(|it| it.count_exchanges(&tenant.name)),
            [("tenant", tenant.name.as_str())],
        );
        page.add("mq_exchanges", "AMQP exchanges, without the built-in ones.", &labels, exchanges);
        page.add("mq_exchange_bindings", "The bindings of all exchanges.", &labels, bindings);
    }
    let listed = &streams[..streams.len().min(limit)];
    for (stream, partitions) in listed.iter().zip(broker.streams().partitions_of_each(listed).await)
    {
        // A series is left out rather than be too low.
        if let Ok(partitions) = partitions {
            add_stream(page, broker, stream, &partitions).await;
        }
    }
    for (stream, group) in groups.iter().take(limit) {
        add_group(page, broker, stream, group).await;
    }
    add_erasures(page, broker, viewer);
    let concerns = broker.monitor().concerns(streams.clone(), flows.clone()).await;
    add_concerns(page, &concerns, limit);
    for subscription in subscriptions.iter().take(limit) {
        add_subscription(page, broker, subscription).await;
    }
    for flow in flows.iter().take(limit) {
        super::flows::add(page, broker, flow).await;
    }
}

/// Only the gravest get series of their own, but all are counted.
fn add_concerns(
    page: &mut Page,
    concerns: &[(mq_model::StreamName, mq_actors::Concern)],
    limit: usize,
) {
    let severity = |is_critical| if is_critical { "critical" } else { "warning" };
    for is_critical in [true, false] {
        let count = concerns.iter().filter(|(_, it)| it.is_critical == is_critical).count();
        page.add(
            "mq_concerns",
            "What needs attention in streams, consumers and flows.",
            &[("severity", severity(is_critical))],
            count,
        );
    }
    let mut listed = std::collections::HashSet::new();
    for (stream, it) in concerns.iter().take(limit) {
        let labels = [
            ("tenant", stream.tenant.as_str()),
            ("target", &it.target),
            ("kind", it.kind),
            ("severity", severity(it.is_critical)),
        ];
        if listed.insert(labels) {
            page.add("mq_concern", "1 for each thing that needs attention.", &labels, 1);
        }
    }
}

async fn add_tenants(page: &mut Page, broker: &Broker, tenants: &[Arc<TenantDef>]) {
    let usage = broker.access().usage(tenants.iter().map(|it| (&**it, None)).collect()).await;
    for (tenant, usage) in tenants.iter().zip(usage) {
        let label = ("tenant", tenant.name.as_str());
        for (name, help, quota) in [
            ("mq_published_records_total", "Records and signals admitted.", Quota::PublishRecords),
            (
                "mq_published_bytes_total",
                "Bytes of the records and signals admitted.",
                Quota::PublishBytes,
            ),
            ("mq_read_bytes_total", "Bytes given to readers.", Quota::ReadBytes),
        ] {
            page.add(name, help, &[label], usage[quota as usize].total);
        }
        for (quota, figures) in Quota::ALL.into_iter().zip(usage) {
            let labels = [label, ("quota", quota.as_str())];
            page.add("mq_quota_used", "What the tenant uses of a quota.", &labels, figures.used);
            let help = "Requests refused by a quota of the tenant or of a principal in it.";
            page.add("mq_quota_rejections_total", help, &labels, figures.rejections);
            if let Some(limit) = tenant.quotas.get(&quota) {
                page.add("mq_quota_limit", "A quota of the tenant.", &labels, limit);
            }
        }
    }
}

fn labels_of(stream: &StreamDef) -> [(&'static str, &str); 2] {
    [("tenant", stream.name.tenant.as_str()), ("stream", stream.name.name.as_str())]
}

async fn add_stream(
    page: &mut Page,
    broker: &Broker,
    stream: &StreamDef,
    partitions: &[PartitionInfo],
) {
    let labels = labels_of(stream);
    let mut add = |name, help, part: fn(&PartitionInfo) -> u64| {
        page.add(name, help, &labels, partitions.iter().map(part).sum::<u64>())
    };
    add("mq_stream_records_total", "Records ever stored in the stream.", |it| it.end_offset.0);
    add("mq_stored_records", "Records that the stream holds.", |it| it.records);
    add("mq_stored_bytes", "The size of the stream's records.", |it| it.bytes);
    add("mq_archived_bytes", "The stream's bytes that are in the archive.", |it| it.archived_bytes);
    add("mq_quarantined_records", "Records that an operator or a detour has set aside.", |it| {
        it.quarantined
    });
    if stream.config.when_full == WhenFull::Reject {
        let help = "The fullest partition's share of max_bytes. At 1, publishers are refused.";
        page.add(
            "mq_stream_full_ratio",
            help,
            &labels,
            PartitionInfo::fullness(stream, partitions),
        );
    }
    for holder in broker.streams().holders(stream).await.iter().take(LISTED_HOLDERS) {
        let labels = [labels[0], labels[1], ("holder", holder.target.as_str())];
        page.add(
            "mq_held_bytes",
            "Unfinished records that are kept for a consumer.",
            &labels,
            holder.bytes,
        );
        let help = "A consumer's unfinished records as a share of max_bytes, in the worst partition. At 1, publishers are refused.";
        page.add("mq_held_ratio", help, &labels, holder.share);
    }
}

fn add_erasures(page: &mut Page, broker: &Broker, viewer: &Viewer<'_>) {
    let mut oldest = BTreeMap::new();
    broker.with_catalog(|catalog| {
        for it in catalog
            .unfinished_erasures()
            .filter(|it| viewer.sees_stream(&it.stream.tenant, &it.stream.name))
        {
            let (count, at) = oldest.entry(it.stream.clone()).or_insert((0, it.started_at));
            (*count, *at) = (*count + 1, it.started_at.min(*at));
        }
    });
    for (stream, (count, at)) in oldest {
        let labels = [("tenant", stream.tenant.as_str()), ("stream", stream.name.as_str())];
        page.add(
            "mq_erasures_unfinished",
            "Erasures whose records are still somewhere.",
            &labels,
            count,
        );
        let seconds = clock::now().ms_since(at) as f64 / 1000.0;
        page.add(
            "mq_erasure_oldest_age_seconds",
            "Age of the oldest unfinished erasure.",
            &labels,
            seconds,
        );
    }
}

async fn add_group(page: &mut Page, broker: &Broker, stream: &StreamDef, group: &GroupDef) {
    let Ok(progress) = broker.groups().progress(stream, group).await else { return };
    let labels = [&labels_of(stream)[..], &[("group", group.name.as_str())]].concat();
    page.add("mq_consumer_lag", "Records that the group has not committed.", &labels, progress.lag);
    page.add(
        "mq_group_lost_records_total",
        "Records removed before the group committed them.",
        &labels,
        progress.lost,
    );
}

async fn add_subscription(page: &mut Page, broker: &Broker, subscription: &Subscription) {
    let Ok(census) = broker.subscriptions().census(subscription).await else { return };
    let labels =
        [&labels_of(&subscription.stream)[..], &[("subscription", subscription.def.name.as_str())]]
            .concat();
    let totals = census.totals;
    for (name, help, value) in [
        ("mq_queue_depth", "Records that are ready to be delivered.", census.ready),
        ("mq_queue_delayed", "Records that are delayed or wait to retry.", census.delayed),
        ("mq_in_flight", "Deliveries that are not acknowledged yet.", census.in_flight),
        ("mq_dead_letters", "Dead letters that are kept.", census.dead_letters),
        ("mq_queue_consumers", "Consumers seen in the last minute.", census.consumers.len() as u64),
        (
            "mq_queue_without_consumer",
            "1 if the subscription has had no consumer in the last minute.",
            census.consumers.is_empty().into(),
        ),
        ("mq_deliveries_total", "Deliveries leased.", totals.delivered),
        ("mq_acked_records_total", "Deliveries acknowledged.", totals.acked),
        ("mq_cancelled_jobs_total", "Jobs cancelled while they waited.", totals.cancelled),
        ("mq_expired_records_total", "Records whose TTL ended.", totals.expired),
        ("mq_dead_lettered_records_total", "Records given up on.", totals.dead_lettered),
        ("mq_lost_records_total", "Records removed before they were settled.", totals.lost),
        (
            "mq_dead_letters_dropped_total",
            "Dead letters that their retention removed.",
            totals.dead_letters_dropped,
        ),
    ] {
        page.add(name, help, &labels, value);
    }
    if subscription.def.push.is_some() {
        let is_held = broker.subscriptions().push_obstacle(subscription).await.is_some();
        page.add(
            "mq_push_held",
            "1 while the subscription's push is held back.",
            &labels,
            u64::from(is_held),
        );
    }
    let shares = broker.subscriptions().dead_letter_shares(subscription).await;
    for (limit, share) in [("max_age_ms", shares.age), ("max_bytes", shares.size)] {
        let (labels, help) = (
            [&labels[..], &[("limit", limit)]].concat(),
            "How near the dead letters are to a limit.",
        );
        page.add("mq_dead_letter_retention_ratio", help, &labels, share);
    }
    let age_ms = census.oldest.map_or(0, |stored_at| clock::now().ms_since(stored_at));
    page.add(
        "mq_queue_oldest_age_seconds",
        "Age of the oldest record that is due.",
        &labels,
        age_ms as f64 / 1000.0,
    );
}
