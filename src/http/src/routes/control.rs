//! Commands to the control bus.

use axum::Json;
use mq_actors::Restartable;
use mq_api::{ControlCommand, ControlOutcome};
use mq_gateway::Caller;

use super::{Answer, components};
use crate::extract::{JsonBody, NoQuery};

/// Pause, resume, throttle, restart, enable, disable or purge something.
///
/// It answers once the command is in force. A purge needs `purge` on the stream, and the others `manage`.
///
/// A throttle's period is at least 100 ms, and a burst is at most one second's share, or one record. `restart` also
/// starts an actor that is parked. In a cluster, restarting one of the broker's own actors concerns the node that
/// is asked.
#[utoipa::path(post, path = "/v1/control/commands", tag = "control", request_body = ControlCommand,
    responses((status = 200, description = "It is in force", body = ControlOutcome)))]
pub async fn send_command(
    caller: Caller,
    _: NoQuery,
    JsonBody(command): JsonBody<ControlCommand>,
) -> Answer<Json<ControlOutcome>> {
    let (mut outcome, target) = caller.control(&command).await?;
    let broker = &caller.gateway.broker;
    outcome.state = match target {
        Restartable::System(name) => components::describe_system(broker, name).state,
        Restartable::Defined(subject) => {
            components::describe(broker, &subject).await.map(|it| it.state).unwrap_or_default()
        }
    };
    Ok(Json(outcome))
}
