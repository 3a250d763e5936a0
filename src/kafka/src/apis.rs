//! The requests that are served: their versions, and the fields that those have on the wire.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{ApiKey, ApiVersionsResponse, api_versions_response::ApiVersion};
use mq_api::build;
use mq_gateway::{Kind, Need, Policy};

use crate::shape::Field::{self, Blob, Fixed, In, List, Struct, Text};

const ON: i16 = i16::MAX;
/// Topics, each with the numbers of its partitions.
const BY_NAME: Field = List(&Struct(&[Text, List(&Fixed(4))]));
const BY_ID: Field = List(&Struct(&[Fixed(16), List(&Fixed(4))]));
const ACKNOWLEDGEMENTS: Field = List(&Struct(&[
    Fixed(16),
    List(&Struct(&[Fixed(4), List(&Struct(&[Fixed(16), List(&Fixed(1))]))])),
]));
const ACL: [Field; 6] = [Fixed(1), Text, Fixed(1), Text, Text, Fixed(2)];

#[derive(Debug)]
pub struct Api {
    pub key: ApiKey,
    pub name: &'static str,
    pub versions: RangeInclusive<i16>,
    pub shape: Field,
    /// For the request as a whole. Each stream that it names is checked by itself.
    pub policy: Policy,
}

macro_rules! apis {
    ($($key:ident $versions:expr => $fields:expr;)+) => {
        static APIS: &[Api] = &[$(Api {
            key: ApiKey::$key,
            name: stringify!($key),
            versions: $versions,
            shape: Struct(&$fields),
            policy: Policy { action: "kafka.request", kind: Kind::Look, need: Need::Identity, route: concat!("KAFKA ", stringify!($key)) },
        }),+];
    };
}

apis! {
    Produce 3..=11 => [Text, Fixed(6), List(&Struct(&[Text, List(&Struct(&[Fixed(4), Blob]))]))];
    // Version 17 has a tagged field within a list, which the library reads without regard to its size.
    Fetch 4..=16 => [In(0, 14, &Fixed(4)), Fixed(13), In(7, ON, &Fixed(8)), List(&Struct(&[In(0, 12, &Text), In(13, ON, &Fixed(16)), List(&Struct(&[Fixed(4), In(9, ON, &Fixed(4)), Fixed(8), In(12, ON, &Fixed(4)), In(5, ON, &Fixed(8)), Fixed(4)]))])), In(7, ON, &List(&Struct(&[In(0, 12, &Text), In(13, ON, &Fixed(16)), List(&Fixed(4))]))), In(11, ON, &Text)];
    ListOffsets 1..=10 => [Fixed(4), In(2, ON, &Fixed(1)), List(&Struct(&[Text, List(&Struct(&[Fixed(4), In(4, ON, &Fixed(4)), Fixed(8)]))])), In(10, ON, &Fixed(4))];
    Metadata 0..=13 => [List(&Struct(&[In(10, ON, &Fixed(16)), Text])), In(4, ON, &Fixed(1)), In(8, 10, &Fixed(1)), In(8, ON, &Fixed(1))];
    OffsetCommit 2..=9 => [Text, Fixed(4), Text, In(7, ON, &Text), In(2, 4, &Fixed(8)), List(&Struct(&[Text, List(&Struct(&[Fixed(12), In(6, ON, &Fixed(4)), Text]))]))];
    OffsetFetch 1..=9 => [In(0, 7, &Text), In(0, 7, &BY_NAME), In(8, ON, &List(&Struct(&[Text, In(9, ON, &Text), In(9, ON, &Fixed(4)), BY_NAME]))), In(7, ON, &Fixed(1))];
    FindCoordinator 0..=6 => [In(0, 3, &Text), In(1, ON, &Fixed(1)), In(4, ON, &List(&Text))];
    JoinGroup 0..=9 => [Text, Fixed(4), In(1, ON, &Fixed(4)), Text, In(5, ON, &Text), Text, List(&Struct(&[Text, Blob])), In(8, ON, &Text)];
    Heartbeat 0..=4 => [Text, Fixed(4), Text, In(3, ON, &Text)];
    LeaveGroup 0..=5 => [Text, In(0, 2, &Text), In(3, ON, &List(&Struct(&[Text, Text, In(5, ON, &Text)])))];
    SyncGroup 0..=5 => [Text, Fixed(4), Text, In(3, ON, &Text), In(5, ON, &Text), In(5, ON, &Text), List(&Struct(&[Text, Blob]))];
    DescribeGroups 0..=6 => [List(&Text), In(3, ON, &Fixed(1))];
    ListGroups 0..=5 => [In(4, ON, &List(&Text)), In(5, ON, &List(&Text))];
    SaslHandshake 0..=1 => [Text];
    ApiVersions 0..=4 => [In(3, ON, &Text), In(3, ON, &Text)];
    CreateTopics 2..=7 => [List(&Struct(&[Text, Fixed(6), List(&Struct(&[Fixed(4), List(&Fixed(4))])), List(&Struct(&[Text, Text]))])), Fixed(5)];
    DeleteTopics 1..=6 => [In(0, 5, &List(&Text)), In(6, ON, &List(&Struct(&[Text, Fixed(16)]))), Fixed(4)];
    DeleteRecords 0..=2 => [List(&Struct(&[Text, List(&Struct(&[Fixed(12)]))])), Fixed(4)];
    InitProducerId 0..=5 => [Text, Fixed(4), In(3, ON, &Fixed(10))];
    DescribeConfigs 1..=4 => [List(&Struct(&[Fixed(1), Text, List(&Text)])), Fixed(1), In(3, ON, &Fixed(1))];
    AlterConfigs 0..=2 => [List(&Struct(&[Fixed(1), Text, List(&Struct(&[Text, Text]))])), Fixed(1)];
    SaslAuthenticate 0..=2 => [Blob];
    CreatePartitions 0..=3 => [List(&Struct(&[Text, Fixed(4), List(&Struct(&[List(&Fixed(4))]))])), Fixed(5)];
    DeleteGroups 0..=2 => [List(&Text)];
    IncrementalAlterConfigs 0..=1 => [List(&Struct(&[Fixed(1), Text, List(&Struct(&[Text, Fixed(1), Text]))])), Fixed(1)];
    DescribeCluster 0..=2 => [Fixed(1), In(1, ON, &Fixed(1)), In(2, ON, &Fixed(1))];
    OffsetForLeaderEpoch 2..=4 => [In(3, ON, &Fixed(4)), List(&Struct(&[Text, List(&Struct(&[Fixed(12)]))]))];
    AddPartitionsToTxn 0..=3 => [Text, Fixed(10), BY_NAME];
    AddOffsetsToTxn 0..=4 => [Text, Fixed(10), Text];
    EndTxn 0..=4 => [Text, Fixed(11)];
    TxnOffsetCommit 0..=4 => [Text, Text, Fixed(10), In(3, ON, &Fixed(4)), In(3, ON, &Text), In(3, ON, &Text), List(&Struct(&[Text, List(&Struct(&[Fixed(12), In(2, ON, &Fixed(4)), Text]))]))];
    ListTransactions 0..=2 => [List(&Text), List(&Fixed(8)), In(1, ON, &Fixed(8)), In(2, ON, &Text)];
    DescribeTransactions 0..=0 => [List(&Text)];
    DescribeProducers 0..=0 => [BY_NAME];
    OffsetDelete 0..=0 => [Text, List(&Struct(&[Text, List(&Struct(&[Fixed(4)]))]))];
    ConsumerGroupHeartbeat 0..=1 => [Text, Text, Fixed(4), Text, Text, Fixed(4), List(&Text), In(1, ON, &Text), Text, BY_ID];
    ConsumerGroupDescribe 0..=1 => [List(&Text), Fixed(1)];
    ShareGroupHeartbeat 1..=1 => [Text, Text, Fixed(4), Text, List(&Text)];
    ShareGroupDescribe 1..=1 => [List(&Text), Fixed(1)];
    ShareFetch 1..=1 => [Text, Text, Fixed(24), ACKNOWLEDGEMENTS, BY_ID];
    ShareAcknowledge 1..=1 => [Text, Text, Fixed(4), ACKNOWLEDGEMENTS];
    DescribeAcls 1..=3 => ACL;
    CreateAcls 1..=3 => [List(&Struct(&ACL))];
    DeleteAcls 1..=3 => [List(&Struct(&ACL))];
    DescribeLogDirs 1..=4 => [BY_NAME];
    ListPartitionReassignments 0..=0 => [Fixed(4), BY_NAME];
}

pub fn find(key: i16) -> Option<&'static Api> {
    APIS.iter().find(|api| api.key as i16 == key)
}

pub fn versions() -> ApiVersionsResponse {
    let describe = |api: &Api| {
        build!(ApiVersion {
            api_key: api.key as i16,
            // Older librdkafka compresses only for a broker that claims version 0, and never uses that.
            min_version: if api.key == ApiKey::Produce { 0 } else { *api.versions.start() },
            max_version: *api.versions.end(),
        })
    };
    build!(ApiVersionsResponse { api_keys: APIS.iter().map(describe).collect() })
}

/// Declares the policy of one of the gateway's operations, under the name of the API that performs it.
macro_rules! policy {
    ($name:ident: $operation:ident, $api:literal) => {
        static $name: mq_gateway::Policy =
            mq_gateway::operations::$operation.at(concat!("KAFKA ", $api));
    };
}
pub(crate) use policy;
