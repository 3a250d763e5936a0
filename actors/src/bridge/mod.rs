//! A bridge's worker: one connection to an MQTT broker at a time, made again whenever it ends.

mod inbound;
mod outbound;
mod translate;

use std::{convert::Infallible, sync::Arc, time::Duration};

use mq_model::{Bridge, Direction, FlowDef, MqttServer, Refusal};
use mq_mqtt::{Address, Client, Event};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Broker,
    core::Core,
    memory::{self, Reservation},
};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// About what a message takes in memory beyond its own bytes.
const MESSAGE_BYTES: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BridgeStatus {
    pub is_connected: bool,
    /// Since this node began to run it.
    pub messages: u64,
    pub obstacle: Option<String>,
}

type Status = Mutex<BridgeStatus>;

#[derive(Default)]
pub(crate) struct Worker {
    /// With the revision of the definition that it runs.
    task: Option<(u64, AbortOnDropHandle<()>)>,
    status: Arc<Status>,
}

impl Worker {
    pub fn keep_running(&mut self, broker: Broker, def: &Arc<FlowDef>) {
        if self
            .task
            .as_ref()
            .is_none_or(|(revision, task)| *revision != def.revision || task.is_finished())
        {
            self.stop();
            let task = tokio::spawn(run(broker, Arc::clone(def), Arc::clone(&self.status)));
            self.task = Some((def.revision, AbortOnDropHandle::new(task)));
        }
    }

    pub fn stop(&mut self) {
        let messages = self.status.lock().messages;
        (self.task, self.status) =
            (None, Mutex::new(BridgeStatus { messages, ..BridgeStatus::default() }).into());
    }

    pub fn status(&self) -> BridgeStatus {
        self.status.lock().clone()
    }
}

/// What can be checked of a bridge without a broker.
pub fn check_bridge(Bridge { server, direction }: &Bridge) -> Result<(), Refusal> {
    mq_mqtt::check_tls(server)?;
    match direction {
        Direction::In { filters, .. } => {
            filters.iter().try_for_each(|it| mq_mqtt::check_filter(it))
        }
        Direction::Out { topic } => mq_mqtt::check_topic(topic),
    }
}

impl Core {
    pub(crate) fn check_mqtt_host(&self, server: &MqttServer) -> Result<(), Refusal> {
        let Address { host, port, .. } = Address::parse(&server.url)?;
        self.mqtt_hosts.check("mqtt", &host, port)
    }
}

/// What a connection has to know of those before it.
#[derive(Default)]
struct Past {
    has_subscribed: bool,
    failed: outbound::Failed,
}

async fn run(broker: Broker, def: Arc<FlowDef>, status: Arc<Status>) {
    let (Some(bridge), mut pause) = (def.bridge(), FIRST_PAUSE) else { return };
    let mut past = Past::default();
    while !broker.is_stopping() {
        let started = Instant::now();
        let Err(cause) = serve(&broker, (&def, bridge), &status, &mut past).await;
        if status.lock().obstacle.replace(cause.clone()).is_none() && !broker.is_stopping() {
            tracing::warn!(flow = def.target(), "a flow is held back: {cause}");
        }
        status.lock().is_connected = false;
        pause = if started.elapsed() > LONGEST_PAUSE {
            FIRST_PAUSE
        } else {
            LONGEST_PAUSE.min(2 * pause)
        };
        tokio::time::sleep(pause).await;
    }
}

async fn serve(
    broker: &Broker,
    (def, bridge): (&FlowDef, &Bridge),
    status: &Status,
    past: &mut Past,
) -> Result<Infallible, String> {
    let mut link = Link::open(broker.core(), def, bridge)?;
    let (Event::Connected { has_session }, _) = link.next().await? else {
        return Err("the MQTT broker did not answer as one".into());
    };
    match &bridge.direction {
        Direction::In { filters, former } => {
            former.iter().filter(|_| has_session).for_each(|it| link.client.unsubscribe(it));
            // In version 3.1.1, each subscribe brings all retained messages again.
            past.has_subscribed &= has_session;
            if past.has_subscribed {
                note_working(status);
            } else {
                link.client.subscribe(filters);
            }
            inbound::Inbound { broker, def, status, filters }
                .run(link, &mut past.has_subscribed)
                .await
        }
        Direction::Out { topic } => {
            if !past.failed.is_outage() {
                note_working(status);
            }
            outbound::Outbound { broker, def, status, topic, server: &bridge.server }
                .run(link, &mut past.failed)
                .await
        }
    }
}

fn note_working(status: &Status) {
    let mut status = status.lock();
    (status.is_connected, status.obstacle) = (true, None);
}

/// An event, with the memory that it holds.
type Arrived = (Event, Reservation);

/// A connection. A task of its own keeps it alive while the worker waits for the disk.
struct Link {
    client: Client,
    events: mpsc::Receiver<Result<Arrived, String>>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    fn open(core: &Core, def: &FlowDef, bridge: &Bridge) -> Result<Self, String> {
        let (server, keeps_session) = (&bridge.server, !bridge.sends());
        core.check_mqtt_host(server).map_err(|it| it.to_string())?;
        let ((client, mut events), share) =
            (mq_mqtt::connect(server, keeps_session)?, core.share_of(&def.tenant, def.maker));
        // There is room for all that may be unacknowledged, so only QoS 0 can fill it.
        let (sender, receiver) = mpsc::channel(2 * usize::from(mq_mqtt::IN_FLIGHT));
        let task = tokio::spawn(async move {
            let mut next = async || {
                let event = events
                    .next()
                    .await
                    .map_err(|it| format!("the connection to the MQTT broker failed: {it}"))?;
                let memory = share.reserve(memory::Direction::In);
                if let Event::Received(it) = &event {
                    let bytes = it.message.bytes() + MESSAGE_BYTES;
                    memory.grow(2 * bytes).await.map_err(|it| it.to_string())?;
                }
                Ok((event, memory))
            };
            loop {
                let arrived = next().await;
                let has_failed = arrived.is_err();
                if sender.send(arrived).await.is_err() || has_failed {
                    return;
                }
            }
        });
        Ok(Self { client, events: receiver, _task: AbortOnDropHandle::new(task) })
    }

    async fn next(&mut self) -> Result<Arrived, String> {
        self.events
            .recv()
            .await
            .unwrap_or_else(|| Err("the connection to the MQTT broker has ended".into()))
    }
}
