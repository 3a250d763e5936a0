//! The audit sink.
//!
//! A command that changes the catalog or a data shard carries its own event. Other events are
//! stored one at a time. Traffic and refusals are only counted, and the actor stores the counts
//! once a second.

mod newest;
pub(crate) mod outbox;
mod read;

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    sync::Arc,
};

use chrono::{DateTime, SecondsFormat};
use mq_model::{AuditEntry, AuditLog, Command, Name, ShardId, Timestamp};
use mq_store::clock;
use parking_lot::Mutex;
use serde::Serialize;

pub(crate) use self::read::read;
pub use self::{
    newest::AuditFilter,
    read::{AuditPage, AuditQuery, ChainEnd},
};
use crate::{
    BrokerError,
    core::{Answer, Core},
    supervision::{Address, Behavior, Permit},
};

/// Bounds the tally. Beyond this many entries, new ones are merged without their target and
/// address; beyond twice as many, also across seconds.
const DISTINCT_REFUSALS: usize = 1000;
const DISTINCT_TRAFFIC: usize = 50_000;
const EVENTS_PER_COMMAND: usize = 500;

/// Who did what. It has no field that could hold a payload or a secret.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Activity {
    pub principal: Option<Name>,
    pub tenant: Option<Name>,
    pub action: &'static str,
    pub route: &'static str,
    pub target: Arc<str>,
    pub outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub requests: u64,
    pub records: u64,
    pub bytes: u64,
}

impl Activity {
    /// For something that the broker does by itself.
    pub fn of_broker(action: &'static str, tenant: Option<&Name>, target: String) -> Self {
        let principal = Some(mq_model::PrincipalDef::built_in("system").name);
        Self {
            principal,
            tenant: tenant.cloned(),
            action,
            route: "",
            target: target.into(),
            outcome: "ok",
            code: None,
            address: None,
        }
    }

    /// An event for this activity, with the fields of `more`.
    pub fn to_entry(&self, at: Timestamp, more: &impl Serialize) -> AuditEntry {
        #[derive(Serialize)]
        struct Event<'a, T> {
            at: String,
            #[serde(flatten)]
            activity: &'a Activity,
            #[serde(flatten)]
            more: &'a T,
        }
        let at = DateTime::from_timestamp_millis(at.0)
            .unwrap_or_default()
            .to_rfc3339_opts(SecondsFormat::Millis, true);
        let json = serde_json::to_string(&Event { at, activity: self, more }).unwrap_or_default();
        let fields = json.get(1..json.len().saturating_sub(1)).unwrap_or_default().to_owned();
        AuditEntry { tenant: self.tenant.clone(), fields }
    }
}

/// For each second and activity: the time of its first occurrence, and the totals.
type Sums = HashMap<(i64, Activity), (Timestamp, Counts)>;

#[derive(Debug, Default)]
pub(crate) struct Tally {
    logs: [Mutex<Sums>; AuditLog::ALL.len()],
}

impl Tally {
    pub fn add(&self, log: AuditLog, activity: Activity, at: Timestamp, counts: Counts) {
        let limit = if log == AuditLog::Refusals { DISTINCT_REFUSALS } else { DISTINCT_TRAFFIC };
        let (mut sums, mut key) =
            (self.logs[log as usize].lock(), (at.0.div_euclid(1000), activity));
        if sums.len() >= limit && !sums.contains_key(&key) {
            let second = if sums.len() >= 2 * limit { 0 } else { key.0 };
            key = (second, Activity { target: "*".into(), address: None, ..key.1 });
        }
        let (_, sum) = sums.entry(key).or_insert((at, Counts::default()));
        *sum = Counts {
            requests: sum.requests + counts.requests,
            records: sum.records + counts.records,
            bytes: sum.bytes + counts.bytes,
        };
    }
}

pub(crate) enum AuditMessage {
    Record(AuditEntry, Answer<()>),
    /// Stores the counts of past seconds, and with `all` those of the current second too.
    Flush {
        all: bool,
        answer: Answer<()>,
    },
}

pub(crate) struct AuditActor {
    core: Arc<Core>,
    /// Identifies this actor's numbered events, so that a resend is stored once. Low ids belong to
    /// the shards' outboxes.
    writer: u64,
    last_number: u64,
    /// Commands whose outcome is unknown. They are sent again with the same event numbers.
    unconfirmed: VecDeque<Command>,
}

impl Behavior for AuditActor {
    type Message = AuditMessage;

    fn start(core: Arc<Core>, _: Address<Self>) -> Self {
        Self {
            core,
            writer: fastrand::u64(1 << 32..),
            last_number: 0,
            unconfirmed: VecDeque::new(),
        }
    }

    async fn handle(&mut self, message: AuditMessage, _permit: Permit) {
        match message {
            AuditMessage::Record(entry, answer) => {
                let stored = self
                    .core
                    .propose(ShardId::CATALOG, Command::Audit(AuditLog::Changes, vec![entry]));
                drop(answer.send(stored.await.map(drop)))
            }
            AuditMessage::Flush { all, answer } => drop(answer.send(self.flush(all).await)),
        }
    }
}

impl AuditActor {
    async fn flush(&mut self, all: bool) -> Result<(), BrokerError> {
        for shard in self.core.led_shards() {
            self.core.empty_outbox(shard.id()).await?;
        }
        // Leave a full disk's reserve to acks and deletes. The tally is bounded, so it can wait.
        if self.core.store.disk_usage().is_full {
            return Ok(());
        }
        self.confirm().await?;
        [AuditLog::Refusals, AuditLog::Traffic]
            .into_iter()
            .for_each(|log| self.take_tally(log, all));
        self.confirm().await
    }

    async fn confirm(&mut self) -> Result<(), BrokerError> {
        while let Some(command) = self.unconfirmed.front() {
            self.core.propose(ShardId::CATALOG, command.clone()).await?;
            if mq_store::faults::strikes("lose-audit-answer") {
                return Err(BrokerError::unanswered());
            }
            self.unconfirmed.pop_front();
        }
        Ok(())
    }

    fn take_tally(&mut self, log: AuditLog, all: bool) {
        let now = clock::now().0.div_euclid(1000);
        let mut due: Vec<_> = self.core.tally.logs[log as usize]
            .lock()
            .extract_if(|(second, _), _| all || *second != now)
            .collect();
        due.sort_by_key(|(_, (at, _))| *at);
        for sums in due.chunks(EVENTS_PER_COMMAND) {
            let entries =
                sums.iter().map(|((_, activity), (at, counts))| activity.to_entry(*at, counts));
            let events = (self.last_number + 1..).zip(entries).collect();
            self.last_number += sums.len() as u64;
            self.unconfirmed.push_back(Command::AuditOnce { log, writer: self.writer, events });
        }
    }
}
