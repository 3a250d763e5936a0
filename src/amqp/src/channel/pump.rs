//! A consumer's task. It fetches as far as its channel allows, and stores the acks that it is given.

use futures_util::future::{BoxFuture, OptionFuture};
use mq_actors::DeliveryId;
use mq_gateway::{
    Error,
    amqp::{Consumer, Fetched},
};
use tokio::{sync::mpsc, time::sleep_until};

use super::read_ahead::ReadAhead;

/// Each with the number of its consumer.
pub enum Event {
    Fetched(u64, Fetched),
    Ended(u64, Error),
}

#[derive(Default)]
pub struct Order {
    /// How many it may have fetched since it began.
    pub limit: u64,
    pub acks: Vec<DeliveryId>,
    /// What it has fetched beyond a limit that has fallen meanwhile.
    pub surplus: Vec<DeliveryId>,
}

pub fn count(fetched: &Fetched) -> usize {
    match fetched {
        Fetched::Leased(deliveries, _) => deliveries.len(),
        Fetched::Read(records, _) => records.len(),
        Fetched::Reply(_) => 1,
    }
}

pub fn leases(fetched: &Fetched) -> Vec<DeliveryId> {
    match fetched {
        Fetched::Leased(deliveries, _) => deliveries.iter().map(|it| it.id).collect(),
        _ => Vec::new(),
    }
}

/// Runs until `orders` is closed. Gives the future that takes the consumer off its queue.
pub async fn run(
    (number, mut consumer): (u64, Consumer),
    mut orders: mpsc::UnboundedReceiver<Order>,
    events: mpsc::Sender<Event>,
) -> BoxFuture<'static, ()> {
    let (mut limit, mut fetched, mut unsent, mut has_ended) = (0_u64, 0, None, false);
    let (mut ahead, mut acks) = (ReadAhead::new(consumer.may_read_ahead()), Vec::new());
    loop {
        if unsent.is_none()
            && let Some(next) = ahead.take(limit.saturating_sub(fetched))
        {
            fetched += count(&next) as u64;
            unsent = Some(Event::Fetched(number, next));
        }
        // Sending comes first, so that the acks below can share their commit with the next leases.
        if unsent.is_some()
            && let Ok(place) = events.try_reserve()
        {
            unsent.take().into_iter().zip([place]).for_each(|(event, place)| place.send(event));
            continue;
        }
        let (room, is_idle) = (limit.saturating_sub(fetched), unsent.is_some() || has_ended);
        consumer.release(ahead.surplus(room, consumer.is_asking())).await;
        let credit = ahead.credit(room);
        consumer.set_credit(credit.filter(|_| unsent.is_none()).unwrap_or(0));
        if !acks.is_empty() && (is_idle || credit.is_some() && consumer.can_take_acks()) {
            consumer.ack(std::mem::take(&mut acks), is_idle).await;
        }
        tokio::select! {
            biased;
            Ok(place) = events.reserve(), if unsent.is_some() => unsent.take().into_iter().zip([place]).for_each(|(event, place)| place.send(event)),
            order = orders.recv(), if consumer.can_take_acks() || is_idle => {
                let Some(mut order) = order else { break };
                while let Ok(mut next) = orders.try_recv() {
                    order.limit = next.limit;
                    order.acks.append(&mut next.acks);
                    order.surplus.append(&mut next.surplus);
                }
                if !order.surplus.is_empty() {
                    // What it holds would overtake those.
                    order.surplus.append(&mut ahead.take_leases());
                }
                consumer.release(order.surplus).await;
                limit = order.limit;
                acks.append(&mut order.acks);
            }
            next = consumer.next(), if !is_idle => match next.map(|it| ahead.put(it?)) {
                Ok(None) => {}
                Ok(Some(new)) => {
                    fetched += count(&new) as u64;
                    unsent = Some(Event::Fetched(number, new));
                }
                Err(error) => {
                    consumer.release(ahead.take_leases()).await;
                    (has_ended, unsent) = (true, Some(Event::Ended(number, error)));
                }
            },
            Some(()) = OptionFuture::from(ahead.deadline().map(sleep_until)) => {}
        }
    }
    let mut unwanted =
        if let Some(Event::Fetched(_, fetched)) = unsent { leases(&fetched) } else { Vec::new() };
    unwanted.append(&mut ahead.take_leases());
    consumer.ack(acks, true).await;
    consumer.release(unwanted).await;
    consumer.stop().await
}
