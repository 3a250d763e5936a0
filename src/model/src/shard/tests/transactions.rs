//! Random steps of transactions.

use super::*;
use crate::{
    PendingCommit, ShardId, TenantId, TransactionStep,
    transaction::{
        AbortReason, Claimant, CoordinatorKey, Decision, Owner, ProducerEpoch, TransactionCommand,
        TransactionRef, TransactionState,
    },
};

const KEY: CoordinatorKey = CoordinatorKey { tenant: TenantId(0), hash: 1 };

/// For the coordinator, and often from its current producer.
fn random_request(rng: &mut fastrand::Rng, state: &ShardState) -> TransactionCommand {
    let current = state.transaction(KEY).map(|it| it.id);
    let mut near = |value: u64| value.saturating_sub((rng.u8(..4) == 0).into());
    let epoch = near(current.map_or(0, |it| it.producer.epoch.into())) as u16;
    let (producer, number) =
        (ProducerEpoch { id: 1, epoch }, near(current.map_or(0, |it| it.number)));
    let by = Claimant { principal: PrincipalId(0), producer, number: Some(number) };
    let owner =
        Owner { name: "t".into(), principal: (by.principal, stream_name(1).name), timeout_ms: 100 };
    match rng.u8(..12) {
        0 => {
            TransactionCommand::Init { owner, fresh_id: 1, current: rng.bool().then_some(producer) }
        }
        1 => TransactionCommand::Abort { number, reason: AbortReason::Timeout },
        2..5 => TransactionCommand::Complete { number },
        5..8 => TransactionCommand::End { by, commits: rng.bool() },
        _ => TransactionCommand::Add { by, partitions: [(ShardId(1), key(rng.u64(..3)))].into() },
    }
}

pub(super) fn random_transaction_command(
    rng: &mut fastrand::Rng,
    state: &ShardState,
    (stream, next_offset): (u64, Offset),
) -> Command {
    let producer = ProducerEpoch { id: rng.u64(..2), epoch: 0 };
    let id = TransactionRef { key: KEY, producer, number: rng.u64(..2) };
    let step = match rng.u8(..12) {
        0 | 1 => return Command::Transaction(KEY, random_request(rng, state)),
        2..5 => TransactionStep::Begin { id, name: "t".into(), deadline: Timestamp(0) },
        5 => TransactionStep::End(id, Decision::Commit),
        6 => TransactionStep::End(id, Decision::Abort(AbortReason::Producer)),
        7 => {
            let kafka = KafkaCommit { epoch: 0, is_member: false };
            TransactionStep::Commit(
                (producer, id.number),
                GroupId(1),
                PendingCommit { next_offset, note: String::new(), kafka },
            )
        }
        _ => {
            let mut command = append(stream, &[record(Some(&rng.u8(..40).to_string()))], None);
            if let Command::Partition(_, PartitionCommand::Append(append)) = &mut command {
                append.transaction = Some(producer);
            }
            return command;
        }
    };
    Command::InTransaction(key(stream), step)
}

#[test]
fn a_transaction_is_decided_once_and_commits_only_at_its_own_producers_word() {
    let mut commits = 0;
    for seed in 0..200 {
        let (mut rng, mut state) = (fastrand::Rng::with_seed(seed), shard_with_streams(0));
        let mut decisions = BTreeMap::new();
        for now in 0..200 {
            let (request, before) =
                (random_request(&mut rng, &state), state.transaction(KEY).cloned());
            let _ = state.apply(
                Timestamp(now),
                Command::Transaction(KEY, request.clone()),
                &mut Vec::new(),
            );
            let (Some(before), Some(after)) = (before, state.transaction(KEY)) else { continue };
            assert!(before.id.producer.epoch <= after.id.producer.epoch, "seed {seed}");
            if before.is_under_way() {
                assert_eq!(before.id.number, after.id.number, "seed {seed}");
                assert!(after.partitions.is_superset(&before.partitions), "seed {seed}");
            }
            let (TransactionState::Ending(decision) | TransactionState::Ended(decision)) =
                after.state
            else {
                assert!(!matches!(before.state, TransactionState::Ending(_)), "seed {seed}");
                continue;
            };
            let earlier = decisions.insert(after.id.number, decision);
            assert!(earlier.is_none_or(|it| it == decision), "seed {seed}");
            if (earlier, decision) == (None, Decision::Commit) {
                let by = Claimant {
                    principal: PrincipalId(0),
                    producer: before.id.producer,
                    number: Some(before.id.number),
                };
                assert_eq!(request, TransactionCommand::End { by, commits: true }, "seed {seed}");
                commits += 1;
            }
        }
    }
    assert!(commits > 200);
}
