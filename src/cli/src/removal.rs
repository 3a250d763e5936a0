//! What a change of settings would remove, so that the user can be asked first.

use std::fmt;

use anyhow::Result;
use mq_client::{
    Cleanup, Client, OverviewQuery, RetentionQuery, StreamInfo, StreamSettings, SubscriptionInfo,
    SubscriptionSettings, WhenFull, build,
};
use serde::Serialize;

use crate::output;

/// A record that is this close to a new age limit counts as removed by it.
const MARGIN_MS: u64 = 60_000;

#[derive(Debug, Serialize)]
pub struct Removal {
    records: u64,
    description: String,
}

impl Removal {
    /// Gives `None` for no records. `describe` is given their number with `noun`.
    pub fn of(records: u64, noun: &str, describe: impl FnOnce(String) -> String) -> Option<Self> {
        (records > 0).then(|| Self { records, description: describe(output::count(records, noun)) })
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.description)
    }
}

pub fn join(removals: &[Removal]) -> String {
    Vec::from_iter(removals.iter().map(Removal::to_string)).join(", and ")
}

/// The most that agreeing to `removals` allows: a tenth more, since a stream goes on filling and
/// ageing while its user reads, and what its present limits are about to remove anyway.
pub async fn most(client: &Client, stream: &str, removals: &[Removal]) -> Result<u64> {
    let agreed: u64 = removals.iter().map(|it| it.records).sum();
    let anyway =
        client.retention_dry_run(stream, &RetentionQuery::default()).await?.removed_records;
    Ok(agreed + agreed / 10 + anyway)
}

pub async fn by_update(
    client: &Client,
    stream: &str,
    settings: &StreamSettings,
) -> Result<Vec<Removal>> {
    let stream = client.stream(stream).await?;
    let by_cleanup = match settings.cleanup.filter(|it| *it != stream.cleanup) {
        Some(Cleanup::Acked) => consumed(client, &stream).await?,
        // Only reading the whole stream would tell how many keys repeat.
        Some(Cleanup::Compact) => Removal::of(stream.records, "record", |records| {
            format!("those of its {records} that are not the last of their key")
        }),
        _ => None,
    };
    Ok(over_limits(client, &stream, settings).await?.into_iter().chain(by_cleanup).collect())
}

pub fn by_subscription_update(
    old: &SubscriptionInfo,
    new: &SubscriptionSettings,
) -> Option<Removal> {
    let (limits, kept) = (new.dead_letter_retention.as_ref()?, &old.dead_letter_retention);
    let keeps_less = limits.max_age_ms.is_some_and(|it| it < kept.max_age_ms)
        || limits.max_bytes.is_some_and(|it| it < kept.max_bytes);
    Removal::of(old.dead_letters * u64::from(keeps_less), "dead letter", |letters| {
        format!("those of its {letters} that are over the new limit")
    })
}

async fn over_limits(
    client: &Client,
    stream: &StreamInfo,
    settings: &StreamSettings,
) -> Result<Option<Removal>> {
    let limits = settings.retention.clone().unwrap_or_default();
    let shorter_age = limits.max_age_ms.filter(|age| *age < stream.retention.max_age_ms);
    let is_smaller = limits.max_bytes.is_some_and(|bytes| bytes < stream.retention.max_bytes);
    let starts_dropping = settings.when_full.is_some_and(|it| it != stream.when_full);
    if shorter_age.is_none() && !is_smaller && !starts_dropping {
        return Ok(None);
    }
    // The dry run can't model a new cleanup, and leaving `delete` also sets `when_full` to `reject`.
    let leaves_delete = stream.cleanup == Cleanup::Delete
        && settings.cleanup.is_some_and(|it| it != Cleanup::Delete);
    let query = build!(RetentionQuery {
        max_age_ms: shorter_age.map(with_margin),
        max_bytes: limits.max_bytes,
        when_full: settings.when_full.or(leaves_delete.then_some(WhenFull::Reject)),
    });
    let changed = client.retention_dry_run(&stream.name, &query).await?;
    // Subtract what the current settings would remove anyway.
    let unchanged = client.retention_dry_run(&stream.name, &RetentionQuery::default()).await?;
    let each = changed
        .partitions
        .iter()
        .zip(&unchanged.partitions)
        .map(|(new, old)| new.removed_records.saturating_sub(old.removed_records));
    let unread = changed
        .consumers
        .iter()
        .map(|it| format!("; {} has not read {}", it.component, it.unread_records));
    Ok(Removal::of(each.sum(), "record", |records| {
        format!("{records} ({}{})", output::size(changed.removed_bytes), String::from_iter(unread))
    }))
}

/// Retention, and so its dry run, waits until a record is a hundredth over the limit.
fn with_margin(max_age_ms: u64) -> u64 {
    // A limit of 0 stays, for the broker to refuse.
    max_age_ms.saturating_sub(max_age_ms / 100 + MARGIN_MS).max(max_age_ms.min(1))
}

/// The records that the slowest consumer has finished with, which is the most that can be removed.
async fn consumed(client: &Client, stream: &StreamInfo) -> Result<Option<Removal>> {
    let links = client.overview(&OverviewQuery::default().stream(&stream.name)).await?.links;
    let consumers = links.iter().filter(|it| {
        it.stream == stream.name
            && !it.target.starts_with("tap:")
            && !it.target.starts_with("detour:")
    });
    let lag = consumers.map(|it| it.lag.unwrap_or(0)).max();
    Ok(Removal::of(lag.map_or(0, |lag| stream.records.saturating_sub(lag)), "record", |records| {
        format!("up to {records} that every consumer has passed")
    }))
}
