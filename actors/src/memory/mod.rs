//! One budget for the bytes that clients make the broker hold.
//!
//! Bytes are reserved as they arrive or before they are read, and are given back when they have
//! been committed or sent. Whoever finds no room waits, and meanwhile has connections closed that
//! sit on memory without moving it.

mod eviction;
mod reservation;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use mq_model::{PrincipalId, TenantId, limits::KIB};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

pub(crate) use self::reservation::PATIENCE;
pub use self::reservation::Reservation;

/// Up to this much has higher limits, so that acks and small publishes outlast a flood of large ones.
pub const SMALL_BYTES: usize = 16 * KIB as usize;

/// Each has its own limits, so that slow readers don't stop publishers, nor a slow disk readers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// The limit that a reservation has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Limit {
    Broker,
    Tenant,
    Principal,
}

/// Bytes in use, by [`Direction`].
type Usage = [AtomicU64; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Owner {
    Tenant(TenantId),
    Principal(TenantId, PrincipalId),
}

#[derive(Debug)]
pub struct Budget {
    limit: u64,
    used: AtomicU64,
    freed: Notify,
    waiting: AtomicU64,
    /// Lets one reservation at a time pass the limits. Uploads that are each half done would
    /// otherwise all wait for each other.
    overdraft: Arc<Semaphore>,
    owners: Mutex<HashMap<Owner, Weak<Usage>>>,
    /// Of all connections whose principal is not known yet.
    strangers: Arc<Usage>,
    suspects: Mutex<eviction::Suspects>,
    refusals: AtomicU64,
    evictions: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryFigures {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub refusals: u64,
    pub evictions: u64,
}

/// What the budget knows of a connection's socket.
#[derive(Debug, Default)]
pub struct Link {
    moved_bytes: AtomicU64,
    /// While the broker does not serve the socket, its client can't be slow.
    is_unattended: AtomicBool,
    /// Once this is cancelled, the connection must be closed.
    pub evicted: CancellationToken,
}

impl Link {
    /// For work during which the socket is neither read nor written.
    pub async fn unattended<T>(&self, work: impl Future<Output = T>) -> T {
        self.is_unattended.store(true, Relaxed);
        let outcome = work.await;
        self.is_unattended.store(false, Relaxed);
        outcome
    }

    /// Counts bytes that were read from the socket or written to it.
    pub fn note_moved(&self, bytes: usize) {
        self.moved_bytes.fetch_add(bytes as u64, Relaxed);
    }
}

/// A connection's part in the budget, as one principal in one tenant.
#[derive(Debug)]
pub struct Share {
    budget: Arc<Budget>,
    link: Arc<Link>,
    owner: Option<(TenantId, PrincipalId)>,
    tenant: Option<Arc<Usage>>,
    principal: Arc<Usage>,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: 0.into(),
            freed: Notify::new(),
            waiting: 0.into(),
            overdraft: Semaphore::new(1).into(),
            owners: Mutex::default(),
            strangers: Arc::default(),
            suspects: Mutex::default(),
            refusals: 0.into(),
            evictions: 0.into(),
        })
    }

    pub fn figures(&self) -> MemoryFigures {
        MemoryFigures {
            limit_bytes: self.limit,
            used_bytes: self.used.load(Relaxed),
            refusals: self.refusals.load(Relaxed),
            evictions: self.evictions.load(Relaxed),
        }
    }

    /// For a connection that has not said who it is.
    pub fn share(self: &Arc<Self>) -> Arc<Share> {
        let (budget, principal) = (Arc::clone(self), Arc::clone(&self.strangers));
        Arc::new(Share { budget, link: Arc::default(), owner: None, tenant: None, principal })
    }

    fn usage_of(&self, owner: Owner) -> Arc<Usage> {
        let mut owners = self.owners.lock();
        if let Some(usage) = owners.get(&owner).and_then(Weak::upgrade) {
            return usage;
        }
        if owners.len() == owners.capacity() {
            owners.retain(|_, usage| usage.strong_count() > 0);
        }
        let usage = Arc::default();
        owners.insert(owner, Arc::downgrade(&usage));
        usage
    }

    /// Those of a tenant and a principal hold in each direction.
    fn bytes_at(&self, limit: Limit, is_small: bool) -> u64 {
        let sixteenths = match (limit, is_small) {
            (Limit::Broker, true) => 16,
            (Limit::Tenant, true) => 12,
            (Limit::Principal, true) => 11,
            (Limit::Broker, false) => 15,
            (Limit::Tenant, false) => 7,
            (Limit::Principal, false) => 6,
        };
        self.limit / 16 * sixteenths
    }
}

impl Share {
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// The same connection's share as another principal, unless this is that one.
    pub fn as_principal(&self, tenant: TenantId, principal: PrincipalId) -> Option<Arc<Self>> {
        (self.owner != Some((tenant, principal))).then(|| {
            Arc::new(Self {
                budget: Arc::clone(&self.budget),
                link: Arc::clone(&self.link),
                owner: Some((tenant, principal)),
                tenant: Some(self.budget.usage_of(Owner::Tenant(tenant))),
                principal: self.budget.usage_of(Owner::Principal(tenant, principal)),
            })
        })
    }

    fn counter(&self, limit: Limit, direction: Direction) -> Option<&AtomicU64> {
        match limit {
            Limit::Broker => Some(&self.budget.used),
            Limit::Tenant => Some(&self.tenant.as_ref()?[direction as usize]),
            Limit::Principal => Some(&self.principal[direction as usize]),
        }
    }

    /// From the narrowest.
    fn counters(&self, direction: Direction) -> impl Iterator<Item = (Limit, &AtomicU64)> {
        let limits = [Limit::Principal, Limit::Tenant, Limit::Broker].into_iter();
        limits.filter_map(move |limit| Some((limit, self.counter(limit, direction)?)))
    }
}
