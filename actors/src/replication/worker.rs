//! A binding's worker. It runs in a task, so that the binding's actor can answer while the target is slow.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{
    FutureExt,
    future::{OptionFuture, join, try_join_all},
};
use mq_model::{
    Binding, Command, ErasureProgress, FlowCursor, FlowDef, FlowId, Offset, PartitionCommand,
    StreamDef, StreamId, Timestamp, limits::MIB,
};
use mq_store::{StoreError, clock};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Outgoing, ShipError, Uplink,
    deletions::erasures_for,
    pack::{Advance, Load, pack},
    positions::{SentPositions, split},
};
use crate::{Broker, BrokerError, broker::flows::GetFlowCursor, query::GetBounds};

pub const SHIPMENT_BYTES: u64 = 4 * MIB;
/// An idle worker asks this often, so that it notices a target that is gone or has changed.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
const POSITIONS_EVERY: Duration = Duration::from_millis(250);
/// A worker that has caught up lets records gather for this long.
const LINGER: Duration = Duration::from_millis(10);
/// Jitter can double a pause, so the first is at most 250 ms and the longest 10 s.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_secs(5))
    .with_jitter()
    .without_max_times();
const NO_ROOM: [&str; 3] = ["stream_full", "quota_exceeded", "write_not_allowed"];

/// For each partition.
type PurgedBefore = Vec<(Offset, Timestamp)>;

/// Since the broker started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// The time of the last success, and the stream that it was for.
    pub last_success: Option<(Timestamp, StreamId)>,
    pub last_error: Option<(Timestamp, ShipError)>,
    /// How many runs in a row have failed.
    pub failures: u32,
    /// The purges that the target last answered, and why it keeps those records, if it does.
    pub(crate) purge: Option<(PurgedBefore, Option<String>)>,
    /// The target's last answer about each erasure.
    pub(crate) erasures: BTreeMap<u64, ErasureProgress>,
}

#[derive(Default)]
pub(crate) struct Worker {
    shared: Arc<Shared>,
    /// The running task, and the revision of the binding that it was started for.
    task: Option<(u64, AbortOnDropHandle<()>)>,
}

#[derive(Default)]
struct Shared {
    /// A run takes the session, and puts it back only on success, so a failure leads to a reconnect.
    session: tokio::sync::Mutex<Option<Session>>,
    status: Mutex<WorkerStatus>,
}

struct Session {
    uplink: Arc<dyn Uplink>,
    /// The revision of the binding, and the stream.
    subject: (u64, StreamId),
    ends: Vec<Offset>,
    told: SentPositions,
    told_at: Option<Instant>,
    shipped_at: Instant,
    /// The bandwidth limit allows no record before this.
    credit_at: Instant,
    /// The records from `ends` on, if they were packed while the last shipment was under way.
    ahead: Option<Load>,
}

impl From<BrokerError> for ShipError {
    fn from(error: BrokerError) -> Self {
        Self::new("source_unavailable", error)
    }
}

impl Worker {
    pub fn status(&self) -> WorkerStatus {
        self.shared.status.lock().clone()
    }

    pub fn stop(&mut self) {
        self.task = None;
    }

    pub fn keep_running(&mut self, broker: Broker, def: &FlowDef) {
        let ended =
            self.task.take_if(|(revision, task)| *revision != def.revision || task.is_finished());
        // Pass the task's panic on to the actor, so that the supervisor counts it and backs off.
        if let Some(Err(Ok(panic))) = ended
            .and_then(|(_, task)| task.now_or_never())
            .map(|it| it.map_err(|error| error.try_into_panic()))
        {
            std::panic::resume_unwind(panic);
        }
        let (shared, id) = (Arc::clone(&self.shared), def.id);
        self.task.get_or_insert_with(|| {
            (def.revision, AbortOnDropHandle::new(tokio::spawn(shared.schedule(broker, id))))
        });
    }

    /// Runs once, whatever the backoff says.
    pub fn poll(&self, broker: Broker, id: FlowId) -> impl Future<Output = ()> + use<> {
        let shared = Arc::clone(&self.shared);
        async move {
            if let Some(def) = active(&broker, id) {
                shared.run(&broker, &def, true).await;
            }
        }
    }
}

fn active(broker: &Broker, id: FlowId) -> Option<Arc<FlowDef>> {
    broker
        .with_catalog(|catalog| {
            catalog.flow_by_id(id).filter(|it| catalog.lack_of_grant(it).is_none()).cloned()
        })
        .filter(|def| !def.control.is_paused && !broker.is_stopping())
}

impl Shared {
    async fn schedule(self: Arc<Self>, broker: Broker, id: FlowId) {
        while let Some(def) = active(&broker, id) {
            let watch = broker
                .stream(&def.stream(&def.routes.source))
                .map(|stream| broker.records().watch(&stream));
            match (self.run(&broker, &def, false).await, watch) {
                (None, Ok(mut watch)) => watch.changed(Instant::now() + POSITIONS_EVERY).await,
                (pause, _) => tokio::time::sleep(pause.unwrap_or(POSITIONS_EVERY)).await,
            }
        }
    }

    /// Gives the pause before the next run, or `None` if that can wait for a record.
    async fn run(&self, broker: &Broker, def: &FlowDef, is_polled: bool) -> Option<Duration> {
        let (mut slot, binding) = (self.session.lock().await, def.binding()?);
        let outcome = async {
            let missing = |_| {
                ShipError::new(
                    "source_missing",
                    format!(
                        "stream '{}' does not exist at the source; create it, or delete the binding",
                        def.routes.source
                    ),
                )
            };
            let stream = broker.stream(&def.stream(&def.routes.source)).map_err(missing)?;
            let run = Run { broker, def, binding, stream, status: &self.status };
            let known = slot.take().filter(|it| {
                it.subject == (def.revision, run.stream.id)
                    && it.ends.len() == run.stream.shards.len()
            });
            let mut session = match known {
                Some(session) => session,
                None => run.connect().await?,
            };
            let pause = run.ship(&mut session, is_polled).await?;
            let at = clock::now().minus_ms(session.shipped_at.elapsed().as_millis() as u64);
            *slot = Some(session);
            Ok::<_, ShipError>((pause, (at, run.stream.id)))
        };
        let (outcome, mut status) = (outcome.await, self.status.lock());
        match outcome {
            Ok((pause, success)) => {
                if std::mem::take(&mut status.failures) > 0 {
                    tracing::info!(flow = def.target(), "replication goes on");
                }
                status.last_success = Some(success);
                pause
            }
            Err(error) => {
                if status.failures == 0
                    || status.last_error.as_ref().is_some_and(|(_, last)| last.code != error.code)
                {
                    tracing::warn!(
                        flow = def.target(),
                        code = error.code,
                        "replication is held back"
                    );
                }
                let backoff = BACKOFF.build().nth(status.failures.min(8) as usize);
                (status.failures, status.last_error) =
                    (status.failures.saturating_add(1), Some((clock::now(), error)));
                backoff
            }
        }
    }
}

struct Run<'a> {
    broker: &'a Broker,
    def: &'a FlowDef,
    binding: &'a Binding,
    stream: Arc<StreamDef>,
    status: &'a Mutex<WorkerStatus>,
}

impl Run<'_> {
    fn empty_shipment(&self) -> Outgoing {
        Outgoing {
            stream: self.stream.name.name.clone(),
            id_seed: self.stream.id_seed,
            via: self
                .stream
                .upstream()
                .iter()
                .chain([&self.binding.source_site])
                .cloned()
                .collect(),
            settings: self.stream.config.clone(),
            parts: Vec::new(),
            groups: Vec::new(),
            subscriptions: Vec::new(),
            positions: Vec::new(),
            consumers: None,
            purged_before: self.stream.purged_before.clone(),
            erasures: Vec::new(),
        }
    }

    /// Gives the replica's ends.
    async fn send(
        &self,
        uplink: &dyn Uplink,
        mut shipment: Outgoing,
    ) -> Result<Vec<Offset>, ShipError> {
        let mut pieces = split(std::mem::take(&mut shipment.positions));
        if let [positions] = &mut pieces[..] {
            shipment.positions = std::mem::take(positions);
            return self.send_one(uplink, shipment).await;
        }
        let alone = |positions| Outgoing { positions, ..self.empty_shipment() };
        // Holds go before the records, so that a quarantined one is never readable.
        for piece in pieces.iter().filter(|it| it.iter().any(|(_, it)| !it.holds.0.is_empty())) {
            self.send_one(uplink, alone(piece.clone())).await?;
        }
        let mut ends = self.send_one(uplink, shipment).await?;
        for piece in pieces {
            ends = self.send_one(uplink, alone(piece)).await?;
        }
        Ok(ends)
    }

    async fn send_one(
        &self,
        uplink: &dyn Uplink,
        shipment: Outgoing,
    ) -> Result<Vec<Offset>, ShipError> {
        let applied = uplink.ship(shipment).await?;
        {
            let mut status = self.status.lock();
            status.purge = Some((self.stream.purged_before.clone(), applied.purge_refusal));
            status.erasures.extend(applied.erasures);
        }
        self.checked(applied.ends).await
    }

    async fn connect(&self) -> Result<Session, ShipError> {
        let connect = self.broker.core().connect.ok_or(BrokerError::from(StoreError::Closed))?;
        let uplink = tokio::task::block_in_place(|| connect(&self.def.tenant, self.binding))?;
        let (ends, now) = (self.send(&*uplink, self.empty_shipment()).await?, Instant::now());
        let is_full = |(_, it): &(_, ShipError)| NO_ROOM.contains(&it.code.as_str());
        if self.status.lock().last_error.as_ref().is_some_and(is_full) {
            // A full replica frees space only when it learns of acks and deletions, so send those
            // without records.
            let mut news = self.empty_shipment();
            self.add_news(&mut SentPositions::default(), &ends, &mut news).await;
            self.send(&*uplink, news).await?;
        }
        Ok(Session {
            uplink,
            subject: (self.def.revision, self.stream.id),
            ends,
            told: SentPositions::default(),
            told_at: None,
            shipped_at: now,
            credit_at: now,
            ahead: None,
        })
    }

    async fn add_news(&self, told: &mut SentPositions, ends: &[Offset], shipment: &mut Outgoing) {
        let core = self.broker.core();
        told.update(core, &self.stream, ends, shipment).await;
        shipment.erasures = core
            .with_catalog(|it| erasures_for(it, &self.stream, &mut self.status.lock().erasures));
    }

    async fn checked(&self, ends: Vec<Offset>) -> Result<Vec<Offset>, ShipError> {
        if ends.len() != self.stream.shards.len() {
            return Err(ShipError::new(
                "policy_mismatch",
                "the replica has another number of partitions; delete it to have it copied anew",
            ));
        }
        let core = self.broker.core();
        let bounds = core.ask_each(self.stream.partitions(), GetBounds).await;
        for ((place, end), bounds) in
            Vec::from_iter(self.stream.partitions().zip(&ends).zip(bounds))
        {
            if bounds.is_ok_and(|own| own.end_offset >= *end) {
                continue;
            }
            // Another node may have shipped what this one does not know of yet.
            core.catch_up(place.0).await?;
            let own = core.ask(place, GetBounds).await?.end_offset;
            if *end > own {
                return Err(ShipError::new(
                    "duplicate_conflict",
                    format!(
                        "partition {} of the replica ends at {end} and the source at {own}, as when the source was restored from a backup; promote the replica, or delete it to have it copied anew",
                        place.1.partition
                    ),
                ));
            }
        }
        Ok(ends)
    }

    async fn ship(
        &self,
        session: &mut Session,
        is_polled: bool,
    ) -> Result<Option<Duration>, ShipError> {
        let (core, started, mut shipment) =
            (self.broker.core(), Instant::now(), self.empty_shipment());
        let (rate, has_credit) = (self.binding.max_bytes_per_second, started >= session.credit_at);
        let max_records = if has_credit {
            core.throttles.room(self.def.id.0, self.def.control) as u64
        } else {
            0
        };
        let room =
            (max_records, rate.map_or(SHIPMENT_BYTES, |rate| (rate / 8).clamp(1, SHIPMENT_BYTES)));
        let (id, mut ends) = (self.def.id, session.ends.clone());
        let (advances, bytes);
        (shipment.parts, advances, bytes) = match session.ahead.take() {
            Some(load) => load,
            None => self.load(&ends, room, false).await?,
        };
        for Advance { place, to, .. } in &advances {
            let end = &mut ends[place.1.partition as usize];
            *end = (*end).max(*to);
        }
        // Check again after reading: records published after a pause was acknowledged must not be shipped.
        if active(self.broker, id).is_none() {
            return Ok(None);
        }
        if is_polled
            || session.told_at.is_none_or(|at| at.elapsed() >= POSITIONS_EVERY)
            || session.told.lacks_consumers(core, &self.stream)
        {
            self.add_news(&mut session.told, &ends, &mut shipment).await;
            session.told_at = Some(started);
        }
        let is_purge_known =
            self.status.lock().purge.as_ref().is_some_and(|(it, _)| *it == shipment.purged_before);
        let has_news = !(advances.is_empty()
            && is_purge_known
            && shipment.erasures.is_empty()
            && shipment.consumers.is_none()
            && shipment.groups.is_empty()
            && shipment.subscriptions.is_empty()
            && shipment.positions.is_empty());
        if has_news || is_polled || session.shipped_at.elapsed() >= HEARTBEAT {
            let is_catching_up = bytes >= SHIPMENT_BYTES / 2
                && rate.is_none()
                && self.def.control.throttle().is_none();
            let next = OptionFuture::from(is_catching_up.then(|| self.load(&ends, room, true)));
            let (next, shipped) = join(next, self.send(&*session.uplink, shipment)).await;
            session.ends = shipped?;
            session.ahead = next.and_then(Result::ok).filter(|_| session.ends == ends);
            session.shipped_at = Instant::now();
            if session.ends.iter().zip(&ends).any(|(end, expected)| end < expected) {
                // The replica has been recreated, so it must be told about all consumers again.
                session.told = SentPositions::default();
            }
        }
        core.throttles.charge(
            id.0,
            self.def.control,
            advances.iter().map(|it| it.totals.copied as usize).sum(),
        );
        if let Some(rate) = rate.filter(|_| bytes > 0) {
            // Batches travel as base64.
            session.credit_at =
                started + Duration::from_secs_f64(bytes as f64 * 4.0 / 3.0 / rate as f64);
        }
        let pause = match () {
            () if max_records == 0 => Some(5 * LINGER),
            () if advances.is_empty() => None,
            () => Some(if bytes >= room.1 / 2 { Duration::ZERO } else { LINGER }),
        };
        mq_store::faults::crash("after-shipment");
        try_join_all(advances.into_iter().map(|advance| self.checkpoint(advance))).await?;
        Ok(pause)
    }

    /// Packs the next records. `is_ahead` means that the checkpoints have not been moved to `ends` yet.
    async fn load(
        &self,
        ends: &[Offset],
        room: (u64, u64),
        is_ahead: bool,
    ) -> Result<Load, BrokerError> {
        pack(self.broker.core(), &self.stream, self.def.id, (ends, is_ahead), room).await
    }

    async fn checkpoint(&self, Advance { place, to, totals }: Advance) -> Result<(), BrokerError> {
        let (core, flow) = (self.broker.core(), self.def.id);
        let (Some(old), ..) = core.ask(place, GetFlowCursor(flow)).await? else {
            return Ok(());
        };
        let cursor = Box::new(FlowCursor {
            next_offset: to,
            sequence: old.sequence + 1,
            totals: old.totals + totals,
            ..old
        });
        core.propose(
            place.0,
            Command::Partition(
                place.1,
                PartitionCommand::StepFlow { flow, cursor, closed: Vec::new() },
            ),
        )
        .await
        .map(drop)
    }
}
