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
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::User;

/// The errors that a fault explains, and after which a client tries again.
const TEMPORARY: [Code; 7] = [
    Code::NotLeaderOrFollower,
    Code::RequestTimedOut,
    Code::NotEnoughReplicas,
    Code::KafkaStorageError,
    Code::NotCoordinator,
    Code::CoordinatorNotAvailable,
    Code::CoordinatorLoadInProgress,
];

impl User<'_> {
    /// Sends `request` until the answer's `code` is no error.
    #[track_caller]
    fn kafka<R: Request>(
        &self,
        (version, request): (i16, &R),
        code: fn(&R::Response) -> i16,
    ) -> R::Response {
        let frame = encode(version, 1, request);
        self.until(&format!("Kafka's request {} succeeds", R::KEY), || {
            let answer = self.connected(9092, async |mut socket| {
                let length = (frame.len() as u32).to_be_bytes();
                socket.write_all(&[&length[..], &frame].concat()).await.ok()?;
                let mut answer = vec![0; socket.read_u32().await.ok()? as usize];
                socket.read_exact(&mut answer).await.ok()?;
                Some(decode::<R>(version, answer.into()).1)
            })?;
            let Some(error) = Code::try_from_code(code(&answer)) else { return Some(answer) };
            assert!(TEMPORARY.contains(&error), "{}: request {}: {error}", self.name, R::KEY);
            None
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
