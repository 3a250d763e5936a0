//! Work on the data directory of a broker that is stopped: inspect, verify, repair and restore.

mod restore;
mod salvage;
mod survey;
mod verify;

use std::{path::Path, sync::Arc};

use mq_model::{Author, CatalogCommand, Command, Name, Offset, Steering, StreamId, Subject};
use serde::Serialize;

pub use self::restore::{check_backup, restore};
use self::survey::Survey;
use crate::{
    OpenError, Store, StoreOptions,
    directory::{self, DirectoryLock},
};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub format_version: u32,
    pub partitions: Vec<PartitionReport>,
    pub problems: Vec<Problem>,
    pub repaired: Vec<String>,
    pub not_recovered: Vec<String>,
    /// What a restore has paused, as `TENANT TARGET`.
    pub paused: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct PartitionReport {
    pub tenant: Name,
    pub stream: Name,
    pub stream_id: StreamId,
    pub partition: u32,
    pub shard: u32,
    pub first_offset: Offset,
    pub end_offset: Offset,
    pub records: u64,
    pub bytes: u64,
    pub segments: usize,
    /// These are not checked, since the archive is not at hand.
    pub archived_segments: usize,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    /// `state_lost`, `damaged`, `repairable` or `unknown_file`.
    pub kind: &'static str,
    /// Relative to the data directory.
    pub file: String,
    pub message: String,
}

impl Report {
    pub fn is_sound(&self) -> bool {
        self.problems.iter().all(|it| it.kind == "unknown_file")
    }
}

fn claim(root: &Path) -> Result<DirectoryLock, OpenError> {
    if !root.join("shards").is_dir() {
        return Err(OpenError::Refused(format!(
            "{root:?} is not a data directory of mq; give the one that `mq serve` uses"
        )));
    }
    crate::home::check_is_alone(root)?;
    directory::check_is_whole(root).and_then(|()| directory::claim(root))
}

/// Says what the directory holds. With `verifies`, it reads every record. It changes no data.
pub fn inspect(root: &Path, verifies: bool) -> Result<Report, OpenError> {
    let (_lock, mut survey) = (claim(root)?, Survey::read(root)?);
    survey.salvage()?;
    if verifies {
        survey.verify(false)?;
    }
    Ok(survey.into_report())
}

/// Rebuilds what can be, and says what can't. What it replaces is kept in `lost+found`.
pub fn repair(root: &Path) -> Result<Report, OpenError> {
    let lock = claim(root)?;
    salvage::name_files_by_headers(root)?;
    let mut survey = Survey::read(root)?;
    let lost = survey.salvage()?;
    survey.write_states()?;
    survey.verify(true)?;
    settle(root, lock, None)?;
    let mut report = survey.into_report();
    report.not_recovered.extend(lost);
    for Problem { kind, file, message } in
        report.problems.extract_if(.., |it| it.kind != "unknown_file")
    {
        let list = if kind == "damaged" { &mut report.not_recovered } else { &mut report.repaired };
        list.push(format!("{file}: {message}"));
    }
    Ok(report)
}

/// Gives the author of a pause, from its tenant and its target.
pub type Sign = fn(&mq_model::Name, &str) -> Author;

/// Opens the directory as a start would, so that each shard has its log, sled and mirror again.
/// With `pauses`, it pauses the flows and the pushes that call other hosts, and gives them.
fn settle(
    root: &Path,
    lock: DirectoryLock,
    pauses: Option<Sign>,
) -> Result<Vec<String>, OpenError> {
    let store = Store::open_locked(lock, &StoreOptions::offline(root), Arc::new(|_| {}))?;
    let pinged = store.shards().iter().try_for_each(|shard| shard.commit(Command::Ping).map(drop));
    let calling = calling_out(store.catalog().applied().state.catalog());
    let paused = calling.into_iter().filter_map(|(subject, tenant, target)| {
        let by = pauses?(&tenant, &target);
        let pause = Command::Catalog(CatalogCommand::Steer(subject, Steering::Pause(true)), by);
        Some(store.catalog().commit(pause).map(|_| format!("{tenant} {target}")))
    });
    let paused = pinged.and(paused.collect());
    store.close().and(paused).map_err(|error| OpenError::Refused(error.to_string()))
}

/// What calls other hosts and is not paused, each with its tenant and its target.
fn calling_out(catalog: &mq_model::Catalog) -> Vec<(Subject, mq_model::Name, String)> {
    let flows = catalog.flows().filter(|it| it.calls_out() && !it.control.is_paused);
    let flows = flows.map(|it| {
        (
            Subject::Flow(it.tenant.clone(), it.kind(), it.name.clone()),
            it.tenant.clone(),
            it.target(),
        )
    });
    let pushes = catalog.pushing_subscriptions().filter_map(|(stream, id)| {
        let def = catalog.subscription_by_id(stream, id).filter(|it| !it.control.is_paused)?;
        let stream = &catalog.stream_by_id(stream)?.name;
        let target = format!("subscription:{stream}/{}", def.name);
        Some((
            Subject::Subscription(stream.clone(), def.name.clone()),
            stream.tenant.clone(),
            target,
        ))
    });
    flows.chain(pushes).collect()
}
