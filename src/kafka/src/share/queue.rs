//! A share session's part in one topic: its leases, and its request for more.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use kafka_protocol::ResponseError as Code;
use mq_actors::{DeliveryId, ReadOptions, Subscription};
use mq_gateway::{
    Caller, Error,
    consume::{IdText, Leased, Settlement},
};
use mq_model::{Hop, Offset, limits, queue::Verdict};
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};

use super::session::{Acknowledged, Fetched};
use crate::failure::{Failure, Outcome};

const KEPT_FOR_A_FETCH: Duration = Duration::from_millis(500);

/// With when the answer came, and what keeps its memory.
type Received = (Result<Leased, Error>, Instant, ReadOptions);

/// The session's part in one topic.
pub struct Queue {
    pub caller: Caller,
    pub subscription: Subscription,
    /// By partition and offset, each with its end.
    pub leases: BTreeMap<(u32, Offset), (DeliveryId, Instant)>,
    /// A fetch is answered once any topic has records. The others go on waiting, for the next.
    pub receiving: Option<JoinHandle<Arc<Mutex<Option<Received>>>>>,
}

pub fn to_verdict(kind: i8) -> Outcome<Verdict> {
    match kind {
        1 => Ok(Verdict::Ack),
        0 | 2 => Ok(Verdict::Nack {
            reason: Some("released by a share consumer".into()),
            delay_ms: None,
        }),
        3 => Ok(Verdict::Reject { reason: Some("rejected by a share consumer".into()) }),
        _ => Err(Failure::new(
            Code::InvalidRequest,
            "an acknowledgement accepts, releases or rejects",
        )),
    }
}

pub fn not_held() -> Failure {
    Failure::new(
        Code::InvalidRecordState,
        "a record is not this member's: its lease has ended, or it is settled",
    )
}

pub async fn settle(
    caller: &Caller,
    subscription: &Subscription,
    verdict: Verdict,
    ids: &[DeliveryId],
) -> Outcome<()> {
    let mut is_stale = false;
    for ids in ids.chunks(limits::BATCH_RECORDS) {
        let settlement = Settlement::new(
            verdict.clone(),
            ids.iter().map(|it| IdText(*it).to_string()).collect(),
        )?;
        is_stale |= !caller.settle(subscription, settlement).await?.stale.is_empty();
    }
    if is_stale { Err(not_held()) } else { Ok(()) }
}

impl Queue {
    /// Takes out the leases that `batches` are about, by their kind of acknowledgement. Says whether all were there.
    pub fn take(
        &mut self,
        partition: u32,
        batches: &[Acknowledged<'_>],
    ) -> Outcome<(BTreeMap<i8, Vec<DeliveryId>>, bool)> {
        let width = |it: &RangeInclusive<i64>| it.end().abs_diff(*it.start()).saturating_add(1);
        for (offsets, kinds) in batches {
            if offsets.is_empty()
                || *offsets.start() < 0
                || ![1, width(offsets)].contains(&(kinds.len() as u64))
            {
                return Err(Failure::new(
                    Code::InvalidRequest,
                    "a range of offsets needs one acknowledgement, or one for each",
                ));
            }
            kinds.iter().try_for_each(|it| to_verdict(*it).map(drop))?;
        }
        let (mut by_kind, mut is_whole) = (BTreeMap::<_, Vec<_>>::new(), true);
        for (offsets, kinds) in batches {
            let [first, last] =
                [offsets.start(), offsets.end()].map(|it| Offset(it.cast_unsigned()));
            let mut found = 0;
            for ((_, offset), (id, _)) in
                self.leases.extract_if((partition, first)..=(partition, last), |_, _| true)
            {
                by_kind
                    .entry(*kinds.get(offset.since(first) as usize).unwrap_or(&kinds[0]))
                    .or_default()
                    .push(id);
                found += 1;
            }
            is_whole &= found == width(offsets);
        }
        Ok((by_kind, is_whole))
    }

    /// Notes the leases of an answer. One that has waited here until they have ended is dropped.
    pub fn keep(&mut self, Leased { deliveries, lease_ms, .. }: Leased, at: Instant) -> Fetched {
        let (until, now, mut by_partition) =
            (at + Duration::from_millis(lease_ms), Instant::now(), BTreeMap::<_, Vec<_>>::new());
        self.leases.retain(|_, (_, until)| *until > now);
        for delivery in deliveries.into_iter().filter(|_| until > now) {
            // A redriven record is read from its dead letter.
            let origin = delivery
                .id
                .slot
                .is_redriven()
                .then(|| Hop::all_of(&delivery.record.content()).pop());
            let offset = origin.flatten().map_or(delivery.record.offset, |it| it.offset);
            self.leases.insert((delivery.id.partition, offset), (delivery.id, until));
            by_partition.entry(delivery.id.partition).or_default().push((offset, delivery));
        }
        Fetched {
            stream: Arc::clone(&self.subscription.stream),
            lease_ms,
            deliveries: by_partition,
        }
    }

    /// Ends its leases with `verdict`. If that fails, they run out.
    pub async fn end(self, verdict: Verdict) {
        let Self { caller, subscription, leases, .. } = self;
        let ids = Vec::from_iter(leases.into_values().map(|(id, _)| id));
        let _ = settle(&caller, &subscription, verdict, &ids).await;
    }

    /// Asks for records, unless it is doing so. Those that no fetch takes soon go back for others.
    pub fn start_receiving(&mut self, member: String, options: ReadOptions) {
        let (caller, subscription) = (self.caller.clone(), self.subscription.clone());
        let receive = async move {
            let received = async {
                caller.catch_up().await?;
                let no_acks = Settlement::new(Verdict::Ack, Vec::new())?;
                caller.receive(&subscription, &member, no_acks, &options).await?.1
            };
            let answer = Arc::new(Mutex::new(Some((received.await, Instant::now(), options))));
            let unclaimed = Arc::clone(&answer);
            tokio::spawn(async move {
                tokio::time::sleep(KEPT_FOR_A_FETCH).await;
                let unsent = unclaimed.lock().take()?.0.ok()?.deliveries;
                let ids = Vec::from_iter(unsent.iter().map(|it| it.id));
                settle(&caller, &subscription, Verdict::Release, &ids).await.ok()
            });
            answer
        };
        self.receiving.get_or_insert_with(|| tokio::spawn(receive));
    }
}
