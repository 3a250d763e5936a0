//! A connection with the credential that it has offered. Over plain HTTP, each request has its own.

use std::sync::Arc;

use mq_actors::Broker;
use mq_api::ErrorCode;
use mq_model::{Name, Precondition, PrincipalDef, Refusal};

use crate::{
    Caller, Connection, Credential, Error, Gateway, Policy,
    access::{caller::Claim, freshness},
    spans,
};

#[derive(Clone)]
pub struct Session {
    pub gateway: Arc<Gateway>,
    pub connection: Arc<Connection>,
    pub credential: Credential,
}

/// What a request says that it concerns.
#[derive(Debug, Default)]
pub struct Scope {
    /// The tenant to act in, if not the principal's own.
    pub tenant: Option<Name>,
    /// The stream or the subject that a grant has to cover.
    pub resource: String,
    /// Its name in audit events, as in `group:orders/billing`. None is the broker as a whole.
    pub target: Option<Arc<str>>,
    pub reason: Option<String>,
    /// For the definition that it changes.
    pub preconditions: Vec<Precondition>,
    pub traceparent: Option<String>,
    pub tracestate: Option<String>,
    /// What is wrong with these. A stranger is told only that it is one.
    pub flaw: Option<Refusal>,
}

impl Scope {
    pub fn of_stream(name: &Name) -> Self {
        let target = Some(format!("stream:{name}").into());
        Self { resource: name.to_string(), target, ..Self::default() }
    }
}

impl Session {
    pub fn broker(&self) -> &Broker {
        &self.gateway.broker
    }

    pub fn principal(&self) -> Result<Arc<PrincipalDef>, Error> {
        self.credential.identify(&self.gateway, &self.connection)
    }

    /// Lets a request in. In a cluster it goes by all changes that any node has acknowledged.
    pub async fn enter(&self, policy: &'static Policy, scope: Scope) -> Result<Caller, Error> {
        if self.broker().is_clustered() {
            freshness::of_definitions(self.broker(), policy).await?;
        }
        self.authorize(policy, scope).inspect(spans::note_caller)
    }

    /// Checks the grants as this node has them now, and records a refusal.
    pub fn authorize(&self, policy: &'static Policy, scope: Scope) -> Result<Caller, Error> {
        let claim = Claim {
            gateway: Arc::clone(&self.gateway),
            policy,
            connection: Arc::clone(&self.connection),
            credential: self.credential.clone(),
            named_tenant: scope.tenant,
            on_path: scope.resource,
            target: scope.target.unwrap_or_else(|| "broker".into()),
            reason: scope.reason,
            preconditions: scope.preconditions,
            traceparent: scope.traceparent,
            tracestate: scope.tracestate,
        };
        let principal = self.principal();
        let known = principal.as_ref().ok().cloned();
        let payer = principal.and_then(|principal| {
            scope.flaw.map_or(Ok(()), Err)?;
            let payer = claim.authorize(principal)?;
            self.check_port(policy).map(|()| payer)
        });
        match payer {
            Ok(payer) => {
                self.connection.belongs_to(&payer);
                Ok(Caller::new(claim, payer))
            }
            Err(error) => {
                let (name, tenant) = known.as_ref().map(|it| (&it.name, &it.tenant)).unzip();
                claim.note_refusal(claim.activity(name, tenant), &error.0);
                Err(error)
            }
        }
    }

    fn check_port(&self, policy: &Policy) -> Result<(), Error> {
        let is_elsewhere =
            self.gateway.settings.has_admin_port && !self.connection.is_to_admin_port;
        if policy.destroys() && is_elsewhere {
            let message =
                "this broker deletes only through its --admin-listen address; use `mq cli` there";
            return Err(Error::new(ErrorCode::Forbidden, message));
        }
        Ok(())
    }
}
