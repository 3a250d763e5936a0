//! What has become of a record: in its stream, and for each group and flow.

use std::{borrow::Cow, sync::Arc};

use mq_model::{
    Cleanup, Control, FlowDef, GroupDef, Pause, Role, Timestamp,
    format::Record,
    history::{Cause, Change, Scope},
    transaction::AbortReason,
};
use serde::{Deserialize, Serialize};

use super::{Location, Messages, copy::Copy};
use crate::{BrokerError, flow::conversation::AskedAt};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fate {
    /// A target, such as `group:orders/billing`.
    pub component: String,
    pub location: Location,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// As the API spells it.
    pub fate: Cow<'static, str>,
    /// `None` if nothing that is stored says when.
    pub at: Option<Timestamp>,
    pub reason: String,
    /// Why the consumer is not done with it, as the API spells that.
    pub waiting_for: Option<Cow<'static, str>>,
    pub until: Option<Timestamp>,
}

impl Outcome {
    pub(super) fn new(
        fate: &'static str,
        at: impl Into<Option<Timestamp>>,
        reason: impl Into<String>,
    ) -> Self {
        Self {
            fate: fate.into(),
            at: at.into(),
            reason: reason.into(),
            waiting_for: None,
            until: None,
        }
    }

    pub(super) fn waiting(
        cause: &'static str,
        since: impl Into<Option<Timestamp>>,
        reason: impl Into<String>,
    ) -> Self {
        Self { waiting_for: Some(cause.into()), ..Self::new("waiting", since, reason) }
    }

    pub(super) fn until(self, until: Timestamp) -> Self {
        Self { until: Some(until), ..self }
    }

    pub(super) fn filtered_out(at: Option<Timestamp>) -> Self {
        let reason = "Its filter does not match, so it does not get it.";
        Self { fate: "filtered_out".into(), ..Self::waiting("filtered_out", at, reason) }
    }

    pub(super) fn cancelled(at: Option<Timestamp>, by: Option<&str>) -> Self {
        let by = by.map(|it| format!(" by {it}")).unwrap_or_default();
        Self::new("cancelled", at, format!("It was cancelled{by}, so no worker gets it."))
    }

    /// `what` was removed, and `when` ends the sentence.
    pub(super) fn removed(cause: Cause, at: Timestamp, what: &str, when: &str) -> Self {
        let (fate, verb) = match cause {
            Cause::Retention => ("expired", "Retention removed"),
            Cause::Purge => ("purged", "A purge removed"),
            Cause::Compaction => ("compacted", "Compaction removed"),
            Cause::Erasure => ("erased", "An erasure removed"),
            Cause::Discard => ("discarded", "An operator discarded"),
            Cause::Seek => ("before_start", "A seek moved past"),
            Cause::Abort(reason) => {
                let why = match reason {
                    AbortReason::Producer => "Its producer aborted its transaction",
                    AbortReason::Fenced => {
                        "A new producer took its transactional id, which aborted its transaction"
                    }
                    AbortReason::Timeout => "Its transaction timed out",
                    AbortReason::Operator => "An operator aborted its transaction",
                };
                return Self::new("aborted", at, format!("{why}, so nobody gets it."));
            }
        };
        Self::new(fate, at, format!("{verb} {what}{when}."))
    }

    /// Why a record that is ready has not been taken.
    pub(super) fn ready(
        (control, pause): (Control, Option<&Pause>),
        has_consumer: bool,
        since: Option<Timestamp>,
    ) -> Self {
        match (control, pause) {
            (Control { is_paused: true, .. }, Some(Pause { at, by, reason })) => {
                let reason =
                    reason.as_ref().map_or(", with no reason.".into(), |it| format!(": {it}"));
                Self::waiting("paused", since.max(Some(*at)), format!("Paused by {by}{reason}"))
            }
            (Control { is_paused: true, .. }, None) => {
                Self::waiting("paused", since, "It is paused.")
            }
            _ if !has_consumer => {
                Self::waiting("no_consumer", since, "Nobody is asking for records here.")
            }
            _ => match control.throttle() {
                Some(rate) => {
                    Self::waiting("throttled", since, format!("It is throttled to {rate}."))
                }
                None => {
                    Self::waiting("backlog", since, "Its consumers have not finished with it yet.")
                }
            },
        }
    }
}

impl Copy {
    fn fate(&self, component: String, outcome: Outcome) -> Fate {
        Fate { component, location: self.location.clone(), outcome }
    }

    pub(super) fn fate_in_stream(&self) -> Fate {
        let outcome = match (&self.record, self.removal()) {
            _ if self.is_released => {
                Outcome::new("released", None, "It was released from quarantine as a copy.")
            }
            (Some(record), _) => Outcome::new("stored", record.time, "The stream has it."),
            (None, Some((_, at, Cause::Retention)))
                if self.stream.config.cleanup == Cleanup::Acked =>
            {
                Outcome::new("removed", at, "The stream let it go, since nobody held it any more.")
            }
            (None, _) => self.gone(""),
        };
        self.fate(format!("stream:{}", self.stream.name), outcome)
    }

    pub(super) fn gone(&self, when: &str) -> Outcome {
        match self.removal() {
            Some((_, at, cause)) => Outcome::removed(cause, at, "it", when),
            None => Outcome::new(
                "removed",
                None,
                "It is gone or damaged, and the history does not say since when.",
            ),
        }
    }

    /// For a record that came from another site, and that a consumer had finished with there.
    pub(super) fn passed_at_source(&self) -> Outcome {
        Outcome::new("passed", None, "It was done with it at the source site; trace it there.")
    }
}

impl Messages<'_> {
    pub(super) async fn fates_of(self, copy: &Copy) -> Result<Vec<Fate>, BrokerError> {
        let (Copy { stream, location, .. }, mut fates) = (copy, Vec::new());
        if copy.is_released {
            return Ok(fates);
        }
        let mut add = |component, outcome| fates.push(copy.fate(component, outcome));
        let quarantined = self.broker.core().with_partition(copy.place, |it| {
            match it.holds().covering(location.offset).filter(|it| !it.is_discarded) {
                Some(hold) => Some((
                    Some(hold.at),
                    format!("{} put it in quarantine: {}", hold.by, hold.reason),
                )),
                None => it.is_quarantined(location.offset).then(|| {
                    (
                        copy.stored_at,
                        "A detour put it in quarantine, until someone releases it.".into(),
                    )
                }),
            }
        })?;
        let quarantined = quarantined.filter(|_| copy.record.is_some());
        let quarantined =
            quarantined.map(|(at, reason)| Outcome::waiting("quarantined", at, reason));
        let undecided = self.broker.core().with_partition(copy.place, |it| {
            let open = it.transaction_before(location.offset).filter(|_| copy.record.is_some())?;
            let place = if open.records.contains(location.offset) { "in" } else { "behind" };
            let reason = format!("It is {place} transaction '{}', which is still open.", open.name);
            Some(Outcome::waiting("transaction", copy.stored_at, reason).until(open.deadline))
        })?;
        let quarantined = undecided.clone().or(quarantined);
        let is_aborted = matches!(copy.removal(), Some((.., Cause::Abort(_))));
        let for_all = (copy.is_set_aside || is_aborted)
            .then(|| quarantined.clone().unwrap_or_else(|| copy.gone(" from quarantine")));
        let groups =
            self.broker.groups().list(stream, None, if copy.is_test { 0 } else { usize::MAX });
        let subscriptions = self.broker.subscriptions().list(stream, None, usize::MAX);
        let flows: Vec<_> = self.broker.with_catalog(|catalog| {
            let all = catalog.readers_of(&stream.name);
            all.filter(|it| !matches!(it.role, Role::Replay(_))).cloned().collect()
        });
        let is_unread = groups.is_empty() && subscriptions.is_empty() && flows.is_empty();
        let unread = || {
            Outcome::waiting(
                "no_consumer",
                copy.stored_at,
                "The stream has no group, subscription or flow.",
            )
        };
        let unread = (is_unread && !copy.is_test && copy.record.is_some()).then(unread);
        let marks =
            self.broker.core().store.shard(copy.place.0)?.applied().state.job_marks(copy.place.1);
        let cancelled = (subscriptions.is_empty() && marks.is_cancelled(location.offset))
            .then(|| Outcome::cancelled(None, None));
        if let Some(outcome) = cancelled.or(quarantined.clone()).or(unread) {
            add(format!("stream:{}", stream.name), outcome);
        }
        for group in groups {
            let outcome = match &for_all {
                Some(outcome) => outcome.clone(),
                None => self.fate_in_group(copy, &group, quarantined.as_ref()).await?,
            };
            add(format!("group:{}/{}", stream.name, group.name), outcome);
        }
        for it in subscriptions.iter().filter(|it| !copy.is_test || it.def.config.include_test) {
            let outcome = match for_all.as_ref().or(undecided.as_ref()) {
                Some(outcome) => Some(outcome.clone()),
                None => self.fate_in_queue(copy, it, quarantined.as_ref()).await,
            };
            outcome.into_iter().for_each(|outcome| {
                add(format!("subscription:{}/{}", stream.name, it.def.name), outcome)
            });
        }
        for def in flows.iter().filter(|_| quarantined.is_none()) {
            let outcome = match &copy.record {
                Some(stored) => self.fate_in_flow(copy, &stored.content(), def).await?,
                // A later removal passes over the gap, and a flow that is newer never had it.
                None => copy
                    .first_removal(Scope::Flow(def.id))
                    .filter(|it| copy.removal().is_some_and(|own| it.0 < own.0))
                    .map(|_| copy.gone(" before the flow had finished with it")),
            };
            outcome.into_iter().for_each(|outcome| add(def.target(), outcome));
        }
        Ok(fates)
    }

    async fn fate_in_group(
        self,
        copy: &Copy,
        group: &GroupDef,
        quarantined: Option<&Outcome>,
    ) -> Result<Outcome, BrokerError> {
        const UNREAD: &str = " before the group had committed it";
        let offset = copy.location.offset;
        let (start, is_owed, is_replicated) =
            self.broker.core().with_partition(copy.place, |it| {
                let (start, is_skipped) = it
                    .cursor(group.id)
                    .map(|it| (it.start(), it.skipped.contains(offset)))
                    .unwrap_or_default();
                (
                    start,
                    is_skipped || it.resume_offset(group.id) <= offset,
                    offset < it.replicated_end(),
                )
            })?;
        let removal = copy.removal();
        let is_in_time = |index: usize| removal.is_none_or(|(removed, ..)| index < removed);
        let changes = Vec::from_iter(copy.changes(Scope::Group(group.id)));
        let in_time = || changes.iter().rev().filter(|(index, ..)| is_in_time(*index));
        let last = in_time().find(|it| it.2 == Change::Committed).or(in_time().next());
        // A commit that was made in time counts, even if a later seek has gone back over it.
        let is_late = last.is_none() && !changes.is_empty() || is_owed;
        Ok(match last {
            _ if is_owed && copy.record.is_some() => match quarantined {
                Some(outcome) => outcome.clone(),
                None => {
                    let members = self.broker.groups().all_members(&copy.stream, group).await;
                    let has_members = members.is_ok_and(|it| !it.is_empty());
                    Outcome::ready(
                        (group.control, group.pause.as_ref()),
                        has_members,
                        copy.stored_at,
                    )
                }
            },
            Some((_, at, Change::Committed)) => {
                Outcome::new("passed", *at, "The group has committed past it.")
            }
            Some((_, at, Change::Removed(cause))) => Outcome::removed(*cause, *at, "it", UNREAD),
            // The group went past it while it was held.
            Some(_) if removal.is_some() => copy.gone(UNREAD),
            _ if offset < start => Outcome::new(
                "before_start",
                removal.map(|it| it.1),
                "It was gone before the group was created.",
            ),
            _ if is_late => copy.gone(UNREAD),
            _ if is_replicated => copy.passed_at_source(),
            _ => Outcome::new(
                "passed",
                None,
                "The group is past it. The history no longer says since when.",
            ),
        })
    }

    /// `None` if it has passed the record on, which the steps show.
    async fn fate_in_flow(
        self,
        copy: &Copy,
        record: &Record<'_>,
        def: &Arc<FlowDef>,
    ) -> Result<Option<Outcome>, BrokerError> {
        let (core, Location { stream, partition, offset }) = (self.broker.core(), &copy.location);
        let is_source = def.routes.source == *stream;
        let is_owed = core.with_partition(copy.place, |it| {
            it.flow(def.id)
                .is_some_and(|it| it.next_offset <= *offset || it.skipped.contains(*offset))
        })?;
        // A version is no earlier than the time of its change.
        let is_older = |at: Timestamp| at.0 <= def.version.cast_signed();
        if def.role == Role::Router
            && !is_owed
            && def.revision > 0
            && copy.stored_at.is_some_and(is_older)
        {
            let reason =
                "It is past it, perhaps by earlier rules. The steps show any copy that it made.";
            return Ok(Some(Outcome::new("passed", None, reason)));
        }
        if is_source && def.routes.matches(record).is_none() && def.routes.unmatched.is_none() {
            return Ok((def.role == Role::Router).then(|| Outcome::filtered_out(copy.stored_at)));
        }
        if is_owed {
            return Ok(Some(match self.broker.flows().condition(def).await.obstacle {
                Some(obstacle) => {
                    Outcome::waiting("held", copy.stored_at, format!("It can't go on: {obstacle}"))
                }
                None => Outcome::ready((def.control, def.pause.as_ref()), true, copy.stored_at),
            }));
        }
        let Role::Proxy(proxy) = &def.role else { return Ok(None) };
        let replies =
            self.broker.stream(&def.stream(&proxy.reply_stream)).and_then(|it| it.locate(0));
        let Some(place) = replies.ok().filter(|_| is_source) else { return Ok(None) };
        let asked_at = core.ask(place, AskedAt((def.id, *partition, *offset))).await.ok().flatten();
        Ok(asked_at.map(|at| {
            Outcome::waiting("awaiting_reply", at, "The service has not replied.")
                .until(at.plus_ms(proxy.timeout_ms))
        }))
    }
}
