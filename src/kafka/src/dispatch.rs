//! From a frame to its handler, and from the handler's answer to a frame.

use std::{future::ready, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use kafka_protocol::{
    ResponseError as Code,
    messages::{ApiKey, RequestHeader, ResponseHeader},
    protocol::{Decodable, Encodable, HeaderVersion},
};
use mq_actors::memory::{Reservation, SMALL_BYTES};
use mq_api::build;
use mq_gateway::{Caller, Error, Policy, Received, Scope, Session, spans};
use mq_model::PrincipalId;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    Settings, acls,
    apis::{self, Api},
    configs,
    connection::End,
    fetch, groups, metadata, offsets, produce,
    reader::Reader,
    replicas,
    request::Request,
    sasl::Stage,
    shape::{Field, MOST_ELEMENTS, Walk},
    share,
    state::ConnectionState,
    topics, transactions, unserved,
};

/// About what an element of a request takes once it is decoded and answered.
const ELEMENT_BYTES: usize = 512;

/// The bytes to send, which may be none.
pub type Reply = BoxFuture<'static, Result<Bytes, End>>;

pub struct Conversation {
    pub session: Session,
    settings: Arc<Settings>,
    pub stage: Stage,
    /// Whom it has signed in as. It may sign in again only as the same.
    pub principal: Option<PrincipalId>,
    state: Arc<ConnectionState>,
}

/// The parts of a request that are needed to encode its answer.
pub struct Envelope {
    session: Session,
    version: i16,
    correlation_id: i32,
    _memory: Reservation,
}

fn malformed(error: impl std::fmt::Display) -> End {
    End::Refused(format!("a request is malformed: {error}"))
}

impl Envelope {
    fn seal<R: Encodable + HeaderVersion>(self, response: R) -> Result<Bytes, End> {
        let header = build!(ResponseHeader { correlation_id: self.correlation_id });
        let mut frame = Vec::with_capacity(response.compute_size(self.version).unwrap_or(0) + 16);
        frame.extend([0; 4]);
        let encoded = header
            .encode(&mut frame, R::header_version(self.version))
            .and_then(|()| response.encode(&mut frame, self.version));
        encoded.map_err(|error| End::Refused(format!("an answer can't be encoded: {error}")))?;
        let length = (frame.len() - 4) as u32;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        Ok(self.session.connection.hold(frame))
    }

    pub fn now(self, response: impl Encodable + HeaderVersion) -> Reply {
        ready(self.seal(response)).boxed()
    }

    /// For an answer that may be long in coming. The requests behind it are served meanwhile.
    fn later<R: Encodable + HeaderVersion>(
        self,
        response: impl Future<Output = R> + Send + 'static,
    ) -> Reply {
        let task = AbortOnDropHandle::new(tokio::spawn(
            async move { self.seal(response.await) }.in_current_span(),
        ));
        task.map(|outcome| outcome.unwrap_or(Err(End::Gone))).boxed()
    }
}

/// Checks a frame against its API's shape, and gives the number of list elements in it.
fn check_shape(frame: &[u8], api: &Api, version: i16) -> Option<usize> {
    let mut walk = Walk { input: Reader(frame), version, is_flexible: false, elements: 0 };
    // The client's id is written the old way even in a flexible header.
    walk.over(&Field::Struct(&[Field::Fixed(8), Field::Text]))?;
    walk.is_flexible = api.key.request_header_version(version) >= 2;
    walk.over_tags()?;
    walk.over(&api.shape).map(|()| walk.elements)
}

impl Conversation {
    pub fn new(session: Session, settings: Arc<Settings>) -> Self {
        Self {
            stage: Stage::Start,
            session,
            settings,
            principal: None,
            state: ConnectionState::new().into(),
        }
    }

    /// Starts a request. Those that change something take effect in the order of these calls.
    pub async fn take(
        &mut self,
        Received { bytes: mut frame, memory }: Received,
    ) -> Result<Reply, End> {
        if let Stage::Exchanging { is_bare: true, .. } = self.stage {
            let answer =
                self.step(&frame).await.map_err(|failure| End::Refused(failure.message))?;
            let length = (answer.len() as u32).to_be_bytes();
            return Ok(ready(Ok([&length, answer.as_bytes()].concat().into())).boxed());
        }
        let mut start = Reader(&frame);
        let ((key, version), correlation_id) = start
            .i16()
            .zip(start.i16())
            .zip(start.i32())
            .ok_or_else(|| malformed("it has no header"))?;
        let session = self.session.clone();
        let Some(api) = apis::find(key) else {
            crate::failure::count(&self.session, "other", Some(Code::UnsupportedVersion.code()));
            let envelope = Envelope { session, version, correlation_id, _memory: memory };
            return unserved::refuse(key, version, envelope)
                .ok_or_else(|| End::Refused(format!("API {key} is not served")));
        };
        crate::failure::count(&self.session, api.name, None);
        if !api.versions.contains(&version) {
            let mut response = apis::versions();
            response.error_code = Code::UnsupportedVersion.code();
            return match api.key {
                // Answered in version 0, which all clients can read.
                ApiKey::ApiVersions => {
                    Ok(Envelope { session, version: 0, correlation_id, _memory: memory }
                        .now(response))
                }
                _ => Err(End::Refused(format!("version {version} of {} is not served", api.name))),
            };
        }
        let elements = check_shape(&frame, api, version).ok_or_else(|| {
            malformed(format_args!("it is cut short, or has over {MOST_ELEMENTS} elements"))
        })?;
        // Small requests that end soon, such as commits, are always taken.
        let may_wait = matches!(
            api.key,
            ApiKey::Fetch | ApiKey::ShareFetch | ApiKey::JoinGroup | ApiKey::SyncGroup
        );
        if may_wait || elements * ELEMENT_BYTES > SMALL_BYTES {
            memory
                .await_room(elements * ELEMENT_BYTES)
                .await
                .map_err(|error| End::Refused(error.to_string()))?;
        }
        memory.add(elements * ELEMENT_BYTES);
        let header = RequestHeader::decode(&mut frame, api.key.request_header_version(version))
            .map_err(malformed)?;
        let envelope = Envelope { session, version, correlation_id, _memory: memory.clone() };
        match (api.key, &self.stage) {
            (ApiKey::ApiVersions, _) => Ok(envelope.now(apis::versions())),
            (ApiKey::SaslHandshake, _) => {
                Ok(envelope.now(self.shake_hands(&decode(frame, version)?, version)))
            }
            (ApiKey::SaslAuthenticate, _) => {
                Ok(envelope.now(self.authenticate(&decode(frame, version)?).await))
            }
            (_, Stage::Exchanging { .. }) => {
                Err(End::Refused("it has not finished signing in".into()))
            }
            _ => {
                let span = spans::request(&self.session.gateway, &api.policy, &Scope::default());
                let served = async {
                    let caller = self
                        .enter(&api.policy)
                        .await
                        .map_err(|error| End::Refused(error.0.message))?;
                    let request = Request {
                        session: self.session.clone(),
                        settings: Arc::clone(&self.settings),
                        caller,
                        api,
                        version,
                        client_id: header.client_id.unwrap_or_default(),
                        state: Arc::clone(&self.state),
                        topic_names: Default::default(),
                        memory,
                    };
                    serve(request, frame, envelope).await
                };
                served.instrument(span).await
            }
        }
    }

    /// Lets a request in, once its caller's requests are within their rate.
    pub async fn enter(&self, policy: &'static Policy) -> Result<Caller, Error> {
        let caller = self.session.enter(policy, Scope::default()).await?;
        caller.await_turn().await.map(|()| caller)
    }
}

fn decode<T: Decodable>(mut body: Bytes, version: i16) -> Result<T, End> {
    T::decode(&mut body, version).map_err(malformed)
}

async fn serve(request: Request, body: Bytes, envelope: Envelope) -> Result<Reply, End> {
    let version = request.version;
    macro_rules! in_turn {
        ($handler:path) => {
            envelope.now($handler(&request, decode(body, version)?).boxed().await)
        };
    }
    Ok(match request.api.key {
        ApiKey::Produce => {
            let stored = produce::start(request, decode(body, version)?).boxed().await.finish();
            stored
                .map(|answer| answer?.map_or(Ok(Bytes::new()), |response| envelope.seal(response)))
                .in_current_span()
                .boxed()
        }
        ApiKey::Fetch => envelope.later(fetch::fetch(request, decode(body, version)?)),
        ApiKey::JoinGroup => envelope.later(groups::join(request, decode(body, version)?)),
        ApiKey::SyncGroup => envelope.later(groups::sync(request, decode(body, version)?)),
        ApiKey::ShareFetch => envelope.later(share::fetch(request, decode(body, version)?)),
        ApiKey::DescribeConfigs => {
            envelope.now(configs::describe(&request, decode(body, version)?))
        }
        ApiKey::Metadata => in_turn!(metadata::metadata),
        ApiKey::ListOffsets => in_turn!(offsets::list),
        ApiKey::DeleteRecords => in_turn!(offsets::delete_records),
        ApiKey::Heartbeat => in_turn!(groups::heartbeat),
        ApiKey::LeaveGroup => in_turn!(groups::leave),
        ApiKey::OffsetCommit => in_turn!(groups::commit),
        ApiKey::OffsetFetch => in_turn!(groups::committed),
        ApiKey::ListGroups => in_turn!(groups::list),
        ApiKey::DescribeGroups => in_turn!(groups::describe),
        ApiKey::DeleteGroups => in_turn!(groups::delete),
        ApiKey::CreateTopics => in_turn!(topics::create),
        ApiKey::DeleteTopics => in_turn!(topics::delete),
        ApiKey::CreatePartitions => in_turn!(topics::add_partitions),
        ApiKey::AlterConfigs => in_turn!(configs::replace),
        ApiKey::IncrementalAlterConfigs => in_turn!(configs::alter),
        ApiKey::FindCoordinator => in_turn!(metadata::find_coordinator),
        ApiKey::DescribeCluster => in_turn!(metadata::describe_cluster),
        ApiKey::OffsetForLeaderEpoch => in_turn!(offsets::for_leader_epoch),
        ApiKey::InitProducerId => in_turn!(transactions::init_producer),
        ApiKey::AddPartitionsToTxn => in_turn!(transactions::add_partitions),
        ApiKey::AddOffsetsToTxn => in_turn!(transactions::add_offsets),
        ApiKey::EndTxn => in_turn!(transactions::end),
        ApiKey::ListTransactions => in_turn!(transactions::list),
        ApiKey::DescribeTransactions => in_turn!(transactions::describe),
        ApiKey::DescribeProducers => in_turn!(transactions::describe_producers),
        ApiKey::TxnOffsetCommit => in_turn!(groups::commit_in_transaction),
        ApiKey::OffsetDelete => in_turn!(groups::delete_offsets),
        ApiKey::ConsumerGroupHeartbeat => in_turn!(groups::consumer_heartbeat),
        ApiKey::ConsumerGroupDescribe => in_turn!(groups::describe_consumers),
        ApiKey::ShareGroupHeartbeat => in_turn!(groups::share_heartbeat),
        ApiKey::ShareGroupDescribe => in_turn!(groups::describe_shares),
        ApiKey::ShareAcknowledge => in_turn!(share::acknowledge),
        ApiKey::DescribeAcls => in_turn!(acls::describe),
        ApiKey::CreateAcls => in_turn!(acls::create),
        ApiKey::DeleteAcls => in_turn!(acls::delete),
        ApiKey::DescribeLogDirs => in_turn!(replicas::log_dirs),
        ApiKey::ListPartitionReassignments => in_turn!(replicas::reassignments),
        other => return Err(End::Refused(format!("{other:?} has no handler"))),
    })
}
