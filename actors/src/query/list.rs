//! Every query, by the name that it has between nodes.

use std::sync::Arc;

use bytes::Bytes;
use mq_model::ShardId;
use mq_store::StoreError;

use crate::{BrokerError, core::Core};

pub(crate) trait Named {
    const NAME: &str;
}

macro_rules! queries {
    ($($($module:ident)::+: $query:ident,)+) => {
        $(impl Named for crate$(::$module)+::$query {
            const NAME: &str = stringify!($query);
        })+

        impl Core {
            pub async fn answer_query(self: &Arc<Self>, shard: ShardId, name: &str, request: Bytes) -> Result<Bytes, BrokerError> {
                let answer = match name {
                    $(stringify!($query) => Self::answer::<crate$(::$module)+::$query>,)+
                    _ => return Err(StoreError::Unavailable(format!("another node asks for {name}; upgrade this one")).into()),
                };
                answer(Arc::clone(self), shard, request).await
            }
        }
    };
}

queries! {
    query: Fetch,
    query: GetBounds,
    query: Locate,
    amqp::forwarder: ListDead,
    attention::consumers: LookAtCursor,
    attention::consumers: LookAtQueue,
    attention::consumers: StoredAt,
    audit::outbox: Outbox,
    broker::dead_letters: ChooseDeadLetters,
    broker::dead_letters: CountDeadLetters,
    broker::dead_letters: ListDeadLetters,
    broker::flows: FlowProgress,
    broker::flows: GetFlowCursor,
    broker::holders: DeadLetterUse,
    broker::holders: Held,
    broker::holders: NearLimits,
    broker::publish: CheckRoom,
    broker::publish: Recall,
    broker::publish: RecallNothing,
    broker::publish: Remembered,
    broker::quarantine: CopyForRelease,
    broker::quarantine: EndDamage,
    broker::quarantine: ListQuarantined,
    broker::records: FindByRecordTime,
    broker::records: FindLatest,
    broker::records: ReadPage,
    broker::storage: ListSegments,
    broker::storage: TryRetention,
    broker::streams: DescribePartition,
    broker::subscription_admin: ListUnsettled,
    broker::subscription_admin: ReadJournal,
    broker::subscriptions: IsLeased,
    catalog::checks: IsBehindOnKeys,
    catalog::reconcile: Differences,
    control::purge: PlanPurge,
    erasure::progress: Unwiped,
    erasure::scan: ScanShard,
    flow::conversation: AskedAt,
    flow::delivery: FateOf,
    flow::schedule: LastFired,
    flow::test_message: FindRecord,
    groups::cursors: DescribeCursor,
    groups::cursors: GetCursor,
    groups::cursors: GetCommit,
    history::conversation: FindConversation,
    history::search: FindMatches,
    history::search: FetchHits,
    history::sightings: FindSightings,
    jobs::list: ListJobs,
    ledger::stored: StoredBytes,
    redelivery: CopyReleased,
    replication::pack: Pack,
    replication::positions: GetPositions,
    replication::target: Replicate,
    subscription::bury: Bury,
    subscription::census: Count,
    subscription::length: Measure,
    subscription::remote: SearchQueues,
    subscription::remote: Survey,
    transactions::describe: CountTransactions,
    transactions::describe: GetTransaction,
    transactions::describe: ListProducers,
    transactions::describe: ListTransactions,
}
