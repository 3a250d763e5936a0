//! Bytes on their way in from a client. They count against the budget as they come, and never for
//! a length that has only been announced.

use std::time::Duration;

use bytes::Bytes;
use mq_actors::memory::{Direction, Reservation, SMALL_BYTES};
use mq_api::ErrorCode;
use mq_model::{Refusal, limits};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::{Instant, timeout_at},
};

use crate::{Connection, Error};

/// An upload gets this long, and a second more for each [`SLOWEST_BYTES_PER_SECOND`] that has come.
const DEADLINE: Duration = Duration::from_secs(30);
const SLOWEST_BYTES_PER_SECOND: usize = 64 * 1024;
const CHUNK_BYTES: usize = 256 * 1024;

/// A whole request. Its memory is twice its size, which leaves room for what is made of it.
#[derive(Clone)]
pub struct Received {
    pub bytes: Bytes,
    pub memory: Reservation,
}

pub struct Upload {
    bytes: Vec<u8>,
    memory: Reservation,
    started: Instant,
}

impl Upload {
    pub fn new(connection: &Connection) -> Self {
        let memory = connection.reserve(Direction::In);
        Self { bytes: Vec::new(), memory, started: Instant::now() }
    }

    /// Refuses `more` bytes if they pass the limit. A new upload also waits until all would fit,
    /// which leaves the room to those that have begun.
    pub async fn announce(&self, more: usize) -> Result<(), Error> {
        let total = self.bytes.len().saturating_add(more);
        Refusal::check_size("the request", total, limits::REQUEST_BYTES)?;
        if self.bytes.is_empty() && more > SMALL_BYTES {
            self.memory.await_room(2 * more).await?;
        }
        Ok(())
    }

    /// Waits for the client's next bytes, for as long as the upload may take.
    pub async fn await_client<T>(&self, next: impl Future<Output = T>) -> Result<T, Error> {
        timeout_at(self.deadline(), next).await.map_err(|_| too_slow())
    }

    fn deadline(&self) -> Instant {
        self.started
            + DEADLINE
            + Duration::from_secs((self.bytes.len() / SLOWEST_BYTES_PER_SECOND) as u64)
    }

    /// Counts the bytes up to `total`. A small request is always taken, so that acks can free room.
    async fn count(&self, total: usize) -> Result<(), Error> {
        Refusal::check_size("the request", total, limits::REQUEST_BYTES)?;
        let more = 2 * total - self.memory.bytes();
        if total > SMALL_BYTES {
            self.memory.await_room(more).await?;
        }
        self.memory.add(more);
        Ok(())
    }

    /// `rest` is how many bytes are known to follow.
    pub async fn push(&mut self, chunk: &[u8], rest: usize) -> Result<(), Error> {
        let total = self.bytes.len() + chunk.len();
        self.count(total).await?;
        self.memory.set_awaits_client(true);
        self.bytes.reserve(chunk.len() + rest.min(16 * total));
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }

    /// Ends it with a chunk, which is not copied if it is the only one.
    pub async fn finish_with(mut self, chunk: Bytes) -> Result<Received, Error> {
        if self.bytes.is_empty() {
            return self
                .count(chunk.len())
                .await
                .map(|()| Received { bytes: chunk, memory: self.memory });
        }
        self.push(&chunk, 0).await.map(|()| self.finish())
    }

    /// Reads exactly `count` more bytes, and gives those.
    pub async fn read(
        &mut self,
        input: &mut (impl AsyncRead + Unpin),
        count: usize,
    ) -> Result<&mut [u8], Error> {
        self.announce(count).await?;
        let start = self.bytes.len();
        while let left @ 1.. = start + count - self.bytes.len() {
            // Pages that are never written to take no memory.
            self.bytes.reserve(left.min(CHUNK_BYTES.max(16 * self.bytes.len())));
            let mut part = (&mut *input).take(left.min(CHUNK_BYTES) as u64);
            match timeout_at(self.deadline(), part.read_buf(&mut self.bytes)).await {
                Ok(Ok(1..)) => self.count(self.bytes.len()).await?,
                Ok(_) => return Err(Error::invalid("the request was cut short")),
                Err(_) => return Err(too_slow()),
            }
            self.memory.set_awaits_client(true);
        }
        Ok(&mut self.bytes[start..])
    }

    pub fn finish(self) -> Received {
        self.memory.set_awaits_client(false);
        Received { bytes: self.bytes.into(), memory: self.memory }
    }
}

fn too_slow() -> Error {
    Error::new(ErrorCode::RequestTimeout, "the request came too slowly; send it again")
}
