//! Validated names of tenants, streams and groups.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Refusal, limits};

/// 1 to 249 characters of `A-Z a-z 0-9 . _ -`, and not `.` or `..`. Safe to print as it is, unless
/// it is [a group's](Self::of_group).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Name(Arc<str>);

impl Name {
    /// Checks `text`. `kind` says what it names, for the refusal.
    pub fn new(kind: &str, text: &str) -> Result<Self, Refusal> {
        Self::check(kind, text).map(|()| Self(text.into()))
    }

    /// A group's name is any text that a URL's path can carry, since Kafka's group ids are.
    pub fn of_group(text: &str) -> Result<Self, Refusal> {
        Refusal::check_label("the group's name", text.as_bytes())
            .map_err(|it| Refusal::Invalid(it.to_string()))?;
        match matches!(text, "." | "..") || text.contains(char::is_control) {
            true => Err(Refusal::Invalid(format!(
                "the group's name is {text:?}; use any text without control characters, other than . and .."
            ))),
            false => Ok(Self(text.into())),
        }
    }

    pub fn check(kind: &str, text: &str) -> Result<(), Refusal> {
        let is_allowed = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        let flaw = if let Some(stray) = text.chars().find(|c| !is_allowed(c)) {
            format!("contains {stray:?}")
        } else if text.is_empty() {
            "is empty".to_owned()
        } else if text.len() > limits::NAME_CHARS {
            format!("has {} characters", text.len())
        } else if matches!(text, "." | "..") {
            format!("is {text:?}")
        } else {
            return Ok(());
        };
        Err(Refusal::Invalid(format!(
            "the {kind} name {flaw}; use 1 to {} characters of A-Z a-z 0-9 . _ - (not . or ..)",
            limits::NAME_CHARS
        )))
    }

    /// The tenant that always exists.
    pub fn default_tenant() -> Self {
        Self("default".into())
    }

    pub fn is_default_tenant(&self) -> bool {
        self.as_str() == "default"
    }

    /// For a name that the broker itself gives.
    pub(crate) fn trusted(text: &str) -> Self {
        Self(text.into())
    }

    /// Sorts before every real name, to start a range with.
    pub(crate) fn before_all() -> Self {
        Self("".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A stream's name within its tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StreamName {
    pub tenant: Name,
    pub name: Name,
}

impl fmt::Display for StreamName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_the_rule() {
        for good in ["a", "Orders.eu_1-x", "...", &"x".repeat(249)] {
            assert!(Name::new("stream", good).is_ok(), "{good}");
        }
        for bad in ["", ".", "..", "a/b", "a b", "é", "a\n", &"x".repeat(250)] {
            assert!(Name::new("stream", bad).is_err(), "{bad}");
        }
    }
}
