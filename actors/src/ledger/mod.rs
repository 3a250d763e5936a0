//! The quota ledger.
//!
//! A request charges its accounts directly, without a message to the actor. The actor corrects
//! them: it measures what is stored, samples the rates, and drops the accounts of deleted tenants
//! and principals. Streams and groups are counted by the catalog, in the command that creates one.

mod account;
mod payer;
pub(crate) mod stored;

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Instant};

use mq_model::{
    Catalog, Holder, NodeId, PrincipalDef, PrincipalId, Quota, Refusal, TenantDef, TenantId,
};
use parking_lot::{Mutex, RwLock};

use self::account::Account;
pub(crate) use self::stored::Stored;
pub use self::{
    account::Figures,
    payer::{Cost, Payer},
};
use crate::{
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

type SharedAccount = Arc<Mutex<Account>>;

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    tenants: RwLock<HashMap<TenantId, SharedAccount>>,
    principals: RwLock<HashMap<PrincipalId, SharedAccount>>,
    /// The last measurement of each shard.
    stored: Mutex<Stored>,
}

fn open<K: Eq + Hash>(accounts: &RwLock<HashMap<K, SharedAccount>>, id: K) -> SharedAccount {
    let known = accounts.read().get(&id).cloned();
    known.unwrap_or_else(|| Arc::clone(accounts.write().entry(id).or_default()))
}

/// The use of quotas and throttles that a node reports to the others, a few times a second.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Spending {
    from: NodeId,
    tenants: Vec<(TenantId, account::Spent)>,
    principals: Vec<(PrincipalId, account::Spent)>,
    throttled: HashMap<u64, u64>,
}

fn take_spent<K: Copy>(accounts: &RwLock<HashMap<K, SharedAccount>>) -> Vec<(K, account::Spent)> {
    accounts
        .read()
        .iter()
        .map(|(id, account)| (*id, account.lock().take_spent()))
        .filter(|(_, spent)| !spent.is_empty())
        .collect()
}

impl Core {
    pub(crate) fn take_spending(&self, from: NodeId) -> Option<Spending> {
        let (tenants, principals, throttled) = (
            take_spent(&self.ledger.tenants),
            take_spent(&self.ledger.principals),
            self.throttles.take_unreported(),
        );
        (tenants.len() + principals.len() + throttled.len() > 0).then_some(Spending {
            from,
            tenants,
            principals,
            throttled,
        })
    }

    pub(crate) fn absorb(&self, Spending { from, tenants, principals, throttled }: Spending) {
        self.throttles.absorb(throttled);
        self.with_catalog(|catalog| {
            let (mut tenants, mut principals) =
                (HashMap::<_, _>::from_iter(tenants), HashMap::<_, _>::from_iter(principals));
            for (def, spent) in
                catalog.tenants().filter_map(|it| Some((it, tenants.remove(&it.id)?)))
            {
                open(&self.ledger.tenants, def.id).lock().absorb(from, spent, &def.quotas);
            }
            for (def, spent) in
                catalog.principals().filter_map(|it| Some((it, principals.remove(&it.id)?)))
            {
                open(&self.ledger.principals, def.id).lock().absorb(from, spent, &def.quotas);
            }
        });
    }
}

impl Ledger {
    pub fn payer(&self, tenant: Arc<TenantDef>, principal: Arc<PrincipalDef>) -> Payer {
        Payer {
            accounts: [open(&self.tenants, tenant.id), open(&self.principals, principal.id)],
            tenant,
            principal,
        }
    }

    /// Charges a flow's copies to the tenant's storage quota, or refuses them. They need no refund,
    /// since the next measurement corrects the account.
    pub fn check_room(&self, tenant: &TenantDef, bytes: u64) -> Result<(), Refusal> {
        let account = open(&self.tenants, tenant.id);
        let mut account = account.lock();
        account.update(&tenant.quotas, Instant::now());
        account.check((Quota::StoredBytes, bytes), || Holder::Tenant(tenant.name.clone()))?;
        account.add((Quota::StoredBytes, bytes));
        Ok(())
    }
}

/// The figures of each quota, in the order of [`Quota::ALL`].
pub type Usage = [Figures; Quota::ALL.len()];

impl Core {
    pub(crate) fn usage(
        &self,
        stored: &Stored,
        tenant: &TenantDef,
        principal: Option<&PrincipalDef>,
    ) -> Usage {
        let account = match principal {
            Some(principal) => open(&self.ledger.principals, principal.id),
            None => open(&self.ledger.tenants, tenant.id),
        };
        Quota::ALL.map(|quota| {
            let figures = account.lock().figures(quota);
            let used = match quota {
                Quota::StoredBytes => stored.of(&tenant.name, principal),
                Quota::Streams | Quota::ConsumerGroups => self.with_catalog(|catalog| {
                    catalog.count(quota, &tenant.name, principal.map(|it| it.id))
                }),
                _ => figures.used,
            };
            Figures { used, ..figures }
        })
    }
}

/// Asks for the accounts to be brought up to date.
pub(crate) struct Balance(pub Answer<()>);

pub(crate) struct LedgerActor {
    core: Arc<Core>,
}

impl Behavior for LedgerActor {
    type Message = Balance;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self { core }
    }

    async fn handle(&mut self, Balance(answer): Balance, _permit: Permit) {
        self.correct_stored_bytes().await;
        self.core.with_catalog(|catalog| self.close_accounts(catalog));
        let (ledger, now) = (&self.core.ledger, Instant::now());
        ledger.tenants.read().values().for_each(|account| account.lock().sample_rates(now));
        ledger.principals.read().values().for_each(|account| account.lock().sample_rates(now));
        let _ = answer.send(Ok(()));
    }
}

impl LedgerActor {
    async fn correct_stored_bytes(&self) {
        let ledger = &self.core.ledger;
        let limited: Vec<_> = self.core.with_catalog(|catalog| {
            let tenants =
                catalog.tenants().filter(|it| it.quotas.contains_key(&Quota::StoredBytes));
            let principals =
                catalog.principals().filter(|it| it.quotas.contains_key(&Quota::StoredBytes));
            let tenants = tenants.map(|it| (open(&ledger.tenants, it.id), it.name.clone(), None));
            tenants
                .chain(principals.map(|it| {
                    (open(&ledger.principals, it.id), it.tenant.clone(), Some(Arc::clone(it)))
                }))
                .collect()
        });
        if limited.is_empty() {
            return;
        }
        let settled: Vec<_> =
            limited.iter().map(|(account, ..)| account.lock().settled_bytes()).collect();
        let stored = Stored::measure(&self.core).await;
        for ((account, tenant, principal), settled) in limited.iter().zip(settled) {
            let measured = stored.of(tenant, principal.as_deref());
            account.lock().correct_stored(measured, settled);
        }
    }

    fn close_accounts(&self, catalog: &Catalog) {
        let ledger = &self.core.ledger;
        if ledger.tenants.read().len() > catalog.tenants().count() {
            ledger.tenants.write().retain(|id, _| catalog.tenants().any(|it| it.id == *id));
        }
        if ledger.principals.read().len() > catalog.principals().count() + 1 {
            ledger.principals.write().retain(|id, _| {
                *id == PrincipalId::BUILT_IN || catalog.principals().any(|it| it.id == *id)
            });
        }
    }
}
