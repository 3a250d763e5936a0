//! Charging a request to its tenant and its principal.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mq_model::{Holder, PrincipalDef, Quota, Refusal, TenantDef};
use parking_lot::MutexGuard;

use super::{SharedAccount, account::Account};

/// A client that is rejected twice within this time is taken to be retrying without a pause.
const HAMMERING_WITHIN: Duration = Duration::from_secs(1);

pub type Cost = (Quota, u64);

/// A principal acting in a tenant, both as the catalog had them at one moment.
#[derive(Clone, Debug)]
pub struct Payer {
    pub tenant: Arc<TenantDef>,
    pub principal: Arc<PrincipalDef>,
    pub(super) accounts: [SharedAccount; 2],
}

impl Payer {
    fn lock(&self) -> [MutexGuard<'_, Account>; 2] {
        self.accounts.each_ref().map(|account| account.lock())
    }

    fn checked(&self, costs: &[Cost]) -> Result<[MutexGuard<'_, Account>; 2], Refusal> {
        let ([mut tenant, mut principal], now) = (self.lock(), Instant::now());
        tenant.update(&self.tenant.quotas, now);
        principal.update(&self.principal.quotas, now);
        for cost in costs {
            tenant.check(*cost, || Holder::Tenant(self.tenant.name.clone()))?;
            principal.check(*cost, || Holder::Principal(self.principal.name.clone()))?;
        }
        Ok([tenant, principal])
    }

    /// Takes all of `costs` from both accounts, or nothing from either.
    pub fn admit(&self, costs: &[Cost]) -> Result<(), Refusal> {
        for account in &mut self.checked(costs)? {
            for &(quota, amount) in costs {
                account.add((quota, amount));
                account.pending_bytes += if quota == Quota::StoredBytes { amount } else { 0 };
            }
        }
        Ok(())
    }

    /// Ends an admission: its `stored_bytes` are no longer pending, and `unused` is refunded.
    pub fn release(&self, stored_bytes: u64, unused: &[Cost]) {
        for account in &mut self.lock() {
            account.pending_bytes = account.pending_bytes.saturating_sub(stored_bytes);
            unused.iter().for_each(|cost| account.subtract(*cost));
        }
    }

    /// How much of `quota` is left, for a cost that is known only afterwards. It refuses if nothing is left.
    pub fn allowance(&self, quota: Quota) -> Result<u64, Refusal> {
        Ok(self
            .checked(&[(quota, 1)])?
            .iter()
            .filter_map(|it| it.room(quota))
            .fold(u64::MAX, Ord::min))
    }

    /// Takes `cost` even if it does not fit. Later requests then wait for longer.
    pub fn charge(&self, cost: Cost) {
        self.lock().iter_mut().for_each(|account| account.add(cost));
    }

    /// The lower of the two limits.
    pub fn limit(&self, quota: Quota) -> Option<u64> {
        [&self.tenant.quotas, &self.principal.quotas]
            .into_iter()
            .filter_map(|it| it.get(&quota).copied())
            .min()
    }

    /// How long until an overdraft from [`Self::charge`] has drained. It refuses if the limit is 0.
    pub fn debt(&self, quota: Quota) -> Result<Duration, Refusal> {
        let probe = [(quota, 1)];
        let accounts = self.checked(if self.limit(quota) == Some(0) { &probe } else { &[] })?;
        Ok(accounts.iter().map(|it| it.debt(quota)).max().unwrap_or_default())
    }

    /// Counts a rejection, and says whether this principal had another just before.
    pub fn note_rejection(&self, quota: Quota) -> bool {
        let mut accounts = self.lock();
        accounts.iter_mut().for_each(|account| account.count_rejection(quota));
        accounts[1]
            .rejected_at
            .replace(Instant::now())
            .is_some_and(|at| at.elapsed() < HAMMERING_WITHIN)
    }

    pub fn has_same_accounts(&self, other: &Self) -> bool {
        (self.tenant.id, self.principal.id) == (other.tenant.id, other.principal.id)
    }
}
