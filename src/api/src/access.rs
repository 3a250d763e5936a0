//! Tenants, principals, their grants and quotas, and API keys.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

/// The request header with which an administrator acts in another tenant.
pub const TENANT_HEADER: &str = "x-tenant";
/// The request header that says why a change is made, for the audit log.
pub const REASON_HEADER: &str = "x-reason";
/// The header in which a trusted proxy names the principal, unless the broker is set to another.
pub const PRINCIPAL_HEADER: &str = "x-mq-principal";

words! {
    Action {
        /// Publish records and send signals.
        Publish = "publish",
        /// Read records, use groups and subscriptions, and listen for signals.
        Consume = "consume",
        /// Create and change streams, subscriptions and routers.
        Manage = "manage",
        /// See settings, counts and metrics, but no payload.
        Observe = "observe",
        /// Delete streams and discard dead letters.
        Purge = "purge",
        /// All of those, and administer the tenant. In the tenant `default`, the whole broker.
        Admin = "admin",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

requests! {
    /// One that is left out has no limit.
    pub struct Quotas {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub publish_records_per_second: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub publish_bytes_per_second: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub read_bytes_per_second: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub requests_per_second: Option<u64>,
        /// For a principal: in the streams that it may publish to.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stored_bytes: Option<u64>,
        /// For a principal: those that it created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub streams: Option<u64>,
        /// Groups and subscriptions. For a principal: those that it created.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_groups: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub connections: Option<u64>,
    }

    pub struct TenantSettings {
        /// If given, it replaces all of the tenant's quotas.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub quotas: Option<Quotas>,
    }

    pub struct Grant {
        pub action: Action,
        /// A name, `prefix*` or `*`. It covers the subjects of signals too. Optional for `admin` and `observe`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub streams: Option<String>,
        /// With `observe` on `*` in the tenant `default`: also see the metrics of other tenants.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub all_tenants: Option<bool>,
    }

    /// A field that is given is replaced whole, and one that is left out stays as it is.
    pub struct PrincipalSettings {
        /// Default: the tenant that the caller acts in. It can't be changed later.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tenant: Option<String>,
        /// It is a person or a deployment tool, so `mq cli doctor` accepts `admin` for it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub operator: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub grants: Option<Vec<Grant>>,
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub quotas: Option<Quotas>,
    }

    /// With neither field, the key does not expire.
    pub struct KeyRequest {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expires_at: Option<DateTime<Utc>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expires_in_ms: Option<u64>,
    }
}

setters!(Quotas {
    publish_records_per_second: u64,
    publish_bytes_per_second: u64,
    read_bytes_per_second: u64,
    requests_per_second: u64,
    stored_bytes: u64,
    streams: u64,
    consumer_groups: u64,
    connections: u64
});
setters!(TenantSettings { quotas: Quotas });
setters!(Grant { all_tenants: bool });
setters!(PrincipalSettings { operator: bool, grants: Vec<Grant>, quotas: Quotas; tenant: String });
setters!(KeyRequest { expires_at: DateTime<Utc>, expires_in_ms: u64 });

impl Grant {
    pub fn new(action: Action, streams: impl Into<String>) -> Self {
        Self { action, streams: Some(streams.into()), all_tenants: None }
    }
}

responses! {
    pub struct TenantInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        /// The limits that are set, by name.
        pub quotas: BTreeMap<String, u64>,
        /// What is in use of each quota. For a rate, that is in the last second or so.
        pub usage: BTreeMap<String, u64>,
    }

    pub struct TenantList {
        pub tenants: Vec<TenantInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct GrantInfo {
        pub action: Action,
        pub streams: String,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub all_tenants: bool,
    }

    pub struct PrincipalInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub tenant: String,
        pub operator: bool,
        pub grants: Vec<GrantInfo>,
        /// The limits that are set, by name.
        pub quotas: BTreeMap<String, u64>,
        /// What is in use of each quota. For a rate, that is in the last second or so.
        pub usage: BTreeMap<String, u64>,
        pub keys: Vec<KeyInfo>,
    }

    pub struct PrincipalList {
        pub principals: Vec<PrincipalInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }

    pub struct KeyInfo {
        pub key_id: String,
        /// Only in the answer that creates it. The broker keeps just its hash.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub key: Option<String>,
        pub created_at: DateTime<Utc>,
        pub expires_at: Option<DateTime<Utc>>,
    }

    pub struct KeyList {
        pub keys: Vec<KeyInfo>,
        /// Always `null`.
        pub next_page: Option<String>,
    }

    /// Whom the broker takes a caller for.
    pub struct Identity {
        pub principal: String,
        /// The tenant that it acts in.
        pub tenant: String,
        pub grants: Vec<GrantInfo>,
        /// Whether it administers all tenants, and the broker.
        pub broker_admin: bool,
    }
}
