//! Who has not got a record yet, and why.

use std::sync::Arc;

use mq_model::{
    Control, FlowDef, Role, Schedule, Timestamp,
    format::Record,
    queue::{Queue, Slot, State},
};
use mq_store::clock;

use super::{History, Hit, Location, Messages, Waiting};
use crate::{BrokerError, Subscription};

type Reason = (&'static str, Option<Timestamp>);

/// Why a record that is ready has not been taken.
fn held_by(control: Control, has_consumer: bool) -> Reason {
    let reason = match control {
        Control { is_paused: true, .. } => "paused",
        _ if !has_consumer => "no_consumer",
        Control { per_second: Some(_), .. } => "throttled",
        _ => "backlog",
    };
    (reason, None)
}

/// `None` once it is settled, and `Some(None)` if it is ready.
fn state_in(queue: &Queue, record: &Record<'_>, schedule: Schedule) -> Option<Option<Reason>> {
    let (progress, offset, now) = (queue.progress(), schedule.key.offset, clock::now());
    let redriven = || {
        queue
            .entries()
            .from(Slot::redriven(Default::default()))
            .map(|(_, entry)| entry)
            .find(|it| it.origin == offset)
    };
    if let Some(entry) = queue.entries().get(Slot::in_stream(offset)).or_else(redriven) {
        return match entry.state {
            State::Ready => Some(None),
            State::Waiting { until } => {
                Some(Some((if entry.attempts > 0 { "retrying" } else { "delayed" }, Some(until))))
            }
            State::Leased { until, .. } => Some(Some(("in_flight", Some(until)))),
            State::Dead | State::Settled => None,
        };
    }
    let holder = progress.key_of(record).and_then(|key| queue.entries().holder_of(key));
    match () {
        () if offset < progress.start() => None,
        () if !queue.config().selects(record) => Some(Some(("filtered_out", None))),
        () if holder.is_some_and(|slot| slot.offset() < offset) => Some(Some(("behind_key", None))),
        () if !progress.is_untaken(&schedule) || schedule.has_expired(now) => None,
        () if schedule.key.due > now => Some(Some(("delayed", Some(schedule.key.due)))),
        () => Some(None),
    }
}

impl Messages<'_> {
    pub(super) async fn add_waiting(
        self,
        Hit { stream, partition, record: stored }: &Hit,
        history: &mut History,
    ) -> Result<(), BrokerError> {
        let (core, place, record, offset) =
            (self.broker.core(), stream.locate(*partition)?, stored.content(), stored.offset);
        let location = Location { stream: stream.name.name.clone(), partition: *partition, offset };
        let mut wait = |component, (reason, until): Reason| {
            history.waiting.push(Waiting { component, location: location.clone(), reason, until })
        };
        let hold = core.with_partition(place, |it| it.holds().covering(offset).cloned())?;
        if record.quarantined || hold.is_some() {
            if hold.is_some_and(|it| !it.is_discarded)
                || core.with_partition(place, |it| it.is_quarantined(offset))?
            {
                wait(format!("stream:{}", stream.name), ("quarantined", None));
            }
            return Ok(());
        }
        let groups =
            self.broker.groups().list(stream, None, if record.hidden { 0 } else { usize::MAX });
        let subscriptions = self.broker.subscriptions().list(stream, None, usize::MAX);
        let is_reader = |def: &&Arc<FlowDef>| {
            def.tenant == stream.name.tenant && def.reads().any(|name| *name == stream.name.name)
        };
        let flows: Vec<_> = self.broker.with_catalog(|catalog| {
            catalog
                .flows()
                .filter(is_reader)
                .filter(|it| !matches!(it.role, Role::Replay(_)))
                .cloned()
                .collect()
        });
        if groups.is_empty() && subscriptions.is_empty() && flows.is_empty() && !record.hidden {
            wait(format!("stream:{}", stream.name), ("no_consumer", None));
        }
        for group in groups {
            let has_passed = core.with_partition(place, |it| {
                let is_owed = it.cursor(group.id).is_some_and(|it| it.skipped.contains(offset));
                it.resume_offset(group.id) > offset && !is_owed
            })?;
            history.groups.push((group.name.clone(), location.clone(), has_passed));
            if !has_passed {
                let has_members = self
                    .broker
                    .groups()
                    .describe(stream, group.clone())
                    .await
                    .is_ok_and(|it| !it.members.is_empty());
                wait(
                    format!("group:{}/{}", stream.name, group.name),
                    held_by(group.control, has_members),
                );
            }
        }
        for subscription in
            subscriptions.iter().filter(|it| !record.hidden || it.def.config.include_test)
        {
            let (Subscription { def, .. }, schedule) =
                (subscription, Schedule::of(&record, offset, stored.time));
            let Ok(Some(state)) = core.with_queue((place.0, def.queue(place.1)), |queue, _| {
                state_in(queue, &record, schedule)
            }) else {
                continue;
            };
            let has_consumer = state.is_some()
                || self
                    .broker
                    .upkeep(subscription)
                    .await
                    .is_ok_and(|consumers| !consumers.is_empty());
            wait(
                format!("subscription:{}/{}", stream.name, def.name),
                state.unwrap_or(held_by(def.control, has_consumer)),
            );
        }
        for def in flows {
            let is_unmatched = def.routes.source == stream.name.name
                && def.routes.matches(&record).is_none()
                && def.routes.unmatched.is_none();
            if is_unmatched && def.role == Role::Router {
                wait(def.target(), ("filtered_out", None));
            } else if !is_unmatched
                && core.with_partition(place, |it| {
                    it.flow(def.id).is_some_and(|cursor| {
                        cursor.next_offset <= offset || cursor.skipped.contains(offset)
                    })
                })?
            {
                let is_held = self.broker.flows().status(&def).await.report.obstacle.is_some();
                wait(
                    def.target(),
                    if is_held { ("held", None) } else { held_by(def.control, true) },
                );
            } else if let Role::Proxy(proxy) = &def.role
                && def.routes.source == stream.name.name
            {
                let replies = self
                    .broker
                    .stream(&def.stream(&proxy.reply_stream))
                    .and_then(|it| it.locate(0))
                    .ok();
                let open = replies.and_then(|place| {
                    core.with_partition(place, |it| {
                        it.conversation((def.id, *partition, offset)).map(|it| it.asked_at)
                    })
                    .ok()?
                });
                open.into_iter().for_each(|asked_at| {
                    wait(def.target(), ("awaiting_reply", Some(asked_at.plus_ms(proxy.timeout_ms))))
                });
            }
        }
        Ok(())
    }
}
