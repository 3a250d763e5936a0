//! What one tenant or principal uses of each quota.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use mq_model::{Excess, Holder, NodeId, Quota, Quotas, Refusal};

use crate::bucket::Bucket;

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// All that has been admitted since the process started.
    pub total: u64,
    pub rejections: u64,
    /// For a rate, the use in the last second or so. Otherwise, the use now.
    pub used: u64,
}

/// The use of one quota.
#[derive(Clone, Copy, Debug, Default)]
struct Meter {
    /// Drained only if the quota is a rate.
    bucket: Bucket,
    figures: Figures,
    sampled_total: u64,
    /// A refund lowers the total, but a counter that has been shown must not fall.
    shown_total: u64,
    /// `told` is the part of the total that has been reported to the other nodes. `elsewhere` is
    /// what they have admitted since the last sample.
    told: u64,
    elsewhere: u64,
}

#[derive(Debug)]
pub(super) struct Account {
    meters: [Meter; Quota::ALL.len()],
    sampled_at: Instant,
    pub rejected_at: Option<Instant>,
    /// Bytes that have been admitted and may not be stored yet.
    pub pending_bytes: u64,
    /// Each other node's connection count, and when it reported that.
    seats: BTreeMap<NodeId, (u64, Instant)>,
}

/// A node's report: for each rate, what it has admitted since its last report, and for connections,
/// its current count.
pub(crate) type Spent = Vec<(Quota, u64)>;

/// A node's connection count expires if it is not reported again within this time.
const SEATS_LAST: Duration = Duration::from_millis(700);

impl Default for Account {
    fn default() -> Self {
        Self {
            meters: Default::default(),
            sampled_at: Instant::now(),
            rejected_at: None,
            pending_bytes: 0,
            seats: BTreeMap::new(),
        }
    }
}

impl Account {
    /// Brings the buckets up to `now`. One whose limit has changed starts empty.
    pub fn update(&mut self, quotas: &Quotas, now: Instant) {
        for (quota, meter) in Quota::ALL.into_iter().zip(&mut self.meters) {
            let limit = quotas.get(&quota).copied();
            if quota.is_rate() {
                meter.bucket.drain(limit, now);
            } else {
                meter.bucket.set_limit(limit);
            }
        }
    }

    /// How much more fits, if there is a limit.
    pub fn room(&self, quota: Quota) -> Option<u64> {
        self.meters[quota as usize]
            .bucket
            .limit()
            .map(|limit| limit.saturating_sub(self.level(quota)))
    }

    /// How long a rate that has been overdrawn takes to be within its limit again.
    pub fn debt(&self, quota: Quota) -> Duration {
        self.meters[quota as usize].bucket.debt()
    }

    fn level(&self, quota: Quota) -> u64 {
        let seats = self
            .seats
            .values()
            .filter(|(_, at)| quota == Quota::Connections && at.elapsed() < SEATS_LAST);
        self.meters[quota as usize].bucket.level() + seats.map(|(count, _)| count).sum::<u64>()
    }

    pub fn take_spent(&mut self) -> Spent {
        let spent =
            Quota::ALL.into_iter().zip(&mut self.meters).filter_map(|(quota, meter)| match quota {
                Quota::Connections => Some((quota, meter.bucket.level())),
                _ if quota.is_rate() => {
                    let untold = meter.figures.total.saturating_sub(meter.told);
                    meter.told += untold;
                    Some((quota, untold))
                }
                _ => None,
            });
        spent.filter(|(_, amount)| *amount > 0).collect()
    }

    pub fn absorb(&mut self, from: NodeId, spent: Spent, quotas: &Quotas) {
        self.update(quotas, Instant::now());
        self.seats.retain(|node, (_, at)| *node != from && at.elapsed() < SEATS_LAST);
        for (quota, amount) in spent {
            let meter = &mut self.meters[quota as usize];
            match quota {
                Quota::Connections => drop(self.seats.insert(from, (amount, Instant::now()))),
                _ => {
                    meter.bucket.add(amount);
                    meter.elsewhere += amount;
                }
            }
        }
    }

    pub fn check(
        &self,
        (quota, requested): (Quota, u64),
        holder: impl FnOnce() -> Holder,
    ) -> Result<(), Refusal> {
        match self.meters[quota as usize].bucket.limit() {
            Some(limit) if self.room(quota) < Some(requested) => {
                Excess { quota, holder: holder(), limit, used: self.level(quota), requested }
                    .check()
            }
            _ => Ok(()),
        }
    }

    pub fn add(&mut self, (quota, amount): (Quota, u64)) {
        let meter = &mut self.meters[quota as usize];
        meter.bucket.add(amount);
        meter.figures.total += amount;
    }

    pub fn subtract(&mut self, (quota, amount): (Quota, u64)) {
        let meter = &mut self.meters[quota as usize];
        meter.bucket.refund(amount);
        meter.figures.total = meter.figures.total.saturating_sub(amount);
    }

    pub fn count_rejection(&mut self, quota: Quota) {
        self.meters[quota as usize].figures.rejections += 1;
    }

    pub fn figures(&mut self, quota: Quota) -> Figures {
        let level = self.level(quota);
        let Meter { figures, shown_total, .. } = &mut self.meters[quota as usize];
        *shown_total = figures.total.max(*shown_total);
        Figures {
            total: *shown_total,
            used: if quota.is_rate() { figures.used } else { level },
            ..*figures
        }
    }

    /// The admitted bytes that are no longer pending, which a measurement that starts now is sure to see.
    pub fn settled_bytes(&self) -> u64 {
        self.meters[Quota::StoredBytes as usize].figures.total.saturating_sub(self.pending_bytes)
    }

    /// Sets the stored bytes to `measured`, plus what that may have missed. `settled` is what
    /// [`Self::settled_bytes`] returned before the measurement.
    pub fn correct_stored(&mut self, measured: u64, settled: u64) {
        let meter = &mut self.meters[Quota::StoredBytes as usize];
        meter.bucket.set_level(measured + meter.figures.total.saturating_sub(settled));
    }

    pub fn sample_rates(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.sampled_at).as_secs_f64();
        if seconds >= 1.0 {
            self.sampled_at = now;
            for Meter { figures, sampled_total, elsewhere, .. } in &mut self.meters {
                let earlier = std::mem::replace(sampled_total, figures.total);
                figures.used = ((figures.total.saturating_sub(earlier) + std::mem::take(elsewhere))
                    as f64
                    / seconds)
                    .round() as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use mq_model::Name;

    use super::*;

    #[test]
    fn a_greedy_caller_gets_its_rate_and_one_seconds_burst() {
        for seed in 0..50 {
            let (mut rng, mut account) = (fastrand::Rng::with_seed(seed), Account::default());
            let (quotas, start) = ([(Quota::PublishRecords, 1000)].into(), Instant::now());
            for ms in 0..10_000 {
                account.update(&quotas, start + Duration::from_millis(ms));
                let cost = (Quota::PublishRecords, rng.u64(1..100));
                if account.check(cost, || Holder::Tenant(Name::default_tenant())).is_ok() {
                    account.add(cost);
                }
            }
            let admitted = account.figures(Quota::PublishRecords).total;
            assert!((10_900..=11_000).contains(&admitted), "seed {seed}: {admitted}");
        }
    }
}
