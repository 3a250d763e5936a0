//! Selects records by type, key and headers.

use serde::{Deserialize, Serialize};

use crate::{Refusal, format::Record};

/// Matches a record that meets every condition given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    type_pattern: Option<String>,
    key: Option<String>,
    headers: Vec<(String, String)>,
}

impl Filter {
    /// In the dotted `type_pattern`, `*` matches one part and a final `>` matches one or more.
    pub fn new(
        type_pattern: Option<String>,
        key: Option<String>,
        headers: Vec<(String, String)>,
    ) -> Result<Self, Refusal> {
        if let Some(pattern) = &type_pattern {
            check_pattern(pattern)?;
        }
        Ok(Self { type_pattern, key, headers })
    }

    pub fn matches(&self, record: &Record<'_>) -> bool {
        let has_type =
            |pattern| record.record_type.is_some_and(|text| pattern_matches(pattern, text));
        let has_header = |(name, value): &(String, String)| {
            record.headers.iter().any(|header| header == (name, Some(value.as_bytes())))
        };
        self.type_pattern.as_deref().is_none_or(has_type)
            && self.key.as_ref().is_none_or(|key| record.key == Some(key.as_bytes()))
            && self.headers.iter().all(has_header)
    }
}

fn check_pattern(pattern: &str) -> Result<(), Refusal> {
    Refusal::check_label("filter.type", pattern.as_bytes())?;
    let flaw = if pattern.split('.').any(|part| part.len() > 1 && part.contains(['*', '>'])) {
        "a wildcard must be a whole part, as in orders.*.eu"
    } else if pattern.split('.').rev().skip(1).any(|part| part == ">") {
        "'>' matches the rest, so it must be the last part"
    } else {
        return Ok(());
    };
    Err(Refusal::Invalid(format!("filter.type is {pattern:?}: {flaw}")))
}

fn pattern_matches(pattern: &str, text: &str) -> bool {
    let mut parts = text.split('.');
    for wanted in pattern.split('.') {
        match parts.next() {
            Some(_) if wanted == ">" => return true,
            Some(part) if wanted == "*" || wanted == part => {}
            _ => return false,
        }
    }
    parts.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_one_part_or_the_rest() {
        for (pattern, text, expected) in [
            ("orders.*.eu", "orders.new.eu", true),
            ("orders.*.eu", "orders.eu", false),
            ("orders.*", "orders.new.eu", false),
            ("orders.>", "orders.new.eu", true),
            ("orders.>", "orders", false),
            (">", "orders", true),
            ("orders", "Orders", false),
        ] {
            assert_eq!(pattern_matches(pattern, text), expected, "{pattern} on {text}");
        }
    }

    #[test]
    fn misplaced_wildcards_are_refused() {
        for pattern in ["", "orders*", "a.>.b", "a.>>"] {
            assert!(check_pattern(pattern).is_err(), "{pattern}");
        }
    }
}
