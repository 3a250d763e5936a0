//! Where things are: the brokers, each partition's leader, and the coordinators.

use std::sync::Arc;

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        BrokerId, DescribeClusterRequest, DescribeClusterResponse, FindCoordinatorRequest,
        FindCoordinatorResponse, MetadataRequest, MetadataResponse,
        describe_cluster_response::DescribeClusterBroker,
        find_coordinator_response::Coordinator,
        metadata_request::MetadataRequestTopic,
        metadata_response::{
            MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
        },
    },
    protocol::StrBytes,
};
use mq_actors::{ClusterStatus, ShardStatus};
use mq_api::build;
use mq_model::{NodeId, ShardId, StreamDef};
use uuid::Uuid;

use crate::{
    acls,
    apis::policy,
    failure::{Failure, Outcome},
    request::{Request, distinct, message, to_topic},
};

policy!(SHOW: STREAM_SHOW, "Metadata");
policy!(AUTO_CREATE: STREAM_CREATE, "Metadata");
const NOBODY: BrokerId = BrokerId(-1);

/// The nodes as Kafka's clients see them.
pub struct Nodes {
    pub own: BrokerId,
    /// The nodes that are up.
    brokers: Vec<MetadataResponseBroker>,
    cluster: Option<ClusterStatus>,
}

fn to_broker(node_id: BrokerId, address: &str, rack: Option<String>) -> MetadataResponseBroker {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    let host = host.trim_matches(['[', ']']).to_owned().into();
    build!(MetadataResponseBroker {
        node_id,
        host,
        port: port.parse().unwrap_or(0),
        rack: rack.map(Into::into)
    })
}

impl Nodes {
    pub fn of(request: &Request) -> Self {
        let Some(cluster) = request.broker().cluster().status() else {
            let local = request.session.connection.local_address;
            let address = request
                .settings
                .advertise
                .clone()
                .unwrap_or_else(|| format!("{}:{}", local.ip().to_canonical(), local.port()));
            return Self {
                own: BrokerId(1),
                brokers: vec![to_broker(BrokerId(1), &address, None)],
                cluster: None,
            };
        };
        let up = cluster.nodes.iter().filter(|it| it.is_up).map(|it| &it.def);
        let brokers = up.filter_map(|it| {
            Some(to_broker(
                BrokerId(it.number as i32),
                it.kafka_address.as_ref()?,
                it.rack.as_ref().map(ToString::to_string),
            ))
        });
        Self {
            own: number(&cluster, cluster.me),
            brokers: brokers.collect(),
            cluster: Some(cluster),
        }
    }

    /// The shard's leader. If clients can't reach that, this node is named instead, since any node
    /// serves any request.
    fn leader(&self, shard: ShardId) -> Option<&MetadataResponseBroker> {
        let leader = match &self.cluster {
            Some(cluster) => number(cluster, cluster.shards.get(shard.0 as usize)?.leader?),
            None => self.own,
        };
        [leader, self.own]
            .into_iter()
            .find_map(|id| self.brokers.iter().find(|it| it.node_id == id))
    }

    fn controller(&self) -> BrokerId {
        self.leader(ShardId::CATALOG).map_or(self.own, |it| it.node_id)
    }

    pub fn shard(&self, shard: ShardId) -> Option<&ShardStatus> {
        self.cluster.as_ref()?.shards.get(shard.0 as usize)
    }

    pub fn number(&self, node: NodeId) -> BrokerId {
        self.cluster.as_ref().map_or(self.own, |it| number(it, node))
    }

    fn partition(&self, partition_index: i32, shard: ShardId) -> MetadataResponsePartition {
        let replicas: Vec<_> = match &self.cluster {
            Some(cluster) => {
                let voters = cluster
                    .shards
                    .get(shard.0 as usize)
                    .into_iter()
                    .flat_map(|it| &it.replicas)
                    .filter(|it| it.is_voter);
                voters
                    .map(|it| (number(cluster, it.node), it.progress.map(|(is_whole, _)| is_whole)))
                    .collect()
            }
            None => vec![(self.own, Some(true))],
        };
        let those = |state| replicas.iter().filter(|it| it.1 == state).map(|it| it.0).collect();
        let leader = self.leader(shard).map(|it| it.node_id);
        build!(MetadataResponsePartition {
            partition_index,
            error_code: leader.map_or(Code::LeaderNotAvailable.code(), |_| 0),
            leader_id: leader.unwrap_or(NOBODY),
            leader_epoch: self.shard(shard).map_or(0, |it| it.term.try_into().unwrap_or(i32::MAX)),
            replica_nodes: replicas.iter().map(|it| it.0).collect(),
            isr_nodes: those(Some(true)),
            offline_replicas: those(None),
        })
    }
}

fn number(cluster: &ClusterStatus, node: NodeId) -> BrokerId {
    cluster
        .nodes
        .iter()
        .find(|it| it.def.id == node)
        .map_or(NOBODY, |it| BrokerId(it.def.number as i32))
}

pub fn topic_id(stream: &StreamDef) -> Uuid {
    Uuid::from_u64_pair(stream.id_seed.0, stream.number)
}

/// `None` while the first that is asked for can't be stored.
async fn cluster_id(request: &Request) -> Option<StrBytes> {
    let identity = request.broker().identity().await.ok()?;
    Some(format!("mq-{:016x}", identity.cluster_id).into())
}

async fn find(
    request: &Request,
    asked: &MetadataRequestTopic,
    may_create: bool,
) -> Outcome<Arc<StreamDef>> {
    let Some(name) = asked.name.as_ref().filter(|name| !name.is_empty() || asked.topic_id.is_nil())
    else {
        return request.topic_by_id(&SHOW, asked.topic_id).map(|it| it.stream);
    };
    match request.topic(&SHOW, name) {
        Err(failure)
            if failure.code == Code::UnknownTopicOrPartition
                && may_create
                && request.caller.principal().may(AUTO_CREATE.need.actions(), name) =>
        {
            let caller = request.authorize(&AUTO_CREATE, name)?;
            let mut patch = crate::configs::Settings::default().patch_for_new()?;
            patch.partitions = Some(request.settings.partitions);
            let created = caller.create_stream(patch, &()).await;
            created.map(|(_, stream)| stream).map_err(|error| {
                Failure::from(caller.refused(error)).if_passing(Code::LeaderNotAvailable)
            })
        }
        found => found.map(|it| it.stream),
    }
}

pub async fn metadata(request: &Request, asked: MetadataRequest) -> MetadataResponse {
    let nodes = Nodes::of(request);
    let describe = |stream: &StreamDef| {
        build!(MetadataResponseTopic {
            name: Some(to_topic(&stream.name.name)),
            topic_id: topic_id(stream),
            partitions: (0..)
                .zip(&stream.shards)
                .map(|(index, shard)| nodes.partition(index, *shard))
                .collect(),
            topic_authorized_operations: if asked.include_topic_authorized_operations {
                acls::operations_on_topic(request, stream)
            } else {
                i32::MIN
            },
        })
    };
    let (mut topics, may_create) =
        (Vec::new(), asked.allow_auto_topic_creation && request.settings.auto_creates);
    // Version 0 has no null, and asks for all topics with an empty list.
    match asked.topics.filter(|named| request.version > 0 || !named.is_empty()) {
        None => topics.extend(request.streams(&SHOW).iter().map(|it| describe(it))),
        Some(named) => {
            for it in distinct(named, |it| {
                it.name.clone().filter(|name| !name.is_empty()).ok_or(it.topic_id)
            }) {
                let found = find(request, &it, may_create).await;
                let (error_code, name) = (
                    request.code(&found),
                    it.name.or_else(|| (request.version < 12).then(Default::default)),
                );
                topics.push(found.map_or_else(
                    |_| build!(MetadataResponseTopic { error_code, name, topic_id: it.topic_id }),
                    |it| describe(&it),
                ));
            }
        }
    }
    build!(MetadataResponse {
        cluster_id: cluster_id(request).await,
        cluster_authorized_operations: acls::operations_on_cluster(
            request,
            asked.include_cluster_authorized_operations
        ),
        controller_id: nodes.controller(),
        topics,
        brokers: nodes.brokers
    })
}

async fn find_one(
    request: &Request,
    nodes: &Nodes,
    (key, key_type): (StrBytes, i8),
) -> Coordinator {
    let found = async {
        if !matches!(key_type, 0 | 1) {
            return Err(Failure::new(
                Code::InvalidRequest,
                "only groups and transactional ids have a coordinator",
            ));
        }
        let (shard, _) = request.broker().home_of(request.tenant(), &key).await?;
        nodes.leader(shard).ok_or_else(|| {
            Failure::new(Code::CoordinatorNotAvailable, "the nodes are electing a leader")
        })
    };
    let found = found.await.map_err(|it| it.if_passing(Code::CoordinatorNotAvailable));
    let (node_id, host, port) = found
        .as_ref()
        .map_or((NOBODY, StrBytes::new(), -1), |it| (it.node_id, it.host.clone(), it.port));
    build!(Coordinator {
        key,
        error_code: request.code(&found),
        error_message: message(&found),
        node_id,
        host,
        port
    })
}

pub async fn find_coordinator(
    request: &Request,
    asked: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let (nodes, mut coordinators) = (Nodes::of(request), Vec::new());
    if request.version < 4 {
        let Coordinator { error_code, error_message, node_id, host, port, .. } =
            find_one(request, &nodes, (asked.key, asked.key_type)).await;
        return build!(FindCoordinatorResponse { error_code, error_message, node_id, host, port });
    }
    for key in asked.coordinator_keys {
        coordinators.push(find_one(request, &nodes, (key, asked.key_type)).await);
    }
    build!(FindCoordinatorResponse { coordinators })
}

pub async fn describe_cluster(
    request: &Request,
    asked: DescribeClusterRequest,
) -> DescribeClusterResponse {
    if asked.endpoint_type != 1 {
        let refusal =
            Err::<(), _>(Failure::new(Code::UnsupportedEndpointType, "there are only brokers"));
        return build!(DescribeClusterResponse {
            error_code: request.code(&refusal),
            error_message: message(&refusal)
        });
    }
    let nodes = Nodes::of(request);
    let describe = |it: MetadataResponseBroker| {
        build!(DescribeClusterBroker {
            broker_id: it.node_id,
            host: it.host,
            port: it.port,
            rack: it.rack
        })
    };
    build!(DescribeClusterResponse {
        cluster_id: cluster_id(request).await.unwrap_or_default(),
        cluster_authorized_operations: acls::operations_on_cluster(
            request,
            asked.include_cluster_authorized_operations
        ),
        controller_id: nodes.controller(),
        brokers: nodes.brokers.into_iter().map(describe).collect()
    })
}
