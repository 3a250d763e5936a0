//! What the requests of one connection share.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use mq_actors::{
    Payer,
    memory::{Budget, Direction, Link, Reservation, Share},
};
use mq_model::{Quota, Refusal};
use parking_lot::Mutex;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use crate::tls::ClientCertificate;

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

const ONE_CONNECTION: [(Quota, u64); 1] = [(Quota::Connections, 1)];

#[derive(Debug)]
pub struct Connection {
    pub address: IpAddr,
    /// Where the client has reached this node.
    pub local_address: SocketAddr,
    /// Cancelled when the node takes no more requests.
    pub stopping: CancellationToken,
    pub is_to_admin_port: bool,
    pub certificate: Option<ClientCertificate>,
    permit: Mutex<Option<ConnectionPermit>>,
    /// As the principal of its latest request.
    share: Mutex<Arc<Share>>,
}

#[derive(Debug)]
struct ConnectionPermit(Payer);

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.release(0, &ONE_CONNECTION);
    }
}

impl Connection {
    pub fn new(
        address: IpAddr,
        local_address: SocketAddr,
        is_to_admin_port: bool,
        stopping: CancellationToken,
        budget: &Arc<Budget>,
    ) -> Self {
        Self {
            share: budget.share().into(),
            local_address,
            stopping,
            address: address.to_canonical(),
            is_to_admin_port,
            certificate: None,
            permit: Mutex::default(),
        }
    }

    pub fn link(&self) -> Arc<Link> {
        Arc::clone(self.share.lock().link())
    }

    pub fn reserve(&self, direction: Direction) -> Reservation {
        self.share.lock().reserve(direction)
    }

    /// Counts an answer against the budget until it has been sent.
    pub fn hold(&self, output: Vec<u8>) -> bytes::Bytes {
        self.reserve(Direction::Out).hold(output)
    }

    /// What it reserves from now on is `payer`'s.
    pub(crate) fn belongs_to(&self, payer: &Payer) {
        let mut share = self.share.lock();
        if let Some(other) = share.as_principal(payer.tenant.id, payer.principal.id) {
            *share = other;
        }
    }

    /// Counts the connection as `payer`'s until it closes, or carries a request of another.
    pub(crate) fn admit(&self, payer: &Payer) -> Result<(), Refusal> {
        let mut permit = self.permit.lock();
        if !permit.as_ref().is_some_and(|ConnectionPermit(held)| held.has_same_accounts(payer)) {
            *permit = None;
            payer.admit(&ONE_CONNECTION)?;
            *permit = Some(ConnectionPermit(payer.clone()));
        }
        Ok(())
    }
}
