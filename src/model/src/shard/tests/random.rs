//! Random commands of every kind, and what must hold after any sequence of them.

use super::{transactions::random_transaction_command, *};

/// A command for one of the three streams from `oldest`, which moves on when that one is dropped.
pub(in crate::shard) fn random_command(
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
    match rng.u8(..92) {
        60.. if state.format() == Format::V1 => {
            if rng.u8(..10) == 0 {
                Command::Upgrade
            } else {
                Command::Ping
            }
        }
        82.. => on_catalog(crate::catalog::amqp::tests::random_amqp_command(rng, state.catalog())),
        70.. => random_transaction_command(rng, state, (stream, offset)),
        60.. => random_storage_command(rng, state, key(stream), offset),
        59 if rng.bool() => {
            let pause = crate::Pause { at: crate::Timestamp(1), by: group_name, reason: None };
            on_catalog(CatalogCommand::Steer(Subject::Stream(name), Steering::PauseFor(pause)))
        }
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
                follows: rng.bool().then(|| rng.u64(..2)),
                tag: rng.bool().then(|| rng.u64(..2)),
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
                    when_full: if rng.bool() { WhenFull::Reject } else { WhenFull::DropOldest },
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
            kafka: rng.bool().then(|| KafkaCommit { epoch: rng.u64(..3), is_member: rng.bool() }),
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
            shard_order: Vec::new(),
        }),
        10 => on_catalog(CatalogCommand::PatchStream {
            name,
            patch,
            data_shards: 3,
            shard_order: Vec::new(),
            keyed_ends: vec![offset],
        }),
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

/// Those that format 2 has added or changed.
fn random_storage_command(
    rng: &mut fastrand::Rng,
    state: &ShardState,
    key: PartitionKey,
    offset: Offset,
) -> Command {
    let Ok(partition) = state.partition(key) else { return Command::WipeLog };
    let (group, offsets) = (GroupId(rng.u64(1..3)), offset..offset.plus(rng.u64(1..3)));
    let (on_partition, on_storage) =
        (|it| Command::Partition(key, it), |it| Command::Storage(key, it));
    match rng.u8(..12) {
        0 => on_partition(PartitionCommand::OpenCursor { group }),
        1 => on_partition(PartitionCommand::ClaimForKafka { group }),
        2 => on_partition(PartitionCommand::Skip { reader: Reader::Group(group), offsets }),
        3 | 4 => {
            let (originals, mut copies) =
                (Vec::from_iter(partition.due_redeliveries().offsets()), BodyBuilder::new(None, 0));
            originals
                .iter()
                .for_each(|_| _ = copies.push(&Record { quarantined: true, ..Record::default() }));
            on_partition(PartitionCommand::Redeliver(Redeliver {
                copies: copies.finish(),
                originals,
                ..Redeliver::default()
            }))
        }
        5 | 6 => {
            let hold = Hold {
                end_offset: offsets.end,
                by: Name::default_tenant(),
                reason: String::new(),
                at: Timestamp(0),
                is_discarded: false,
            };
            on_storage(StorageCommand::Hold(offset, hold)).audited(Some(AuditEntry::default()))
        }
        7 => {
            let start = partition.holds().open().next().map_or(offset, |(it, _)| it.start);
            on_storage(StorageCommand::EndHold { start, discards: false })
        }
        8 => on_storage(StorageCommand::Erase(Erase {
            offsets: vec![offsets].into(),
            keys: vec![(offset, rng.u64(..3))],
            is_discard: rng.bool(),
            hashed_stubs: Vec::new(),
        })),
        9 => {
            Command::ForgetEvents { through: state.outbox().next().map_or(0, |(number, _)| number) }
        }
        10 => Command::AuditOnce {
            log: AuditLog::Traffic,
            writer: 1,
            events: vec![(rng.u64(..50), AuditEntry::default())],
        },
        _ => {
            let trim = Trim::at(offset.min(state.held_from(partition)));
            on_partition(PartitionCommand::Expire {
                trim,
                revision: partition.revision() - rng.u64(..2).min(partition.revision()),
            })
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
            key: KeyDef {
                id,
                hash: [7; 32],
                scram: None,
                created_at: Timestamp(0),
                expires_at: None,
            },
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
        let kind = rng.u8(..3);
        let config = QueueConfig {
            lease_ms: 900,
            backoff_ms: vec![200],
            max_deliveries: 2,
            ordered_by_key: kind == 0,
            fair_by_key: kind == 1,
            ..QueueConfig::default()
        };
        return Command::PutQueue { key, config: Box::new(config), from_end: rng.bool() };
    };
    let slots: Vec<_> = queue.entries().from(Slot(0)).map(|(slot, _)| slot).collect();
    let lease = |(slot, entry): (Slot, std::borrow::Cow<'_, Entry>)| match entry.state {
        State::Leased { token, .. } => Some((slot, token)),
        _ => None,
    };
    let hash = queue.config().goes_by_key().then(|| rng.u64(..3));
    let letters =
        vec![Letter { offset: Offset(rng.u64(..3)), origin: offset, priority: 0, key: hash }];
    let command = match rng.u8(..36) {
        0 => return Command::DropQueue(key),
        30.. => {
            let job = Found {
                schedule: Schedule::of(&Record::default(), offset, Timestamp(0)),
                key: hash,
            };
            let new_time = rng.bool().then(|| Timestamp(rng.i64(0..9000)));
            let change = crate::queue::JobChange {
                job,
                subscriptions: vec![key.subscription],
                new_time,
                by: "p".into(),
            };
            return Command::Job(source, change.into());
        }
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
    Command::decode(&encoded, command.body().map(|body| body.bytes.clone()).unwrap_or_default())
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
            let differing =
                live.rows().zip(restored.rows()).find(|(live, restored)| live != restored);
            assert!(live.rows().eq(restored.rows()), "seed {seed}: {differing:#?}");
            assert_eq!(live.dedup_entries(), restored.dedup_entries(), "seed {seed}");
        }
    }
}

#[test]
fn only_a_purge_takes_a_record_from_a_subscription_that_holds_it() {
    let mut refusals = 0;
    for seed in 0..100 {
        let (mut rng, mut state, mut oldest_stream) =
            (fastrand::Rng::with_seed(seed), ShardState::default(), 1);
        state.apply(Timestamp(0), Command::Upgrade, &mut Vec::new()).unwrap();
        for now in 0..600 {
            let command = random_command(&mut rng, &state, &mut oldest_stream);
            let is_purge = matches!(command, Command::Partition(_, PartitionCommand::Trim(_)));
            let needed = |it: &Queue| {
                Some((it.key().source, it.floor(state.partition(it.key().source).ok()?)))
            };
            let floors = Vec::from_iter(state.queues().filter(|_| !is_purge).filter_map(needed));
            let firsts =
                BTreeMap::from_iter(state.partitions().map(|it| (it.key(), it.first_offset())));
            let outcome = state.apply(Timestamp(now), command, &mut Vec::new());
            refusals += u32::from(matches!(outcome, Err(Refusal::StreamFull { .. })));
            for (key, floor) in floors {
                let first = state.partition(key).map(|it| it.first_offset()).unwrap_or_default();
                assert!(first <= floor.max(firsts[&key]), "seed {seed}");
            }
        }
    }
    assert!(refusals > 100);
}

#[test]
fn no_queue_ever_has_a_cancelled_job_ready_or_in_flight() {
    let mut cancelled = 0;
    for seed in 0..100 {
        let (mut rng, mut state, mut oldest_stream) =
            (fastrand::Rng::with_seed(seed), ShardState::default(), 1);
        state.apply(Timestamp(0), Command::Upgrade, &mut Vec::new()).unwrap();
        for now in 0..600 {
            let command = random_command(&mut rng, &state, &mut oldest_stream);
            let _ = state.apply(Timestamp(now), command, &mut Vec::new());
            for queue in state.queues() {
                let own = queue.entries().from(Slot(0)).filter(|it| !it.0.is_redriven());
                let mut open = own.filter(|it| !matches!(it.1.state, State::Dead | State::Settled));
                assert!(
                    open.all(|(_, it)| !queue.job_marks().is_cancelled(it.origin)),
                    "seed {seed}"
                );
            }
        }
        cancelled += state.queues().map(|it| it.totals().cancelled).sum::<u64>();
    }
    assert!(cancelled > 20);
}
