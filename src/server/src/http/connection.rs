//! What the requests of one connection share.

use std::net::IpAddr;

use mq_actors::Payer;
use mq_model::{Quota, Refusal};
use parking_lot::Mutex;

use super::tls::ClientCertificate;

const SEAT: [(Quota, u64); 1] = [(Quota::Connections, 1)];

#[derive(Debug)]
pub struct Connection {
    pub address: IpAddr,
    pub is_to_admin_port: bool,
    pub certificate: Option<ClientCertificate>,
    seat: Mutex<Option<Seat>>,
}

#[derive(Debug)]
struct Seat(Payer);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.release(0, &SEAT);
    }
}

impl Connection {
    pub fn new(address: IpAddr, is_to_admin_port: bool) -> Self {
        Self {
            address: address.to_canonical(),
            is_to_admin_port,
            certificate: None,
            seat: Mutex::default(),
        }
    }

    /// Counts the connection as `payer`'s until it closes, or carries a request of another.
    pub fn seat(&self, payer: &Payer) -> Result<(), Refusal> {
        let mut seat = self.seat.lock();
        if !seat.as_ref().is_some_and(|Seat(seated)| seated.has_same_accounts(payer)) {
            *seat = None;
            payer.admit(&SEAT)?;
            *seat = Some(Seat(payer.clone()));
        }
        Ok(())
    }
}
