//! Finding which of a client's addresses lead a stream's partitions, so that no node has to pass its
//! requests on. It goes only to addresses that it was given. Where it finds none, any node will do.

use std::time::Duration;

use futures_util::future::{join, join_all};
use mq_api::Readiness;
use reqwest::Method;
use tokio::time::timeout;

use crate::Client;

/// How long a client goes by what it has found.
pub(crate) const LOOK_AGAIN: Duration = Duration::from_secs(15);
const DEADLINE: Duration = Duration::from_secs(1);

/// For each partition, the index of its leader among the addresses, if that is one of them and ready.
pub(crate) type Leaders = Vec<Option<usize>>;

impl Client {
    pub(crate) fn has_several_nodes(&self) -> bool {
        self.transport.nodes.count() > 1
    }

    /// A client that moves between nodes apart from this one, from `node` on.
    pub(crate) fn starting_at(&self, node: Option<usize>) -> Self {
        let node = node.unwrap_or_else(|| self.transport.nodes.current().0);
        Self { transport: self.transport.starting_at(node).into(), ..self.clone() }
    }

    pub(crate) async fn leaders(&self, stream: &str) -> Option<Leaders> {
        let name_of = async |node| {
            let asked = self.transport.call(Method::GET, &["ready"]).answer_of::<Readiness>(node);
            timeout(DEADLINE, asked).await.ok()?.map(|it| it.node_id)
        };
        let names = join_all((0..self.transport.nodes.count()).map(name_of));
        let (names, info) = join(names, timeout(DEADLINE, self.stream(stream))).await;
        let find =
            |leader: Option<String>| names.iter().position(|it| it.is_some() && *it == leader);
        Some(info.ok()?.ok()?.offsets.into_iter().map(|it| find(it.leader)).collect())
    }

    /// Sends later calls to the node that leads the stream's first partition, and so runs its groups and
    /// subscriptions, if that is one of the addresses. Producers, workers and consumers do without it.
    pub async fn go_to_leader_of(&self, stream: &str) {
        if self.has_several_nodes()
            && let Some([Some(home), ..]) = self.leaders(stream).await.as_deref()
        {
            self.transport.nodes.go_to(*home);
        }
    }
}
