//! Fuzzes the reader of frames, against frames that tungstenite writes.

use mq_actors::memory::Budget;
use mq_gateway::Connection;
use tokio::io::AsyncWriteExt;
use tungstenite::protocol::frame::{
    Frame,
    coding::{Data, OpCode},
};

use super::{WebSocket, frames::Incoming};

/// Random messages, and their frames with pings among them.
fn conversation(random: &mut fastrand::Rng) -> (Vec<Vec<u8>>, Vec<u8>) {
    let (mut messages, mut wire) = (Vec::new(), Vec::new());
    for _ in 0..random.usize(1..4) {
        let (mut message, fragments) = (Vec::new(), random.usize(1..4));
        for index in 0..fragments {
            let mut payload = vec![0; [0, 1, 7, 125, 126, 65_535, 65_536][random.usize(..7)]];
            random.fill(&mut payload);
            message.extend(&payload);
            let opcode = OpCode::Data(if index == 0 { Data::Binary } else { Data::Continue });
            let data = Frame::message(payload, opcode, index + 1 == fragments);
            for mut frame in
                random.bool().then(|| Frame::ping(vec![1, 2, 3])).into_iter().chain([data])
            {
                frame.header_mut().mask = Some(random.u32(..).to_be_bytes());
                frame.format(&mut wire).unwrap();
            }
        }
        messages.push(message);
    }
    (messages, wire)
}

/// The messages in `wire`, which arrives `chunk_bytes` at a time.
async fn read_all(wire: &[u8], chunk_bytes: usize) -> Vec<Vec<u8>> {
    let (budget, address) = (Budget::new(1 << 28), ([127, 0, 0, 1], 1).into());
    let connection =
        Connection::new([127, 0, 0, 1].into(), address, false, Default::default(), &budget);
    let (mut client, mut server) = tokio::io::duplex(chunk_bytes);
    let reading = async {
        let (mut socket, mut messages) =
            (WebSocket::new(&mut server, Default::default(), &connection), Vec::new());
        while let Ok(incoming) = socket.next().await {
            match incoming {
                Incoming::Message(message) => messages.push(message.bytes.to_vec()),
                Incoming::Ping(payload) => assert!(payload.len() <= 125),
            }
        }
        messages
    };
    let writing = async {
        let _ = client.write_all(wire).await.and(client.shutdown().await);
        std::future::pending().await
    };
    let messages = tokio::select! {
        messages = reading => messages,
        () = writing => unreachable!(),
    };
    assert_eq!(budget.figures().used_bytes, 0);
    messages
}

#[tokio::test]
async fn frames_give_their_messages_however_they_are_cut_and_damaged_ones_do_no_harm() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (messages, mut wire) = conversation(&mut random);
        assert!(read_all(&wire, random.usize(500..100_000)).await == messages, "seed {seed}");
        let cut = random.usize(..wire.len());
        assert!(messages.starts_with(&read_all(&wire[..cut], 4096).await), "seed {seed}");
        for _ in 0..3 {
            let at = random.usize(..wire.len().min(20));
            wire[at] = random.u8(..);
            read_all(&wire, 4096).await;
        }
    }
}
