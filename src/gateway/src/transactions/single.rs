//! A transaction that is one call: it publishes to several streams and settles deliveries, or does neither.

use futures_util::future::{join, join_all};
use mq_actors::{Broker, Home, Subscription};
use mq_api::ErrorCode;
use mq_model::{
    Durability, Name, Refusal, limits,
    transaction::{Claimant, Owner, Partitions, too_many_partitions},
};

use crate::{
    Batch, Caller, Error, OpenStream, Policy, Records, Stored,
    append::Publish,
    consume::Settlement,
    operations::{PUBLISH_BATCH, SETTLE},
};

/// If its node dies, its partitions' consumers wait this long for the abort.
const TIMEOUT_MS: u64 = 10_000;

static PUBLISH_IN: Policy = PUBLISH_BATCH.at("POST /v1/transactions");
static SETTLE_IN: Policy = SETTLE.at("POST /v1/transactions");

pub struct SingleTransaction<'a, R> {
    /// By stream, each named once.
    pub batches: Vec<(Name, Batch<'a, R>)>,
    /// By stream and subscription.
    pub settlements: Vec<(Name, Name, Settlement)>,
}

pub struct TransactionReceipt {
    pub id: String,
    /// In the order of the batches.
    pub stored: Vec<Stored>,
    pub settled: u64,
}

/// Aborts the transaction when it is dropped, as when the caller hangs up.
struct Unfinished(Option<(Broker, Home, Claimant)>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some((broker, home, by)) = self.0.take() {
            tokio::spawn(async move { broker.transactions().end(home, by, false).await });
        }
    }
}

/// Nothing but its own call commits a transaction, so any failure before that leaves no doubt.
fn aborted(Error(cause): Error) -> Error {
    match cause.code {
        ErrorCode::OutcomeUnknown
        | ErrorCode::TransactionConflict
        | ErrorCode::TransactionNotFound
        | ErrorCode::Fenced => {
            let message =
                format!("the transaction was aborted, and can be sent again: {}", cause.message);
            Error::new(ErrorCode::Unavailable, message)
        }
        _ => Error(cause),
    }
}

impl<R: Records> SingleTransaction<'_, R> {
    fn check(&self) -> Result<(), Error> {
        let records: usize = self.batches.iter().map(|(_, it)| it.records.count()).sum();
        let deliveries: usize = self.settlements.iter().map(|(.., it)| it.ids().len()).sum();
        let mut names = Vec::from_iter(self.batches.iter().map(|(name, _)| name));
        names.sort();
        if let Some(twice) = names.windows(2).find(|it| it[0] == it[1]) {
            return Err(Error::invalid(format!(
                "publish has stream '{}' twice; give all its records together",
                twice[0]
            )));
        }
        match (records + deliveries, limits::BATCH_RECORDS) {
            (0, _) => Err(Error::invalid(
                "the transaction is empty; give records to publish, or deliveries to settle",
            )),
            (count, most) if count > most => Err(Refusal::TooLarge(format!(
                "a transaction has at most {most} records and deliveries; split it"
            ))
            .into()),
            _ => Ok(()),
        }
    }
}

impl Caller {
    pub async fn transact(
        &self,
        transaction: SingleTransaction<'_, impl Records>,
    ) -> Result<TransactionReceipt, Error> {
        transaction.check()?;
        let mut settlements = Vec::new();
        for (stream, name, settlement) in transaction.settlements {
            let OpenStream { caller, stream } = self.open_other(&SETTLE_IN, &stream)?;
            settlements.push((caller, self.broker().subscription(stream, &name)?, settlement));
        }
        let streams =
            transaction.batches.iter().map(|(name, _)| self.open_other(&PUBLISH_IN, name));
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let batches = Vec::from_iter(transaction.batches.into_iter().map(|(_, batch)| batch));
        self.commit_together((&streams, batches), settlements).await
    }

    /// The grants have been checked. Each stream is named once, and has the batch in its place.
    pub(crate) async fn commit_together(
        &self,
        (streams, batches): (&[OpenStream], Vec<Batch<'_, impl Records>>),
        settlements: Vec<(Caller, Subscription, Settlement)>,
    ) -> Result<TransactionReceipt, Error> {
        let (broker, mut partitions) = (self.broker(), Partitions::new());
        for (_, Subscription { stream, .. }, settlement) in &settlements {
            for id in settlement.ids() {
                partitions.insert(stream.locate(id.partition).map_err(|_| Refusal::StaleDelivery)?);
            }
        }
        let mut publishes = Vec::new();
        for (OpenStream { caller, stream }, batch) in streams.iter().zip(batches) {
            broker.await_partitions(stream).await;
            let batch = Batch { durability: Durability::Quorum, ..batch };
            let mut publish = Publish::prepare(caller, stream, batch).await?;
            publish.hold_back(stream)?;
            for part in publish.parts() {
                partitions.insert(stream.locate(part.partition)?);
            }
            publishes.push((publish, stream));
        }
        if partitions.len() > limits::TRANSACTION_PARTITIONS {
            return Err(too_many_partitions().into());
        }

        let (id, home, by) = self.open_single(partitions).await.map_err(aborted)?;
        let mut unfinished = Unfinished(Some((broker.clone(), home, by)));
        let store = join_all(publishes.into_iter().map(|(mut publish, stream)| async move {
            publish.parts().iter_mut().for_each(|it| it.append.transaction = Some(by.producer));
            let proposed = publish.propose(stream);
            publish.collect(proposed).await;
            publish.finish(stream, false).await.or_any_error()
        }));
        let settle = |(_, subscription, it): &(_, Subscription, Settlement)| {
            let (subscription, verdict, ids) =
                (subscription.clone(), it.verdict().clone(), it.ids().to_vec());
            async move { broker.transactions().settle(by.producer, &subscription, &verdict, ids).await }
        };
        let (stored, settled) =
            join(store, join_all(Vec::from_iter(settlements.iter().map(settle)))).await;
        let settled = settled.into_iter().try_for_each(|it| it.map_err(Error::from));
        let outcome = settled.and(stored.into_iter().collect::<Result<Vec<_>, _>>());

        let ended = broker.transactions().end(home, by, outcome.is_ok()).await;
        unfinished.0.take_if(|_| ended.is_ok());
        let stored = outcome.map_err(aborted)?;
        ended.map_err(|error| match Error::from(error) {
            unknown if unknown.0.code == ErrorCode::OutcomeUnknown => unknown,
            refused => aborted(refused),
        })?;
        let settled =
            settlements.iter().map(|(caller, _, it)| it.count(caller, it.ids().len() as u64)).sum();
        Ok(TransactionReceipt { id, stored, settled })
    }

    async fn open_single(&self, partitions: Partitions) -> Result<(String, Home, Claimant), Error> {
        let (broker, principal) = (self.broker(), self.principal());
        let (producer, principal) =
            (broker.transactions().new_producer_id(), (principal.id, principal.name.clone()));
        let id = format!("mq-{:016x}", fastrand::u64(..));
        let home = broker.home_of(self.tenant(), &id).await?;
        let owner = Owner { name: id.as_str().into(), principal, timeout_ms: TIMEOUT_MS };
        let by = broker.transactions().open_single(home, (owner, producer), partitions).await?;
        Ok((id, home, by))
    }
}
