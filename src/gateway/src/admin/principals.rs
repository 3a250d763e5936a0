//! Administering tenants, principals and keys. The audit event goes to the tenant that is changed.

use std::sync::Arc;

use mq_actors::clock;
use mq_api::{ErrorCode, KeyRequest};
use mq_model::{
    AccessCommand, Grant, KeyDef, Name, Precondition, PrincipalDef, PrincipalPatch, Quotas,
    Refusal, Timestamp,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Caller, Error, access::scram_keys, new_key, parse_key_id};

impl Caller {
    /// Whether an administrator's lists include `tenant` and its principals.
    pub fn sees_tenant(&self, tenant: &Name) -> bool {
        self.confined_to().is_none_or(|only| only == tenant)
    }

    async fn change_access(
        &self,
        tenant: &Name,
        command: AccessCommand,
        detail: &impl Serialize,
    ) -> Result<bool, Error> {
        Ok(self.broker().access().change(command, self.author_in(tenant, detail)).await?)
    }

    /// Creates a tenant, or replaces its quotas. Says whether it was created.
    pub async fn put_tenant(
        &self,
        name: &Name,
        quotas: Option<Quotas>,
        detail: &impl Serialize,
    ) -> Result<bool, Error> {
        self.change_access(name, AccessCommand::PutTenant { name: name.clone(), quotas }, detail)
            .await
    }

    pub async fn delete_tenant(&self, name: &Name) -> Result<(), Error> {
        let delete = AccessCommand::DeleteTenant { name: name.clone() };
        self.change_access(name, delete, &()).await.map(drop)
    }

    /// A tenant's administrator finds only that tenant's principals. The broker's administrator
    /// gets the one in its own tenant, or else the only one of that name.
    pub fn find_principal(&self, name: &Name) -> Result<Arc<PrincipalDef>, Refusal> {
        self.broker().with_catalog(|catalog| {
            let mut shown =
                catalog.principals_named(name).filter(|it| self.sees_tenant(&it.tenant));
            match (catalog.principal(self.tenant(), name), shown.next(), shown.next()) {
                (Ok(def), ..) | (_, Some(def), None) => Ok(Arc::clone(def)),
                (_, Some(_), Some(_)) => Err(Refusal::PrincipalAmbiguous(name.clone())),
                (Err(missing), None, _) => Err(missing),
            }
        })
    }

    /// Creates or changes a principal, and says whether it was created. Without `tenant`, an
    /// existing principal stays in its own and a new one goes into the caller's.
    pub async fn put_principal(
        &self,
        tenant: Option<Name>,
        name: &Name,
        patch: impl FnOnce() -> Result<PrincipalPatch, Refusal>,
        detail: &impl Serialize,
    ) -> Result<(bool, Arc<PrincipalDef>), Error> {
        let tenant = match tenant {
            Some(tenant) => tenant,
            None => match self.find_principal(name) {
                Err(Refusal::PrincipalNotFound(_)) => self.tenant().clone(),
                found => found?.tenant.clone(),
            },
        };
        // A caller that may not reach the tenant is told that, whatever else is wrong.
        self.require_tenant(&tenant)?;
        let put = AccessCommand::PutPrincipal {
            tenant: tenant.clone(),
            name: name.clone(),
            patch: patch()?,
        };
        let created = self.change_access(&tenant, put, detail).await?;
        Ok((created, self.broker().with_catalog(|it| it.principal(&tenant, name).cloned())?))
    }

    /// Changes the grants of a principal in its own tenant, creating it if needed.
    pub async fn edit_grants(
        &self,
        name: &Name,
        edit: impl Fn(&mut Vec<Grant>),
    ) -> Result<(), Error> {
        loop {
            let known =
                self.broker().with_catalog(|it| it.principal(self.tenant(), name).cloned()).ok();
            let mut grants = known.as_ref().map(|it| it.grants.clone()).unwrap_or_default();
            edit(&mut grants);
            let shown = grants
                .iter()
                .map(|it| json!({"action": it.action.as_str(), "streams": it.scope.to_string()}));
            let detail = json!({"grants": Value::from_iter(shown)});
            let mut by =
                self.author_as((self.policy.action, &format!("principal:{name}")), None, &detail);
            by.preconditions = vec![known.map_or(Precondition::Differs(None), |it| {
                Precondition::Matches(Some(vec![it.version]))
            })];
            let patch = PrincipalPatch { grants: Some(grants), ..PrincipalPatch::default() };
            let put = AccessCommand::PutPrincipal {
                tenant: self.tenant().clone(),
                name: name.clone(),
                patch,
            };
            match self.broker().access().change(put, by).await.map_err(Error::from) {
                // Another change has come first, and this node has it now.
                Err(Error(it)) if it.code == ErrorCode::PreconditionFailed => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    pub async fn delete_principal(&self, name: Name) -> Result<(), Error> {
        let tenant = self.find_principal(&name)?.tenant.clone();
        let delete = AccessCommand::DeletePrincipal { tenant: tenant.clone(), name };
        self.change_access(&tenant, delete, &()).await.map(drop)
    }

    /// Gives the new key and its secret, which is not stored.
    pub async fn create_key(
        &self,
        principal: Name,
        request: &KeyRequest,
        detail: impl FnOnce(&KeyDef) -> Value,
    ) -> Result<(KeyDef, String), Error> {
        let (tenant, now) = (self.find_principal(&principal)?.tenant.clone(), clock::now());
        let expires_at = match (request.expires_at, request.expires_in_ms) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("give expires_at or expires_in_ms, not both"));
            }
            (at, ms) => {
                at.map(|at| Timestamp(at.timestamp_millis())).or(ms.map(|ms| now.plus_ms(ms)))
            }
        };
        if expires_at.is_some_and(|at| at <= now) {
            return Err(Error::invalid(
                "the key would have expired already; give a time in the future",
            ));
        }
        let (id, hash, secret) = new_key().map_err(|error| {
            Error::new(ErrorCode::Unavailable, format!("the system gave no random bytes: {error}"))
        })?;
        let scram = Some(scram_keys(principal.as_str(), secret.as_bytes()));
        let key = KeyDef { id, hash, created_at: now, expires_at, scram };
        let detail = detail(&key);
        let add = AccessCommand::AddKey { tenant: tenant.clone(), principal, key: key.clone() };
        self.change_access(&tenant, add, &detail).await.map(|_| (key, secret))
    }

    pub async fn revoke_key(&self, principal: Name, key_id: &str) -> Result<(), Error> {
        let tenant = self.find_principal(&principal)?.tenant.clone();
        let key = parse_key_id(key_id).ok_or(Refusal::KeyNotFound)?;
        let delete = AccessCommand::DeleteKey { tenant: tenant.clone(), principal, key };
        self.change_access(&tenant, delete, &()).await.map(drop)
    }
}
