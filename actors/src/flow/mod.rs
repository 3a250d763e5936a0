//! The actors of the flows.
//!
//! | Kind | Actor | Its work |
//! |---|---|---|
//! | Router, tap, replay | [`copy`] | [`copier`] and [`delivery`] |
//! | Proxy | [`proxy`] | The same, and [`conversation`] |
//! | Detour | [`detour`] | [`screen`] |
//! | Probe | [`probe`] | [`test_message`] |
//! | Schedule | [`schedule`] | [`timetable`] |
//! | Bridge | [`bridge`] | [`crate::bridge`] |
//! | Binding | [`binding`] | [`crate::replication`] |

mod binding;
mod bridge;
pub(crate) mod conversation;
mod copier;
mod copy;
pub(crate) mod delivery;
mod detour;
mod leadership;
mod probe;
mod proxy;
mod registry;
pub(crate) mod schedule;
mod screen;
pub(crate) mod test_message;
mod timetable;

use std::{collections::VecDeque, sync::Arc};

use mq_model::{FlowId, TestResult};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    binding::BindingMessage,
    conversation::correlation_id,
    detour::DetourMessage,
    registry::{FlowActors, FlowMailbox},
};
pub use self::{
    schedule::job_at,
    screen::{Arrival, DetourCounts, compile_schema},
    timetable::Timetable,
};
use crate::{Broker, core::Answer, replication::WorkerStatus};

/// The messages that the actor of every kind of flow takes.
pub(crate) enum FlowMessage {
    /// Reads the flow's definition, and does the work that is due.
    Wake(Broker, FlowId),
    /// Is answered only after any copying that had begun, so it also serves as a barrier.
    Report(Answer<Report>),
}

/// The state that a flow's actor keeps in memory. Each kind fills in its own fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Why the flow can't make progress.
    pub obstacle: Option<String>,
    pub detoured: Arc<DetourCounts>,
    /// A probe's last runs, oldest first.
    pub results: VecDeque<TestResult>,
    pub worker: WorkerStatus,
    pub bridge: crate::BridgeStatus,
}
