//! Which queues a message goes to.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    sync::Arc,
};

use super::{Bindings, Catalog, Destination, ExchangeKind};
use crate::{
    Name, Refusal, StreamDef,
    amqp::{Table, Value},
};

const MATCH: &str = "x-match";

#[derive(Clone, Debug, Default)]
pub struct Route {
    /// Each once, with whether the way to it leads through a delayed exchange.
    pub queues: Vec<(Arc<StreamDef>, bool)>,
    /// Whether another message with the same keys may go elsewhere.
    pub depends_on_headers: bool,
}

impl Catalog {
    /// `headers` is called only if a headers exchange is on the way.
    pub fn route(
        &self,
        tenant: &Name,
        exchange: &str,
        keys: &[&str],
        headers: impl FnOnce() -> Table,
    ) -> Route {
        let (headers, no_bindings) = (LazyCell::new(headers), BTreeMap::new());
        let (mut found, mut depends_on_headers) = (BTreeMap::new(), false);
        let (mut open, mut seen) =
            (VecDeque::from([(Arc::<str>::from(exchange), false)]), BTreeSet::new());
        while let Some((name, is_delayed)) = open.pop_front() {
            if !seen.insert(name.clone()) {
                continue;
            }
            if name.is_empty() {
                let named = keys.iter().filter_map(|key| self.queue(tenant, key).ok());
                named.for_each(|it| _ = found.entry(it.id).or_insert(is_delayed));
            }
            let Ok(def) = self.exchange(tenant, &name) else { continue };
            let by_key = self.topology.hosts.get(tenant).and_then(|it| it.bindings.get(&name));
            let (by_key, is_delayed) =
                (by_key.unwrap_or(&no_bindings), is_delayed || def.is_delayed);
            depends_on_headers |= def.kind == ExchangeKind::Headers;
            let matching: Vec<_> = match def.kind {
                ExchangeKind::Direct => {
                    keys.iter().filter_map(|key| by_key.get(*key)).flatten().collect()
                }
                ExchangeKind::Fanout => by_key.values().flatten().collect(),
                ExchangeKind::Topic => {
                    keys.iter().flat_map(|key| match_topic(by_key, key)).flatten().collect()
                }
                ExchangeKind::Headers => by_key
                    .values()
                    .flatten()
                    .filter(|it| match_headers(&it.arguments, &headers))
                    .collect(),
            };
            open.extend(
                def.alternate().filter(|_| matching.is_empty()).map(|it| (it.into(), is_delayed)),
            );
            for binding in matching {
                match &binding.destination {
                    Destination::Queue(id) => drop(found.entry(*id).or_insert(is_delayed)),
                    Destination::Exchange(next) => open.push_back((next.clone(), is_delayed)),
                }
            }
        }
        let with_def = |(id, is_delayed)| Some((self.stream_by_id(id)?.clone(), is_delayed));
        Route { queues: found.into_iter().filter_map(with_def).collect(), depends_on_headers }
    }
}

/// Walks the sorted patterns as a tree of their words, so that the cost does not grow with their number.
fn match_topic<'a>(patterns: &'a BTreeMap<Arc<str>, Bindings>, key: &str) -> Vec<&'a Bindings> {
    if key.is_empty() {
        // It has no words, and neither has the empty pattern.
        let is_hashes = |pattern: &str| pattern.split('.').all(|it| it == "#");
        let hashes = patterns.range::<str, _>((Bound::Included("#"), Bound::Excluded("$")));
        return hashes
            .filter(|it| is_hashes(it.0))
            .map(|it| it.1)
            .chain(patterns.get(""))
            .collect();
    }
    let words = Vec::from_iter(key.split('.'));
    let has_longer = |start: &str| {
        let mut from = patterns.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        from.next().is_some_and(|(pattern, _)| pattern.starts_with(start))
    };
    // The start of some patterns, up to and including a dot, and how many words that has matched.
    let (mut open, mut seen, mut found) = (vec![(String::new(), 0)], BTreeSet::new(), Vec::new());
    while let Some((start, at)) = open.pop() {
        let one =
            words.get(at).into_iter().flat_map(|word| [*word, "*"]).map(|it| (it, at + 1..=at + 1));
        for (word, ends) in [("#", at..=words.len())].into_iter().chain(one) {
            let mut pattern = format!("{start}{word}");
            if ends.contains(&words.len()) && !pattern.is_empty() {
                found.extend(patterns.get(pattern.as_str()));
            }
            pattern.push('.');
            if has_longer(&pattern) {
                // A step that has been seen was seen with all the later ones.
                open.extend(
                    ends.map(|end| (pattern.clone(), end)).take_while(|it| seen.insert(it.clone())),
                );
            }
        }
    }
    found
}

pub(super) fn check_match(arguments: &Table) -> Result<(), Refusal> {
    match arguments.get(MATCH).map(Value::as_text) {
        None | Some(Some("all" | "any" | "all-with-x" | "any-with-x")) => Ok(()),
        _ => {
            Err(Refusal::Invalid("invalid x-match; give all, any, all-with-x or any-with-x".into()))
        }
    }
}

fn match_headers(wanted: &Table, headers: &Table) -> bool {
    let mode = wanted.get(MATCH).and_then(Value::as_text).unwrap_or("all");
    let counts =
        |name: &str| name != MATCH && (mode.ends_with("-with-x") || !name.starts_with("x-"));
    let mut matches = wanted.iter().filter(|(name, _)| counts(name)).map(|(name, value)| {
        headers.get(name).is_some_and(|given| given == value || *value == Value::Null)
    });
    if mode.starts_with("any") { matches.any(|it| it) } else { matches.all(|it| it) }
}
