//! Bridges to MQTT brokers. One that sends has a subscription of its own, which comes and goes with it.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Catalog, FlowDef, FlowKind, NewFlow, Role, Secret};
use crate::{Name, Refusal, RowKey, StreamDef, StreamName, queue::QueuePatch};

/// A bridge's subscription has its name after this.
const SUBSCRIPTION_PREFIX: &str = "bridge.";
/// The filters that are remembered for unsubscribing.
const FORMER_FILTERS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bridge {
    pub server: MqttServer,
    pub direction: Direction,
}

/// How to connect to an MQTT broker. Certificates and the key are PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MqttServer {
    pub url: String,
    /// Otherwise it speaks 3.1.1.
    pub is_v5: bool,
    pub client_id: String,
    /// The broker chose `client_id`, and keeps it when the bridge is defined anew.
    pub has_own_id: bool,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ca_cert: Option<String>,
    pub client_cert: Option<String>,
    pub client_key: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    /// To the flow's source. The session may still have the `former` filters.
    In { filters: Vec<String>, former: Vec<String> },
    /// From the flow's source. `{key}` in the topic stands for a record's key.
    Out { topic: String },
}

impl Bridge {
    pub fn sends(&self) -> bool {
        matches!(self.direction, Direction::Out { .. })
    }

    /// The subscription through which the bridge of that name sends.
    pub fn subscription(name: &Name) -> Result<Name, Refusal> {
        Name::new("bridge's subscription", &format!("{SUBSCRIPTION_PREFIX}{name}"))
    }

    /// The order of a device's commands has to hold through retries.
    pub fn queue_settings(starts_at_latest: bool) -> QueuePatch {
        QueuePatch {
            starts_at_latest: Some(starts_at_latest),
            ordered_by_key: Some(true),
            skips_bridged: Some(true),
            ..QueuePatch::default()
        }
    }

    /// Secrets are never shown, so they can't be sent again. They stay, unless they would go to another place.
    fn inherit(&mut self, old: &Self) {
        let (new, was) = (&mut self.server, &old.server);
        if new.has_own_id && was.has_own_id {
            new.client_id.clone_from(&was.client_id);
        }
        if (&new.url, &new.ca_cert) == (&was.url, &was.ca_cert) {
            if new.password.is_none() && new.username == was.username {
                new.password.clone_from(&was.password);
            }
            if new.client_key.is_none() && new.client_cert == was.client_cert {
                new.client_key.clone_from(&was.client_key);
            }
        }
        if let (Direction::In { filters, former }, Direction::In { filters: last, former: older }) =
            (&mut self.direction, &old.direction)
        {
            let dropped = last.iter().chain(older).filter(|it| !filters.contains(it));
            *former = dropped.take(FORMER_FILTERS).cloned().collect();
        }
    }
}

impl FlowDef {
    pub fn bridge(&self) -> Option<&Bridge> {
        if let Role::Bridge(bridge) = &self.role { Some(bridge) } else { None }
    }
}

impl Catalog {
    /// The bridge that sends through that subscription.
    pub fn bridge_of(&self, stream: &StreamDef, subscription: &Name) -> Option<&Arc<FlowDef>> {
        let name = Name::trusted(subscription.as_str().strip_prefix(SUBSCRIPTION_PREFIX)?);
        let def = self.flow(&stream.name.tenant, FlowKind::Bridge, &name).ok()?;
        (def.bridge()?.sends() && def.routes.source == stream.name.name).then_some(def)
    }

    pub(super) fn check_not_of_bridge(
        &self,
        stream: &StreamDef,
        subscription: &Name,
    ) -> Result<(), Refusal> {
        self.bridge_of(stream, subscription).map_or(Ok(()), |def| {
            Err(Refusal::Invalid(format!(
                "bridge '{0}' sends through this subscription; remove both with `mq cli bridge delete {0}`",
                def.name
            )))
        })
    }

    /// Completes a new definition from the old one, and makes its subscription. Nothing after it may fail.
    pub(super) fn prepare_bridge(
        &mut self,
        new: &mut NewFlow,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<(), Refusal> {
        let Role::Bridge(bridge) = &mut new.role else { return Ok(()) };
        let old = self.flow(&new.tenant, FlowKind::Bridge, &new.name).ok();
        if let Some((def, old)) = old.and_then(|it| Some((it, it.bridge()?))) {
            if old.sends() != bridge.sends()
                || old.sends() && def.routes.source != new.routes.source
            {
                let cause = "a bridge keeps its direction, and the stream that it sends from; delete it first";
                return Err(Refusal::Invalid(cause.into()));
            }
            bridge.inherit(old);
        }
        // A file of definitions has only the certificate, and the bridge then waits for its key.
        if bridge.server.client_key.is_some() && bridge.server.client_cert.is_none() {
            return Err(Refusal::Invalid("client_key needs client_cert".into()));
        }
        let is_namesake = |it: &&Arc<FlowDef>| {
            let other = it.bridge().filter(|_| it.name != new.name).map(|it| &it.server);
            other.is_some_and(|it| {
                (&it.url, &it.client_id) == (&bridge.server.url, &bridge.server.client_id)
            })
        };
        if self.flows_of(&new.tenant, FlowKind::Bridge).any(|it| is_namesake(&it)) {
            let cause = "another bridge has that client_id there, and each would throw the other out; choose another";
            return Err(Refusal::Invalid(cause.into()));
        }
        if bridge.sends() {
            let source = StreamName { tenant: new.tenant.clone(), name: new.routes.source.clone() };
            let (stream, settings) =
                (Arc::clone(self.stream(&source)?), Bridge::queue_settings(new.starts_at_latest));
            self.put_subscription(
                &stream,
                Bridge::subscription(&new.name)?,
                settings,
                new.maker,
                dirty,
            )?;
        }
        Ok(())
    }

    pub(super) fn remove_bridge(&mut self, def: &FlowDef, dirty: &mut BTreeSet<RowKey>) {
        let stream = self.stream(&def.stream(&def.routes.source)).map(|it| it.id);
        if let (true, Ok(stream), Ok(name)) =
            (def.bridge().is_some_and(Bridge::sends), stream, Bridge::subscription(&def.name))
        {
            // It has none if its stream has just been made again.
            let _ = self.delete_subscription(stream, &name, dirty);
        }
    }
}
