//! Routers, which copy the records of one stream to others.

use crate::{Filter, StartAt};

requests! {
    /// A router's whole definition. A change keeps its progress, unless `source` changes.
    pub struct RouterSettings {
        pub source: String,
        /// A record goes once to each stream of every rule that matches it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rules: Option<Vec<Rule>>,
        /// The stream for records that no rule matches. Without it they are only counted.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub unmatched: Option<String>,
        /// Default `earliest`. It matters only when the router is created or its source changes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub start: Option<StartAt>,
    }

    pub struct Rule {
        /// Default: every record.
        #[serde(default, deserialize_with = "crate::shapes::object", skip_serializing_if = "Option::is_none")]
        pub filter: Option<Filter>,
        /// Stream names. An empty list keeps matching records out of `unmatched`.
        #[serde(default, deserialize_with = "crate::shapes::one_or_many", skip_serializing_if = "Option::is_none")]
        pub to: Option<Vec<String>>,
    }
}

setters!(RouterSettings { start: StartAt; unmatched: String });

impl RouterSettings {
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    /// Adds a rule.
    #[must_use]
    pub fn rule(mut self, filter: Filter, to: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let rule =
            Rule { filter: Some(filter), to: Some(to.into_iter().map(Into::into).collect()) };
        self.rules.get_or_insert_default().push(rule);
        self
    }
}

words! {
    FlowState {
        Running = "running",
        /// It can't go on until its obstacle is removed. Nothing is skipped meanwhile.
        Held = "held",
        Paused = "paused",
        /// These two are a replay's.
        Done = "done",
        Cancelled = "cancelled",
        #[default]
        Unknown = "unknown",
    } else Unknown
}

responses! {
    pub struct RouterInfo {
        pub name: String,
        /// For `If-Match`. It changes whenever this is defined anew.
        pub etag: String,
        pub source: String,
        pub rules: Vec<RuleInfo>,
        pub unmatched: Option<String>,
        pub state: FlowState,
        /// Why it is held.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub obstacle: Option<String>,
        /// Source records that have not been routed yet.
        pub lag: u64,
        /// Copies made.
        pub routed_records: u64,
        /// Source records that no rule matched.
        pub unmatched_records: u64,
        /// Source records that retention removed, or that were damaged, before they were routed.
        pub lost: u64,
    }

    pub struct RuleInfo {
        #[serde(default, deserialize_with = "Filter::from_newer")]
        pub filter: Filter,
        pub to: Vec<String>,
    }

    pub struct RouterList {
        pub routers: Vec<RouterInfo>,
        /// `null` on the last page.
        pub next_page: Option<String>,
    }
}
