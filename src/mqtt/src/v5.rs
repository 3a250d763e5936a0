//! MQTT 5.

use mq_model::MqttServer;
use rumqttc::{
    Transport,
    v5::{
        AsyncClient,
        Event::{Incoming, Outgoing},
        MqttOptions,
        mqttbytes::{
            QoS,
            v5::{
                Filter, Packet, PubAckReason, Publish, PublishProperties, RetainForwardRule,
                SubscribeReasonCode,
            },
        },
    },
};

use crate::{
    Address, CONNECT_SECONDS, Client, Event, Events, IN_FLIGHT, KEEP_ALIVE, Message, PACKET_BYTES,
    REQUESTS, Received,
};

const NEVER: u32 = u32::MAX;
const UTF_8: u8 = 1;

pub fn connect(
    server: &MqttServer,
    (address, transport): (Address, Transport),
    keeps_session: bool,
) -> (Client, Events) {
    let mut options = MqttOptions::new(&server.client_id, address.host, address.port);
    options.set_transport(transport).set_keep_alive(KEEP_ALIVE).set_clean_start(!keeps_session);
    options.set_session_expiry_interval(keeps_session.then_some(NEVER)).set_manual_acks(true);
    options.set_receive_maximum(Some(IN_FLIGHT)).set_outgoing_inflight_upper_limit(IN_FLIGHT);
    options.set_max_packet_size(Some(PACKET_BYTES as u32));
    options.set_network_options(crate::network()).set_connection_timeout(CONNECT_SECONDS);
    if let Some((username, password)) = crate::login(server) {
        options.set_credentials(username, password);
    }
    let (client, events) = AsyncClient::new(options, REQUESTS);
    (Client::V5(client), Events::V5(events.into()))
}

pub fn subscribe(client: &AsyncClient, filters: &[String]) {
    let filter = |it| Filter {
        retain_forward_rule: RetainForwardRule::OnNewSubscribe,
        ..Filter::new(it, QoS::AtLeastOnce)
    };
    let _ = client.try_subscribe_many(filters.iter().map(filter));
}

pub fn ack(client: &AsyncClient, pkid: u16) {
    let _ = client.try_ack(&Publish { pkid, qos: QoS::AtLeastOnce, ..Publish::default() });
}

pub fn publish(client: &AsyncClient, message: Message) {
    let properties = PublishProperties {
        payload_format_indicator: message.is_text.then_some(UTF_8),
        message_expiry_interval: message.expiry_seconds,
        response_topic: message.response_topic,
        correlation_data: message.correlation_data,
        user_properties: message.user_properties,
        content_type: message.content_type,
        ..PublishProperties::default()
    };
    let topic = String::from_utf8_lossy(&message.topic);
    let _ = client.try_publish_with_properties(
        topic,
        QoS::AtLeastOnce,
        false,
        message.payload,
        properties,
    );
}

fn to_received(Publish { qos, topic, pkid, payload, properties, .. }: Publish) -> Received {
    let properties = properties.unwrap_or_default();
    let message = Message {
        topic,
        payload,
        is_text: properties.payload_format_indicator == Some(UTF_8),
        content_type: properties.content_type,
        response_topic: properties.response_topic,
        correlation_data: properties.correlation_data,
        expiry_seconds: properties.message_expiry_interval,
        user_properties: properties.user_properties,
    };
    Received { message, packet_id: (qos != QoS::AtMostOnce).then_some(pkid) }
}

pub fn to_event(event: rumqttc::v5::Event) -> Option<Event> {
    Some(match event {
        Incoming(Packet::ConnAck(it)) => Event::Connected { has_session: it.session_present },
        Incoming(Packet::SubAck(it)) => {
            let is_granted = |code: &_| *code == SubscribeReasonCode::Success(QoS::AtLeastOnce);
            Event::Subscribed(it.return_codes.iter().map(is_granted).collect())
        }
        Incoming(Packet::Publish(it)) => Event::Received(to_received(it).into()),
        Incoming(Packet::PubAck(it)) => {
            let is_taken =
                matches!(it.reason, PubAckReason::Success | PubAckReason::NoMatchingSubscribers);
            Event::Acked(it.pkid, (!is_taken).then(|| format!("{:?}", it.reason)))
        }
        Outgoing(rumqttc::Outgoing::Publish(pkid)) => Event::Sent(pkid),
        _ => return None,
    })
}
