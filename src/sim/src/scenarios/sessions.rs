//! Publishing and working over WebSockets, as `docs/sessions.md` tells a client to.

use std::collections::BTreeSet;

use futures_util::{SinkExt, StreamExt};
use mq_harness::column;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::{
    WebSocketStream, client_async,
    tungstenite::{Error, Message},
};

use super::User;

const BATCHES: u64 = 5;

struct Session(WebSocketStream<TcpStream>);

impl Session {
    async fn open(socket: TcpStream, path: &str) -> Option<Self> {
        let url = format!("ws://{}/v1/streams/{path}", socket.peer_addr().ok()?);
        let opened = client_async(url, socket).await;
        if let Err(Error::Http(refusal)) = &opened {
            assert!(matches!(refusal.status().as_u16(), 503 | 507), "{path}: {refusal:?}");
        }
        Some(Self(opened.ok()?.0))
    }

    async fn send(&mut self, message: Value) -> Option<()> {
        self.0.send(Message::text(message.to_string())).await.ok()
    }

    async fn hear(&mut self) -> Option<Value> {
        loop {
            if let Message::Text(text) = self.0.next().await?.ok()? {
                tracing::debug!("a session says {text}");
                return Some(serde_json::from_str(&text).expect("it is JSON"));
            }
        }
    }
}

pub fn publish_and_work(user: &User<'_>) -> Option<()> {
    let (stream, mut stored) = (user.stream("s", json!({})), 0);
    let queue = user.subscribe(&stream, json!({}))?;
    user.until("every batch is stored", || {
        user.connected(9101, async |socket| {
            let mut session = Session::open(socket, &format!("{stream}/publish")).await?;
            for it in stored..BATCHES {
                let producer = json!({"id": user.name, "sequence": it});
                session.send(json!({"producer": producer, "records": [{"payload": it}]})).await?;
            }
            while stored < BATCHES {
                let offset = session.hear().await?["records"][0]["offset"].as_u64()?;
                user.expect(json!(offset), json!(stored));
                stored += 1;
            }
            Some(())
        })
    });
    user.expect(user.payloads(&stream), (0..BATCHES).collect());

    let mut delivered = BTreeSet::new();
    user.until("every record is acked", || {
        user.connected(9101, async |socket| {
            let path = format!("{queue}/consume?consumer_id=c");
            let mut session = Session::open(socket, &path).await?;
            session.send(json!({"credit": BATCHES})).await?;
            let deliveries = session.hear().await?.get_mut("deliveries")?.take();
            delivered
                .extend(deliveries.as_array()?.iter().map(|it| it["record"]["payload"].as_u64()));
            let ack = json!({"ack": {"delivery_ids": column(&deliveries, "delivery_id")}});
            session.send(ack).await?;
            session.hear().await
        });
        (user.get(&queue)["acked"] == BATCHES).then_some(())
    });
    user.expect(json!(delivered), (0..BATCHES).collect());
    Some(())
}
