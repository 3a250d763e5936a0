//! Works out each shard's state as a start would, in memory.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use mq_model::{
    Command, Effect, LogIndex, PartitionKey, Refusal, Reply, ShardId, ShardState, Timestamp,
};

use super::{PartitionReport, Problem, Report};
use crate::{
    Finding, FindingKind, OpenError, StoreOptions, checkpoint::Checkpoints,
    directory::FORMAT_VERSION, disk::Disk, error::AtPath, files, findings::Findings,
    log::CommandLog, segment::Batch, store::Context,
};

pub(super) struct ShardSurvey {
    pub id: ShardId,
    pub directory: PathBuf,
    pub state: ShardState,
    pub applied: LogIndex,
    /// Its state is lost, or is behind what was synced.
    pub is_broken: bool,
    /// Batches that are in the log, and maybe not in their segments.
    pub tails: BTreeMap<PartitionKey, Vec<Batch>>,
    pub log: Option<CommandLog>,
}

pub(super) struct Survey {
    pub root: PathBuf,
    pub shards: Vec<ShardSurvey>,
    pub report: Report,
}

impl ShardSurvey {
    pub fn segments_path(&self) -> PathBuf {
        self.directory.join("segments")
    }

    pub fn apply(&mut self, time: Timestamp, command: Command) -> Result<Reply, Refusal> {
        let mut effects = Vec::new();
        let reply = self.state.apply(time, command, &mut effects);
        for effect in effects {
            if let Effect::WriteBatch { key, segment, position, header, body } = effect {
                self.tails.entry(key).or_default().push(Batch { segment, position, header, body });
            }
        }
        reply
    }

    /// sled changes its files when it opens them, so it is given copies in `scratch`.
    fn load(
        &mut self,
        scratch: &Path,
        findings: &Findings,
        context: &Arc<Context>,
    ) -> Result<(), OpenError> {
        let (copy, log_path) =
            (scratch.join("shards").join(self.id.to_string()), self.directory.join("log"));
        copy_tree(&self.directory, &copy).at(&self.directory)?;
        self.log = log_path.is_dir().then(|| CommandLog::open(&log_path, context)).transpose()?;
        let log_start = self.log.as_ref().and_then(CommandLog::first_index);
        let (_, restored) = Checkpoints::open(&copy, log_start, findings)?;
        (self.state, self.applied) = (restored.state, restored.applied);
        let Some(mut log) = self.log.take_if(|_| log_start.is_some()) else {
            let has_segments =
                files::list(&self.segments_path()).is_ok_and(|names| !names.is_empty());
            return if has_segments || self.applied.0 > 0 {
                Err(OpenError::ShardLost { path: log_path })
            } else {
                Ok(())
            };
        };
        let outcome = log.replay(self.applied, |entry| {
            Command::decode(&entry.command, entry.body)
                .map(|command| drop(self.apply(entry.time, command)))
                .is_ok()
        });
        (self.applied, self.log) = (log.last_index(), Some(log));
        outcome
    }
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for name in files::if_present(files::list(from))?.unwrap_or_default() {
        match from.join(&name).is_dir() {
            true if matches!(&*name, "sled" | "blobs") => {
                copy_tree(&from.join(&name), &to.join(&name))?
            }
            true => {}
            false => drop(fs::copy(from.join(&name), to.join(&name))?),
        }
    }
    Ok(())
}

impl Survey {
    pub fn read(root: &Path) -> Result<Self, OpenError> {
        let scratch = tempfile::tempdir().at(&std::env::temp_dir())?;
        let context = Context::new(
            &StoreOptions::offline(root),
            Disk::untouched(root).at(root)?,
            Arc::new(|_| {}),
        )?;
        let names = files::list(&root.join("shards")).at(root)?;
        let mut last = names
            .iter()
            .filter_map(|name| name.parse::<u8>().ok())
            .map(u32::from)
            .fold(1, Ord::max);
        let mut survey = Self {
            root: root.to_owned(),
            shards: Vec::new(),
            report: Report { format_version: FORMAT_VERSION, ..Report::default() },
        };
        while survey.shards.len() as u32 <= last {
            let id = survey.shards.len() as u32;
            let (directory, findings) =
                (root.join("shards").join(id.to_string()), Findings::new(scratch.path()));
            let mut shard = ShardSurvey {
                id: ShardId(id),
                directory,
                state: ShardState::default(),
                applied: LogIndex(0),
                is_broken: false,
                tails: BTreeMap::new(),
                log: None,
            };
            let cause = match shard.load(scratch.path(), &findings, &context) {
                Ok(()) => None,
                Err(OpenError::CheckpointLost { .. }) => {
                    Some("its sled database and its mirror are both damaged or missing".to_owned())
                }
                Err(OpenError::CommandLost { index, .. }) => {
                    Some(format!("command {index} of its log cannot be read"))
                }
                Err(OpenError::ShardLost { .. }) => Some("its command log is missing".to_owned()),
                Err(other) => return Err(other),
            };
            match cause {
                Some(cause) => survey.note_broken(&mut shard, cause),
                None => survey.add_findings(findings.list()),
            }
            last = shard
                .state
                .catalog()
                .all_streams()
                .flat_map(|def| &def.shards)
                .map(|it| it.0)
                .fold(last, Ord::max);
            survey.shards.push(shard);
        }
        survey.add_findings(context.findings.list());
        survey.note_missing_shards();
        Ok(survey)
    }

    fn note_broken(&mut self, shard: &mut ShardSurvey, message: String) {
        shard.is_broken = true;
        self.add_problem("state_lost", &shard.directory, message);
    }

    /// Those that have never applied a command, although the others show that they must have.
    fn note_missing_shards(&mut self) {
        let mut shards = std::mem::take(&mut self.shards);
        let mut needed: Vec<_> =
            shards[0].state.catalog().all_streams().flat_map(|def| def.shards.clone()).collect();
        needed.extend(
            shards
                .iter()
                .any(|it| it.is_broken || it.state.partitions().next().is_some())
                .then_some(ShardId::CATALOG),
        );
        for shard in shards
            .iter_mut()
            .filter(|it| !it.is_broken && it.applied.0 == 0 && needed.contains(&it.id))
        {
            self.note_broken(shard, "it is empty or missing".into());
        }
        self.shards = shards;
    }

    fn add_findings(&mut self, findings: Vec<Finding>) {
        for Finding { kind, file, detail, .. } in findings {
            self.add_problem(
                if kind == FindingKind::Repaired { "repairable" } else { kind.as_str() },
                &file,
                detail.replace("; rebuilt", "; it can be rebuilt"),
            );
        }
    }

    pub fn add_problem(&mut self, kind: &'static str, path: &Path, message: impl Into<String>) {
        let file = path.strip_prefix(&self.root).unwrap_or(path).display().to_string();
        self.report.problems.push(Problem { kind, file, message: message.into() });
    }

    pub fn into_report(mut self) -> Report {
        for shard in &self.shards[1..] {
            for it in shard.state.partitions().filter(|it| it.spec().owner.is_none()) {
                let name = self.shards[0]
                    .state
                    .catalog()
                    .stream_by_id(it.key().stream)
                    .map_or(&it.spec().stream, |def| &def.name)
                    .clone();
                self.report.partitions.push(PartitionReport {
                    tenant: name.tenant,
                    stream: name.name,
                    stream_id: it.key().stream,
                    partition: it.key().partition,
                    shard: shard.id.0,
                    first_offset: it.first_offset(),
                    end_offset: it.end_offset(),
                    records: it.records(),
                    bytes: it.bytes(),
                    segments: it.segments().len(),
                    archived_segments: it
                        .segments()
                        .iter()
                        .filter(|segment| segment.is_archived())
                        .count(),
                });
            }
        }
        self.report
            .partitions
            .sort_by_key(|it| (it.tenant.clone(), it.stream.clone(), it.partition));
        self.report
    }
}
