pub(super) mod random;
mod transactions;

use super::*;
use crate::{
    AccessCommand, Append, Appended, AuditEntry, AuditLog, Author, CatalogCommand, Cleanup,
    Conversation, Erase, Fence, FlowId, GroupId, Hold, IdSeed, KafkaCommit, KeyDef, KeyId, Lane,
    LaneKey, Name, NewRecord, Offset, Origin, PartitionCommand, PartitionSpec, PrincipalId,
    PrincipalPatch, Producer, PublishBuilder, Quota, Reader, Redeliver, Replacement, Row, Schedule,
    Segment, Steering, StorageCommand, StreamConfig, StreamId, StreamName, StreamPatch, Subject,
    SubscriptionId, Trim, WhenFull,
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
    let producer = sequence.map(|sequence| Producer { id: "p", sequence, partition: None });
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
    state.apply(Timestamp(0), Command::Upgrade, &mut Vec::new()).unwrap();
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

#[test]
fn a_kafka_commit_counts_only_if_the_partition_has_not_passed_on_since_its_epoch_was_read() {
    let (group, on_partition) = (GroupId(1), |it| Command::Partition(key(1), it));
    let commit = |epoch| PartitionCommand::Commit {
        group,
        next_offset: Offset(1),
        fence: None,
        note: String::new(),
        kafka: Some(KafkaCommit { epoch, is_member: true }),
    };
    let mut state = shard_with_streams(1);
    appended(&mut state, 0, append(1, &[record(None)], None)).unwrap();
    for (command, is_fenced) in [
        (PartitionCommand::ClaimForKafka { group }, false),
        (commit(1), false),
        (PartitionCommand::ClaimForKafka { group }, false),
        (commit(1), true),
        (PartitionCommand::Seek { group, next_offset: Offset(0), generation: 1 }, false),
        (commit(2), true),
        // It has not read the cursor since the seek.
        (commit(3), true),
        (PartitionCommand::ClaimForKafka { group }, false),
        (commit(4), false),
    ] {
        let outcome = state.apply(Timestamp(0), on_partition(command.clone()), &mut Vec::new());
        assert_eq!(outcome == Err(Refusal::Fenced { partition: 0 }), is_fenced, "{command:?}");
    }
}

#[test]
fn events_that_are_sent_again_are_stored_once() {
    let mut state = shard_with_streams(0);
    for (writer, numbers) in [(1, 1..3), (1, 1..3), (1, 2..4), (2, 1..2)] {
        let events = numbers.map(|it| (it, AuditEntry::default())).collect();
        state
            .apply(
                Timestamp(0),
                Command::AuditOnce { log: AuditLog::Traffic, writer, events },
                &mut Vec::new(),
            )
            .unwrap();
    }
    assert_eq!(state.audit_head().next_offset, 4);
}

#[test]
fn a_retried_batch_gets_its_first_offsets_after_its_message_ids_are_forgotten() {
    let mut state = shard_with_streams(1);
    let config = StreamConfig { dedup_window_ms: 1000, ..StreamConfig::default() };
    state.apply(Timestamp(0), put_partition(1, config), &mut Vec::new()).unwrap();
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
fn at_the_dedup_bound_the_busiest_partition_spills_first() {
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
    let queue = queue_with(&mut state, QueueConfig::default());
    appended(&mut state, 0, append(1, &[record(None); 4], None)).unwrap();
    let take = |from, to| {
        let at = |offset| vec![(lane, LaneKey::plain(Offset(offset)))];
        Command::Queue(
            queue,
            QueueCommand::Take(Take { after: at(from), cursors: at(to), ..Take::default() }),
        )
    };
    let cursors = [take(2, 4), take(0, 2), take(2, 4)].map(|command| {
        state.apply(Timestamp(0), command, &mut Vec::new()).unwrap();
        state.queue(queue).unwrap().progress().cursor(lane).offset.0
    });
    assert_eq!(cursors, [0, 2, 4]);
}

fn queue_with(state: &mut ShardState, config: QueueConfig) -> QueueKey {
    let key = QueueKey { source: key(1), subscription: SubscriptionId(9) };
    let put = Command::PutQueue { key, config: Box::new(config), from_end: false };
    state.apply(Timestamp(0), put, &mut Vec::new()).unwrap();
    key
}

#[test]
fn a_redriven_record_that_fails_again_is_buried_although_the_dead_letters_are_full() {
    let mut state = shard_with_streams(1);
    let queue = queue_with(&mut state, QueueConfig { max_deliveries: 1, ..QueueConfig::default() });
    let (log, slot) = (queue.dead_letters(), Slot::redriven(Offset(0)));
    let mut letter = BodyBuilder::new(None, 0);
    letter.push(&record(None).record);
    state.append_to_log(Timestamp(0), log, letter.finish(), &mut Vec::new());
    let mut spec = state.partition(log).unwrap().spec().clone();
    spec.config.max_bytes = 1;
    state.put_partition(log, spec);
    let letters = vec![Letter { offset: Offset(0), origin: Offset(0), priority: 0, key: None }];
    for (now, command) in [
        (0, QueueCommand::Redrive { letters, per_second: None }),
        (0, QueueCommand::Take(Take { leases: vec![("c".into(), vec![slot])], ..Take::default() })),
        (60_000, QueueCommand::Tick),
    ] {
        state.apply(Timestamp(now), Command::Queue(queue, command), &mut Vec::new()).unwrap();
    }
    let (queue, log) = (state.queue(queue).unwrap(), state.partition(log).unwrap());
    assert_eq!(Vec::from_iter(queue.next_to_bury(log)), [slot]);
}

#[test]
fn a_removal_that_was_planned_before_a_consumer_was_deleted_is_void() {
    let mut state = shard_with_streams(1);
    let queue = queue_with(&mut state, QueueConfig::default());
    let on_partition = |command| Command::Partition(key(1), command);
    for deletion in [
        Command::DropQueue(queue),
        on_partition(PartitionCommand::DropCursor { group: GroupId(1) }),
        on_partition(PartitionCommand::DropFlow { flow: FlowId(1) }),
    ] {
        let revision = state.partition(key(1)).unwrap().revision();
        let expire = on_partition(PartitionCommand::Expire { trim: Trim::at(Offset(0)), revision });
        state.apply(Timestamp(0), deletion, &mut Vec::new()).unwrap();
        assert_eq!(state.apply(Timestamp(0), expire, &mut Vec::new()), Ok(Reply::Outdated));
    }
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
