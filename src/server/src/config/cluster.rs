//! The settings of a node in a cluster.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use mq_actors::ClusterOptions;
use mq_gateway::Secrets;
use mq_model::{Name, limits};

use super::{AuthMode, Config};

/// What a cluster is founded with. It adds more by itself if it has more than three nodes.
pub const DEFAULT_DATA_SHARDS: u32 = 6;

#[derive(Clone, Debug, Default)]
pub(crate) struct ClusterConfig {
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    pub peers: Vec<String>,
    pub rack: Option<Name>,
    pub catch_up_rate: Option<u64>,
    pub heal_after: Option<Duration>,
    pub data_shards: Option<u32>,
}

impl Config {
    pub(super) fn cluster_flaw(&self) -> Option<&'static str> {
        let (
            ClusterConfig { listen, advertise, peers, rack, catch_up_rate, heal_after, .. },
            files,
        ) = (&self.cluster, &self.files);
        let tls = [&files.cluster_cert, &files.cluster_key, &files.cluster_ca].map(Option::is_some);
        let Some(listen) = listen else {
            let is_used = advertise.is_some()
                || !peers.is_empty()
                || rack.is_some()
                || catch_up_rate.is_some()
                || heal_after.is_some()
                || tls.contains(&true);
            return is_used.then_some("--peers, --rack, --catch-up-rate, --heal-after and the other --cluster settings need --cluster-listen");
        };
        let may_be_plain =
            self.auth_mode == AuthMode::InsecureLocal && listen.ip().to_canonical().is_loopback();
        Some(match () {
            () if tls.contains(&false) && (tls.contains(&true) || !may_be_plain) => {
                "nodes must authenticate each other, except on loopback in auth mode insecure-local; give --cluster-cert, --cluster-key and --cluster-ca"
            }
            () if listen.port() == 0 => {
                "the other nodes must find this one again, so --cluster-listen needs a fixed port"
            }
            () if listen.ip().is_unspecified() && advertise.is_none() => {
                "--cluster-listen names no host that other nodes could reach; give --cluster-advertise"
            }
            () if catch_up_rate.is_some_and(|rate| rate < 64 * limits::KIB) => {
                "--catch-up-rate must be at least 64KiB"
            }
            () => return None,
        })
    }

    /// `serving` and `kafka` are where the API and the Kafka listener are.
    pub(crate) fn cluster_options(
        &self,
        serving: SocketAddr,
        kafka: Option<SocketAddr>,
        secrets: &Arc<Secrets>,
    ) -> Option<ClusterOptions> {
        let (
            ClusterConfig {
                listen,
                advertise,
                peers,
                rack,
                catch_up_rate,
                heal_after,
                data_shards,
            },
            secrets,
        ) = (self.cluster.clone(), Arc::clone(secrets));
        let (listen, scheme) = (listen?, if self.has_tls() { "https" } else { "http" });
        let address = advertise.unwrap_or_else(|| listen.to_string());
        let reachable = |bound: SocketAddr| match address
            .rsplit_once(':')
            .filter(|_| bound.ip().is_unspecified())
        {
            Some((host, _)) => format!("{host}:{}", bound.port()),
            None => bound.to_string(),
        };
        let (url, kafka_address) = (
            format!("{scheme}://{}", reachable(serving)),
            self.kafka.advertise.clone().or(kafka.map(reachable)),
        );
        let (name, catch_up_rate) =
            (Name::new("node", &self.node_id).ok()?, catch_up_rate.unwrap_or(64 * limits::MIB));
        Some(ClusterOptions {
            listen,
            address,
            url,
            kafka_address,
            name,
            rack,
            peers,
            catch_up_rate,
            heal_after: heal_after.unwrap_or(Duration::from_mins(5)),
            data_shards,
            tls: Arc::new(move || secrets.current().peer_tls.clone()),
            sign: mq_actors::sign,
        })
    }
}
