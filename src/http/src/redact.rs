//! What a bundle leaves out, and the count of that.

use std::collections::{BTreeMap, HashMap};

use mq_model::{Name, PrincipalDef, Scope};
use serde_json::{Value, json};

/// The labels of metrics that hold users' names.
const NAMING_LABELS: [&str; 14] = [
    "node",
    "binding",
    "tenant",
    "stream",
    "group",
    "subscription",
    "router",
    "tap",
    "detour",
    "proxy",
    "probe",
    "schedule",
    "bridge",
    "replay",
];

#[derive(Debug, Default)]
pub struct Redactor {
    anonymize: bool,
    aliases: HashMap<String, String>,
    counts: BTreeMap<&'static str, u64>,
}

impl Redactor {
    pub fn new(anonymize: bool) -> Self {
        Self { anonymize, ..Self::default() }
    }

    /// Stands in for something that is never shown, if there is one.
    pub fn hide(&mut self, what: &'static str, is_present: bool) -> Value {
        if !is_present {
            return Value::Null;
        }
        *self.counts.entry(what).or_default() += 1;
        "(redacted)".into()
    }

    /// Free text, in which a name could be anywhere.
    pub fn text(&mut self, text: impl ToString) -> Value {
        if self.anonymize {
            self.hide("texts_that_may_hold_names", true)
        } else {
            text.to_string().into()
        }
    }

    /// The same name gets the same alias throughout a bundle.
    pub fn name(&mut self, name: impl ToString) -> String {
        let (name, next) = (name.to_string(), self.aliases.len() + 1);
        let is_built_in = ["admin", "local", "system", "self"]
            .iter()
            .any(|it| name.strip_prefix(PrincipalDef::RESERVED_PREFIX) == Some(it));
        if !self.anonymize || is_built_in || name == Name::default_tenant().as_str() || name == "*"
        {
            return name;
        }
        self.aliases.entry(name).or_insert_with(|| format!("name-{next}")).clone()
    }

    pub fn scope(&mut self, scope: &Scope) -> String {
        match scope {
            Scope::Prefix(prefix) => format!("{}*", self.name(prefix)),
            other => self.name(other),
        }
    }

    /// A target such as `subscription:orders/mail`.
    pub fn target(&mut self, target: &str) -> String {
        let Some((kind, names)) = target.split_once(':') else { return target.to_owned() };
        let is_partition = |index: usize| kind == "stream" && index > 0;
        let names: Vec<_> = names
            .splitn(2, '/')
            .enumerate()
            .map(|(index, it)| if is_partition(index) { it.to_owned() } else { self.name(it) })
            .collect();
        format!("{kind}:{}", names.join("/"))
    }

    pub fn metrics(&mut self, text: &str) -> String {
        // Only label values are quoted, so every second piece is one. No name has control characters.
        let text = text.replace(r"\\", "\u{1}").replace("\\\"", "\u{2}");
        let mut pieces: Vec<String> = text.split('"').map(str::to_owned).collect();
        for pair in pieces.chunks_exact_mut(2) {
            let label = pair[0].trim_end_matches('=').rsplit(['{', ',']).next().unwrap_or_default();
            if NAMING_LABELS.contains(&label) {
                pair[1] = self.name(&pair[1]);
            } else if ["holder", "target"].contains(&label) {
                pair[1] = self.target(&pair[1]);
            }
        }
        pieces.join("\"").replace('\u{1}', r"\\").replace('\u{2}', "\\\"")
    }

    pub fn summary(self) -> Value {
        json!({
            "never_collected": ["payloads", "record keys", "record headers", "message ids", "API keys and their hashes", "certificates and private keys"],
            "payloads_included": false,
            "anonymized": self.anonymize,
            "names_replaced": self.aliases.len(),
            "redacted": self.counts,
        })
    }
}
