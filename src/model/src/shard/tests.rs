use super::*;
use crate::{
    AccessCommand, Append, Appended, AuditEntry, AuditLog, Author, CatalogCommand, Cleanup,
    Conversation, Fence, FlowId, GroupId, IdSeed, KeyDef, KeyId, Lane, LaneKey, Name, NewRecord,
    Offset, Origin, PartitionCommand, PartitionSpec, PrincipalId, PrincipalPatch, Producer,
    PublishBuilder, Quota, Replacement, Row, Schedule, Segment, Steering, StorageCommand,
    StreamConfig, StreamId, StreamName, StreamPatch, Subject, SubscriptionId, Trim,
    format::{BodyBuilder, Payload, Record},
    queue::{Entry, Found, Letter, QueueCommand, QueueConfig, Slot, State, Take, Verdict},
};

fn key(stream: u64) -> PartitionKey {
    PartitionKey { stream: StreamId(stream), partition: 0 }
}

fn stream_name(number: u64) -> StreamName {
    StreamName {
        tenant: Name::default_tenant(),
        name: Name::new("stream", &format!("s{number}")).unwrap(),
    }
}

fn put_partition(stream: u64, config: StreamConfig) -> Command {
    let spec = PartitionSpec {
        stream: stream_name(stream),
        id_seed: IdSeed(1),
        config,
        owner: None,
        is_paused: false,
        is_replica: false,
    };
    Command::PutPartition(key(stream), Box::new(spec))
}

fn append(stream: u64, records: &[NewRecord<'_>], sequence: Option<u64>) -> Command {
    let config = StreamConfig::default();
    let producer = sequence.map(|sequence| Producer { id: "p", sequence });
    let mut builder = PublishBuilder::new(&config, Timestamp(0), producer, 0, 0).unwrap();
    for record in records {
        builder.push(record).unwrap();
    }
    Command::Partition(key(stream), PartitionCommand::Append(builder.finish().remove(0).append))
}

fn record(message_id: Option<&str>) -> NewRecord<'_> {
    let record = Record { payload: Payload::Text(b"payload"), message_id, ..Record::default() };
    NewRecord { record, ..NewRecord::default() }
}

fn shard_with_streams(streams: u64) -> ShardState {
    let mut state = ShardState::default();
    for stream in 1..=streams {
        state
            .apply(Timestamp(0), put_partition(stream, StreamConfig::default()), &mut Vec::new())
            .unwrap();
    }
    state
}

fn appended(state: &mut ShardState, now_ms: i64, command: Command) -> Result<Appended, Refusal> {
    match state.apply(Timestamp(now_ms), command, &mut Vec::new())? {
        Reply::Appended(appended) => Ok(appended),
        other => panic!("an append gave {other:?}"),
    }
}

fn offsets(appended: &Appended, records: u32) -> Vec<u64> {
    (0..records).map(|index| appended.placement(index).offset.0).collect()
}

/// A command for one of the three streams from `oldest`, which moves on when that one is dropped.
pub(super) fn random_command(
    rng: &mut fastrand::Rng,
    state: &ShardState,
    oldest: &mut u64,
) -> Command {
    let stream = *oldest + rng.u64(..3);
    let end = state.partition(key(stream)).map_or(0, |partition| partition.end_offset().0);
    let (group, offset) = (GroupId(rng.u64(1..3)), Offset(rng.u64(..=end + 1)));
    let fence = Fence { consumer: format!("c{}", rng.u8(..2)), generation: rng.u64(..4) };
    let (name, group_name) = (stream_name(stream), stream_name(rng.u64(..2)).name);
    let patch = StreamPatch { partitions: Some(rng.u32(1..4)), ..StreamPatch::default() };
    let on_partition = |command| Command::Partition(key(stream), command);
    let by = Author { principal: PrincipalId(rng.u64(..20)), ..Author::default() };
    let on_catalog = |command| Command::Catalog(command, by);
    let (flow, request) = (FlowId(1), (FlowId(1), 0, offset));
    match rng.u8(..60) {
        59 => on_catalog(CatalogCommand::Steer(Subject::Stream(name), Steering::Pause(rng.bool()))),
        58 => on_partition(if rng.bool() {
            PartitionCommand::Discard(offset)
        } else {
            PartitionCommand::DropFlow { flow }
        }),
        57 if rng.bool() => {
            on_partition(PartitionCommand::Withdraw(Origin { flow, source: key(2), sequence: end }))
        }
        57 => {
            let conversation =
                Conversation { reply_to: None, correlation_id: None, asked_at: Timestamp(0) };
            on_partition(PartitionCommand::OpenConversations(
                Origin { flow, source: key(1), sequence: end },
                vec![(request, conversation)],
            ))
        }
        56 => {
            let mut body = BodyBuilder::new(None, 0);
            let quarantined = vec![body.push(&Record { quarantined: true, ..Record::default() })];
            on_partition(PartitionCommand::Append(Append {
                body: body.finish(),
                quarantined,
                releases: rng.bool().then_some(offset),
                sequence: rng.bool().then(|| crate::Sequence {
                    producer: rng.u64(..3),
                    epoch: rng.u16(..2),
                    first: rng.u32(..2),
                    predates_stream: rng.bool(),
                    follows_another: rng.bool(),
                }),
                ..Append::default()
            }))
        }
        55 => Command::Audit(
            AuditLog::ALL[rng.usize(..3)],
            vec![AuditEntry::default(); rng.usize(..3)],
        ),
        50.. => on_catalog(CatalogCommand::Access(random_access_command(rng))),
        30.. => random_queue_command(rng, state, key(stream), offset),
        0 | 1 => {
            let (max_bytes, dedup_window_ms) = (rng.u64(500..9000), rng.u64(..3) * 400);
            put_partition(
                stream,
                StreamConfig {
                    max_bytes,
                    dedup_window_ms,
                    segment_bytes: 1024,
                    ..Default::default()
                },
            )
        }
        2 if rng.u8(..4) == 0 => {
            Command::DropPartition(key(std::mem::replace(oldest, *oldest + 1)))
        }
        2 => Command::SetDedupLimit { entries: rng.u64(..60) },
        3 => on_partition(PartitionCommand::Trim(Trim { position: 60, ..Trim::at(offset) })),
        4 => on_partition(PartitionCommand::ExpireDedup),
        5 => on_partition(PartitionCommand::Claim { group, owner: fence }),
        6 => on_partition(PartitionCommand::Commit {
            group,
            next_offset: offset,
            fence: rng.bool().then_some(fence),
            note: "n".repeat(rng.usize(..2)),
        }),
        7 => on_partition(PartitionCommand::Seek {
            group,
            next_offset: offset,
            generation: fence.generation,
        }),
        8 => on_partition(PartitionCommand::DropCursor { group }),
        9 => on_catalog(CatalogCommand::PutStream {
            replica: None,
            name,
            patch,
            id_seed: IdSeed(7),
            data_shards: 2,
        }),
        10 => on_catalog(CatalogCommand::PatchStream { name, patch, data_shards: 3 }),
        11 => on_catalog(CatalogCommand::DeleteStream { name }),
        12 => {
            on_catalog(CatalogCommand::PutGroup { stream: name, group: group_name, lease_ms: None })
        }
        13 => on_catalog(CatalogCommand::DeleteGroup { stream: name, group: group_name }),
        _ => {
            let ids: Vec<_> =
                (0..rng.u8(1..6)).map(|_| rng.bool().then(|| rng.u8(..40).to_string())).collect();
            let records: Vec<_> = ids.iter().map(|id| record(id.as_deref())).collect();
            append(stream, &records, rng.bool().then(|| rng.u64(..200)))
        }
    }
}

fn random_access_command(rng: &mut fastrand::Rng) -> AccessCommand {
    let tenant = if rng.bool() { Name::default_tenant() } else { stream_name(0).name };
    let (name, id) = (stream_name(rng.u64(..2)).name, KeyId(rng.u64(..3)));
    let quotas = Some([(Quota::ALL[rng.usize(5..7)], rng.u64(..4))].into());
    match rng.u8(..8) {
        0 => AccessCommand::PutTenant { name: tenant, quotas },
        1 => AccessCommand::DeleteTenant { name: tenant },
        2 | 3 => AccessCommand::PutPrincipal {
            tenant,
            name,
            patch: PrincipalPatch { quotas, ..Default::default() },
        },
        4 => AccessCommand::DeletePrincipal { tenant, name },
        5 => AccessCommand::DeleteKey { tenant, principal: name, key: id },
        _ => AccessCommand::AddKey {
            tenant,
            principal: name,
            key: KeyDef { id, hash: [7; 32], created_at: Timestamp(0), expires_at: None },
        },
    }
}

/// It need not be one that an actor would propose: `apply` has to take any.
fn random_queue_command(
    rng: &mut fastrand::Rng,
    state: &ShardState,
    source: PartitionKey,
    offset: Offset,
) -> Command {
    let key = QueueKey { source, subscription: SubscriptionId(1000 + 2 * source.stream.0) };
    let Ok(queue) = state.queue(key) else {
        let config = QueueConfig {
            lease_ms: 900,
            backoff_ms: vec![200],
            max_deliveries: 2,
            ordered_by_key: rng.bool(),
            ..QueueConfig::default()
        };
        return Command::PutQueue { key, config: Box::new(config), from_end: rng.bool() };
    };
    let slots: Vec<_> = queue.entries().from(Slot(0)).map(|(slot, _)| slot).collect();
    let lease = |(slot, entry): (Slot, &Entry)| match entry.state {
        State::Leased { token, .. } => Some((slot, token)),
        _ => None,
    };
    let hash = queue.config().ordered_by_key.then(|| rng.u64(..3));
    let letters =
        vec![Letter { offset: Offset(rng.u64(..3)), origin: offset, priority: 0, key: hash }];
    let command = match rng.u8(..30) {
        0 => return Command::DropQueue(key),
        1 => QueueCommand::Seek { offset },
        2 => QueueCommand::Purge {
            number: rng.u64(..9),
            backlog: offset,
            dead_letters: Offset(rng.u64(..3)),
        },
        3 => QueueCommand::Discard { letters },
        4..7 => QueueCommand::Redrive { letters, per_second: rng.bool().then_some(5) },
        7..10 => {
            let (slots, mut copies) =
                (queue.entries().dead().collect::<Vec<_>>(), BodyBuilder::new(None, 0));
            slots.iter().for_each(|_| _ = copies.push(&Record::default()));
            if slots.is_empty() {
                QueueCommand::Tick
            } else {
                QueueCommand::Bury { slots, copies: copies.finish() }
            }
        }
        10..18 => {
            let verdicts = [
                Verdict::Ack,
                Verdict::Release,
                Verdict::Reject { reason: None },
                Verdict::Extend { lease_ms: None },
                Verdict::Nack { reason: None, delay_ms: None },
            ];
            QueueCommand::Settle {
                verdict: verdicts[rng.usize(..5)].clone(),
                deliveries: queue.entries().from(Slot(0)).filter_map(lease).take(2).collect(),
            }
        }
        _ => {
            let next = queue.progress().cursor(Lane::default()).offset;
            QueueCommand::Take(Take {
                successors: queue.entries().settled().map(|slot| (slot, None)).collect(),
                found: vec![Found {
                    schedule: Schedule::of(&Record::default(), next, Timestamp(0)),
                    key: hash,
                }],
                cursors: vec![(Lane::default(), LaneKey::plain(next.plus(1)))],
                leases: vec![("c".into(), slots)],
                ..Take::default()
            })
        }
    };
    Command::Queue(key, command)
}

fn through_the_log(command: &Command) -> Command {
    let mut encoded = Vec::new();
    command.encode(&mut encoded);
    Command::decode(&encoded, command.body().map(|body| body.0.clone()).unwrap_or_default())
        .unwrap()
}

#[test]
fn a_checkpoint_and_a_replay_give_the_live_state() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut live, mut restored) = (ShardState::default(), ShardState::default());
        let (mut rows, mut dedup) = (BTreeMap::new(), Vec::new());
        let (mut now, mut oldest_stream) = (Timestamp(0), 1);
        for _ in 0..400 {
            now.0 += rng.i64(-20..60);
            let command = random_command(&mut rng, &live, &mut oldest_stream);
            let (mut effects, mut replayed_effects) = (Vec::new(), Vec::new());
            let replayed = restored.apply(now, through_the_log(&command), &mut replayed_effects);
            assert_eq!(live.apply(now, command, &mut effects), replayed, "seed {seed}");
            assert_eq!(effects, replayed_effects, "seed {seed}");
            if rng.u8(..20) > 0 {
                continue;
            }
            rows.extend(live.take_row_changes().into_iter().map(|(key, row)| (key.encode(), row)));
            let whole = rng.u8(..4) == 0;
            dedup.retain(|_| !whole);
            dedup.extend(live.take_dedup_changes(whole));
            restored = ShardState::default();
            for row in rows.values().flatten() {
                restored.restore_row(Row::decode(&row.encode()).unwrap()).unwrap();
            }
            dedup.iter().cloned().for_each(|change| restored.restore_dedup(change));
            assert!(live.rows().eq(restored.rows()), "seed {seed}");
            assert_eq!(live.dedup_entries(), restored.dedup_entries(), "seed {seed}");
        }
    }
}

#[test]
fn a_retried_batch_gets_its_first_offsets_after_its_message_ids_are_forgotten() {
    let mut state = shard_with_streams(1);
    appended(&mut state, 0, append(1, &[record(Some("old"))], None)).unwrap();
    let batch =
        [record(None), record(Some("old")), record(Some("new")), record(Some("new")), record(None)];
    let first = appended(&mut state, 1, append(1, &batch, Some(0))).unwrap();
    assert_eq!(offsets(&first, 5), [1, 0, 2, 2, 3]);

    let retry = appended(&mut state, 5 * 60 * 1000, append(1, &batch, Some(0))).unwrap();
    assert_eq!(offsets(&retry, 5), [1, 0, 2, 2, 3]);
    assert!(retry.placement(0).duplicate);
    assert_eq!(state.partition(key(1)).unwrap().end_offset(), Offset(4));
}

#[test]
fn at_the_dedup_bound_the_busiest_partition_forgets_first() {
    let mut state = shard_with_streams(2);
    state.apply(Timestamp(0), Command::SetDedupLimit { entries: 100 }, &mut Vec::new()).unwrap();
    let mut is_duplicate = |stream, id: &str| {
        appended(&mut state, 0, append(stream, &[record(Some(id))], None))
            .unwrap()
            .placement(0)
            .duplicate
    };
    assert!(!is_duplicate(1, "quiet"));
    assert!((0..1000).all(|number| !is_duplicate(2, &number.to_string())));
    assert!(is_duplicate(1, "quiet") && is_duplicate(2, "999") && !is_duplicate(2, "0"));
    assert!(state.dedup_entries() <= 100 && state.dedup_evicted() >= 900);
}

#[test]
fn hidden_records_do_not_make_an_expected_offset_wrong() {
    let mut state = shard_with_streams(1);
    let mut hidden = record(None);
    hidden.record.hidden = true;
    appended(&mut state, 0, append(1, &[record(None), hidden, hidden], None)).unwrap();
    let expecting = |offset| [NewRecord { expected_offset: Some(Offset(offset)), ..record(None) }];
    assert!(appended(&mut state, 0, append(1, &expecting(0), None)).is_err());
    assert!(appended(&mut state, 0, append(1, &expecting(4), None)).is_err());
    assert_eq!(offsets(&appended(&mut state, 0, append(1, &expecting(1), None)).unwrap(), 1), [3]);
    assert!(appended(&mut state, 0, append(1, &expecting(3), None)).is_err());
}

#[test]
fn a_take_that_relies_on_one_that_failed_passes_over_no_record() {
    let (mut state, lane) = (shard_with_streams(1), Lane::default());
    let queue = QueueKey { source: key(1), subscription: SubscriptionId(9) };
    appended(&mut state, 0, append(1, &[record(None); 4], None)).unwrap();
    let take = |from, to| {
        let at = |offset| vec![(lane, LaneKey::plain(Offset(offset)))];
        Command::Queue(
            queue,
            QueueCommand::Take(Take { after: at(from), cursors: at(to), ..Take::default() }),
        )
    };
    let put = Command::PutQueue { key: queue, config: Box::default(), from_end: false };
    let cursors = [put, take(2, 4), take(0, 2), take(2, 4)].map(|command| {
        state.apply(Timestamp(0), command, &mut Vec::new()).unwrap();
        state.queue(queue).unwrap().progress().cursor(lane).offset.0
    });
    assert_eq!(cursors, [0, 0, 2, 4]);
}

#[test]
fn copies_either_arrive_or_are_withdrawn_and_a_checkpoint_remembers_which() {
    let mut state = shard_with_streams(1);
    let origin = |sequence| Origin { flow: FlowId(1), source: key(2), sequence };
    let withdraw =
        |sequence| Command::Partition(key(1), PartitionCommand::Withdraw(origin(sequence)));
    let copy = |sequence| {
        let mut body = BodyBuilder::new(None, 0);
        body.push(&Record::default());
        let append =
            Append { body: body.finish(), origin: Some(origin(sequence)), ..Append::default() };
        Command::Partition(key(1), PartitionCommand::Append(append))
    };
    for (command, is_outdated, records) in [
        (copy(1), false, 1),
        (withdraw(1), true, 1),
        (withdraw(2), false, 1),
        (copy(2), true, 1),
        (withdraw(2), false, 1),
        (copy(3), false, 2),
        (copy(2), false, 2),
        (withdraw(2), true, 2),
    ] {
        let reply = state.apply(Timestamp(0), command, &mut Vec::new()).unwrap();
        assert_eq!(
            (reply == Reply::Outdated, state.partition(key(1)).unwrap().records()),
            (is_outdated, records)
        );
        let rows = std::mem::take(&mut state).rows().collect::<Vec<_>>();
        rows.into_iter().for_each(|(_, row)| state.restore_row(row).unwrap());
    }
}

#[test]
fn a_compaction_that_began_before_cleanup_was_changed_replaces_nothing() {
    for (cleanup, expected) in [(Cleanup::Compact, Reply::Done), (Cleanup::Delete, Reply::Outdated)]
    {
        let mut state = shard_with_streams(1);
        let seal = Command::Storage(key(1), StorageCommand::Seal);
        let config = StreamConfig { cleanup, ..StreamConfig::default() };
        for command in [append(1, &[record(None)], None), seal, put_partition(1, config)] {
            state.apply(Timestamp(0), command, &mut Vec::new()).unwrap();
        }
        let segment = Segment { generation: 1, ..state.partition(key(1)).unwrap().segments()[0] };
        let new = Replacement { first_offset: Offset(0), segment, lanes: Vec::new() };
        let replace = Command::Storage(key(1), StorageCommand::Replace(Box::new(new)));
        assert_eq!(state.apply(Timestamp(0), replace, &mut Vec::new()), Ok(expected));
    }
}

#[test]
fn a_trim_that_was_located_before_a_compaction_removes_only_what_is_before_it() {
    let mut state = shard_with_streams(1);
    let mut apply = |command| {
        state
            .apply(Timestamp(0), command, &mut Vec::new())
            .map(|_| state.partition(key(1)).unwrap().clone())
            .unwrap()
    };
    apply(put_partition(1, StreamConfig { cleanup: Cleanup::Compact, ..StreamConfig::default() }));
    apply(append(1, &[record(None); 10], None));
    let old = apply(Command::Storage(key(1), StorageCommand::Seal)).segments()[0];
    let trim = Trim { position: old.bytes / 2, records: 5, ..Trim::at(Offset(5)) };
    let segment = Segment { generation: 1, bytes: old.bytes / 4, records: 2, ..old };
    let new = Replacement { first_offset: Offset(0), segment, lanes: Vec::new() };
    apply(Command::Storage(key(1), StorageCommand::Replace(Box::new(new))));
    apply(Command::Partition(key(1), PartitionCommand::Trim(trim)));
    let partition = apply(append(1, &[record(None)], None));
    assert_eq!((partition.first_offset(), partition.records()), (Offset(5), 3));
}
