//! Starting as a member, and admitting others.

use crate::admission::{ClusterOptions, LOOK_AGAIN};
use crate::{
    Cluster,
    cluster::ShardPeers,
    group::Group,
    net::{Hello, Introduction, Link, Net, Request},
};
use mq_model::{Author, ClusterCommand, Name, NodeDef, Refusal, ShardId};
use mq_store::{Home, Identity, RaftLog, Store, StoreError};
use std::{io, sync::Arc, time::Instant};
use tokio::{
    runtime::Handle,
    sync::{SetOnce, watch},
};

impl Cluster {
    pub(crate) async fn assemble(
        options: ClusterOptions,
        me: NodeDef,
        (home, identity): (Home, Identity),
        (store, logs): (Store, Vec<RaftLog>),
    ) -> io::Result<Arc<Self>> {
        let hello = Hello {
            cluster: identity.cluster,
            from: me.id,
            address: me.address.clone(),
            to: None,
            relay: None,
        };
        let net = Arc::new(Net {
            hello,
            tls: Arc::clone(&options.tls),
            runtime: Handle::current(),
            peers: Default::default(),
        });
        identity.addresses.iter().for_each(|(node, address)| net.locate(*node, address));
        let (store, redefined, mut groups, now) =
            (Arc::new(store), Arc::default(), Vec::new(), Instant::now());
        for (id, log) in (0..).zip(logs) {
            groups
                .push(Group::start(ShardId(id), (&store, log), &identity, &net, &redefined).await?);
        }
        let (host, rpcs, removed, is_stopping, runtime) = Default::default();
        let (frozen_until, paced_until, identity, ready) =
            (watch::Sender::new(now), now.into(), identity.into(), SetOnce::new());
        let cluster = Arc::new(Self {
            options,
            me,
            home,
            identity,
            store,
            net,
            groups,
            host,
            rpcs,
            redefined,
            frozen_until,
            paced_until,
            started: now,
            ready,
            removed,
            is_stopping,
            runtime,
        });
        for (shard, group) in cluster.store.shards().iter().zip(&cluster.groups) {
            shard.connect(Arc::new(ShardPeers(Arc::downgrade(&cluster), Arc::clone(group))));
        }
        Ok(cluster)
    }

    /// Adds the node that listens at `address`, or updates its details. `by` is set if an operator
    /// asked for it.
    pub async fn admit(
        self: &Arc<Self>,
        address: &str,
        by: Option<Author>,
    ) -> Result<(), StoreError> {
        let (hello, tls) = (&self.net.hello, &self.options.tls);
        let unreachable = |error: StoreError| match by {
            Some(_) => Refusal::Invalid(format!(
                "{error}; start the node with --cluster-listen, and give that address"
            ))
            .into(),
            None => error,
        };
        let Introduction { node, cluster, has_data, .. } =
            Link::call_once(address, hello, tls(), Request::Introduce)
                .await
                .map_err(unreachable)?;
        if has_data || cluster.is_some_and(|id| id != hello.cluster) {
            return Err(Refusal::NodeConflict(format!("node '{}' has data of its own, or of another cluster; start it on an empty data directory", node.name)).into());
        }
        let (id, by_operator, by) = (
            node.id,
            by.is_some(),
            by.unwrap_or_else(|| (self.options.sign)("cluster.add", format!("node:{}", node.name))),
        );
        self.change(ClusterCommand::Admit { node, by_operator, takes_share: true }, by).await?;
        let others =
            self.map().into_iter().flat_map(|map| map.nodes.into_values()).filter(|it| it.id != id);
        let identity = Identity {
            node: id,
            starts: 0,
            addresses: others.map(|it| (it.id, it.address)).collect(),
            ..self.identity.lock().clone()
        };
        Link::call_once(address, hello, tls(), Request::Welcome(identity)).await
    }

    /// Unless it is forced, this is refused if too few nodes would be up afterwards.
    pub async fn remove(&self, name: Name, is_forced: bool, by: Author) -> Result<(), StoreError> {
        let (up, nodes) =
            (self.others(), self.map().into_iter().flat_map(|it| it.nodes.into_keys()));
        let down = nodes.filter(|id| *id != self.me.id && !up.contains(id)).collect();
        let command = match is_forced {
            true => ClusterCommand::Remove(name),
            false => ClusterCommand::RemoveIfSpare { name, down },
        };
        self.change(command, by).await
    }

    /// Keeps asking to join until the catalog has this node's current name, addresses and rack.
    pub(crate) async fn announce(self: Arc<Self>) {
        let is_known = || {
            self.map().and_then(|mut map| map.nodes.remove(&self.me.id)).is_some_and(|it| {
                NodeDef { standing: self.me.standing, number: self.me.number, ..it } == self.me
            })
        };
        let mut last_said = String::new();
        while !is_known() {
            let addresses = self.identity.lock().addresses.clone();
            let address = fastrand::choice(addresses.values()).unwrap_or(&self.me.address);
            let outcome = Link::call_once::<()>(
                address,
                &self.net.hello,
                (self.options.tls)(),
                Request::Join(self.me.address.clone()),
            )
            .await;
            if let Some(error) = outcome
                .as_ref()
                .err()
                .map(ToString::to_string)
                .filter(|it| *it != last_said && self.started.elapsed() > 50 * LOOK_AGAIN)
            {
                tracing::warn!("the cluster has not admitted this node yet: {error}");
                last_said = error;
            }
            tokio::time::sleep(if outcome.is_ok() { 20 * LOOK_AGAIN } else { 3 * LOOK_AGAIN })
                .await;
        }
    }
}
