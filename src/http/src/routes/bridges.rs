//! Bridges between streams and an MQTT broker.

use mq_actors::check_bridge;
use mq_api::{BridgeInfo, BridgeList, BridgeSettings, MqttVersion, StartAt};
use mq_gateway::Caller;
use mq_model::{Bridge, Direction, MqttServer, Secret, limits};
use serde_json::json;

use super::flows::prelude::*;

const FILTERS: u64 = 100;

fn to_server(settings: &BridgeSettings) -> Result<MqttServer, Refusal> {
    let labels = [("client_id", &settings.client_id), ("username", &settings.username)];
    for (field, text) in labels.into_iter().filter_map(|(field, it)| Some((field, it.as_ref()?))) {
        Refusal::check_label(field, text.as_bytes())?;
    }
    if settings.password.is_some() && settings.username.is_none() {
        return Err(Refusal::Invalid("a password needs a username; give that too".into()));
    }
    // Every broker takes 23 letters and digits.
    let own_id = || format!("mq{}", &uuid::Uuid::new_v4().simple().to_string()[..21]);
    Ok(MqttServer {
        url: settings.url.clone(),
        is_v5: settings.version != Some(MqttVersion::V3),
        client_id: settings.client_id.clone().unwrap_or_else(own_id),
        has_own_id: settings.client_id.is_none(),
        username: settings.username.clone(),
        password: settings.password.clone().map(Secret),
        ca_cert: settings.ca_cert.clone(),
        client_cert: settings.client_cert.clone(),
        client_key: settings.client_key.clone().map(Secret),
    })
}

pub fn to_draft(settings: &BridgeSettings) -> Result<Draft, Refusal> {
    Refusal::check_size(
        "a bridge's definition",
        json!(settings).to_string().len(),
        60 * limits::KIB,
    )?;
    let (topics, invalid) =
        (settings.topics.clone().unwrap_or_default(), |it: &str| Err(Refusal::Invalid(it.into())));
    let (stream, direction) = match (&settings.to_stream, &settings.from_stream) {
        (Some(_), None) if settings.start.is_some() => {
            return invalid("start is only for from_stream; leave it out");
        }
        (Some(stream), None) => {
            Refusal::check_range("the number of topics", topics.len() as u64, 1..=FILTERS)?;
            (("to_stream", stream.as_str()), Direction::In { filters: topics, former: Vec::new() })
        }
        (None, Some(_)) if topics.len() > 1 => {
            return invalid("a bridge publishes to one topic; use {key} in it to reach several");
        }
        (None, Some(stream)) => {
            let topic = topics.into_iter().next().unwrap_or_else(|| "{key}".into());
            if topic.replace("{key}", "").contains('{') {
                return invalid("the only placeholder in a topic is {key}, for the record's key");
            }
            (("from_stream", stream.as_str()), Direction::Out { topic })
        }
        _ => {
            return invalid(
                "give exactly one of to_stream and from_stream; the other direction is another bridge",
            );
        }
    };
    let bridge = Bridge { server: to_server(settings)?, direction };
    check_bridge(&bridge)?;
    let draft = Draft::new(stream, None, None, Role::Bridge(bridge.into()))?;
    Ok(Draft { starts_at_latest: settings.start == Some(StartAt::Latest), ..draft })
}

fn describe(def: &FlowDef, status: &FlowStatus) -> BridgeInfo {
    let Some(bridge @ Bridge { server, direction }) = def.bridge() else {
        return BridgeInfo::default();
    };
    let stream = |is_its: bool| is_its.then(|| def.routes.source.to_string());
    build!(BridgeInfo {
        name: def.name.to_string(),
        etag: etag::of(def.version),
        url: server.url.clone(),
        topics: match direction.clone() {
            Direction::In { filters, .. } => filters,
            Direction::Out { topic } => vec![topic],
        },
        to_stream: stream(!bridge.sends()),
        from_stream: stream(bridge.sends()),
        subscription: Bridge::subscription(&def.name)
            .ok()
            .filter(|_| bridge.sends())
            .map(|it| it.to_string()),
        version: if server.is_v5 { MqttVersion::V5 } else { MqttVersion::V3 },
        client_id: (!server.has_own_id).then(|| server.client_id.clone()),
        session: server.client_id.clone(),
        username: server.username.clone(),
        ca_cert: server.ca_cert.clone(),
        client_cert: server.client_cert.clone(),
        state: flows::state_of(def, status),
        obstacle: status.report.obstacle.clone(),
        connected: status.report.bridge.is_connected,
        messages: status.report.bridge.messages,
        lag: status.lag,
    })
}

flow_routes!(
    Bridge,
    "bridges",
    "/v1/bridges",
    "/v1/bridges/{bridge}",
    BridgeInfo,
    BridgeList { bridges },
    describe,
    [list_bridges, get_bridge, delete_bridge]
);

/// Create a bridge from an MQTT broker to a stream or the other way, or replace its settings.
///
/// The caller needs `manage` on the stream, with `publish` on `to_stream` or `consume` on `from_stream`.
///
/// Correlation data or a response topic that does not fit a record's field goes into the header
/// `mqtt-correlation-data` or `mqtt-response-topic`. A header that MQTT can't carry is not sent.
#[utoipa::path(put, path = "/v1/bridges/{bridge}", tag = "bridges", request_body = BridgeSettings,
    responses((status = 201, description = "Created", body = BridgeInfo), (status = 200, description = "Updated", body = BridgeInfo)))]
pub async fn put_bridge(
    caller: Caller,
    FlowPath(name): FlowPath,
    _: NoQuery,
    JsonBody(settings): JsonBody<BridgeSettings>,
) -> Answer<(StatusCode, Tagged<BridgeInfo>)> {
    let (created, def, status) =
        to_draft(&settings)?.store(&caller, name, &settings.without_secrets()).await?;
    Ok((super::put_status(created), tagged(def.version, describe(&def, &status))))
}
