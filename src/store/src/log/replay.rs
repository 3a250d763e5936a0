//! Reading the command log back after a start.
//!
//! An entry is *vouched for* if a later frame or a later file says that it was synced.
//!
//! | The next entry is          | vouched for                   | not vouched for |
//! |----------------------------|-------------------------------|-----------------|
//! | whole                      | replayed                      | replayed        |
//! | there, with a damaged body | replayed; the loss is reported | a torn write: the log ends |
//! | not there                  | the start is refused          | the log ends    |

use std::{collections::BTreeMap, fs};

use mq_model::LogIndex;

use super::{
    CommandLog, Entry,
    file::FileName,
    frame::{self, Kind},
};
use crate::{FindingKind, OpenError, error::AtPath, files};

impl CommandLog {
    /// Gives `apply` each entry after `applied`, in order. It answers whether it understood it.
    pub fn replay(
        &mut self,
        applied: LogIndex,
        mut apply: impl FnMut(Entry) -> bool,
    ) -> Result<(), OpenError> {
        self.synced_through = applied;
        if self.files.is_empty() && applied.0 > 0 {
            let detail =
                format!("the command log is missing; any change after command {applied} is lost");
            self.context.findings.report(FindingKind::Damaged, &self.directory, detail);
        }
        // After `kill -9` the last entries may be in the page cache only, and they are about to count.
        if let Some(path) = self.files.back().map(|last| self.path(last)) {
            files::sync(&path).at(&path)?;
        }
        for number in 0..self.files.len() {
            let overridden_from = FileName::overridden_from(self.files.range(number + 1..));
            if overridden_from.is_none_or(|index| index > self.synced_through.next()) {
                self.replay_file(self.files[number], overridden_from, &mut apply)?;
            }
        }
        Ok(())
    }

    /// Every entry that can still be read, in order, whatever is missing between them.
    pub fn salvage(&self) -> Result<Vec<Entry>, OpenError> {
        let mut entries = BTreeMap::new();
        for name in &self.files {
            let bytes = fs::read(self.path(name)).at(&self.directory)?;
            entries.split_off(&name.first_index);
            let whole = frame::frames(&bytes, name.salt)
                .filter(|frame| frame.kind != Kind::Seal && frame.has_intact_body());
            entries.extend(whole.map(|frame| (frame.index, frame.to_entry())));
        }
        Ok(entries.into_values().collect())
    }

    fn replay_file(
        &mut self,
        name: FileName,
        overridden_from: Option<LogIndex>,
        apply: &mut impl FnMut(Entry) -> bool,
    ) -> Result<(), OpenError> {
        let path = self.path(&name);
        let bytes = fs::read(&path).at(&path)?;
        let frames: Vec<_> = frame::frames(&bytes, name.salt).collect();
        let vouched_through = match overridden_from {
            Some(index) => LogIndex(index.0 - 1),
            None => frames
                .iter()
                .map(|it| it.synced_through)
                .fold(LogIndex(name.first_index.0 - 1), Ord::max),
        };
        for frame in frames.iter().filter(|frame| frame.kind != Kind::Seal) {
            if frame.index != self.synced_through.next()
                || overridden_from.is_some_and(|index| index <= frame.index)
            {
                continue;
            }
            if !frame.has_intact_body() {
                if frame.index > vouched_through {
                    break;
                }
                let detail =
                    format!("the records of command {} are damaged; reads skip them", frame.index);
                self.context.findings.report(FindingKind::Damaged, &path, detail);
            } else if frame.kind == Kind::Echo && frame.index <= vouched_through {
                let detail =
                    format!("command {} was damaged; its second copy was used", frame.index);
                self.context.findings.report(FindingKind::Repaired, &path, detail);
            }
            if !apply(frame.to_entry()) {
                return Err(OpenError::CommandLost { path, index: frame.index });
            }
            self.synced_through = frame.index;
        }
        if self.synced_through < vouched_through {
            return Err(OpenError::CommandLost { path, index: self.synced_through.next() });
        }
        Ok(())
    }
}
