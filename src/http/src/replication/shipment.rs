//! Shipments, between the wire and the model.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use mq_actors::{Outgoing, Shipment, ShippedPart};
use mq_api::{
    ApplyRequest, GroupSettings, ShippedBacklog, ShippedBatch, ShippedConsumers, ShippedHold,
    ShippedPartition, ShippedPositions, build,
};
use mq_model::{
    Hold, Holds, IdSeed, Lane, LaneKey, Name, Offset, OffsetSet, Positions, Refusal, Timestamp,
    format::{BatchBody, Placed},
    limits,
    queue::{Backlog, Blocked},
};

use super::deletions::{erasure_from_wire, erasure_to_wire, purge_from_wire, purge_to_wire};
use super::jobs;
use crate::{
    error::ApiError,
    json::to_time,
    routes::{streams, subscriptions},
};

const MAX_SITES: u64 = 16;

/// Puts the bodies that [`to_wire`] has left out into the request.
pub fn with_bodies(mut request: ApplyRequest, bodies: &[Bytes]) -> ApplyRequest {
    let batches = request.partitions.iter_mut().flatten().flat_map(|it| &mut it.batches);
    for (batch, body) in batches.zip(bodies) {
        (batch.body_base64, batch.body_bytes) = (BASE64_STANDARD.encode(body), None);
    }
    request
}

/// Gives the batches' bodies apart, in their order.
pub fn to_wire(mut shipment: Outgoing, target_site: &Name) -> (ApplyRequest, Vec<Bytes>) {
    let bodies =
        shipment.parts.iter().flat_map(|it| &it.batches).map(|it| it.body.bytes.clone()).collect();
    let batch = |it: Placed| {
        build!(ShippedBatch {
            base_offset: it.base_offset.0,
            span: it.span,
            timestamp: to_time(it.time),
            body_bytes: Some(it.body.bytes.len() as u32),
            checksum: it.body.crc
        })
    };
    let part = |it: ShippedPart| {
        build!(ShippedPartition {
            partition: it.partition,
            start_offset: it.start_offset.0,
            batches: it.batches.into_iter().map(batch).collect()
        })
    };
    let groups = shipment
        .groups
        .iter()
        .map(|(name, lease_ms)| (name.to_string(), GroupSettings::default().lease_ms(*lease_ms)));
    let queues = shipment
        .subscriptions
        .iter()
        .map(|(name, config)| (name.to_string(), subscriptions::to_settings(config)));
    let names = |all: Vec<Name>| all.iter().map(Name::to_string).collect();
    let request = build!(ApplyRequest {
        stream: shipment.stream.to_string(),
        source_id: format!("{:016x}", shipment.id_seed.0),
        source_site: shipment.via.pop().map(|site| site.to_string()).unwrap_or_default(),
        target_site: target_site.to_string(),
        via: Some(shipment.via.iter().map(Name::to_string).collect()),
        settings: Some(streams::to_settings(&shipment.settings)),
        groups: Some(groups.collect()),
        subscriptions: Some(queues.collect()),
        partitions: Some(shipment.parts.into_iter().map(part).collect()),
        positions: Some(shipment.positions.into_iter().map(positions_to_wire).collect()),
        consumers: shipment.consumers.map(|(groups, queues)| build!(ShippedConsumers {
            groups: names(groups),
            subscriptions: names(queues)
        })),
        purged: Some(shipment.purged_before.into_iter().map(purge_to_wire).collect()),
        erasures: Some(shipment.erasures.into_iter().map(erasure_to_wire).collect()),
    });
    (request, bodies)
}

fn positions_to_wire((partition, it): (u32, Positions)) -> ShippedPositions {
    let by_name = |all: Vec<(Name, Offset)>| {
        all.into_iter().map(|(name, offset)| (name.to_string(), offset.0)).collect()
    };
    let holds = it.holds.0.iter().map(|(start, hold)| {
        build!(ShippedHold {
            offset: start.0,
            end_offset: hold.end_offset.0,
            principal: hold.by.to_string(),
            reason: hold.reason.clone(),
            at: to_time(hold.at),
            discarded: hold.is_discarded
        })
    });
    build!(ShippedPositions {
        partition,
        groups: by_name(it.groups),
        subscriptions: by_name(it.subscriptions),
        holds: holds.collect(),
        quarantined: it.quarantined.map(|all| all.iter().map(|offset| offset.0).collect()),
        jobs: (!it.jobs.is_empty()).then(|| it.jobs.iter().map(jobs::to_wire).collect()),
        first_offset: Some(it.first_offset.0),
        backlogs: Some(it.backlogs.into_iter().map(backlog_to_wire).collect()),
        skipped: Some(
            it.skipped.iter().map(|(name, it)| (name.to_string(), runs_to_wire(it))).collect()
        )
    })
}

fn runs_to_wire(offsets: &OffsetSet) -> Vec<(u64, u64)> {
    offsets.ranges().map(|it| (it.start.0, it.end.0)).collect()
}

/// So that no sum of them overflows.
fn offset_from_wire(offset: u64) -> Offset {
    Offset(offset.min(u64::MAX >> 2))
}

fn runs_from_wire(runs: Vec<(u64, u64)>) -> Result<OffsetSet, Refusal> {
    Refusal::check_range("the number of runs", runs.len() as u64, 0..=limits::MARKS as u64)?;
    Ok(runs
        .into_iter()
        .map(|(start, end)| offset_from_wire(start)..offset_from_wire(end))
        .collect())
}

fn backlog_to_wire((name, it): (Name, Backlog)) -> (String, ShippedBacklog) {
    let cursors = it
        .cursors
        .iter()
        .map(|(lane, key)| (lane.priority, lane.is_delayed, key.due.0, key.offset.0));
    let blocked =
        it.blocked.iter().map(|it| (it.key, it.offsets.start.0, it.offsets.end.0, it.records));
    let backlog = build!(ShippedBacklog {
        cursors: cursors.collect(),
        taken: runs_to_wire(&it.taken),
        blocked: blocked.collect(),
    });
    (name.to_string(), backlog)
}

fn backlog_from_wire((name, it): (String, ShippedBacklog)) -> Result<(Name, Backlog), Refusal> {
    let longest = it.cursors.len().max(it.blocked.len());
    Refusal::check_range("the length of a backlog", longest as u64, 0..=limits::MARKS as u64)?;
    let (offset, count) = (offset_from_wire, |it: u64| it.min(u32::MAX.into()));
    let cursors = it.cursors.into_iter().map(|(priority, is_delayed, due, next)| {
        (Lane { priority, is_delayed }, LaneKey { due: Timestamp(due), offset: offset(next) })
    });
    let blocked = it.blocked.into_iter().map(|(key, start, end, records)| Blocked {
        key,
        offsets: offset(start)..offset(end),
        records: count(records),
    });

    let backlog = Backlog {
        cursors: cursors.collect(),
        taken: runs_from_wire(it.taken)?,
        blocked: blocked.collect(),
    };
    Ok((Name::new("subscription", &name)?, backlog))
}

/// `bodies` are those that followed it in a session.
pub fn from_wire(request: ApplyRequest, mut bodies: Bytes) -> Result<Shipment, ApiError> {
    let id_seed = u64::from_str_radix(&request.source_id, 16)
        .map_err(|_| ApiError::invalid("source_id must be 16 hex digits"))?;
    let via: Vec<_> = request
        .via
        .iter()
        .flatten()
        .chain([&request.source_site])
        .map(|site| Name::new("site", site))
        .collect::<Result<_, _>>()?;
    Refusal::check_range("the number of sites", via.len() as u64, 1..=MAX_SITES)?;
    let group = |(name, it): (String, GroupSettings)| {
        Ok((Name::of_group(&name)?, it.lease_ms.unwrap_or(limits::DEFAULT_LEASE_MS)))
    };
    let queue = |(name, it): (String, _)| {
        Ok((Name::new("subscription", &name)?, subscriptions::to_patch(it)?))
    };
    let names = |all: Vec<String>| {
        Refusal::check_range(
            "the number of consumers",
            all.len() as u64,
            0..=limits::GROUPS_PER_STREAM as u64,
        )?;
        let sorted: Result<BTreeSet<_>, _> = all.iter().map(|name| Name::of_group(name)).collect();
        sorted.map(Vec::from_iter)
    };
    let consumers =
        request.consumers.map(|it| Ok::<_, Refusal>((names(it.groups)?, names(it.subscriptions)?)));
    Ok(Shipment {
        consumers: consumers.transpose()?,
        purged_before: request.purged.into_iter().flatten().map(purge_from_wire).collect(),
        erasures: request
            .erasures
            .into_iter()
            .flatten()
            .map(erasure_from_wire)
            .collect::<Result<_, _>>()?,
        stream: Name::new("stream", &request.stream)?,
        id_seed: IdSeed(id_seed),
        via,
        settings: streams::to_patch(request.settings.unwrap_or_default()),
        parts: request
            .partitions
            .into_iter()
            .flatten()
            .map(|part| part_from_wire(part, &mut bodies))
            .collect::<Result<_, _>>()?,
        groups: request.groups.into_iter().flatten().map(group).collect::<Result<_, Refusal>>()?,
        subscriptions: request
            .subscriptions
            .into_iter()
            .flatten()
            .map(queue)
            .collect::<Result<_, ApiError>>()?,
        positions: request
            .positions
            .into_iter()
            .flatten()
            .map(positions_from_wire)
            .collect::<Result<_, _>>()?,
    })
}

fn part_from_wire(part: ShippedPartition, bodies: &mut Bytes) -> Result<ShippedPart, Refusal> {
    let batch = |it: ShippedBatch| {
        let bytes = match it.body_bytes.map(|length| length as usize) {
            Some(length) => (length <= bodies.len()).then(|| bodies.split_to(length)),
            None => BASE64_STANDARD.decode(it.body_base64).ok().map(Into::into),
        };
        let body = bytes.and_then(|bytes| BatchBody::of(bytes, it.span).ok());
        let damaged = || {
            Refusal::Invalid(format!(
                "the batch at offset {} is malformed, or does not match its checksum; send it again",
                it.base_offset
            ))
        };
        let body = body.filter(|body| body.crc == it.checksum).ok_or_else(damaged)?;
        Ok(Placed {
            base_offset: Offset(it.base_offset),
            span: it.span,
            time: Timestamp(it.timestamp.timestamp_millis()),
            body,
        })
    };
    Ok(ShippedPart {
        partition: part.partition,
        start_offset: Offset(part.start_offset),
        batches: part.batches.into_iter().map(batch).collect::<Result<_, _>>()?,
    })
}

fn positions_from_wire(it: ShippedPositions) -> Result<(u32, Positions), Refusal> {
    let by_name = |all: BTreeMap<String, u64>| {
        all.into_iter()
            .map(|(name, offset)| Ok((Name::of_group(&name)?, Offset(offset))))
            .collect::<Result<Vec<_>, Refusal>>()
    };
    let (mut holds, mut least) = (BTreeMap::new(), 0);
    for count in [it.holds.len(), it.quarantined.as_ref().map_or(0, Vec::len)] {
        Refusal::check_range("the length of a quarantine", count as u64, 0..=limits::MARKS as u64)?;
    }
    for hold in it.holds {
        Refusal::check_range("a hold's offset", hold.offset, least..=u64::MAX >> 2)?;
        Refusal::check_range(
            "its end_offset",
            hold.end_offset,
            hold.offset + 1..=hold.offset + limits::HELD_RECORDS,
        )?;
        Refusal::check_size("its reason", hold.reason.len(), limits::LABEL_BYTES)?;
        least = hold.end_offset;
        holds.insert(
            Offset(hold.offset),
            Hold {
                end_offset: Offset(hold.end_offset),
                by: Name::new("principal", &hold.principal)?,
                reason: hold.reason,
                at: Timestamp(hold.at.timestamp_millis()),
                is_discarded: hold.discarded,
            },
        );
    }
    let quarantined = it.quarantined.map(|all| all.into_iter().map(Offset).collect());
    Ok((
        it.partition,
        Positions {
            groups: by_name(it.groups)?,
            subscriptions: by_name(it.subscriptions)?,
            holds: Holds(Arc::new(holds)),
            first_offset: Offset(it.first_offset.unwrap_or(0)),
            skipped: it
                .skipped
                .into_iter()
                .flatten()
                .map(|(name, runs)| Ok((Name::of_group(&name)?, runs_from_wire(runs)?)))
                .collect::<Result<_, Refusal>>()?,
            backlogs: it
                .backlogs
                .into_iter()
                .flatten()
                .map(backlog_from_wire)
                .collect::<Result<_, _>>()?,
            quarantined,
            jobs: it.jobs.into_iter().flatten().map(jobs::from_wire).collect::<Result<_, _>>()?,
        },
    ))
}
