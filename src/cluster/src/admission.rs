//! How a node becomes a member.
//!
//! | Its directory                    | Its `--peers`                     | It                               |
//! |----------------------------------|-----------------------------------|----------------------------------|
//! | is a member's                    |                                   | starts as that member            |
//! | is a member's, but damaged       |                                   | asks to replace that member      |
//! | is empty                         | has a member                      | asks to be admitted              |
//! | is empty, or has one node's data | all answer, and none is a member  | founds the cluster, or waits for the one that does |
//! | is empty                         | anything else                     | waits, for them or for an operator |
//!
//! So a node that has been wiped never founds a second cluster beside a first that is only unreachable.

use std::{
    future::ready,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use mq_model::{Author, CatalogCommand, ClusterCommand, Command, Name, NodeDef, NodeId, Standing};
use mq_store::{
    AppendObserver, Home, Identity, OpenError, RaftLog, Store, StoreError, StoreOptions,
};
use parking_lot::Mutex;
use tokio::{net::TcpSocket, sync::SetOnce, task::block_in_place};

use crate::{
    Cluster, TlsSource,
    net::{Answer, Handler, Hello, Introduction, Link, Presence, Request, Welcome, answer, listen},
};

pub(crate) const LOOK_AGAIN: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct ClusterOptions {
    pub listen: SocketAddr,
    /// Where the other nodes reach this one, and where clients do.
    pub address: String,
    pub url: String,
    pub kafka_address: Option<String>,
    pub name: Name,
    pub rack: Option<Name>,
    pub peers: Vec<String>,
    /// Bytes a second.
    pub catch_up_rate: u64,
    /// A node that is down for this long has its replicas rebuilt on the others. Zero means never.
    pub heal_after: Duration,
    /// The least number of data shards. Without it, their number follows that of the nodes.
    pub data_shards: Option<u32>,
    pub tls: TlsSource,
    /// Makes the audit event of a change that no operator asked for, from its action and its target.
    pub sign: fn(&'static str, String) -> Author,
}

/// Handles requests on the cluster's port, both before and after this node becomes a member.
struct PeerHandler {
    introduction: Mutex<Introduction>,
    welcome: SetOnce<Identity>,
    cluster: OnceLock<Arc<Cluster>>,
}

impl Handler for PeerHandler {
    fn welcome(&self, hello: &Hello) -> Result<Welcome, String> {
        let Some(wanted) = hello.to else { return Ok(Welcome::Serve) };
        let cluster = self.cluster.get().ok_or("it is not running as a member yet")?;
        if hello.cluster != cluster.net.hello.cluster {
            return Err(format!(
                "it is in cluster {:016x}, not {:016x}",
                cluster.net.hello.cluster, hello.cluster
            ));
        }
        cluster.net.locate(hello.from, &hello.address);
        if hello.relay.as_ref().is_some_and(|(relay, _)| *relay == cluster.node()) {
            let presence = Some(cluster.net.presence(wanted)).filter(Presence::is_in_direct_reach);
            return presence
                .map(|it| Welcome::Relay(it.address))
                .ok_or_else(|| "it can't reach that node either".into());
        }
        (wanted == cluster.node())
            .then_some(Welcome::Serve)
            .ok_or_else(|| "it has lost its data, and is another node now".into())
    }

    async fn take(self: &Arc<Self>, hello: &Hello, request: Request) -> Answer {
        let refuse = |error| answer::<()>(ready(Err(error)));
        match (request, self.cluster.get().cloned()) {
            (Request::Introduce, _) => answer(ready(Ok(self.introduction.lock().clone()))),
            (Request::Welcome(identity), _) => {
                let own = self.introduction.lock();
                (identity.node == own.node.id && !own.has_data)
                    .then(|| self.welcome.set(identity).is_ok());
                answer(ready(Ok(())))
            }
            (Request::Join(address), Some(cluster)) => {
                answer(async move { cluster.admit(&address, None).await })
            }
            (request, Some(cluster)) if hello.to.is_some() => {
                cluster.take(hello.from, request).await.unwrap_or_else(refuse)
            }
            _ => refuse(StoreError::Cluster("that node is not running as a member yet".into())),
        }
    }
}

/// Returns once the node is a member. It may not be ready to serve yet.
pub fn start(
    options: ClusterOptions,
    store: StoreOptions,
    on_append: AppendObserver,
) -> BoxFuture<'static, Result<Arc<Cluster>, OpenError>> {
    // Boxed, so that Raft is compiled in this crate and not in each that awaits this.
    Box::pin(start_on_own_threads(options, store, on_append))
}

async fn start_on_own_threads(
    options: ClusterOptions,
    store: StoreOptions,
    on_append: AppendObserver,
) -> Result<Arc<Cluster>, OpenError> {
    let failed = |cause: &dyn std::fmt::Display| {
        OpenError::Refused(format!("cannot start the cluster's threads: {cause}"))
    };
    let threads =
        std::thread::available_parallelism().map_or(2, |cores| (cores.get() / 2).clamp(2, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("cluster")
        .enable_all()
        .build();
    // Dropping a runtime in async code panics, so it is leaked if this future is cancelled.
    let runtime = std::mem::ManuallyDrop::new(runtime.map_err(|error| failed(&error))?);
    let cluster = runtime
        .spawn(become_member(options, store, on_append))
        .await
        .map_err(|error| failed(&error))??;
    *cluster.runtime.lock() = Some(std::mem::ManuallyDrop::into_inner(runtime));
    Ok(cluster)
}

fn bind(address: SocketAddr) -> io::Result<tokio::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    // Otherwise the connections of a node that has lost its power would stay open for good.
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(128)
}

async fn become_member(
    options: ClusterOptions,
    store: StoreOptions,
    on_append: AppendObserver,
) -> Result<Arc<Cluster>, OpenError> {
    let taken = |cause| {
        OpenError::Refused(format!(
            "cannot listen on {}: {cause}; stop what is using the port, or choose another with --cluster-listen",
            options.listen
        ))
    };
    let (socket, home) = (bind(options.listen).map_err(taken)?, Home::claim(store)?);
    let known = home.identity()?;
    let ClusterOptions { name, address, url, rack, kafka_address, .. } = options.clone();
    let node = NodeDef {
        id: known.as_ref().map_or_else(new_id, |it| it.node),
        name,
        address,
        url,
        rack,
        standing: Standing::Active,
        number: 1,
        kafka_address,
    };
    let (cluster, has_data) =
        (known.as_ref().map(|it| it.cluster), block_in_place(|| home.has_data())?);
    let introduction =
        Introduction { node, cluster, has_data, may_found: home.is_unattached() }.into();
    let handler =
        Arc::new(PeerHandler { introduction, welcome: SetOnce::new(), cluster: OnceLock::new() });
    tokio::spawn(listen(socket, Arc::clone(&options.tls), Arc::clone(&handler)));
    let mut identity = match known {
        Some(identity) => identity,
        None => find_cluster(&options, &home, &handler).await?,
    };
    let (store, logs) = block_in_place(|| open(&home, &mut identity, on_append))?;
    let me = {
        let mut own = handler.introduction.lock();
        (own.node.id, own.cluster, own.has_data) = (identity.node, Some(identity.cluster), false);
        own.node.clone()
    };
    let cluster = Cluster::assemble(options, me, (home, identity), (store, logs)).await;
    let cluster =
        cluster.map_err(|error| OpenError::Refused(format!("cannot start Raft: {error}")))?;
    let _ = handler.cluster.set(Arc::clone(&cluster));
    cluster.start_controllers();
    Ok(cluster)
}

fn new_id() -> NodeId {
    NodeId(fastrand::u64(1..))
}

/// Opens the store. A node that has lost part of its log or its vote could help to elect a leader
/// that lacks acknowledged records, so it discards its state and takes a new id.
fn open(
    home: &Home,
    identity: &mut Identity,
    on_append: AppendObserver,
) -> Result<(Store, Vec<RaftLog>), OpenError> {
    let opened = match home.open(identity, Arc::clone(&on_append)) {
        Err(
            error @ (OpenError::CommandLost { .. }
            | OpenError::CheckpointLost { .. }
            | OpenError::ReplicaLost { .. }),
        ) if !identity.addresses.is_empty() => {
            let cause = error.to_string();
            tracing::error!(
                cause = cause.split(';').next(),
                "this node's state is damaged; it is set aside in former/, and the node joins again as a new one"
            );
            home.start_afresh()?;
            let addresses = std::mem::take(&mut identity.addresses);
            *identity = Identity { addresses, ..Identity::new(identity.cluster, new_id(), 0) };
            home.save(identity)?;
            home.open(identity, on_append)?
        }
        other => other?,
    };
    identity.starts += 1;
    home.save(identity).map(|()| opened)
}

async fn find_cluster(
    options: &ClusterOptions,
    home: &Home,
    handler: &PeerHandler,
) -> Result<Identity, OpenError> {
    let (own, refused, mut last_said) = (
        handler.introduction.lock().clone(),
        |text: &str| Err(OpenError::Refused(text.to_owned())),
        String::new(),
    );
    let hello = Hello {
        cluster: 0,
        from: own.node.id,
        address: options.address.clone(),
        to: None,
        relay: None,
    };
    if own.has_data && options.peers.is_empty() {
        return refused(
            "the data directory has run as one node, so it can only found a cluster; give --peers, with this node's own address among them",
        );
    }
    loop {
        let asked = options.peers.iter().map(|peer| {
            Link::call_once::<Introduction>(peer, &hello, (options.tls)(), Request::Introduce)
        });
        let answers = join_all(asked).await;
        let found: Vec<_> = answers.iter().flatten().collect();
        let members: Vec<_> = found.iter().filter(|it| it.cluster.is_some()).collect();
        let obstacle = match fastrand::choice(members) {
            _ if handler.welcome.initialized() => None,
            Some(_) if own.has_data => {
                return refused(
                    "--peers has a cluster already, and this data directory has streams of its own; give an empty one, or use site replication to move them",
                );
            }
            Some(member) => match Link::call_once::<()>(
                &member.node.address,
                &hello,
                (options.tls)(),
                Request::Join(options.address.clone()),
            )
            .await
            {
                Err(StoreError::Refused(refusal)) => {
                    return refused(&format!("the cluster does not admit this node: {refusal}"));
                }
                outcome => outcome.err().map(|error| error.to_string()),
            },
            None if options.peers.is_empty() => {
                Some(format!("run `mq cli cluster add {}`", options.address))
            }
            None if found.len() < answers.len() => {
                answers.iter().find_map(|it| it.as_ref().err().map(ToString::to_string))
            }
            None if found.iter().filter(|it| it.has_data).count() > 1 => {
                return refused(
                    "several of --peers have streams of their own; a cluster can grow from only one, so empty the others",
                );
            }
            None if found.iter().any(|it| !it.may_found) => {
                Some("a node has been in a cluster, and no member of that answers".into())
            }
            None if found
                .iter()
                .min_by_key(|it| (!it.has_data, &it.node.name, it.node.id))
                .is_some_and(|it| it.node.id == own.node.id) =>
            {
                // A founder with data serves at once, without waiting for its peers: that data has
                // had only one copy so far anyway.
                let awaited = if own.has_data {
                    0
                } else {
                    std::collections::BTreeSet::from_iter(found.iter().map(|it| it.node.id)).len()
                };
                return block_in_place(|| found_cluster(options, home, own.node, awaited as u32));
            }
            None => None,
        };
        if let Some(obstacle) = obstacle.filter(|it| *it != last_said) {
            tracing::info!("waiting to join a cluster: {obstacle}");
            last_said = obstacle;
        }
        if let Ok(identity) = tokio::time::timeout(LOOK_AGAIN, handler.welcome.wait()).await {
            return home
                .start_afresh()
                .and_then(|()| home.save(identity))
                .map(|()| identity.clone());
        }
    }
}

fn found_cluster(
    options: &ClusterOptions,
    home: &Home,
    node: NodeDef,
    awaited: u32,
) -> Result<Identity, OpenError> {
    let (id, by) = (node.id, (options.sign)("cluster.found", format!("node:{}", node.name)));
    let data_shards = home.found(|shards| {
        Command::Catalog(
            CatalogCommand::Cluster(ClusterCommand::Found { node, shards: shards + 1, awaited }),
            by,
        )
    })?;
    let identity = Identity::new(fastrand::u64(1..), id, data_shards);
    home.save(&identity).map(|()| identity)
}
