//! Operators' commands: which fields go with which, what grant each needs, and its audit event.

use mq_actors::{Broker, Purge, Restartable, clock};
use mq_api::{ControlCommand, ControlOutcome, ControlVerb, ErrorCode, SitePurge, build};
use mq_model::{
    Action, Author, FlowKind, Name, Pause, Rate, Refusal, Steering, StreamName, Subject, limits,
};
use serde_json::{Value, json};

use crate::{Caller, Error, PurgeRequest};

const TARGETS: &str = "a target is stream:NAME, group:STREAM/NAME, subscription:STREAM/NAME, dead-letters:STREAM/NAME, or router:, tap:, detour:, proxy:, probe:, schedule:, bridge:, replay: or replication: and a name";

/// Gives the subject, and whether its dead letters are meant.
fn parse_target(tenant: &Name, target: &str) -> Result<(Subject, bool), Error> {
    let (kind, rest) = target.split_once(':').ok_or_else(|| Error::invalid(TARGETS))?;
    let kind = kind.to_ascii_lowercase().replace('_', "-");
    let stream =
        |name| Name::new("stream", name).map(|name| StreamName { tenant: tenant.clone(), name });
    let subject = match (
        &*kind,
        rest.split_once('/'),
        FlowKind::ALL.into_iter().find(|it| it.as_str() == kind),
    ) {
        ("stream", None, _) => Subject::Stream(stream(rest)?),
        ("group", Some((of, name)), _) => Subject::Group(stream(of)?, Name::of_group(name)?),
        ("subscription" | "dead-letters", Some((of, name)), _) => {
            Subject::Subscription(stream(of)?, Name::new("subscription", name)?)
        }
        (_, None, Some(flow)) => Subject::Flow(tenant.clone(), flow, Name::new(&kind, rest)?),
        _ => return Err(Error::invalid(TARGETS)),
    };
    Ok((subject, kind == "dead-letters"))
}

/// A field that the command would ignore is a mistake.
fn check_fields(it: &ControlCommand) -> Result<(), Error> {
    let is_for_purge = it.confirm.is_some()
        || it.dry_run == Some(true)
        || it.before_offset.is_some()
        || it.before_time.is_some()
        || it.partition.is_some()
        || it.end_offsets.is_some()
        || it.max_records.is_some();
    let flaw = match it.command {
        ControlVerb::Purge if it.before_offset.is_some() && it.before_time.is_some() => {
            "give before_offset or before_time, not both"
        }
        verb if verb != ControlVerb::Purge && is_for_purge => {
            "confirm, dry_run, before_offset, before_time, partition, end_offsets and max_records are only for purge"
        }
        verb if verb != ControlVerb::Throttle
            && (it.records_per_second.is_some() || it.rate.is_some()) =>
        {
            "records_per_second and rate are only for throttle"
        }
        _ if it.records_per_second.is_some() && it.rate.is_some() => {
            "give records_per_second or rate, not both"
        }
        _ => {
            return Ok(Refusal::check_size(
                "reason",
                it.reason.as_ref().map_or(0, String::len),
                limits::LABEL_BYTES,
            )?);
        }
    };
    Err(Error::invalid(flaw))
}

/// `None` lifts a throttle.
fn rate_of(command: &ControlCommand) -> Result<Option<Rate>, Refusal> {
    let rate = match &command.rate {
        Some(it) => Rate { records: it.records, period_ms: it.period_ms },
        None => {
            Rate { records: command.records_per_second.unwrap_or(0), period_ms: Rate::SECOND_MS }
        }
    };
    Refusal::check_range("rate.period_ms", rate.period_ms, 100..=limits::CENTURY_MS)?;
    Ok(Some(rate).filter(|it| it.records > 0))
}

fn author(caller: &Caller, command: &ControlCommand, detail: &Value) -> Author {
    let action = match command.command {
        ControlVerb::Pause => "control.pause",
        ControlVerb::Resume => "control.resume",
        ControlVerb::Throttle => "control.throttle",
        ControlVerb::Restart => "control.restart",
        ControlVerb::Enable => "control.enable",
        ControlVerb::Disable => "control.disable",
        _ => "control.purge",
    };
    caller.author_as((action, &command.target), command.reason.as_deref(), detail)
}

impl Caller {
    /// Returns once the command is in force, with its outcome and its target. The outcome's `state` is not set.
    pub async fn control(
        &self,
        command: &ControlCommand,
    ) -> Result<(ControlOutcome, Restartable), Error> {
        check_fields(command)?;
        let (broker, verb) = (self.broker(), command.command);
        let mut outcome =
            build!(ControlOutcome { command: verb.to_string(), target: command.target.clone() });
        if let Some(name) = Broker::SYSTEM_ACTORS
            .into_iter()
            .find(|it| *it == command.target && verb == ControlVerb::Restart)
        {
            if !self.principal().is_broker_admin() {
                return Err(Error::new(
                    ErrorCode::Forbidden,
                    "only an administrator of the broker may restart its own actors",
                ));
            }
            broker.control().restart(Restartable::System(name)).await?;
            self.record_as(author(self, command, &Value::Null)).await?;
            return Ok((outcome, Restartable::System(name)));
        }
        let (subject, is_dead_letters) = parse_target(self.tenant(), &command.target)?;
        let stream = match &subject {
            Subject::Flow(_, kind, name) => self.flow(*kind, name)?.routes.source.clone(),
            Subject::Stream(stream)
            | Subject::Group(stream, _)
            | Subject::Subscription(stream, _) => stream.name.clone(),
        };
        self.require(
            if verb == ControlVerb::Purge { Action::Purge } else { Action::Manage },
            &stream,
        )?;
        let kind = if let Subject::Flow(_, kind, _) = subject { Some(kind) } else { None };
        let rate = rate_of(command)?;
        let detail = rate.map(|it| {
            it.per_second().map_or(json!({"rate": it}), |rate| json!({"records_per_second": rate}))
        });
        let by = author(self, command, &detail.unwrap_or_default());
        let steer = |steering| broker.control().steer(subject.clone(), steering, by.clone());
        match (verb, kind) {
            (ControlVerb::Purge, _) => {
                purge(self, command, (&subject, is_dead_letters), &mut outcome).await?
            }
            _ if is_dead_letters => {
                return Err(Error::invalid(
                    "dead letters can only be purged; steer their subscription",
                ));
            }
            (ControlVerb::Restart, _) => {
                broker.control().restart(Restartable::Defined(subject.clone())).await?;
                self.record_as(by.clone()).await?;
            }
            (ControlVerb::Enable | ControlVerb::Disable, Some(_)) => {
                steer(Steering::Pause(verb == ControlVerb::Disable)).await?
            }
            (ControlVerb::Enable | ControlVerb::Disable, None) => {
                return Err(Error::invalid(
                    "enable and disable are for detours and other flows; use pause or resume",
                ));
            }
            (
                ControlVerb::Throttle,
                Some(FlowKind::Detour | FlowKind::Probe | FlowKind::Schedule | FlowKind::Bridge),
            ) => {
                return Err(Error::invalid(
                    "a detour, a probe, a schedule or a bridge has no rate of its own; throttle its stream, or its subscription",
                ));
            }
            (ControlVerb::Throttle, _) => {
                steer(rate.map_or(Steering::Throttle(None), Steering::ThrottleTo)).await?
            }
            (ControlVerb::Pause, _) => {
                let reason = command.reason.clone().or(self.reason.clone());
                let (by, reason) =
                    (self.principal().name.clone(), reason.filter(|it| !it.trim().is_empty()));
                steer(Steering::PauseFor(Pause { at: clock::now(), by, reason })).await?
            }
            _ => steer(Steering::Pause(false)).await?,
        }
        Ok((outcome, Restartable::Defined(subject)))
    }
}

async fn purge(
    caller: &Caller,
    command: &ControlCommand,
    (subject, is_dead_letters): (&Subject, bool),
    outcome: &mut ControlOutcome,
) -> Result<(), Error> {
    let (broker, dry_run) = (caller.broker(), command.dry_run == Some(true));
    if command.confirm.as_ref().map_or(!dry_run, |confirm| *confirm != command.target) {
        return Err(Error::invalid(format!(
            "a purge can't be undone; set confirm to {:?}, or try it with dry_run",
            command.target
        )));
    }
    if !dry_run
        && !caller.has_reason()
        && command.reason.as_ref().is_none_or(|reason| reason.trim().is_empty())
    {
        return Err(Error::invalid("a purge needs a reason, for the audit log"));
    }
    let purge = match subject {
        Subject::Stream(name) => Purge::Stream(broker.stream(name)?),
        Subject::Subscription(stream, name) => {
            let subscription = broker.subscription(broker.stream(stream)?, name)?;
            if is_dead_letters {
                Purge::DeadLetters(subscription)
            } else {
                Purge::Backlog(subscription)
            }
        }
        _ => {
            return Err(Error::invalid(
                "only a stream, a subscription or dead-letters can be purged; to skip a group ahead, seek it",
            ));
        }
    };
    let ControlCommand { before_offset, before_time, partition, max_records, .. } = *command;
    let (target, reason) = (Some(command.target.as_str()), command.reason.as_deref());
    let end_offsets = command.end_offsets.as_deref();
    let request = PurgeRequest {
        before_offset,
        before_time,
        partition,
        end_offsets,
        max_records,
        dry_run,
        target,
        reason,
    };
    let (records, bytes, ends) = caller.purge(purge, request).await?;
    (outcome.dry_run, outcome.records, outcome.bytes) = (Some(dry_run), Some(records), Some(bytes));
    outcome.end_offsets = Some(ends.into_iter().map(|it| it.0).collect());
    if let Subject::Stream(name) = subject {
        let stream = broker.stream(name)?;
        let sites = match dry_run {
            true => broker
                .flows()
                .bindings_of(&stream)
                .into_iter()
                .map(|def| (def, Some("this is a dry run".into())))
                .collect(),
            false => broker.flows().purge_sites(&stream).await,
        };
        outcome.sites.extend(sites.into_iter().filter_map(|(def, reason)| {
            let site = def.binding()?.target_site.to_string();
            Some(build!(SitePurge {
                binding: def.name.to_string(),
                site,
                purged: reason.is_none(),
                reason
            }))
        }));
    }
    Ok(())
}
