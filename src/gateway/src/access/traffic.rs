//! Charging and counting the records that a request moves.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use mq_actors::{Activity, Counts, Payer, ReadOptions, StoredRecord, memory::Direction};
use mq_model::{AuditLog, Quota, Reader, Refusal, limits};

use super::Caller;
use crate::spans;

const READ_PAUSE: Duration = Duration::from_millis(50);

/// Records that the quotas have made room for. They count as stored unless they are given back,
/// since a publisher that hangs up does not stop its publish.
pub struct Admission {
    caller: Caller,
    records: u64,
    bytes: u64,
    stored_bytes: u64,
    /// Of `records` and `bytes`.
    unused: (u64, u64),
}

impl Admission {
    /// For a record that was refused, or was a duplicate.
    pub fn give_back(&mut self, bytes: usize) {
        self.unused = (self.unused.0 + 1, self.unused.1 + bytes as u64);
    }

    /// Charges what detours have added. The rate may be overdrawn, since the publisher could not know.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        if let bytes @ 1.. = bytes as u64 {
            self.caller.payer().admit(&[(Quota::StoredBytes, bytes)])?;
            self.caller.payer().charge((Quota::PublishBytes, bytes));
            self.stored_bytes += bytes;
        }
        Ok(())
    }

    /// Undoes [`Self::give_back_all`].
    pub(crate) fn keep_all(&mut self) {
        self.unused = (0, 0);
    }

    pub fn give_back_all(&mut self) {
        self.unused = (self.records, self.bytes);
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let (records, bytes) = self.unused;
        let stored_bytes =
            if records == self.records { self.stored_bytes } else { bytes.min(self.stored_bytes) };
        let unused = [
            (Quota::PublishRecords, records),
            (Quota::PublishBytes, bytes),
            (Quota::StoredBytes, stored_bytes),
        ];
        self.caller.payer().release(self.stored_bytes, &unused);
        self.caller.count(self.records - records, self.bytes - bytes);
    }
}

impl Caller {
    pub fn admit(
        &self,
        records: usize,
        bytes: usize,
        stored_bytes: usize,
    ) -> Result<Admission, Refusal> {
        let [records, bytes, stored_bytes] = [records, bytes, stored_bytes].map(|it| it as u64);
        let costs = [
            (Quota::PublishRecords, records),
            (Quota::PublishBytes, bytes),
            (Quota::StoredBytes, stored_bytes),
        ];
        // A signal stores nothing, so it is let through even to a tenant that is over its size.
        self.payer().admit(&costs[..if stored_bytes == 0 { 2 } else { 3 }])?;
        Ok(Admission { caller: self.clone(), records, bytes, stored_bytes, unused: (0, 0) })
    }

    /// For a client that is slowed rather than refused: its rates may be overdrawn. See [`Self::debt`].
    pub(crate) fn admit_on_credit(
        &self,
        records: usize,
        bytes: usize,
        stored_bytes: usize,
    ) -> Result<Admission, Refusal> {
        let ([records, bytes, stored_bytes], payer) =
            ([records, bytes, stored_bytes].map(|it| it as u64), self.fresh_payer());
        payer.admit(&[(Quota::StoredBytes, stored_bytes)])?;
        payer.charge((Quota::PublishRecords, records));
        payer.charge((Quota::PublishBytes, bytes));
        Ok(Admission { caller: self.clone(), records, bytes, stored_bytes, unused: (0, 0) })
    }

    /// The longest that any of `rates` needs to be within its limit again, and which that is.
    pub fn debt(&self, rates: &[Quota]) -> Result<Option<(Duration, Quota)>, Refusal> {
        let mut longest = None;
        for &quota in rates.iter().filter(|quota| self.payer().limit(**quota).is_some()) {
            longest = longest.max(Some((self.fresh_payer().debt(quota)?, quota)));
        }
        Ok(longest.filter(|(debt, _)| !debt.is_zero()))
    }

    /// What it may read in a second.
    pub fn read_rate(&self) -> Option<u64> {
        self.payer().limit(Quota::ReadBytes)
    }

    /// For one page. It is refused if the caller has read too much of late.
    pub fn read_options(&self, max_records: usize, wait: Duration) -> Result<ReadOptions, Refusal> {
        Ok(ReadOptions {
            max_records,
            max_bytes: self.payer().allowance(Quota::ReadBytes)?.min(limits::PAGE_BYTES),
            wait,
            filter: None,
            include_hidden: false,
            reader: Reader::Plain,
            partitions: None,
            memory: self.connection.reserve(Direction::Out),
        })
    }

    /// For a response that is under way, and so is slowed rather than refused. It goes by the quotas of now.
    pub async fn wait_to_read(&self) -> u64 {
        loop {
            if let Ok(bytes) = self.fresh_payer().allowance(Quota::ReadBytes) {
                return bytes;
            }
            tokio::time::sleep(READ_PAUSE).await;
        }
    }

    fn fresh_payer(&self) -> Payer {
        let mut payer = self.payer().clone();
        self.gateway.broker.with_catalog(|catalog| {
            payer.tenant = catalog.tenant(self.tenant()).unwrap_or(&payer.tenant).clone();
            payer.principal =
                catalog.principal_by_id(self.principal().id).unwrap_or(&payer.principal).clone();
        });
        payer
    }

    pub fn has_read<'a>(&self, records: impl Iterator<Item = &'a StoredRecord> + Clone) {
        if self.gateway.settings.exports_spans {
            spans::note_deliveries(self, records.clone());
        }
        let (count, bytes) =
            records.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.stored_bytes()));
        self.has_taken(count, bytes);
    }

    pub fn has_taken(&self, records: u64, bytes: u64) {
        self.payer().charge((Quota::ReadBytes, bytes));
        self.gateway.counters.read_records.fetch_add(records, Relaxed);
        self.count(records, bytes);
    }

    /// Adds to the audit log's counts, unless there are no records.
    pub fn count(&self, records: u64, bytes: u64) {
        self.count_as(self.policy.action, records, bytes);
    }

    pub fn count_as(&self, action: &'static str, records: u64, bytes: u64) {
        if records > 0 && self.gateway.settings.audit_traffic {
            let activity = Activity { action, address: None, ..self.own_activity() };
            self.gateway.broker.audit().tally(
                AuditLog::Traffic,
                activity,
                Counts { requests: 1, records, bytes },
            );
        }
    }
}
