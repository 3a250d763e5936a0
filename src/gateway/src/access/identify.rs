//! From a request's credential to its principal.

use std::sync::{Arc, LazyLock};

use mq_actors::clock;
use mq_api::ErrorCode;
use mq_model::{Name, PrincipalDef, Refusal, Timestamp};

use super::keys::Presented;
use crate::{AuthMode, Connection, Error, Gateway};

static LOCAL: LazyLock<Arc<PrincipalDef>> =
    LazyLock::new(|| PrincipalDef::built_in("local").into());
static ADMIN: LazyLock<Arc<PrincipalDef>> =
    LazyLock::new(|| PrincipalDef::built_in("admin").into());

/// A principal as a proxy or the trust file names it: `tenant/name`, or only its name.
#[derive(Clone, Debug)]
pub struct PrincipalName {
    pub(super) tenant: Option<Name>,
    pub(super) name: Name,
}

impl PrincipalName {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let (tenant, name) =
            text.split_once('/').map_or((None, text), |(tenant, name)| (Some(tenant), name));
        Ok(Self {
            tenant: tenant.map(|it| Name::new("tenant", it)).transpose()?,
            name: Name::new("principal", name)?,
        })
    }
}

/// What a request offers besides its connection. It is kept so that it can be checked again.
#[derive(Clone, Default)]
pub struct Credential {
    key: Option<Presented>,
    /// Whom a proxy says that it is from, if it says that exactly once.
    asserted: Option<PrincipalName>,
}

fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unauthenticated, message)
}

impl Credential {
    pub fn new(key: Option<&[u8]>, asserted: Option<PrincipalName>) -> Self {
        Self { key: key.map(Presented::new), asserted }
    }

    pub(super) fn of(key: Presented) -> Self {
        Self { key: Some(key), asserted: None }
    }

    /// When its key runs out, if `principal` has that and it does.
    pub fn expires_at(&self, principal: &PrincipalDef) -> Option<Timestamp> {
        principal.keys.iter().find(|it| Some(it.id) == self.key.and_then(|key| key.id))?.expires_at
    }

    pub(crate) fn identify(
        &self,
        gateway: &Gateway,
        connection: &Connection,
    ) -> Result<Arc<PrincipalDef>, Error> {
        let is_admin = |key: &Presented| {
            gateway.secrets.current().admin_key.as_ref().is_some_and(|(hash, _)| key.matches(hash))
        };
        match gateway.settings.auth_mode {
            AuthMode::InsecureLocal => Ok(Arc::clone(&LOCAL)),
            _ if self.key.as_ref().is_some_and(is_admin) => Ok(Arc::clone(&ADMIN)),
            AuthMode::ApiKey => self.by_key(gateway),
            AuthMode::TrustedHeader => self.by_header(gateway, connection),
            AuthMode::Mtls => by_certificate(gateway, connection),
        }
    }

    fn by_key(&self, gateway: &Gateway) -> Result<Arc<PrincipalDef>, Error> {
        let key = self.key.ok_or_else(|| refusal("this broker needs an API key; send it as Authorization: Bearer KEY, or as X-API-Key"))?;
        let owner = key.id.and_then(|id| {
            gateway.broker.with_catalog(|catalog| catalog.owner_of_key(id).cloned())
        });
        let known = owner.as_ref().and_then(|owner| {
            owner.keys.iter().find(|it| Some(it.id) == key.id && key.matches(&it.hash))
        });
        match (known.map(|it| it.expires_at), owner) {
            (Some(Some(at)), _) if at <= clock::now() => {
                Err(refusal("this API key has expired; ask an administrator for a new one"))
            }
            (Some(_), Some(owner)) => Ok(owner),
            _ => Err(refusal(
                "this API key is wrong or has been revoked; check it, or ask an administrator for a new one",
            )),
        }
    }

    fn by_header(
        &self,
        gateway: &Gateway,
        connection: &Connection,
    ) -> Result<Arc<PrincipalDef>, Error> {
        if !gateway
            .settings
            .trusted_proxies
            .iter()
            .any(|network| network.contains(&connection.address))
        {
            return Err(refusal(format!(
                "{} is not one of this broker's trusted proxies; go through one",
                connection.address
            )));
        }
        let header = &gateway.settings.trusted_header;
        stored(
            gateway,
            self.asserted.as_ref().ok_or_else(|| {
                refusal(format!("the proxy must name one principal in the header {header}"))
            })?,
        )
    }
}

fn by_certificate(gateway: &Gateway, connection: &Connection) -> Result<Arc<PrincipalDef>, Error> {
    let secrets = gateway.secrets.current();
    let certificate = connection
        .certificate
        .as_ref()
        .ok_or_else(|| refusal("this broker needs a client certificate; connect with one"))?;
    if !secrets.tls.as_ref().is_some_and(|tls| certificate.is_still_valid(tls, clock::now())) {
        return Err(refusal("this client certificate is no longer valid; connect with a new one"));
    }
    match secrets.trust.principal(&certificate.parsed) {
        Some(PrincipalName { tenant: None, name }) if *name == ADMIN.name => Ok(Arc::clone(&ADMIN)),
        Some(name) => stored(gateway, name),
        None => {
            Err(refusal("this client certificate is not in the broker's trust file; have it added"))
        }
    }
}

/// A name without a tenant never means a principal that a tenant has made, or that could take it over.
fn stored(
    gateway: &Gateway,
    PrincipalName { tenant, name }: &PrincipalName,
) -> Result<Arc<PrincipalDef>, Error> {
    let found = gateway.broker.with_catalog(|catalog| {
        let named = catalog
            .principals_named(name)
            .filter(|it| tenant.as_ref().map_or(!it.is_tenant_made, |own| *own == it.tenant));
        named.min_by_key(|it| it.id).cloned()
    });
    found.ok_or_else(|| {
        refusal(format!("principal '{name}' does not exist; ask an administrator to create it, or to name it as TENANT/NAME"))
    })
}
