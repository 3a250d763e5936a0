//! A consumer's task. It fetches as far as its channel allows, and stores the acks that it is given.

use futures_util::future::BoxFuture;
use mq_actors::DeliveryId;
use mq_gateway::{
    Error,
    amqp::{Consumer, Fetched},
};
use tokio::sync::mpsc;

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
    loop {
        consumer.set_credit(if unsent.is_none() { limit.saturating_sub(fetched) } else { 0 });
        let can_order = consumer.can_take_acks() || unsent.is_some() || has_ended;
        tokio::select! {
            biased;
            Ok(place) = events.reserve(), if unsent.is_some() => unsent.take().into_iter().zip([place]).for_each(|(event, place)| place.send(event)),
            order = orders.recv(), if can_order => {
                let Some(mut order) = order else { break };
                while let Ok(mut next) = orders.try_recv() {
                    order.limit = next.limit;
                    order.acks.append(&mut next.acks);
                    order.surplus.append(&mut next.surplus);
                }
                consumer.release(order.surplus).await;
                limit = order.limit;
                consumer.set_credit(if unsent.is_none() { limit.saturating_sub(fetched) } else { 0 });
                consumer.ack(order.acks, unsent.is_some() || has_ended).await;
            }
            next = consumer.next(), if unsent.is_none() && !has_ended => match next {
                Ok(None) => {}
                Ok(Some(new)) => {
                    fetched += count(&new) as u64;
                    unsent = Some(Event::Fetched(number, new));
                }
                Err(error) => (has_ended, unsent) = (true, Some(Event::Ended(number, error))),
            },
        }
    }
    if let Some(Event::Fetched(_, fetched)) = unsent {
        consumer.release(leases(&fetched)).await;
    }
    consumer.stop().await
}
