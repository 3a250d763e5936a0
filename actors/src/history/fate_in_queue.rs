//! What has become of a record in a subscription.
//!
//! The queue's state says whether it is still owed, and the dead letters whether it is dead. The
//! history has every other end but an ack. The journal adds only when an ack came, and from whom.

use mq_model::{
    Offset, PartitionKey, Schedule, ShardState, Timestamp,
    history::{Cause, Change, Scope},
    queue::{Entry, EventKind, Queue, Slot, State},
};
use mq_store::{StoredRecord, clock};

use super::{Messages, Outcome, copy::Copy};
use crate::Subscription;

const UNFINISHED: &str = " before the subscription had finished with it";

enum Standing {
    Known(Outcome),
    /// Nothing but its consumers keeps it waiting.
    Ready {
        since: Option<Timestamp>,
        is_redriven: bool,
    },
    /// The record at this offset has its key.
    Behind(Option<Offset>),
}

impl Messages<'_> {
    /// `None` if the subscription has been deleted meanwhile.
    pub(super) async fn fate_in_queue(
        self,
        copy: &Copy,
        subscription: &Subscription,
        quarantined: Option<&Outcome>,
    ) -> Option<Outcome> {
        let (def, (shard, key)) = (&subscription.def, copy.place);
        let standing =
            self.broker.core().with_queue((shard, def.queue(key)), |queue, state| {
                match (unfinished(copy, queue), quarantined) {
                    (Some(_), Some(outcome)) => Standing::Known(outcome.clone()),
                    (Some(standing), None) => standing,
                    (None, _) => Standing::Known(finished(copy, queue, state, quarantined)),
                }
            });
        Some(match standing.ok()? {
            Standing::Known(outcome) => outcome,
            Standing::Ready { since, is_redriven } => {
                let obstacle = self.broker.subscriptions().push_obstacle(subscription).await;
                let outcome = match obstacle.filter(|_| !def.control.is_paused) {
                    Some(cause) => Outcome::waiting("held", since, format!("It is held: {cause}")),
                    None => {
                        let has_consumer =
                            self.broker.upkeep(subscription).await.is_ok_and(|it| !it.is_empty());
                        Outcome::ready((def.control, def.pause.as_ref()), has_consumer, since)
                    }
                };
                match is_redriven {
                    true => Outcome { fate: "redriven".into(), at: since, ..outcome },
                    false => outcome,
                }
            }
            Standing::Behind(holder) => {
                let holder = match self.message_id_at(copy, holder).await {
                    Some(id) => format!("Message {id}"),
                    None => "An earlier message".to_owned(),
                };
                let reason = format!("{holder} has the same key, and is not settled.");
                Outcome::waiting("behind_key", copy.stored_at, reason)
            }
        })
    }

    async fn message_id_at(self, copy: &Copy, offset: Option<Offset>) -> Option<String> {
        let ((shard, key), offset) = (copy.place, offset?);
        let fetch = move |shard: &mq_store::Shard| shard.fetch(key, &[offset], u64::MAX);
        let stored = self.broker.core().on_disk(shard, fetch).await.ok()?.pop()??;
        let given = || copy.stream.id_seed.message_id(key.partition, offset).to_string();
        Some(stored.content().message_id.map_or_else(given, str::to_owned))
    }
}

fn dead(at: Timestamp, attempts: u32, reason: &str) -> Outcome {
    let attempts = if attempts == 1 { "1 attempt".into() } else { format!("{attempts} attempts") };
    Outcome::new(
        "dead",
        at,
        format!("It waits to be redriven or discarded, after {attempts}: {reason}"),
    )
}

fn of_entry(slot: Slot, entry: &Entry) -> Option<Standing> {
    let Entry { since, attempts, .. } = *entry;
    let (is_redriven, reason) =
        (slot.is_redriven() && attempts == 0, entry.reason.as_deref().unwrap_or_default());
    Some(Standing::Known(match &entry.state {
        State::Settled => return None,
        State::Ready => return Some(Standing::Ready { since: Some(since), is_redriven }),
        State::Dead => dead(since, attempts, reason),
        State::Leased { consumer, until, .. } => {
            let reason = format!("{consumer} has it, in attempt {attempts}, and has not answered.");
            Outcome { fate: "in_flight".into(), ..Outcome::waiting("in_flight", since, reason) }
                .until(*until)
        }
        State::Waiting { until } if is_redriven => {
            let reason = "It has been redriven at a rate, and its turn has not come.";
            Outcome { fate: "redriven".into(), ..Outcome::waiting("delayed", since, reason) }
                .until(*until)
        }
        State::Waiting { until } if attempts == 0 => {
            Outcome::waiting("delayed", since, "It is not due yet.").until(*until)
        }
        State::Waiting { until } => {
            let reason = format!("Attempt {attempts} failed, and it waits for the next: {reason}");
            Outcome::waiting("retrying", since, reason).until(*until)
        }
    }))
}

/// `None` unless the queue still has to deliver it, or has it in flight.
fn unfinished(copy: &Copy, queue: &Queue) -> Option<Standing> {
    let (offset, entries, progress) = (copy.location.offset, queue.entries(), queue.progress());
    let own = entries.get(Slot::in_stream(offset)).map(|it| (Slot::in_stream(offset), it));
    let redriven = entries.from(Slot::redriven(Offset(0))).filter(|(_, it)| it.origin == offset);
    let has_entry = own.is_some();
    if let Some(standing) =
        own.into_iter().chain(redriven).find_map(|(slot, it)| of_entry(slot, &it))
    {
        return Some(standing);
    }
    let stored = copy.record.as_ref().filter(|_| !has_entry && offset >= progress.start())?;
    let (record, now) = (stored.content(), clock::now());
    let schedule = Schedule::of(&record, offset, stored.time);
    let holder = progress.key_of(&record).and_then(|key| entries.holder_of(key));
    let holder = holder.filter(|it| it.offset() < offset);
    let is_owed = queue.has_set_aside(offset) || holder.is_some() || progress.is_untaken(&schedule);
    let due = progress.due_at(&schedule);
    if !is_owed || queue.job_marks().is_cancelled(offset) || !queue.config().selects(&record) {
        return None;
    }
    Some(match holder {
        _ if schedule.has_expired(now) => Standing::Known(expired(schedule.expires_at)),
        Some(slot) => {
            let is_settled = entries.get(slot).is_some_and(|it| it.state == State::Settled);
            Standing::Behind((!is_settled).then(|| slot.offset()))
        }
        None if due > now => Standing::Known(
            Outcome::waiting("delayed", stored.time, "It is not due yet.").until(due),
        ),
        None => Standing::Ready { since: Some(stored.time.max(due)), is_redriven: false },
    })
}

fn expired(at: Option<Timestamp>) -> Outcome {
    Outcome::new("expired", at, "Its TTL ran out before it was acked.")
}

/// Whether a log still has all that was added to it since `time`.
fn reaches_back(state: &ShardState, log: PartitionKey, time: Option<Timestamp>) -> bool {
    state.partition(log).ok().is_none_or(|it| {
        it.first_offset() == Offset(0) || it.records() > 0 && Some(it.first_time()) < time
    })
}

/// How an event of the history or of the journal has ended the record's life in a queue, if it has.
fn ending(copy: &Copy, queue: &Queue, at: Timestamp, kind: EventKind) -> Option<Outcome> {
    let id = queue.key().subscription;
    let letter = copy.first_removal(Scope::DeadLetters(id));
    let letter = letter.map(|(_, at, cause)| Outcome::removed(cause, at, "its dead letter", ""));
    Some(match kind {
        EventKind::Expired => expired(Some(at)),
        EventKind::Cancelled => {
            let own = copy.journals.iter().find(|(of, _, it)| (*of, it.kind) == (id, kind));
            Outcome::cancelled(Some(at), own.and_then(|it| it.2.consumer.as_deref()))
        }
        EventKind::Overflowed => Outcome::new(
            "overflowed",
            at,
            "It was dropped from the head of a queue that was too long.",
        ),
        EventKind::Forwarded => Outcome::new(
            "forwarded",
            at,
            "It was given up on, and went to the queue's dead-letter exchange.",
        ),
        EventKind::Purged => Outcome::removed(Cause::Purge, at, "it", UNFINISHED),
        EventKind::Erased => Outcome::removed(Cause::Erasure, at, "it", UNFINISHED),
        EventKind::Discarded => Outcome::removed(Cause::Discard, at, "it", ""),
        EventKind::Lost => letter.unwrap_or_else(|| copy.gone(UNFINISHED)),
        EventKind::DeadLettered => letter.unwrap_or_else(|| {
            Outcome::new("removed", None, "It was given up on, and its dead letter is gone.")
        }),
        _ => return None,
    })
}

fn finished(
    copy: &Copy,
    queue: &Queue,
    state: &ShardState,
    quarantined: Option<&Outcome>,
) -> Outcome {
    let (key, offset) = (queue.key(), copy.location.offset);
    if let Some(it) = copy.letters.iter().rfind(|it| it.subscription == key.subscription) {
        return quarantined.cloned().unwrap_or_else(|| dead(it.at, it.attempts, &it.reason));
    }
    let journal = || copy.journals.iter().filter(|(id, ..)| *id == key.subscription);
    let (mut last, mut given_up) = (None, None);
    for (index, at, change) in copy.changes(Scope::Subscription(key.subscription)) {
        match change {
            Change::Journal(kind) => last = Some((at, kind)),
            Change::DeadLettered(_) => last = Some((at, EventKind::DeadLettered)),
            // It names a range, so it counts only where nothing names the record itself.
            Change::Removed(cause) if copy.removal().is_none_or(|it| index < it.0) => {
                given_up = Some((at, cause)).filter(|_| {
                    copy.record.is_none() || matches!(cause, Cause::Seek | Cause::Purge)
                })
            }
            _ => {}
        }
    }
    let newest = journal().next_back();
    if let Some((_, at, event)) = newest
        .filter(|(_, at, it)| it.kind == EventKind::Acked && last.is_none_or(|it| it.0 <= *at))
    {
        let by = event.consumer.as_deref().unwrap_or("A worker");
        return Outcome::new("acked", *at, format!("{by} acked it, in attempt {}.", event.attempt));
    }
    let last = last.or(newest.map(|(_, at, it)| (*at, it.kind)));
    if let Some(outcome) = last.and_then(|(at, kind)| ending(copy, queue, at, kind)) {
        return outcome;
    }
    let (origin, was_redriven) =
        (queue.activity().origin, last.is_some_and(|it| it.1 == EventKind::Redriven));
    // What it passed before its filter was changed, it judged by another.
    let is_untaken = |it: &StoredRecord| {
        queue.progress().is_untaken(&Schedule::of(&it.content(), offset, it.time))
    };
    let has_this_filter =
        offset >= queue.activity().old_filter_end || copy.record.as_ref().is_some_and(is_untaken);
    let selects = match &copy.record {
        _ if !has_this_filter => None,
        Some(it) => Some(queue.config().selects(&it.content())),
        None => queue.config().filter.matches_all().then_some(true),
    };
    let has_journal =
        queue.config().journal.max_bytes > 0 && reaches_back(state, key.journal(), copy.stored_at);
    let is_replicated = state.partition(key.source).is_ok_and(|it| offset < it.replicated_end());
    let has_history = origin.is_some() && reaches_back(state, key.source.history(), copy.stored_at);
    match given_up {
        _ if last.is_none()
            && offset < origin.map_or(queue.progress().start(), |it| it.0)
            && !is_replicated =>
        {
            Outcome::new("before_start", origin.map(|it| it.1), "The subscription starts after it.")
        }
        _ if last.is_none() && selects == Some(false) => Outcome::filtered_out(copy.stored_at),
        // The subscription is newer than that.
        _ if last.is_none() && has_journal && queue.job_marks().is_cancelled(offset) => {
            Outcome::cancelled(None, None)
        }
        Some((at, cause)) if !was_redriven => Outcome::removed(cause, at, "it", UNFINISHED),
        _ if last.is_none() && is_replicated => copy.passed_at_source(),
        // It was never delivered, and nothing took it away, so the filter of that time left it out.
        _ if last.is_none() && has_journal && has_history => {
            Outcome { waiting_for: None, ..Outcome::filtered_out(copy.stored_at) }
        }
        _ if has_history && (last.is_some() || selects == Some(true)) => Outcome::new(
            "acked",
            None,
            "A worker acked it. The journal does not say which, or when.",
        ),
        _ => Outcome::new(
            "settled",
            None,
            "The subscription is done with it. Its history no longer says how.",
        ),
    }
}
