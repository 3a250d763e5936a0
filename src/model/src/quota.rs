//! The quotas that a tenant or a principal can have.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{Name, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Quota {
    PublishRecords,
    PublishBytes,
    ReadBytes,
    Requests,
    StoredBytes,
    Streams,
    ConsumerGroups,
    Connections,
}

/// A quota that is absent has no limit.
pub type Quotas = BTreeMap<Quota, u64>;

impl Quota {
    pub const ALL: [Self; 8] = [
        Self::PublishRecords,
        Self::PublishBytes,
        Self::ReadBytes,
        Self::Requests,
        Self::StoredBytes,
        Self::Streams,
        Self::ConsumerGroups,
        Self::Connections,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::PublishRecords => "publish_records_per_second",
            Self::PublishBytes => "publish_bytes_per_second",
            Self::ReadBytes => "read_bytes_per_second",
            Self::Requests => "requests_per_second",
            Self::StoredBytes => "stored_bytes",
            Self::Streams => "streams",
            Self::ConsumerGroups => "consumer_groups",
            Self::Connections => "connections",
        }
    }

    pub fn is_rate(self) -> bool {
        self <= Self::Requests
    }
}

/// Whose quota it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holder {
    Tenant(Name),
    Principal(Name),
}

impl Holder {
    pub fn kind_and_name(&self) -> (&'static str, &Name) {
        match self {
            Self::Tenant(name) => ("tenant", name),
            Self::Principal(name) => ("principal", name),
        }
    }
}

/// A request that a quota has no room for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excess {
    pub quota: Quota,
    pub holder: Holder,
    pub limit: u64,
    pub used: u64,
    pub requested: u64,
}

impl Excess {
    pub fn check(self) -> Result<(), Refusal> {
        match self.used.saturating_add(self.requested) > self.limit {
            true => Err(Refusal::QuotaExceeded(Box::new(self))),
            false => Ok(()),
        }
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { quota, limit, used, requested, .. }, (kind, name)) =
            (self, self.holder.kind_and_name());
        let remedy = match quota {
            _ if *limit == 0 => "ask an administrator to raise it",
            _ if requested > limit => {
                "that can never fit, so send less at a time, or have the quota raised"
            }
            Quota::Connections => "close a connection, or have the quota raised",
            _ if quota.is_rate() => "slow down, or have the quota raised",
            _ => "remove some, or have the quota raised",
        };
        let quota = quota.as_str();
        write!(
            formatter,
            "the quota {quota} of {kind} '{name}' is {limit}, {used} is in use and this needs {requested}; {remedy}"
        )
    }
}
