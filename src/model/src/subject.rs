//! Dotted names, such as record types and signal subjects, and the patterns that match them.

use serde::{Deserialize, Serialize};

use crate::Refusal;

/// In a pattern, `*` matches one part and a final `>` matches one or more.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Pattern(String);

impl Pattern {
    /// Checks `text`. `field` says what it is, for the refusal.
    pub fn new(field: &str, text: String) -> Result<Self, Refusal> {
        Refusal::check_label(field, text.as_bytes())?;
        let flaw = if text.split('.').any(|part| part.len() > 1 && part.contains(['*', '>'])) {
            "a wildcard must be a whole part, as in orders.*.eu"
        } else if text.split('.').rev().skip(1).any(|part| part == ">") {
            "'>' matches the rest, so it must be the last part"
        } else {
            return Ok(Self(text));
        };
        Err(Refusal::Invalid(format!("{field} is {text:?}: {flaw}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn has_wildcard(&self) -> bool {
        self.0.contains(['*', '>'])
    }

    pub fn matches(&self, text: &str) -> bool {
        let mut parts = text.split('.');
        for wanted in self.0.split('.') {
            match parts.next() {
                Some(_) if wanted == ">" => return true,
                Some(part) if wanted == "*" || wanted == part => {}
                _ => return false,
            }
        }
        parts.next().is_none()
    }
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
            assert_eq!(Pattern(pattern.into()).matches(text), expected, "{pattern} on {text}");
        }
    }

    #[test]
    fn misplaced_wildcards_are_refused() {
        for pattern in ["", "orders*", "a.>.b", "a.>>"] {
            assert!(Pattern::new("type", pattern.into()).is_err(), "{pattern}");
        }
    }
}
