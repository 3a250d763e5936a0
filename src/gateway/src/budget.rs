//! Counts the bytes that all clients together make the server hold.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;

#[derive(Debug)]
pub struct Budget {
    limit_bytes: u64,
    used_bytes: Arc<AtomicU64>,
}

/// Bytes that count against a budget until this is dropped.
#[derive(Debug)]
pub struct Charge {
    bytes: u64,
    used_bytes: Arc<AtomicU64>,
}

impl Budget {
    pub fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, used_bytes: Arc::default() }
    }

    pub fn is_spent(&self) -> bool {
        self.used_bytes.load(Relaxed) > self.limit_bytes
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge { bytes: 0, used_bytes: Arc::clone(&self.used_bytes) };
        charge.add(bytes);
        charge
    }

    /// Charges for `bytes` until they have been sent, or their connection has gone.
    pub fn hold(&self, bytes: Vec<u8>) -> Bytes {
        struct Held(Vec<u8>, #[expect(dead_code, reason = "it is kept to be dropped")] Charge);
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let charge = self.charge(bytes.len());
        Bytes::from_owner(Held(bytes, charge))
    }
}

impl Charge {
    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
        self.used_bytes.fetch_add(bytes as u64, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
