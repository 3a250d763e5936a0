//! Selects records by type, key and headers.

use serde::{Deserialize, Serialize};

use crate::{Pattern, format::Record};

/// Matches a record that meets every condition given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub record_type: Option<Pattern>,
    pub key: Option<String>,
    pub headers: Vec<(String, String)>,
}

impl Filter {
    pub fn matches_all(&self) -> bool {
        *self == Self::default()
    }

    pub fn matches(&self, record: &Record<'_>) -> bool {
        let has_type =
            |pattern: &Pattern| record.record_type.is_some_and(|text| pattern.matches(text));
        let has_header = |(name, value): &(String, String)| {
            record.headers.iter().any(|header| header == (name, Some(value.as_bytes())))
        };
        self.record_type.as_ref().is_none_or(has_type)
            && self.key.as_ref().is_none_or(|key| record.key == Some(key.as_bytes()))
            && self.headers.iter().all(has_header)
    }
}
