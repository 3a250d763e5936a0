//! Leases that a fast consumer holds beyond its prefetch, so that an ack brings the next messages without a sync between.
//!
//! It holds about what its client takes in one tick, and gives that back as soon as the client slows down. So it
//! keeps nothing from other consumers for much longer than two ticks.

use std::{collections::VecDeque, time::Duration};

use mq_actors::{Delivery, DeliveryId, memory::Reservation};
use mq_gateway::amqp::Fetched;
use mq_model::limits::KIB;
use tokio::time::Instant;

const TICK: Duration = Duration::from_millis(20);
/// A client is fast if it takes so many in a tick.
const FAST: u64 = 400;
/// How many slow ticks it waits for an open request, whose records would overtake those that it gives back.
const PATIENCE: u32 = 25;
const MOST_RECORDS: u64 = 2000;
const MOST_BYTES: u64 = 512 * KIB;

pub struct ReadAhead {
    is_allowed: bool,
    /// How many it may hold. It is 0 for a client that is not fast.
    window: u64,
    held: VecDeque<(VecDeque<Delivery>, Reservation)>,
    tick_started: Instant,
    slow_ticks: u32,
    /// The records and bytes that were sent in this tick.
    sent: (u64, u64),
}

impl ReadAhead {
    pub fn new(is_allowed: bool) -> Self {
        Self {
            is_allowed,
            window: 0,
            held: VecDeque::new(),
            tick_started: Instant::now(),
            slow_ticks: 0,
            sent: (0, 0),
        }
    }

    fn len(&self) -> u64 {
        self.held.iter().map(|it| it.0.len() as u64).sum()
    }

    /// How many to lease for a client that has `room`. `None` while it holds so many that the acks can wait too.
    pub fn credit(&self, room: u64) -> Option<u64> {
        let is_low = self.len().saturating_sub(room) <= self.window / 2;
        is_low.then(|| room.saturating_add(self.window).saturating_sub(self.len()))
    }

    /// Gives back what is not for it to hold.
    pub fn put(&mut self, fetched: Fetched) -> Option<Fetched> {
        match fetched {
            Fetched::Leased(deliveries, memory) if self.is_allowed => {
                self.held.push_back((deliveries.into(), memory))
            }
            other => return Some(other),
        }
        None
    }

    /// The next that fit in `room`.
    pub fn take(&mut self, room: u64) -> Option<Fetched> {
        let (first, memory) = self.held.front_mut().filter(|_| room > 0)?;
        let deliveries = Vec::from_iter(first.drain(..room.min(first.len() as u64) as usize));
        let bytes: u64 = deliveries.iter().map(|it| it.record.stored_bytes()).sum();
        let memory = if first.is_empty() {
            self.held.pop_front()?.1
        } else {
            memory.split_off(2 * bytes as usize)
        };
        self.sent = (self.sent.0 + deliveries.len() as u64, self.sent.1 + bytes);
        Some(Fetched::Leased(deliveries, memory))
    }

    /// When it has to be looked at, even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        (self.window > 0 || !self.held.is_empty()).then(|| self.tick_started + TICK)
    }

    /// Sets the window by the last tick, if that is over. Gives the leases that it may not keep.
    pub fn surplus(&mut self, room: u64, is_asking: bool) -> Vec<DeliveryId> {
        let elapsed = self.tick_started.elapsed();
        if elapsed >= TICK {
            let (records, bytes) = std::mem::take(&mut self.sent);
            let pace = (records as f64 * TICK.div_duration_f64(elapsed)) as u64;
            let fitting = (MOST_BYTES * records).checked_div(bytes).unwrap_or(0);
            self.window = if pace >= FAST { pace.min(fitting).min(MOST_RECORDS) } else { 0 };
            self.slow_ticks = if self.window == 0 { self.slow_ticks.saturating_add(1) } else { 0 };
            self.tick_started = Instant::now();
        }
        let is_in_order = !is_asking || self.slow_ticks > PATIENCE;
        if self.window == 0 && room == 0 && is_in_order { self.take_leases() } else { Vec::new() }
    }

    pub fn take_leases(&mut self) -> Vec<DeliveryId> {
        self.held.drain(..).flat_map(|it| it.0).map(|it| it.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What it leases for a client without room, after a time in which it sent so much.
    fn credit_after(ahead: &mut ReadAhead, elapsed: Duration, sent: (u64, u64)) -> Option<u64> {
        (ahead.sent, ahead.tick_started) = (sent, Instant::now() - elapsed);
        ahead.surplus(0, false);
        ahead.credit(0)
    }

    #[test]
    fn it_leases_ahead_only_while_its_client_is_fast_and_only_so_many_bytes() {
        let mut ahead = ReadAhead::new(true);
        assert_eq!(credit_after(&mut ahead, TICK, (FAST - 1, 1000)), Some(0));
        assert_eq!(credit_after(&mut ahead, TICK, (1 << 20, 1 << 20)), Some(MOST_RECORDS));
        assert!(ahead.deadline().is_some());
        assert_eq!(credit_after(&mut ahead, TICK, (1 << 20, 1 << 36)), Some(8));
        assert_eq!(credit_after(&mut ahead, 10 * TICK, (2 * FAST, 1000)), Some(0));
        assert_eq!(ahead.deadline(), None);
    }
}
