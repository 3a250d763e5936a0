//! Serving waiters that want only some partitions, as Kafka's share consumers do: they ask each node
//! for those that it leads. All who want the same partitions get a search and a commit to themselves.

use std::collections::{BTreeMap, VecDeque};

use super::{Subscription, SubscriptionActor, ahead::Cursors, search::Findings};
use crate::BrokerError;

impl SubscriptionActor {
    pub(super) fn looks_at(&self, partition: u32) -> bool {
        self.partitions.as_ref().is_none_or(|it| it.contains(&partition))
    }

    pub(super) async fn serve_by_partitions(
        &mut self,
        subscription: &Subscription,
    ) -> Result<Findings, BrokerError> {
        self.standby.finish(&mut self.waiting).await;
        self.acknowledge(subscription).await;
        self.ahead.finish().await;
        let mut turns = BTreeMap::<_, VecDeque<_>>::new();
        for waiter in self.waiting.drain(..) {
            turns.entry(waiter.0.partitions.clone()).or_default().push_back(waiter);
        }
        // Otherwise the first could take all the room every time.
        let mut turns = Vec::from_iter(turns);
        fastrand::shuffle(&mut turns);
        let (mut unserved, mut outcome) = (VecDeque::new(), Ok(Findings::default()));
        for (partitions, waiting) in turns {
            (self.partitions, self.waiting) = (partitions, waiting);
            if let Ok(all) = outcome {
                outcome = self.serve_turn(subscription).await.map(|it| Findings {
                    has_more: all.has_more || it.has_more,
                    next_due: all.next_due.into_iter().chain(it.next_due).min(),
                    ..all
                });
            }
            unserved.append(&mut self.waiting);
        }
        self.has_selective = unserved.iter().any(|(request, _)| request.partitions.is_some());
        (self.partitions, self.waiting) = (None, unserved);
        outcome
    }

    async fn serve_turn(&mut self, subscription: &Subscription) -> Result<Findings, BrokerError> {
        self.survey(subscription).await?;
        let wants = self.wants(subscription, 0);
        let mut findings = self.search(subscription, &wants, &Cursors::new()).await?;
        self.lease_now(subscription, wants, &mut findings).await.map(|()| findings)
    }
}
