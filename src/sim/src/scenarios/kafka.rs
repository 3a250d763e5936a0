//! An idempotent producer and a committed offset, over Kafka's protocol.

use kafka_protocol::{
    ResponseError as Code, messages::InitProducerIdRequest, protocol::Request, records::Record,
};
use mq_api::build;
use mq_harness::kafka::{
    batch, commit_request, committed_request, decode, encode, fetch_request, produce_request,
    record, records_in,
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::User;

/// The errors that a fault explains, and after which a client tries again.
const TEMPORARY: [Code; 9] = [
    Code::NotLeaderOrFollower,
    Code::RequestTimedOut,
    Code::NotEnoughReplicas,
    Code::KafkaStorageError,
    Code::NotCoordinator,
    Code::CoordinatorNotAvailable,
    Code::CoordinatorLoadInProgress,
    Code::ConcurrentTransactions,
    Code::UnstableOffsetCommit,
];

impl User<'_> {
    /// Sends `request` until the answer's `code` is no error.
    #[track_caller]
    pub(super) fn kafka<R: Request>(
        &self,
        request: (i16, &R),
        code: fn(&R::Response) -> i16,
    ) -> R::Response {
        self.kafka_unless(&[], request, code).expect("no error ends it")
    }

    /// `None` after one of the `final_errors`.
    #[track_caller]
    pub(super) fn kafka_unless<R: Request>(
        &self,
        final_errors: &[Code],
        (version, request): (i16, &R),
        code: fn(&R::Response) -> i16,
    ) -> Option<R::Response> {
        let frame = encode(version, 1, request);
        let frame = [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat();
        let call = async |socket: &mut TcpStream| {
            socket.write_all(&frame).await.ok()?;
            let mut answer = vec![0; socket.read_u32().await.ok()? as usize];
            socket.read_exact(&mut answer).await.ok()?;
            Some(decode::<R>(version, answer.into()).1)
        };
        self.until(&format!("Kafka's request {} succeeds", R::KEY), || {
            let answer =
                self.connected(9092, async |mut socket| match call(&mut socket).await? {
                    // A transaction's end is taken only from a connection that is known to be alive.
                    first if code(&first) == Code::CoordinatorLoadInProgress.code() => {
                        call(&mut socket).await
                    }
                    first => Some(first),
                })?;
            let Some(error) = Code::try_from_code(code(&answer)) else { return Some(Some(answer)) };
            let is_final = final_errors.contains(&error);
            assert!(
                is_final || TEMPORARY.contains(&error),
                "{}: request {}: {error}",
                self.name,
                R::KEY
            );
            is_final.then_some(None)
        })
    }
}

pub fn produce_and_commit(user: &User<'_>) -> Option<()> {
    let topic = user.stream("s", json!({}));
    let start = build!(InitProducerIdRequest { transactional_id: None });
    let producer_id = user.kafka((4, &start), |it| it.error_code).producer_id.0;
    for sequence in 0..3 {
        let value = sequence.to_string();
        let records =
            batch([Record { producer_id, producer_epoch: 0, sequence, ..record(&value) }]);
        let answer = user.kafka((11, &produce_request(&topic, 0, records)), |it| {
            it.responses[0].partition_responses[0].error_code
        });
        user.expect(json!(answer.responses[0].partition_responses[0].base_offset), json!(sequence));
    }
    let fetched = user.kafka((12, &fetch_request(&topic, &[0])), |it| match it.error_code {
        0 => it.responses[0].partitions[0].error_code,
        code => code,
    });
    let values = records_in(&fetched.responses[0].partitions[0]).into_iter().map(|it| it.value);
    user.expect(values.flatten().map(|it| it.to_vec()).collect(), json!([b"0", b"1", b"2"]));

    let commit = commit_request(&user.name, ("", -1), &topic, 2);
    user.kafka((8, &commit), |it| it.topics[0].partitions[0].error_code);
    let look = committed_request(&user.name, &topic);
    let found = user.kafka((7, &look), |it| match it.error_code {
        0 => it.topics[0].partitions[0].error_code,
        code => code,
    });
    user.expect(json!(found.topics[0].partitions[0].committed_offset), json!(2));
    Some(())
}
