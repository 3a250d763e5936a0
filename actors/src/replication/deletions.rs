//! Purges and erasures across sites: which ones a worker sends, and applying them to a replica.

use std::{collections::BTreeMap, sync::Arc};

use mq_model::{
    Catalog, CatalogCommand, Erasure, ErasureProgress, ErasureRequest, Offset, PurgeBounds,
    Refusal, Scope, Steering, StreamDef, Subject, Target, Timestamp,
};

use super::Authors;
use crate::{
    Broker, BrokerError,
    query::{GetBounds, Locate},
};

const ERASURES_AT_ONCE: usize = 100;
const NO_GRANT: &str = "the binding's principal has no grant purge on the replica";

fn may_purge(scopes: &[Scope], stream: &StreamDef) -> bool {
    scopes.iter().any(|it| it.covers(stream.name.name.as_str()))
}

/// The erasures that the replica of `stream` has yet to finish, new ones first. It also drops the
/// `answers` that are no longer needed.
pub(super) fn erasures_for(
    catalog: &Catalog,
    stream: &StreamDef,
    answers: &mut BTreeMap<u64, ErasureProgress>,
) -> Vec<ErasureRequest> {
    // Ship an erasure only once its records are hidden here, or a later shipment could bring them back.
    let concerned = catalog.unfinished_erasures().filter(|it| {
        it.progress.is_hidden
            && it.stream.tenant == stream.name.tenant
            && catalog.reach_of(it).contains(&stream.name.name)
    });
    let requests = BTreeMap::from_iter(concerned.map(|it| (it.request.id, &it.request)));
    answers.retain(|id, _| requests.contains_key(id));
    let is_open =
        |it: &&ErasureRequest| answers.get(&it.id).is_none_or(|it| it.finished_at.is_none());
    let mut open = Vec::from_iter(requests.into_values().filter(is_open));
    fastrand::shuffle(&mut open);
    open.sort_by_key(|it| answers.contains_key(&it.id));
    open.into_iter().take(ERASURES_AT_ONCE).cloned().collect()
}

impl Broker {
    /// Removes what the source has purged. Returns the reason if the replica keeps those records.
    pub(super) async fn follow_purges(
        &self,
        stream: &Arc<StreamDef>,
        (mut before, scopes): (Vec<(Offset, Timestamp)>, &[Scope]),
        by: Authors<'_>,
    ) -> Result<Option<String>, BrokerError> {
        before.resize(stream.shards.len(), Default::default());
        let mut has_purged_records = false;
        if before.iter().any(|it| *it != Default::default()) {
            let bounds = self.core().ask_all(stream.partitions(), GetBounds).await?;
            has_purged_records = bounds.iter().zip(&before).any(|(it, (offset, time))| {
                it.first_offset < it.end_offset
                    && (it.first_offset < *offset || it.first_time < *time)
            });
        }
        // Store new bounds even if nothing is removed here, since a replica of this replica may
        // still have the records.
        let known = |partition| stream.purged_before.get(partition).copied().unwrap_or_default();
        let is_new =
            before.iter().enumerate().any(|(at, it)| it.0 > known(at).0 || it.1 > known(at).1);
        if stream.config.protected {
            return Ok(has_purged_records
                .then(|| Refusal::Protected(stream.name.name.clone()).to_string()));
        }
        if !may_purge(scopes, stream) {
            return Ok(has_purged_records.then(|| NO_GRANT.to_owned()));
        }
        if has_purged_records || is_new {
            let target = |((shard, key), &(offset, time))| {
                (shard, (key, Target { time, ..Target::offset(offset) }))
            };
            let targets = Vec::from_iter(stream.partitions().zip(&before).map(target));
            let trims = self.core().ask_all(targets, Locate).await?;
            let purge =
                Steering::PurgeStream(stream.id, trims, PurgeBounds { before, is_whole: false });
            let by = by("control.purge", format!("stream:{}", stream.name));
            self.control().steer(Subject::Stream(stream.name.clone()), purge, by).await?;
        }
        Ok(None)
    }

    /// Starts the erasures that are new, and returns the progress of each.
    pub(super) async fn follow_erasures(
        &self,
        stream: &StreamDef,
        (requests, scopes): (Vec<ErasureRequest>, &[Scope]),
        by: Authors<'_>,
    ) -> Result<BTreeMap<u64, ErasureProgress>, BrokerError> {
        let mut answers = BTreeMap::new();
        for request in requests {
            let id = request.id;
            let known =
                self.with_catalog(|it| it.erasure((stream.id, id)).map(|it| it.progress.clone()));
            if known.is_err() && !may_purge(scopes, stream) {
                let refused = ErasureProgress {
                    unreached: [(format!("stream:{}", stream.name), NO_GRANT.to_owned())].into(),
                    finished_at: Some(mq_store::clock::now()),
                    ..ErasureProgress::default()
                };
                answers.insert(id, refused);
                continue;
            }
            if known.is_err() {
                let erasure = Erasure {
                    request,
                    stream: stream.name.clone(),
                    stream_id: stream.id,
                    scopes: scopes.to_vec(),
                    started_at: mq_store::clock::now(),
                    progress: ErasureProgress::default(),
                };
                let by = by("erasure.start", format!("stream:{}", stream.name));
                self.change(CatalogCommand::StartErasure(Box::new(erasure)), by).await?;
            }
            answers.insert(id, known.unwrap_or_default());
        }
        Ok(answers)
    }
}
