//! An AMQP connection, which works in one tenant and may own queues and consumers.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use mq_actors::Broker;
use mq_model::{
    Author, Name, Refusal,
    amqp::{AmqpCommand, Client},
};

use crate::{Caller, Error, Kind, Need, Policy, Scope, Session, access::freshness};

static CONNECT: Policy = Policy {
    action: "connection.open",
    kind: Kind::Traffic,
    need: Need::Identity,
    route: "connection.open",
};

const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub struct AmqpClient {
    pub session: Session,
    pub id: Client,
    /// As it was let in.
    pub(super) caller: Caller,
    last_number: AtomicU64,
    /// Whether the catalog may have something that goes with it.
    has_belongings: AtomicBool,
}

impl AmqpClient {
    /// Checks the credential, before the client names its tenant.
    pub async fn sign_in(session: &Session) -> Result<Caller, Error> {
        session.enter(&CONNECT, Scope::default()).await
    }

    pub async fn open(session: Session, tenant: Name) -> Result<Self, Error> {
        let caller =
            session.enter(&CONNECT, Scope { tenant: Some(tenant), ..Scope::default() }).await?;
        caller.await_turn().await?;
        let id = session.broker().amqp().connect().await?;
        session.gateway.counters.amqp_connections.fetch_add(1, Relaxed);
        Ok(Self { session, id, caller, last_number: 0.into(), has_belongings: false.into() })
    }

    pub fn broker(&self) -> &Broker {
        self.session.broker()
    }

    pub fn tenant(&self) -> &Name {
        self.caller.tenant()
    }

    pub fn principal_name(&self) -> &Name {
        &self.caller.principal().name
    }

    /// For a request about the queue or the exchange that grants know as `name`. A refusal is recorded.
    pub(super) fn authorize(
        &self,
        policy: &'static Policy,
        kind: &str,
        name: &Name,
    ) -> Result<Caller, Error> {
        let (tenant, target) = (Some(self.tenant().clone()), Some(format!("{kind}:{name}").into()));
        self.session.authorize(
            policy,
            Scope { tenant, target, resource: name.to_string(), ..Scope::default() },
        )
    }

    /// Lets a method in, and charges for it. `kind` is `stream` or `exchange`.
    pub async fn enter(
        &self,
        policy: &'static Policy,
        kind: &str,
        name: &str,
    ) -> Result<Caller, Error> {
        if self.broker().is_clustered() {
            freshness::of_definitions(self.broker(), policy).await?;
        }
        let caller = self.authorize(policy, kind, &mq_model::amqp::stream_name(name))?;
        caller.await_turn().await.map(|()| caller)
    }

    pub(super) fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed)
    }

    /// It must be called before an exclusive queue or a consumer is asked for.
    pub fn note_belongings(&self) {
        self.has_belongings.store(true, Relaxed);
    }

    /// Ends when the connection may not go on, with the reason.
    pub async fn ended(&self) -> Error {
        let given_up = async {
            while !self.broker().with_catalog(|it| it.has_ended(self.id.incarnation)) {
                tokio::time::sleep(LOOK_AGAIN).await;
            }
        };
        tokio::select! {
            error = self.caller.revoked() => error,
            () = given_up, if self.broker().is_clustered() => Refusal::Disconnected.into(),
        }
    }

    /// Proposes a command that takes something of its own out of the catalog. If that fails, it is tried again
    /// in the background. A node that stops leaves it to the end of its incarnation.
    pub(super) fn remove(
        &self,
        command: AmqpCommand,
        by: Author,
    ) -> impl Future<Output = ()> + use<> {
        let (broker, stopping, id) =
            (self.broker().clone(), self.session.connection.stopping.clone(), self.id);
        async move {
            if stopping.is_cancelled()
                || broker.amqp().change(command.clone(), by.clone()).await.is_ok()
            {
                return;
            }
            tokio::spawn(stopping.run_until_cancelled_owned(async move {
                while !broker.with_catalog(|it| it.has_ended(id.incarnation))
                    && broker.amqp().change(command.clone(), by.clone()).await.is_err()
                {
                    tokio::time::sleep(LOOK_AGAIN).await;
                }
            }));
        }
    }

    /// Deletes its exclusive queues.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let removal = self.has_belongings.swap(false, Relaxed).then(|| {
            let by = self.caller.author_as(("connection.close", "broker"), None, &());
            self.remove(AmqpCommand::Disconnect(self.id), by)
        });
        async {
            if let Some(removal) = removal {
                removal.await;
            }
        }
    }
}

impl Drop for AmqpClient {
    fn drop(&mut self) {
        self.session.gateway.counters.amqp_connections.fetch_sub(1, Relaxed);
        if self.has_belongings.load(Relaxed) {
            tokio::spawn(self.close());
        }
    }
}
