//! Taking the records of a delayed lane as they become due.

use mq_model::{Lane, Schedule, Timestamp};
use mq_store::StoreError;

use super::View;
use crate::subscription::{
    delays::{Source, Windows},
    search::Tally,
};

/// How many delayed records are read at a time.
const FETCH_RECORDS: usize = 1000;

impl View<'_> {
    pub fn take_due(
        &mut self,
        lane: Lane,
        windows: &mut Windows,
        tally: &mut Tally,
    ) -> Result<(), StoreError> {
        let Some(spans) = self.spans.remove(&lane).filter(|_| !tally.is_over()) else {
            return Ok(());
        };
        let first_due =
            spans.iter().map(|it| it.span.least.due).fold(Timestamp(i64::MAX), Ord::min);
        if first_due > tally.now {
            tally.findings.next_due = earliest(tally.findings.next_due, first_due);
            return Ok(());
        }
        let window = windows.entry((self.partition(), lane)).or_default();
        let (shard, partition, progress) = (self.shard, self.key.source, &self.progress);
        let source = Source { shard, partition, progress, lane, stretches: &spans };
        window.refresh(&source, tally.room_records, tally.now)?;
        let due_by = tally.now.min(self.last_time);
        let (mut keys, mut cursor) = (window.records().peekable(), None);
        'lane: while !tally.is_over() && keys.peek().is_some_and(|(key, _)| key.due <= due_by) {
            let count = tally.room_records.clamp(16, FETCH_RECORDS);
            let due: Vec<_> =
                keys.clone().take_while(|(key, _)| key.due <= due_by).take(count).collect();
            let places: Vec<_> = due.iter().map(|(key, place)| (key.offset, *place)).collect();
            let records = shard.fetch_placed(partition, &places, tally.room_bytes.max(1))?;
            for ((key, _), stored) in due.iter().zip(records) {
                tally.examined += 1;
                if let Some(stored) = stored {
                    let record = stored.content();
                    let schedule = Schedule::of(&record, stored.offset, stored.time);
                    if self
                        .consider(
                            &record,
                            schedule,
                            stored.stored_bytes(),
                            |_| stored.clone(),
                            tally,
                        )
                        .is_break()
                    {
                        break 'lane;
                    }
                }
                cursor = Some(key.next());
                keys.next();
            }
        }
        self.take.cursors.extend(cursor.map(|key| (lane, key)));
        match keys.next().map(|(key, _)| key).or(window.horizon()).map(|key| key.due) {
            Some(due) if due > tally.now => {
                tally.findings.next_due = earliest(tally.findings.next_due, due)
            }
            Some(due) if due > due_by && self.open_from.is_some() => {}
            Some(due) if due > due_by => {
                tally.findings.behind_the_clock.insert(self.partition());
            }
            Some(_) => tally.findings.has_more |= cursor.is_some() && !tally.is_upkeep,
            None => {}
        }
        Ok(())
    }
}

fn earliest(known: Option<Timestamp>, other: Timestamp) -> Option<Timestamp> {
    Some(known.map_or(other, |known| known.min(other)))
}
