//! The narrow handles into which the broker's operations are divided. Each only borrows the broker.

use super::Broker;

macro_rules! handles {
    ($($name:ident: $handle:ident,)+) => {
        impl Broker {
            $(pub fn $name(&self) -> crate::$handle<'_> {
                crate::$handle { broker: self }
            })+
        }
    };
}

handles! {
    access: Access,
    amqp: Amqp,
    audit: Audit,
    cluster: ClusterHandle,
    control: Controls,
    erasures: Erasures,
    flows: Flows,
    groups: Groups,
    jobs: Jobs,
    kafka_groups: KafkaGroups,
    messages: Messages,
    monitor: Monitor,
    quarantine: Quarantine,
    records: Records,
    signals: Signals,
    storage: Storage,
    streams: Streams,
    subscriptions: Subscriptions,
    transactions: Transactions,
}
