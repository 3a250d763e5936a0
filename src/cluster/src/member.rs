//! Starting as a member, and admitting others.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Instant,
};

use mq_model::{Author, ClusterCommand, Name, NodeDef, Refusal, limits};
use mq_store::{Home, Identity, OpenError, RaftLog, Store, StoreError, faults};
use tokio::{
    runtime::Handle,
    sync::{SetOnce, watch},
};

use crate::{
    Cluster,
    admission::{ClusterOptions, LOOK_AGAIN},
    net::{Hello, Introduction, Link, Net, Request},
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
        let (ids, now) = (identity.replicas(), Instant::now());
        let (host, rpcs, redefined, layout, saving_identity, removed, is_stopping, runtime) =
            Default::default();
        let cluster = Arc::new(Self {
            avoids_replicas: faults::lasts("use-only-led-replicas"),
            options,
            me,
            home,
            identity: identity.into(),
            saving_identity,
            store: Arc::new(store),
            net,
            handles: (0..=limits::DATA_SHARDS).map(|_| OnceLock::new()).collect(),
            layout,
            host,
            rpcs,
            redefined,
            frozen_until: watch::Sender::new(now),
            paced_until: now.into(),
            started: now,
            ready: SetOnce::new(),
            removed,
            is_stopping,
            runtime,
        });
        for (id, log) in ids.into_iter().zip(logs) {
            let shard = cluster.store.shard(id).map_err(io::Error::other)?;
            cluster.start_group(shard, log).await?;
        }
        Ok(cluster)
    }

    /// Changes this node's identity, on the disk first.
    pub(crate) async fn update_identity(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Identity) + Send + 'static,
    ) -> Result<(), OpenError> {
        let cluster = Arc::clone(self);
        let save = move || {
            let _alone = cluster.saving_identity.lock();
            let mut identity = cluster.identity.lock().clone();
            change(&mut identity);
            cluster.home.save(&identity).map(|()| *cluster.identity.lock() = identity)
        };
        tokio::task::spawn_blocking(save).await.map_err(|it| OpenError::Refused(it.to_string()))?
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
        let before = self.layout();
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
        let replaces = before.and_then(|it| Some(it.member(&node.name).ok()?.id));
        let command = ClusterCommand::Admit { node, by_operator, takes_share: true, replaces };
        self.change(command, by).await?;
        let layout = self.layout();
        let others = layout.iter().flat_map(|it| it.nodes.values()).filter(|it| it.id != id);
        let addresses = others.map(|it| (it.id, it.address.clone())).collect();
        let identity = Identity { addresses, ..Identity::new(hello.cluster, id, 0) };
        Link::call_once(address, hello, tls(), Request::Welcome(identity)).await
    }

    /// Unless it is forced, this is refused if too few nodes would be up afterwards.
    pub async fn remove(&self, name: Name, is_forced: bool, by: Author) -> Result<(), StoreError> {
        let (up, layout) = (self.others(), self.layout());
        let nodes = layout.iter().flat_map(|it| it.nodes.keys().copied());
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
            self.layout().and_then(|it| it.nodes.get(&self.me.id).cloned()).is_some_and(|it| {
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
