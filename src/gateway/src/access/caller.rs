//! A request that has been let in, and the checks that only its route can make.

use std::sync::{Arc, OnceLock};

use mq_actors::{Activity, Payer, clock, memory::Reservation};
use mq_api::ErrorCode;
use mq_model::{
    Action, AuditEntry, Author, Catalog, FlowKind, Name, PrincipalDef, StreamDef, format::Sender,
};
use serde::Serialize;
use serde_json::Value;
use tracing::Span;

use super::{Need, Policy, freshness, identify::Credential};
use crate::{Connection, Error, Gateway, Scope, spans};

/// Fields of a request that can quote records or hold a secret, and so stay out of the audit log.
const QUOTING_FIELDS: [&str; 13] = [
    "api_key_file",
    "api_key_env",
    "ca_cert_file",
    "client_cert_file",
    "client_key_file",
    "filter",
    "message_ids",
    "payload",
    "expect_payload",
    "key",
    "headers",
    "schema",
    "url",
];

/// What a request says and asks for, before any of it is believed.
#[derive(Clone)]
pub struct Claim {
    pub gateway: Arc<Gateway>,
    pub policy: &'static Policy,
    pub connection: Arc<Connection>,
    pub(crate) credential: Credential,
    /// From `X-Tenant`.
    pub named_tenant: Option<Name>,
    /// The stream or the subject in the path.
    pub(crate) on_path: String,
    pub target: Arc<str>,
    pub reason: Option<String>,
    pub(crate) preconditions: Vec<mq_model::Precondition>,
    pub traceparent: Option<String>,
    pub tracestate: Option<String>,
}

pub(crate) fn forbidden(principal: &PrincipalDef, lacks: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorCode::Forbidden,
        format!("principal '{}' needs {lacks}; ask an administrator for it", principal.name),
    )
}

impl Claim {
    /// Checks the principal's grants as they are now, and finds its tenant.
    pub(crate) fn authorize(&self, principal: Arc<PrincipalDef>) -> Result<Payer, Error> {
        let (tenant, need) =
            (self.named_tenant.as_ref().unwrap_or(&principal.tenant), self.policy.need);
        if *tenant != principal.tenant && !principal.is_broker_admin() {
            return Err(forbidden(
                &principal,
                format_args!("{} to act in another tenant", Need::BrokerAdmin),
            ));
        }
        match need {
            Need::OnPath(actions) if !principal.may(actions, &self.on_path) => {
                Err(forbidden(&principal, format_args!("{need} on {:?}", self.on_path)))
            }
            Need::Somewhere(actions) if !principal.may_somewhere(actions) => {
                Err(forbidden(&principal, need))
            }
            Need::Admin if !principal.is_admin() => Err(forbidden(&principal, need)),
            Need::BrokerAdmin if !principal.is_broker_admin() => Err(forbidden(&principal, need)),
            _ => {
                let broker = &self.gateway.broker;
                Ok(broker.access().payer(
                    broker.with_catalog(|catalog| catalog.tenant(tenant).cloned())?,
                    principal,
                ))
            }
        }
    }

    pub(crate) fn activity(&self, principal: Option<&Name>, tenant: Option<&Name>) -> Activity {
        let Policy { action, route, .. } = *self.policy;
        let (principal, tenant, address) =
            (principal.cloned(), tenant.cloned(), Some(self.connection.address));
        Activity {
            principal,
            tenant,
            action,
            route,
            target: Arc::clone(&self.target),
            outcome: "ok",
            code: None,
            address,
        }
    }
}

#[derive(Clone)]
pub struct Caller(Arc<(Claim, Payer, OnceLock<Reservation>)>);

impl std::ops::Deref for Caller {
    type Target = Claim;

    fn deref(&self) -> &Claim {
        &self.0.0
    }
}

impl Caller {
    pub(crate) fn new(claim: Claim, payer: Payer) -> Self {
        Self(Arc::new((claim, payer, OnceLock::new())))
    }

    /// Holds the memory of its parsed request until that has been served.
    pub fn keep(&self, memory: Reservation) {
        let _ = self.0.2.set(memory);
    }

    pub(crate) fn payer(&self) -> &Payer {
        &self.0.1
    }

    pub fn principal(&self) -> &PrincipalDef {
        &self.payer().principal
    }

    /// The one that it acts in.
    pub fn tenant(&self) -> &Name {
        &self.payer().tenant.name
    }

    /// Whether it has what the route needs on `stream`.
    pub fn covers(&self, stream: &Name) -> bool {
        self.principal().may(self.policy.need.actions(), stream.as_str())
    }

    pub fn require(&self, action: Action, stream: &Name) -> Result<(), Error> {
        match self.principal().may(&[action], stream.as_str()) {
            true => Ok(()),
            false => Err(forbidden(
                self.principal(),
                format_args!("the grant {} on \"{stream}\"", action.as_str()),
            )),
        }
    }

    pub(crate) fn require_any(
        &self,
        actions: &'static [Action],
        stream: &Name,
    ) -> Result<(), Error> {
        match self.principal().may(actions, stream.as_str()) {
            true => Ok(()),
            false => Err(forbidden(
                self.principal(),
                format_args!("{} on \"{stream}\"", Need::OnPath(actions)),
            )),
        }
    }

    /// A proxy checks this again when it forwards. Here the requester can be told.
    pub fn check_reply_to<'a>(
        &self,
        stream: &StreamDef,
        addresses: impl IntoIterator<Item = &'a str>,
    ) -> Result<(), Error> {
        let Some(denied) =
            addresses.into_iter().find(|to| !self.principal().may(&[Action::Publish], to))
        else {
            return Ok(());
        };
        let is_proxied = |catalog: &Catalog| {
            catalog
                .flows_of(self.tenant(), FlowKind::Proxy)
                .any(|it| it.routes.source == stream.name.name)
        };
        match self.gateway.broker.with_catalog(is_proxied) {
            true => self.require(Action::Publish, &Name::new("reply_to", denied)?),
            false => Ok(()),
        }
    }

    /// For administrative routes: the one tenant that they keep to, or `None` for all.
    pub fn confined_to(&self) -> Option<&Name> {
        (self.named_tenant.is_some() || !self.principal().is_broker_admin()).then(|| self.tenant())
    }

    pub fn require_tenant(&self, tenant: &Name) -> Result<(), Error> {
        match tenant == self.tenant() || self.principal().is_broker_admin() {
            true => Ok(()),
            false => Err(forbidden(
                self.principal(),
                format_args!("{} to reach another tenant", Need::BrokerAdmin),
            )),
        }
    }

    /// The same caller as it would be let in now, for a session's next message.
    pub async fn renewed(&self) -> Result<Self, Error> {
        if self.gateway.broker.is_clustered() {
            freshness::of_definitions(&self.gateway.broker, self.policy).await?;
        }
        let principal = self.credential.identify(&self.gateway, &self.connection);
        let payer = principal.and_then(|it| self.authorize(it)).map_err(|it| self.refused(it))?;
        let own = self.payer();
        if Arc::ptr_eq(&payer.principal, &own.principal) && Arc::ptr_eq(&payer.tenant, &own.tenant)
        {
            return Ok(self.clone());
        }
        Ok(Self::new(Claim::clone(self), payer))
    }

    /// For one message of a session.
    pub fn span(&self) -> Span {
        let span = spans::request(&self.gateway, self.policy, &Scope::default());
        span.in_scope(|| spans::note_caller(self));
        span
    }

    /// Ends when the request would no longer be let in, with the reason.
    pub async fn revoked(&self) -> Error {
        let mut changes = self.gateway.broker.access().changes();
        loop {
            match self
                .credential
                .identify(&self.gateway, &self.connection)
                .and_then(|it| self.authorize(it))
            {
                Ok(payer) if payer.has_same_accounts(self.payer()) => drop(changes.changed().await),
                Ok(_) => {
                    return Error::new(
                        ErrorCode::Unauthenticated,
                        "the principal or its tenant has been replaced; ask again",
                    );
                }
                Err(error) => return error,
            }
        }
    }

    pub(crate) fn own_activity(&self) -> Activity {
        self.activity(Some(&self.principal().name), Some(self.tenant()))
    }

    /// For a change to the catalog. `detail` is what it asks for.
    pub fn author(&self, detail: &impl Serialize) -> Author {
        self.author_in(self.tenant(), detail)
    }

    /// For a change that concerns `tenant`, whose administrators will see it.
    pub fn author_in(&self, tenant: &Name, detail: &impl Serialize) -> Author {
        self.sign(Activity { tenant: Some(tenant.clone()), ..self.own_activity() }, detail)
    }

    /// For a change that the route's own action and target don't describe.
    pub fn author_as(
        &self,
        (action, target): (&'static str, &str),
        reason: Option<&str>,
        detail: &impl Serialize,
    ) -> Author {
        let activity = Activity { action, target: target.into(), ..self.own_activity() };
        Author {
            principal: self.principal().id,
            event: event(&activity, reason.or(self.reason.as_deref()), detail),
            preconditions: self.preconditions.clone(),
        }
    }

    pub fn has_reason(&self) -> bool {
        self.reason.as_ref().is_some_and(|reason| !reason.trim().is_empty())
    }

    /// What a batch that it publishes now is stamped with.
    pub fn as_sender(&self) -> Sender<'_> {
        Sender { principal: self.principal().name.as_str(), received_us: clock::now_us() }
    }

    /// For a group that is created by its first use.
    pub(crate) fn author_of_group(&self, group: &Name) -> Author {
        let target = format!("group:{}/{group}", self.on_path).into();
        self.sign(Activity { action: "group.put", target, ..self.own_activity() }, &())
    }

    fn sign(&self, activity: Activity, detail: &impl Serialize) -> Author {
        Author {
            principal: self.principal().id,
            event: event(&activity, self.reason.as_deref(), detail),
            preconditions: self.preconditions.clone(),
        }
    }

    /// Stores the event of an administrative change that has been made outside the catalog.
    pub async fn record(&self, detail: &impl Serialize) -> Result<(), Error> {
        self.record_as(self.author(detail)).await
    }

    pub async fn record_as(&self, author: Author) -> Result<(), Error> {
        let stored = self.gateway.broker.audit().record(author.event).await;
        stored.map_err(|error| {
            Error::new(
                ErrorCode::OutcomeUnknown,
                format!("the change was made, but its audit event may not be stored: {error}"),
            )
        })
    }
}

fn event(activity: &Activity, reason: Option<&str>, detail: &impl Serialize) -> AuditEntry {
    let mut more = serde_json::json!({"reason": reason, "detail": detail});
    tidy(&mut more);
    activity.to_entry(clock::now(), &more)
}

/// Leaves out what is empty, and hides what could quote a record.
fn tidy(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|name, field| {
            match QUOTING_FIELDS.contains(&name.as_str()) && !field.is_null() {
                true => *field = "(redacted)".into(),
                false => tidy(field),
            }
            !field.is_null()
        }),
        Value::Array(elements) => elements.iter_mut().for_each(tidy),
        _ => {}
    }
}
