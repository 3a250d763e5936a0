//! MQTT 3.1.1.

use mq_model::MqttServer;
use rumqttc::{
    AsyncClient,
    Event::{Incoming, Outgoing},
    MqttOptions, Packet, Publish, QoS, SubscribeFilter, SubscribeReasonCode, Transport,
};

use crate::{
    Address, Client, Event, Events, IN_FLIGHT, KEEP_ALIVE, Message, PACKET_BYTES, REQUESTS,
    Received,
};

pub fn connect(
    server: &MqttServer,
    (address, transport): (Address, Transport),
    keeps_session: bool,
) -> (Client, Events) {
    let mut options = MqttOptions::new(&server.client_id, address.host, address.port);
    options.set_transport(transport).set_keep_alive(KEEP_ALIVE).set_clean_session(!keeps_session);
    options.set_manual_acks(true).set_inflight(IN_FLIGHT);
    options.set_max_packet_size(PACKET_BYTES as usize, PACKET_BYTES as usize);
    if let Some((username, password)) = crate::login(server) {
        options.set_credentials(username, password);
    }
    let (client, mut events) = AsyncClient::new(options, REQUESTS);
    events.set_network_options(crate::network());
    (Client::V3(client), Events::V3(events.into()))
}

pub fn subscribe(client: &AsyncClient, filters: &[String]) {
    let _ = client.try_subscribe_many(
        filters.iter().map(|it| SubscribeFilter::new(it.clone(), QoS::AtLeastOnce)),
    );
}

pub fn ack(client: &AsyncClient, pkid: u16) {
    let _ = client.try_ack(&Publish { pkid, ..Publish::new("", QoS::AtLeastOnce, []) });
}

pub fn publish(client: &AsyncClient, Message { topic, payload, .. }: Message) {
    let _ = client.try_publish(String::from_utf8_lossy(&topic), QoS::AtLeastOnce, false, payload);
}

pub fn to_event(event: rumqttc::Event) -> Option<Event> {
    Some(match event {
        Incoming(Packet::ConnAck(it)) => Event::Connected { has_session: it.session_present },
        Incoming(Packet::SubAck(it)) => {
            let is_granted = |code: &_| *code == SubscribeReasonCode::Success(QoS::AtLeastOnce);
            Event::Subscribed(it.return_codes.iter().map(is_granted).collect())
        }
        Incoming(Packet::Publish(it)) => Event::Received(Box::new(Received {
            message: Message { topic: it.topic.into(), payload: it.payload, ..Message::default() },
            packet_id: (it.qos != QoS::AtMostOnce).then_some(it.pkid),
        })),
        Incoming(Packet::PubAck(it)) => Event::Acked(it.pkid, None),
        Outgoing(rumqttc::Outgoing::Publish(pkid)) => Event::Sent(pkid),
        _ => return None,
    })
}
