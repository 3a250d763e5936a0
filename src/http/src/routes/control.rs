//! Commands to the control bus.

use axum::Json;
use mq_actors::{Broker, Purge, PurgeLimit, Restartable};
use mq_api::{ControlCommand, ControlOutcome, ControlVerb, ErrorCode, SitePurge, build};
use mq_gateway::Caller;
use mq_model::{
    Action, Author, FlowKind, Name, Offset, Refusal, Steering, StreamName, Subject, Timestamp,
    limits,
};
use serde_json::{Value, json};

use super::{Answer, components, flows};
use crate::{
    error::ApiError,
    extract::{JsonBody, NoQuery},
};

const TARGETS: &str = "a target is stream:NAME, group:STREAM/NAME, subscription:STREAM/NAME, dead-letters:STREAM/NAME, or router:, tap:, detour:, proxy:, probe:, replay: or replication: and a name";

/// Gives the subject, and whether its dead letters are meant.
fn parse_target(tenant: &Name, target: &str) -> Answer<(Subject, bool)> {
    let (kind, rest) = target.split_once(':').ok_or_else(|| ApiError::invalid(TARGETS))?;
    let kind = kind.to_ascii_lowercase().replace('_', "-");
    let stream =
        |name| Name::new("stream", name).map(|name| StreamName { tenant: tenant.clone(), name });
    let subject = match (
        &*kind,
        rest.split_once('/'),
        FlowKind::ALL.into_iter().find(|it| it.as_str() == kind),
    ) {
        ("stream", None, _) => Subject::Stream(stream(rest)?),
        ("group", Some((of, name)), _) => Subject::Group(stream(of)?, Name::new("group", name)?),
        ("subscription" | "dead-letters", Some((of, name)), _) => {
            Subject::Subscription(stream(of)?, Name::new("subscription", name)?)
        }
        (_, None, Some(flow)) => Subject::Flow(tenant.clone(), flow, Name::new(&kind, rest)?),
        _ => return Err(ApiError::invalid(TARGETS)),
    };
    Ok((subject, kind == "dead-letters"))
}

/// A field that the command would ignore is a mistake.
fn check_fields(it: &ControlCommand) -> Answer<()> {
    let is_for_purge = it.confirm.is_some()
        || it.dry_run == Some(true)
        || it.before_offset.is_some()
        || it.before_time.is_some()
        || it.partition.is_some();
    let flaw = match it.command {
        ControlVerb::Purge if it.before_offset.is_some() && it.before_time.is_some() => {
            "give before_offset or before_time, not both"
        }
        verb if verb != ControlVerb::Purge && is_for_purge => {
            "confirm, dry_run, before_offset, before_time and partition are only for purge"
        }
        verb if verb != ControlVerb::Throttle && it.records_per_second.is_some() => {
            "records_per_second is only for throttle"
        }
        _ => {
            return Ok(Refusal::check_size(
                "reason",
                it.reason.as_ref().map_or(0, String::len),
                limits::LABEL_BYTES,
            )?);
        }
    };
    Err(ApiError::invalid(flaw))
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

/// Pause, resume, throttle, restart, enable, disable or purge something.
///
/// It answers once the command is in force. A purge needs `purge` on the stream, and the others `manage`.
#[utoipa::path(post, path = "/v1/control/commands", tag = "control", request_body = ControlCommand,
    responses((status = 200, description = "It is in force", body = ControlOutcome)))]
pub async fn send_command(
    caller: Caller,
    _: NoQuery,
    JsonBody(command): JsonBody<ControlCommand>,
) -> Answer<Json<ControlOutcome>> {
    check_fields(&command)?;
    let (broker, verb) = (&caller.gateway.broker, command.command);
    let mut outcome =
        build!(ControlOutcome { command: verb.to_string(), target: command.target.clone() });
    if let Some(name) = Broker::SYSTEM_ACTORS
        .into_iter()
        .find(|it| *it == command.target && verb == ControlVerb::Restart)
    {
        if !caller.principal().is_broker_admin() {
            return Err(ApiError::new(
                ErrorCode::Forbidden,
                "only an administrator of the broker may restart its own actors",
            ));
        }
        broker.restart(Restartable::System(name)).await?;
        outcome.state = components::describe_system(broker, name).state;
        caller.record_as(author(&caller, &command, &Value::Null)).await?;
        return Ok(Json(outcome));
    }
    let (subject, is_dead_letters) = parse_target(caller.tenant(), &command.target)?;
    let stream = match &subject {
        Subject::Flow(_, kind, name) => flows::find(&caller, *kind, name)?.routes.source.clone(),
        Subject::Stream(stream) | Subject::Group(stream, _) | Subject::Subscription(stream, _) => {
            stream.name.clone()
        }
    };
    caller.require(
        if verb == ControlVerb::Purge { Action::Purge } else { Action::Manage },
        &stream,
    )?;
    let kind = if let Subject::Flow(_, kind, _) = subject { Some(kind) } else { None };
    let per_second = command.records_per_second.filter(|rate| *rate > 0);
    let by = author(
        &caller,
        &command,
        &per_second.map_or(Value::Null, |rate| json!({"records_per_second": rate})),
    );
    let steer = |steering| broker.steer(subject.clone(), steering, by.clone());
    match (verb, kind) {
        (ControlVerb::Purge, _) => {
            purge(&caller, &command, (&subject, is_dead_letters), &mut outcome).await?
        }
        _ if is_dead_letters => {
            return Err(ApiError::invalid(
                "dead letters can only be purged; steer their subscription",
            ));
        }
        (ControlVerb::Restart, _) => {
            broker.restart(Restartable::Defined(subject.clone())).await?;
            caller.record_as(by.clone()).await?;
        }
        (ControlVerb::Enable | ControlVerb::Disable, Some(_)) => {
            steer(Steering::Pause(verb == ControlVerb::Disable)).await?
        }
        (ControlVerb::Enable | ControlVerb::Disable, None) => {
            return Err(ApiError::invalid(
                "enable and disable are for detours and other flows; use pause or resume",
            ));
        }
        (ControlVerb::Throttle, Some(FlowKind::Detour | FlowKind::Probe)) => {
            return Err(ApiError::invalid(
                "a detour or a probe has no rate of its own; throttle its stream",
            ));
        }
        (ControlVerb::Throttle, _) => steer(Steering::Throttle(per_second)).await?,
        _ => steer(Steering::Pause(verb == ControlVerb::Pause)).await?,
    }
    outcome.state =
        components::describe(broker, &subject).await.map(|it| it.state).unwrap_or_default();
    Ok(Json(outcome))
}

async fn purge(
    caller: &Caller,
    command: &ControlCommand,
    (subject, is_dead_letters): (&Subject, bool),
    outcome: &mut ControlOutcome,
) -> Answer<()> {
    let (broker, dry_run) = (&caller.gateway.broker, command.dry_run == Some(true));
    if command.confirm.as_ref().map_or(!dry_run, |confirm| *confirm != command.target) {
        return Err(ApiError::invalid(format!(
            "a purge can't be undone; set confirm to {:?}, or try it with dry_run",
            command.target
        )));
    }
    if !dry_run
        && !caller.has_reason()
        && command.reason.as_ref().is_none_or(|reason| reason.trim().is_empty())
    {
        return Err(ApiError::invalid("a purge needs a reason, for the audit log"));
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
            return Err(ApiError::invalid(
                "only a stream, a subscription or dead-letters can be purged; to skip a group ahead, seek it",
            ));
        }
    };
    let ControlCommand { before_offset, before_time, partition, .. } = *command;
    let limit = PurgeLimit {
        before_offset: before_offset.map(Offset),
        before_time: before_time.map(|it| Timestamp(it.timestamp_millis())),
        partition,
    };
    let plan = broker.plan_purge(purge, limit).await?;
    (outcome.dry_run, outcome.records, outcome.bytes) =
        (Some(dry_run), Some(plan.records), Some(plan.bytes));
    if !dry_run {
        let detail = json!({"records": plan.records, "bytes": plan.bytes, "before_offset": before_offset, "before_time": before_time, "partition": partition});
        broker.steer(plan.subject, plan.steering, author(caller, command, &detail)).await?;
    }
    if let Subject::Stream(name) = subject {
        let stream = broker.stream(name)?;
        let sites = match dry_run {
            true => broker
                .bindings_of(&stream)
                .into_iter()
                .map(|def| (def, Some("this is a dry run".into())))
                .collect(),
            false => broker.purge_sites(&stream).await,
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
