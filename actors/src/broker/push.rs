//! Keeping the pushers running, and asking how they are doing.

use std::sync::Arc;

use super::{Broker, Subscriptions, rpc::Rpc};
use crate::{
    Subscription,
    push::{PushMessage, Pusher},
    supervision::Mailbox,
};

impl Broker {
    pub(super) fn wake_pushers(&self) {
        let all = self.with_catalog(|it| Vec::from_iter(it.pushing_subscriptions()));
        let subscriptions = all.into_iter().filter_map(|ids| self.core().subscription(ids).ok());
        subscriptions.for_each(|it| self.wake_pusher(&it));
    }

    pub(super) fn wake_pusher(&self, subscription: &Subscription) {
        if subscription.def.push.is_some()
            && self.core().leader_term(subscription.stream.home()).is_some()
        {
            self.pusher(subscription).tell(PushMessage::Wake(self.clone(), subscription.ids()));
        }
    }

    pub(super) fn pusher(&self, it: &Subscription) -> Arc<Mailbox<Pusher>> {
        self.0.pushers.get(it.ids(), || format!("push:{}/{}", it.stream.name, it.def.name))
    }
}

impl Subscriptions<'_> {
    /// Why a subscription that pushes is holding back.
    pub async fn push_obstacle(self, subscription: &Subscription) -> Option<String> {
        let (Subscription { stream, def }, broker) = (subscription, self.broker);
        let push = def.push.as_deref()?;
        if let Some(cause) = broker.with_catalog(|it| it.lack_of_push_grant(push, &stream.name)) {
            return Some(cause);
        }
        let asked =
            match broker.delegate_for(stream, || Rpc::PushObstacle(subscription.ids())).await {
                Ok(None) => broker.pusher(subscription).ask(0, PushMessage::Obstacle).await,
                delegated => delegated.map(Option::flatten),
            };
        asked.unwrap_or_else(|error| Some(error.to_string()))
    }
}
