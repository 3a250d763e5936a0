//! Answers the requests that are not served with an error, where their answers have room for one.
//! They are not advertised either, so most clients refuse them by themselves.

use kafka_protocol::{ResponseError as Code, messages::*};
use mq_api::build;

use crate::dispatch::{Envelope, Reply};

macro_rules! refusals {
    ($($key:ident $least:literal => $response:ident;)+) => {
        /// `None` if all that can be done is to close the connection.
        pub fn refuse(key: i16, version: i16, envelope: Envelope) -> Option<Reply> {
            let (key, error_code) = (ApiKey::try_from(key).ok()?, Code::UnsupportedVersion.code());
            match key {
                $(ApiKey::$key if ($least..=key.valid_versions().max).contains(&version) => {
                    Some(envelope.now(build!($response { error_code })))
                })+
                _ => None,
            }
        }
    };
}

// Each with the first version that has such an error.
refusals! {
    AddRaftVoter 0 => AddRaftVoterResponse;
    AlterPartitionReassignments 0 => AlterPartitionReassignmentsResponse;
    AlterShareGroupOffsets 0 => AlterShareGroupOffsetsResponse;
    CreateDelegationToken 1 => CreateDelegationTokenResponse;
    DeleteShareGroupOffsets 0 => DeleteShareGroupOffsetsResponse;
    DescribeClientQuotas 0 => DescribeClientQuotasResponse;
    DescribeDelegationToken 1 => DescribeDelegationTokenResponse;
    DescribeQuorum 0 => DescribeQuorumResponse;
    DescribeUserScramCredentials 0 => DescribeUserScramCredentialsResponse;
    ElectLeaders 1 => ElectLeadersResponse;
    ExpireDelegationToken 1 => ExpireDelegationTokenResponse;
    GetTelemetrySubscriptions 0 => GetTelemetrySubscriptionsResponse;
    ListConfigResources 0 => ListConfigResourcesResponse;
    PushTelemetry 0 => PushTelemetryResponse;
    RemoveRaftVoter 0 => RemoveRaftVoterResponse;
    RenewDelegationToken 1 => RenewDelegationTokenResponse;
    UnregisterBroker 0 => UnregisterBrokerResponse;
    UpdateFeatures 0 => UpdateFeaturesResponse;
}
