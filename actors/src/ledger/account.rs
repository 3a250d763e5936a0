//! What one tenant or principal uses of each quota.

use std::time::Instant;

use mq_model::{Excess, Holder, Quota, Quotas, Refusal};

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// All that has been admitted since the process started.
    pub total: u64,
    pub rejections: u64,
    /// For a rate, the use in the last second or so. Otherwise, the use now.
    pub used: u64,
}

/// A rate's level is a bucket that holds one second's worth and drains at the limit.
#[derive(Clone, Copy, Debug, Default)]
struct Meter {
    level: f64,
    limit: Option<u64>,
    figures: Figures,
    sampled_total: u64,
    /// A refund lowers the total, but a counter that has been shown must not fall.
    shown_total: u64,
}

#[derive(Debug)]
pub(super) struct Account {
    meters: [Meter; Quota::ALL.len()],
    drained_at: Instant,
    sampled_at: Instant,
    pub rejected_at: Option<Instant>,
    /// Bytes that have been admitted and may not be stored yet.
    pub pending_bytes: u64,
}

impl Default for Account {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            meters: Default::default(),
            drained_at: now,
            sampled_at: now,
            rejected_at: None,
            pending_bytes: 0,
        }
    }
}

impl Account {
    /// Brings the buckets up to `now`. One whose limit has changed starts empty.
    pub fn update(&mut self, quotas: &Quotas, now: Instant) {
        let seconds = now.saturating_duration_since(self.drained_at).as_secs_f64();
        self.drained_at = self.drained_at.max(now);
        for (quota, meter) in Quota::ALL.into_iter().zip(&mut self.meters) {
            let limit = quotas.get(&quota).copied();
            if quota.is_rate() {
                let kept = limit.filter(|_| limit == meter.limit);
                meter.level =
                    kept.map_or(0.0, |limit| (meter.level - limit as f64 * seconds).max(0.0));
            }
            meter.limit = limit;
        }
    }

    /// How much more fits, if there is a limit.
    pub fn room(&self, quota: Quota) -> Option<u64> {
        let meter = &self.meters[quota as usize];
        meter.limit.map(|limit| limit.saturating_sub(meter.level.ceil() as u64))
    }

    pub fn check(
        &self,
        (quota, requested): (Quota, u64),
        holder: impl FnOnce() -> Holder,
    ) -> Result<(), Refusal> {
        match self.meters[quota as usize] {
            Meter { limit: Some(limit), level, .. } if self.room(quota) < Some(requested) => {
                Excess { quota, holder: holder(), limit, used: level.ceil() as u64, requested }
                    .check()
            }
            _ => Ok(()),
        }
    }

    pub fn add(&mut self, (quota, amount): (Quota, u64)) {
        let meter = &mut self.meters[quota as usize];
        meter.level += amount as f64;
        meter.figures.total += amount;
    }

    pub fn subtract(&mut self, (quota, amount): (Quota, u64)) {
        let meter = &mut self.meters[quota as usize];
        meter.level = (meter.level - amount as f64).max(0.0);
        meter.figures.total = meter.figures.total.saturating_sub(amount);
    }

    pub fn count_rejection(&mut self, quota: Quota) {
        self.meters[quota as usize].figures.rejections += 1;
    }

    pub fn figures(&mut self, quota: Quota) -> Figures {
        let Meter { figures, level, shown_total, .. } = &mut self.meters[quota as usize];
        *shown_total = figures.total.max(*shown_total);
        Figures {
            total: *shown_total,
            used: if quota.is_rate() { figures.used } else { *level as u64 },
            ..*figures
        }
    }

    /// The stored bytes that are sure to be seen by a measurement that starts now.
    pub fn settled_bytes(&self) -> u64 {
        self.meters[Quota::StoredBytes as usize].figures.total.saturating_sub(self.pending_bytes)
    }

    /// `settled` is what [`Self::settled_bytes`] gave before `measured` was measured.
    pub fn correct_stored(&mut self, measured: u64, settled: u64) {
        let meter = &mut self.meters[Quota::StoredBytes as usize];
        meter.level = (measured + meter.figures.total.saturating_sub(settled)) as f64;
    }

    pub fn sample_rates(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.sampled_at).as_secs_f64();
        if seconds >= 1.0 {
            self.sampled_at = now;
            for Meter { figures, sampled_total, .. } in &mut self.meters {
                let earlier = std::mem::replace(sampled_total, figures.total);
                figures.used =
                    (figures.total.saturating_sub(earlier) as f64 / seconds).round() as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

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
