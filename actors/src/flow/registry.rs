//! Finds or starts the actor of a flow, according to its kind.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use mq_model::{FlowDef, FlowId, FlowKind};

use super::{
    FlowMessage, Report, binding::BindingActor, bridge::BridgeActor, copy::CopyActor,
    detour::DetourActor, probe::ProbeActor, proxy::ProxyActor, schedule::ScheduleActor,
};
use crate::{
    Broker, BrokerError, Component,
    core::Core,
    supervision::{Behavior, Mailbox, Registry, Supervisor},
};

/// The [`Mailbox`] of a flow of any kind.
pub(crate) trait FlowMailbox: Send + Sync {
    fn wake(&self, broker: Broker, id: FlowId);
    fn report(&self) -> BoxFuture<'static, Result<Report, BrokerError>>;
    fn reset(self: Arc<Self>) -> BoxFuture<'static, ()>;
    fn is_empty(&self) -> bool;
    fn is_resting(&self) -> bool;
}

impl<B: Behavior<Message: From<FlowMessage>>> FlowMailbox for Mailbox<B> {
    fn wake(&self, broker: Broker, id: FlowId) {
        self.tell(FlowMessage::Wake(broker, id).into());
    }

    fn report(&self) -> BoxFuture<'static, Result<Report, BrokerError>> {
        self.ask(0, |answer| FlowMessage::Report(answer).into()).boxed()
    }

    fn reset(self: Arc<Self>) -> BoxFuture<'static, ()> {
        async move { Mailbox::reset(&self).await }.boxed()
    }

    fn is_empty(&self) -> bool {
        Mailbox::is_empty(self)
    }

    fn is_resting(&self) -> bool {
        Mailbox::is_resting(self)
    }
}

pub(crate) struct FlowActors {
    copiers: Registry<FlowId, CopyActor>,
    proxies: Registry<FlowId, ProxyActor>,
    detours: Registry<FlowId, DetourActor>,
    probes: Registry<FlowId, ProbeActor>,
    schedules: Registry<FlowId, ScheduleActor>,
    bridges: Registry<FlowId, BridgeActor>,
    bindings: Registry<FlowId, BindingActor>,
}

impl FlowActors {
    pub fn new(core: &Arc<Core>, supervisor: Supervisor) -> Self {
        Self {
            copiers: Registry::new(core, supervisor.clone()),
            proxies: Registry::new(core, supervisor.clone()),
            detours: Registry::new(core, supervisor.clone()),
            probes: Registry::new(core, supervisor.clone()),
            schedules: Registry::new(core, supervisor.clone()),
            bridges: Registry::new(core, supervisor.clone()),
            bindings: Registry::new(core, supervisor),
        }
    }

    pub fn get(&self, def: &FlowDef) -> Arc<dyn FlowMailbox> {
        let target = || def.target();
        match def.kind() {
            FlowKind::Router | FlowKind::Tap | FlowKind::Replay => self.copiers.get(def.id, target),
            FlowKind::Proxy => self.proxies.get(def.id, target),
            FlowKind::Probe => self.probes.get(def.id, target),
            FlowKind::Schedule => self.schedules.get(def.id, target),
            FlowKind::Bridge => self.bridges.get(def.id, target),
            FlowKind::Detour => self.detour(def),
            FlowKind::Replication => self.binding(def),
        }
    }

    pub fn detour(&self, def: &FlowDef) -> Arc<Mailbox<DetourActor>> {
        debug_assert_eq!(def.kind(), FlowKind::Detour);
        self.detours.get(def.id, || def.target())
    }

    pub fn binding(&self, def: &FlowDef) -> Arc<Mailbox<BindingActor>> {
        debug_assert_eq!(def.kind(), FlowKind::Replication);
        self.bindings.get(def.id, || def.target())
    }

    pub fn describe_one(&self, id: &FlowId) -> Option<Component> {
        self.copiers
            .describe_one(id)
            .or_else(|| self.proxies.describe_one(id))
            .or_else(|| self.detours.describe_one(id))
            .or_else(|| self.probes.describe_one(id))
            .or_else(|| self.schedules.describe_one(id))
            .or_else(|| self.bridges.describe_one(id))
            .or_else(|| self.bindings.describe_one(id))
    }

    pub fn describe(&self) -> Vec<Component> {
        [
            self.copiers.describe(),
            self.proxies.describe(),
            self.detours.describe(),
            self.probes.describe(),
            self.schedules.describe(),
            self.bridges.describe(),
            self.bindings.describe(),
        ]
        .concat()
    }

    /// Stops the actors that are idle, and those whose flow `is_gone`.
    pub fn sweep(&self, is_gone: impl Fn(&FlowId) -> bool) {
        self.copiers.sweep(&is_gone);
        self.proxies.sweep(&is_gone);
        self.detours.sweep(&is_gone);
        self.probes.sweep(&is_gone);
        self.schedules.sweep(&is_gone);
        self.bridges.sweep(&is_gone);
        self.bindings.sweep(&is_gone);
    }
}
