//! The catalog's tenants, principals and keys.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{
    Action, Excess, Format, Grant, Holder, KeyId, Name, PrincipalId, Quota, Quotas, Refusal, Reply,
    RowKey, Scope, TenantId, Timestamp, limits,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantDef {
    pub id: TenantId,
    pub name: Name,
    pub created_at: Timestamp,
    pub quotas: Quotas,
    /// See [`Catalog::draw_in`].
    #[serde(default)]
    pub last_number: u64,
    /// It rises whenever it is defined anew.
    #[serde(default)]
    pub version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyDef {
    pub id: KeyId,
    /// SHA-256 of the key. A key is 256 random bits, so a slow hash would add nothing.
    pub hash: [u8; 32],
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// A key from an earlier release has none.
    #[serde(default)]
    pub scram: Option<ScramKeys>,
}

/// What checks a key by SCRAM: with SHA-256 and with SHA-512, the stored key and the server's key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScramKeys(pub [(bytes::Bytes, bytes::Bytes); 2]);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrincipalDef {
    pub id: PrincipalId,
    pub name: Name,
    pub tenant: Name,
    /// It stands for a person or a deployment tool, rather than an application.
    pub is_operator: bool,
    pub grants: Vec<Grant>,
    pub quotas: Quotas,
    pub keys: Vec<KeyDef>,
    /// An administrator of its tenant has made it, and not one of the broker.
    #[serde(default)]
    pub is_tenant_made: bool,
    /// It rises whenever it is defined anew.
    #[serde(default)]
    pub version: u64,
}

impl PrincipalDef {
    /// The names of the broker's own principals start with this.
    pub const RESERVED_PREFIX: &str = "mq.";

    /// An administrator of the whole broker that is not stored.
    pub fn built_in(name: &str) -> Self {
        Self {
            id: PrincipalId::BUILT_IN,
            name: Name::trusted(&format!("{}{name}", Self::RESERVED_PREFIX)),
            tenant: Name::default_tenant(),
            is_operator: true,
            grants: vec![Grant { action: Action::Admin, scope: Scope::All, all_tenants: false }],
            quotas: Quotas::new(),
            keys: Vec::new(),
            is_tenant_made: false,
            version: 0,
        }
    }

    /// Whether it has any of `actions` on `stream`.
    pub fn may(&self, actions: &[Action], stream: &str) -> bool {
        self.grants.iter().any(|grant| grant.allows(actions) && grant.scope.covers(stream))
    }

    /// Where it has `action`.
    pub fn scopes(&self, action: Action) -> Vec<Scope> {
        self.grants.iter().filter(|it| it.allows(&[action])).map(|it| it.scope.clone()).collect()
    }

    /// Whether it has any of `actions` on any stream.
    pub fn may_somewhere(&self, actions: &[Action]) -> bool {
        self.grants.iter().any(|grant| grant.allows(actions))
    }

    pub fn is_admin(&self) -> bool {
        self.may_somewhere(&[])
    }

    /// An administrator in the tenant `default` administers all tenants, and the broker.
    pub fn is_broker_admin(&self) -> bool {
        self.is_admin() && self.tenant.is_default_tenant()
    }
}

/// What is `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrincipalPatch {
    pub is_operator: Option<bool>,
    pub grants: Option<Vec<Grant>>,
    pub quotas: Option<Quotas>,
}

/// A principal is named with its tenant, so that a command can't reach one in another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessCommand {
    PutTenant { name: Name, quotas: Option<Quotas> },
    DeleteTenant { name: Name },
    PutPrincipal { tenant: Name, name: Name, patch: PrincipalPatch },
    DeletePrincipal { tenant: Name, name: Name },
    AddKey { tenant: Name, principal: Name, key: KeyDef },
    DeleteKey { tenant: Name, principal: Name, key: KeyId },
}

#[derive(Clone, Debug)]
pub(super) struct Access {
    tenants: BTreeMap<Name, Arc<TenantDef>>,
    /// By name and tenant.
    principals: BTreeMap<(Name, Name), Arc<PrincipalDef>>,
    principal_ids: BTreeMap<PrincipalId, Arc<PrincipalDef>>,
    key_owners: BTreeMap<KeyId, Arc<PrincipalDef>>,
}

impl Default for Access {
    fn default() -> Self {
        let name = Name::default_tenant();
        let def = TenantDef {
            id: TenantId(0),
            name: name.clone(),
            created_at: Timestamp(0),
            last_number: 0,
            version: 0,
            quotas: Quotas::new(),
        };
        Self {
            tenants: [(name, Arc::new(def))].into(),
            principals: BTreeMap::new(),
            principal_ids: BTreeMap::new(),
            key_owners: BTreeMap::new(),
        }
    }
}

fn invalid<T>(message: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Invalid(message.into()))
}

impl Catalog {
    pub fn tenant(&self, name: &Name) -> Result<&Arc<TenantDef>, Refusal> {
        self.access.tenants.get(name).ok_or_else(|| Refusal::TenantNotFound(name.clone()))
    }

    pub fn tenants(&self) -> impl Iterator<Item = &Arc<TenantDef>> {
        self.access.tenants.values()
    }

    pub fn principal(&self, tenant: &Name, name: &Name) -> Result<&Arc<PrincipalDef>, Refusal> {
        let found = self.access.principals.get(&(name.clone(), tenant.clone()));
        found.ok_or_else(|| Refusal::PrincipalNotFound(name.clone()))
    }

    pub fn principal_by_id(&self, id: PrincipalId) -> Option<&Arc<PrincipalDef>> {
        self.access.principal_ids.get(&id)
    }

    /// In any tenant.
    pub fn principals_named(
        &self,
        name: &Name,
    ) -> impl Iterator<Item = &Arc<PrincipalDef>> + use<'_> {
        let from = self.access.principals.range((name.clone(), Name::before_all())..);
        let name = name.clone();
        from.map(|(_, def)| def).take_while(move |it| it.name == name)
    }

    /// By name.
    pub fn principals(&self) -> impl Iterator<Item = &Arc<PrincipalDef>> {
        self.access.principals.values()
    }

    pub fn owner_of_key(&self, key: KeyId) -> Option<&Arc<PrincipalDef>> {
        self.access.key_owners.get(&key)
    }

    /// Gives a new id, and a number from the tenant's own counter. Only that is shown, since the
    /// gaps between ids would tell one tenant of another's activity.
    pub(super) fn draw_in(&mut self, tenant: &Name, dirty: &mut BTreeSet<RowKey>) -> (u64, u64) {
        let id = self.draw_id(dirty);
        let def = self.access.tenants.get_mut(tenant).filter(|_| self.format >= Format::V2);
        let Some(def) = def.map(Arc::make_mut) else { return (id, id) };
        def.last_number += 1;
        dirty.insert(RowKey::Tenant(def.id));
        (id, def.last_number)
    }

    /// Numbers go on above the ids that have been shown.
    pub(crate) fn start_numbering(&mut self) {
        self.access
            .tenants
            .values_mut()
            .for_each(|it| Arc::make_mut(it).last_number = self.last_id);
    }

    /// How many `Streams` or `ConsumerGroups` a tenant has, or those of them that `creator` made.
    pub fn count(&self, quota: Quota, tenant: &Name, creator: Option<PrincipalId>) -> u64 {
        let is_counted = |made_by: &PrincipalId| creator.is_none_or(|it| it == *made_by);
        let streams = self.streams(tenant, None);
        let count = match quota {
            Quota::Streams => streams.map(|it| it.creator).filter(is_counted).count(),
            _ => {
                let groups = |id| {
                    self.groups(id)
                        .map(|it| it.creator)
                        .chain(self.subscriptions(id).map(|it| it.creator))
                };
                streams.flat_map(|it| groups(it.id)).filter(is_counted).count()
            }
        };
        count as u64
    }

    /// Refuses one more of `Streams` or `ConsumerGroups` if the tenant or `by` has no room for it.
    pub(super) fn check_quota(
        &self,
        quota: Quota,
        tenant: &Name,
        by: PrincipalId,
    ) -> Result<(), Refusal> {
        let check = |quotas: &Quotas, holder, creator| match quotas.get(&quota) {
            Some(&limit) => Excess {
                quota,
                holder,
                limit,
                used: self.count(quota, tenant, creator),
                requested: 1,
            }
            .check(),
            None => Ok(()),
        };
        check(&self.tenant(tenant)?.quotas, Holder::Tenant(tenant.clone()), None)?;
        let principal = self.principal_by_id(by).filter(|it| it.tenant == *tenant);
        principal
            .map_or(Ok(()), |it| check(&it.quotas, Holder::Principal(it.name.clone()), Some(by)))
    }

    pub(super) fn change_access(
        &mut self,
        now: Timestamp,
        command: AccessCommand,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let changed = match command {
            AccessCommand::PutTenant { name, quotas } => {
                return Ok(self.put_tenant(now, name, quotas, dirty));
            }
            AccessCommand::DeleteTenant { name } => return self.delete_tenant(&name, dirty),
            AccessCommand::PutPrincipal { tenant, name, patch } => {
                return self.put_principal(tenant, name, patch, by, dirty);
            }
            AccessCommand::DeletePrincipal { tenant, name } => {
                dirty.insert(RowKey::Principal(self.principal_in(&tenant, &name)?.id));
                self.remove_principal(&tenant, &name);
                return Ok(Reply::Done);
            }
            AccessCommand::AddKey { tenant, principal, key } => {
                let mut def = self.principal_in(&tenant, &principal)?;
                if def.keys.len() >= limits::KEYS_PER_PRINCIPAL {
                    return invalid(format!(
                        "the principal has the most keys allowed, {}; revoke one",
                        def.keys.len()
                    ));
                }
                if self.owner_of_key(key.id).is_some() {
                    return invalid("the new key's id is taken; try again");
                }
                def.keys.push(key);
                def
            }
            AccessCommand::DeleteKey { tenant, principal, key } => {
                let mut def = self.principal_in(&tenant, &principal)?;
                def.keys.remove(
                    def.keys.iter().position(|it| it.id == key).ok_or(Refusal::KeyNotFound)?,
                );
                def
            }
        };
        dirty.insert(RowKey::Principal(changed.id));
        self.set_principal(changed);
        Ok(Reply::Done)
    }

    fn principal_in(&self, tenant: &Name, name: &Name) -> Result<PrincipalDef, Refusal> {
        self.principal(tenant, name).map(|it| PrincipalDef::clone(it))
    }

    fn put_tenant(
        &mut self,
        now: Timestamp,
        name: Name,
        quotas: Option<Quotas>,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Reply {
        let (mut def, reply) = match self.tenant(&name) {
            Ok(existing) => (TenantDef::clone(existing), Reply::Done),
            Err(_) => (
                TenantDef {
                    id: TenantId(self.draw_id(dirty)),
                    name,
                    created_at: now,
                    last_number: 0,
                    version: 0,
                    quotas: Quotas::new(),
                },
                Reply::Created,
            ),
        };
        def.quotas = quotas.unwrap_or(def.quotas);
        dirty.insert(RowKey::Tenant(def.id));
        self.set_tenant(def);
        reply
    }

    fn delete_tenant(
        &mut self,
        name: &Name,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        let id = self.tenant(name)?.id;
        if name.is_default_tenant() {
            return invalid("the tenant default always exists");
        }
        let contents = [
            ("streams", self.streams(name, None).next().is_some()),
            ("routers or other flows", self.flows().any(|it| it.tenant == *name)),
            ("exchanges or their bindings", self.topology.has_definitions(name)),
            ("principals", self.principals().any(|it| it.tenant == *name)),
        ];
        if let Some((what, _)) = contents.into_iter().find(|(_, has_any)| *has_any) {
            return Err(Refusal::TenantNotEmpty(name.clone(), what.into()));
        }
        dirty.insert(RowKey::Tenant(id));
        self.access.tenants.remove(name);
        Ok(Reply::Done)
    }

    fn put_principal(
        &mut self,
        tenant: Name,
        name: Name,
        patch: PrincipalPatch,
        by: PrincipalId,
        dirty: &mut BTreeSet<RowKey>,
    ) -> Result<Reply, Refusal> {
        self.tenant(&tenant)?;
        if name.as_str().starts_with(PrincipalDef::RESERVED_PREFIX) {
            return invalid(format!(
                "names that start with {} are the broker's own; choose another",
                PrincipalDef::RESERVED_PREFIX
            ));
        }
        let grants = patch.grants.as_deref().unwrap_or_default();
        Refusal::check_range("the number of grants", grants.len() as u64, 0..=limits::GRANTS)?;
        for (index, grant) in grants.iter().enumerate() {
            grant.check(&tenant).map_err(|it| it.within(format_args!("grants[{index}]")))?;
        }
        if self.format == Format::V1 && self.principals_named(&name).any(|it| it.tenant != tenant) {
            return Err(Refusal::PrincipalAmbiguous(name));
        }
        let (mut def, reply) = match self.principal(&tenant, &name) {
            Ok(existing) => (PrincipalDef::clone(existing), Reply::Done),
            Err(_) => {
                let (id, (grants, quotas, keys)) =
                    (PrincipalId(self.draw_id(dirty)), Default::default());
                let is_tenant_made = self.format >= Format::V2
                    && by != PrincipalId::BUILT_IN
                    && self.principal_by_id(by).is_none_or(|it| !it.is_broker_admin());
                (
                    PrincipalDef {
                        id,
                        name,
                        tenant,
                        is_operator: false,
                        grants,
                        quotas,
                        keys,
                        is_tenant_made,
                        version: 0,
                    },
                    Reply::Created,
                )
            }
        };
        def.is_operator = patch.is_operator.unwrap_or(def.is_operator);
        def.grants = patch.grants.unwrap_or(def.grants);
        def.quotas = patch.quotas.unwrap_or(def.quotas);
        dirty.insert(RowKey::Principal(def.id));
        self.set_principal(def);
        Ok(reply)
    }

    fn remove_principal(&mut self, tenant: &Name, name: &Name) {
        if let Some(def) = self.access.principals.remove(&(name.clone(), tenant.clone())) {
            self.access.principal_ids.remove(&def.id);
            def.keys.iter().for_each(|key| drop(self.access.key_owners.remove(&key.id)));
        }
    }

    pub(crate) fn set_tenant(&mut self, def: TenantDef) {
        self.access.tenants.insert(def.name.clone(), Arc::new(def));
    }

    pub(crate) fn set_principal(&mut self, def: PrincipalDef) {
        self.remove_principal(&def.tenant, &def.name);
        let def = Arc::new(def);
        self.access.key_owners.extend(def.keys.iter().map(|key| (key.id, Arc::clone(&def))));
        self.access.principal_ids.insert(def.id, Arc::clone(&def));
        self.access.principals.insert((def.name.clone(), def.tenant.clone()), def);
    }
}
