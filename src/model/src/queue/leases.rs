//! Leasing, settling, and what time does to entries.

use std::{collections::VecDeque, sync::Arc};

use super::{Entry, EventKind, Events, Queue, QueueReply, Slot, State, Verdict};
use crate::{Refusal, Timestamp, amqp::Reason, limits};

/// A clock that goes back by more than this has been stepped.
const CLOCK_STEP_MS: u64 = 1000;

/// It is set in the token of a lease that a transaction has locked.
pub(super) const LOCKED: u64 = 1 << 63;

impl Queue {
    /// Whether a command at `now` would change some entry by time alone.
    pub fn needs_tick(&self, now: Timestamp) -> bool {
        let has_stepped_back = self.head.last_time.ms_since(now) > CLOCK_STEP_MS;
        self.entries
            .next_deadline()
            .is_some_and(|(deadline, _)| deadline <= now || has_stepped_back)
    }

    pub(crate) fn tick(&mut self, now: Timestamp, events: &mut Events) {
        let stepped_back_ms = std::mem::replace(&mut self.head.last_time, now).ms_since(now);
        if stepped_back_ms > CLOCK_STEP_MS {
            self.shift_deadlines_back(stepped_back_ms);
        }
        while let Some((_, slot)) =
            self.entries.next_deadline().filter(|(deadline, _)| *deadline <= now)
            && let Some(mut entry) = self.entries.remove(slot)
        {
            if let State::Leased { consumer, .. } = &entry.state {
                events.add(EventKind::LeaseExpired, &entry, Some(consumer));
                entry.reason = Some("the lease expired".into());
                // The lease itself was the wait, so there is no backoff.
                self.fail_attempt(now, slot, entry, 0, events);
            } else {
                self.keep_or_expire(
                    now,
                    slot,
                    Entry { state: State::Ready, since: now, ..entry },
                    events,
                );
            }
        }
    }

    /// Leases and backoffs are durations, so they must not last longer because the clock went back.
    fn shift_deadlines_back(&mut self, ms: u64) {
        let slots: Vec<_> = self
            .entries
            .from(Slot(0))
            .filter(|(_, entry)| entry.attempts > 0)
            .map(|(slot, _)| slot)
            .collect();
        for slot in slots {
            let Some(mut entry) = self.entries.remove(slot) else { continue };
            if let State::Leased { until, .. } | State::Waiting { until } = &mut entry.state {
                (*until, entry.since) = (until.minus_ms(ms), entry.since.minus_ms(ms));
            }
            self.entries.insert(slot, entry);
        }
    }

    pub(super) fn keep_or_expire(
        &mut self,
        now: Timestamp,
        slot: Slot,
        entry: Entry,
        events: &mut Events,
    ) {
        if entry.expires_at.is_none_or(|at| at > now) {
            return self.entries.insert(slot, entry);
        }
        self.head.totals.expired += 1;
        events.add(EventKind::Expired, &entry, None);
        self.give_up(now, slot, entry, Reason::Expired);
    }

    fn fail_attempt(
        &mut self,
        now: Timestamp,
        slot: Slot,
        entry: Entry,
        delay_ms: u64,
        events: &mut Events,
    ) {
        if entry.attempts >= self.head.config.max_deliveries {
            return self.entries.insert(slot, Entry { state: State::Dead, since: now, ..entry });
        }
        let state = if delay_ms == 0 {
            State::Ready
        } else {
            State::Waiting { until: now.plus_ms(delay_ms) }
        };
        self.keep_or_expire(now, slot, Entry { state, since: now, ..entry }, events);
    }

    /// Leases those of the slots that are ready, which keeps any record from having two leases.
    /// `fresh` are new, ready entries. Most are leased here, which saves indexing them as ready.
    pub(super) fn lease(
        &mut self,
        now: Timestamp,
        leases: Vec<(Arc<str>, Vec<Slot>)>,
        mut fresh: VecDeque<Entry>,
        events: &mut Events,
    ) -> QueueReply {
        self.head.last_token += 1;
        let (token, config) = (self.head.last_token, &self.head.config);
        let until = now.plus_ms(config.lease_ms.min(config.max_processing_ms));
        let mut attempts = Vec::new();
        for (consumer, slots) in leases {
            for slot in slots {
                let entry = fresh.pop_front_if(|it| Slot::in_stream(it.origin) == slot);
                let Some(entry) = entry.or_else(|| self.take_ready(slot, &mut fresh)) else {
                    continue;
                };
                let state = State::Leased { consumer: Arc::clone(&consumer), token, until };
                let entry = Entry {
                    state,
                    since: now,
                    attempts: entry.attempts.saturating_add(1),
                    ..entry
                };
                events.add(EventKind::Delivered, &entry, Some(&consumer));
                attempts.push((slot, entry.attempts));
                self.entries.insert(slot, entry);
            }
        }
        self.entries.insert_all(fresh);
        self.head.totals.delivered += attempts.len() as u64;
        QueueReply::Leased { token, attempts }
    }

    fn take_ready(&mut self, slot: Slot, fresh: &mut VecDeque<Entry>) -> Option<Entry> {
        if self.entries.get(slot).is_none() {
            self.entries.insert_all(std::mem::take(fresh));
        }
        self.entries.can_lease(slot).then(|| self.entries.remove(slot)).flatten()
    }

    /// Whether `token` is that of a lease that is on `slot` now.
    pub fn is_leased(&self, slot: Slot, token: u64) -> bool {
        token & LOCKED == 0 && self.lease_end(slot, token).is_some()
    }

    fn lease_end(&self, slot: Slot, token: u64) -> Option<Timestamp> {
        match self.entries.get(slot)?.state {
            State::Leased { token: held, until, .. } if held == token => Some(until),
            _ => None,
        }
    }

    /// Keeps all of these leases from ending until they are unlocked, or none.
    pub(crate) fn lock_leases(
        &mut self,
        now: Timestamp,
        deliveries: &[(Slot, u64)],
    ) -> Result<(), Refusal> {
        let is_live = |&(slot, token): &(Slot, u64)| {
            self.is_leased(slot, token) && self.lease_end(slot, token) > Some(now)
        };
        if !deliveries.iter().all(is_live) {
            return Err(Refusal::StaleDelivery);
        }
        self.toggle_locks(deliveries.iter().copied(), |until| until.plus_ms(limits::CENTURY_MS));
        Ok(())
    }

    /// Unless they `may_end` when they would have, they must be settled next.
    pub(crate) fn unlock_leases(&mut self, deliveries: &[(Slot, u64)], may_end: bool) {
        let locked = deliveries.iter().map(|(slot, token)| (*slot, token | LOCKED));
        self.toggle_locks(locked, |until| {
            until.minus_ms(if may_end { limits::CENTURY_MS } else { 0 })
        });
    }

    fn toggle_locks(
        &mut self,
        deliveries: impl Iterator<Item = (Slot, u64)>,
        shift: impl Fn(Timestamp) -> Timestamp,
    ) {
        for (slot, held) in deliveries {
            let entry = self.lease_end(slot, held).and_then(|_| self.entries.remove(slot));
            let Some(mut entry) = entry else { continue };
            if let State::Leased { token, until, .. } = &mut entry.state {
                (*token, *until) = (held ^ LOCKED, shift(*until));
            }
            self.entries.insert(slot, entry);
        }
    }

    pub(crate) fn settle(
        &mut self,
        now: Timestamp,
        verdict: &Verdict,
        deliveries: &[(Slot, u64)],
        events: &mut Events,
    ) -> QueueReply {
        let mut stale = Vec::new();
        for (index, &(slot, token)) in (0..).zip(deliveries) {
            match self.is_leased(slot, token).then(|| self.entries.remove(slot)).flatten() {
                Some(entry) => self.settle_one(now, verdict, slot, entry, events),
                None => stale.push(index),
            }
        }
        QueueReply::Settled { stale, has_dead: self.entries.dead().next().is_some() }
    }

    fn settle_one(
        &mut self,
        now: Timestamp,
        verdict: &Verdict,
        slot: Slot,
        mut entry: Entry,
        events: &mut Events,
    ) {
        let State::Leased { consumer, token, until } =
            std::mem::replace(&mut entry.state, State::Ready)
        else {
            return;
        };
        let config = &self.head.config;
        match verdict {
            Verdict::Ack => {
                self.head.totals.acked += 1;
                events.add(EventKind::Acked, &entry, Some(&consumer));
                self.retire(slot, entry);
            }
            Verdict::Nack { reason, delay_ms } => {
                entry.reason =
                    Some(reason.clone().unwrap_or_else(|| "nacked without a reason".into()));
                events.add(EventKind::Nacked, &entry, Some(&consumer));
                let delay_ms = delay_ms.unwrap_or_else(|| config.backoff_after(entry.attempts));
                self.fail_attempt(now, slot, entry, delay_ms, events);
            }
            Verdict::Extend { lease_ms } => {
                let wanted = now.plus_ms(lease_ms.unwrap_or(config.lease_ms));
                let until = until.max(wanted.min(entry.since.plus_ms(config.max_processing_ms)));
                self.entries.insert(
                    slot,
                    Entry { state: State::Leased { consumer, token, until }, ..entry },
                );
            }
            Verdict::Release => {
                events.add(EventKind::Released, &entry, Some(&consumer));
                self.keep_or_expire(
                    now,
                    slot,
                    Entry { since: now, attempts: entry.attempts - 1, ..entry },
                    events,
                );
            }
            Verdict::Reject { reason } => {
                entry.reason =
                    Some(reason.clone().unwrap_or_else(|| "rejected without a reason".into()));
                events.add(EventKind::Rejected, &entry, Some(&consumer));
                self.entries.insert(slot, Entry { state: State::Dead, since: now, ..entry });
            }
        }
    }
}
