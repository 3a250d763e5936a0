//! Dead letters. They lie in a log of their own, and the queue marks those that it has cleared.

use std::ops::Range;

use super::{Entry, EventKind, Events, Letter, Queue, Slot, State};
use crate::{Offset, OffsetSet, Partition, Timestamp, WhenFull, limits};

const WORD_BITS: u64 = u64::BITS as u64;

impl Queue {
    pub fn is_cleared(&self, letter: Offset) -> bool {
        self.cleared
            .get(&(letter.0 / WORD_BITS))
            .is_some_and(|bits| bits >> (letter.0 % WORD_BITS) & 1 == 1)
    }

    pub(super) fn mark_cleared(&mut self, letter: Offset) {
        let word = letter.0 / WORD_BITS;
        *self.cleared.entry(word).or_default() |= 1 << (letter.0 % WORD_BITS);
        self.changed_words.extend((self.changed_words.last() != Some(&word)).then_some(word));
    }

    /// How many of those in `log` are still dead letters.
    pub fn dead_letter_count(&self, log: &Partition) -> u64 {
        let cleared: u64 = self.cleared.values().map(|bits| u64::from(bits.count_ones())).sum();
        log.end_offset().since(log.first_offset()).saturating_sub(cleared)
    }

    /// The first dead letter from `from` on that has not been cleared, or the end of `log`.
    pub fn next_dead_letter(&self, log: &Partition, from: Offset) -> Offset {
        let mut next = from.max(log.first_offset()).0;
        while let Some(run @ 1..) = self
            .cleared
            .get(&(next / WORD_BITS))
            .map(|bits| (bits >> (next % WORD_BITS)).trailing_ones())
        {
            next += u64::from(run);
        }
        Offset(next).min(log.end_offset())
    }

    /// The first offset of the dead letter log that is still needed.
    pub fn dead_letter_floor(&self, log: &Partition) -> Offset {
        self.first_redriven().into_iter().fold(self.next_dead_letter(log, Offset(0)), Ord::min)
    }

    /// The oldest dead letter that is being delivered again.
    pub(crate) fn first_redriven(&self) -> Option<Offset> {
        self.entries.from(Slot::redriven(Offset(0))).next().map(|(slot, _)| slot.offset())
    }

    /// The next to become dead letters, all from one log. Without room in `log` the dead stay in the
    /// stream, but one that was redriven has to move on, or `log` could never be trimmed past it.
    pub fn next_to_bury(&self, log: &Partition) -> impl Iterator<Item = Slot> {
        let config = &log.spec().config;
        let is_full = config.when_full == WhenFull::Reject && log.bytes() >= config.max_bytes;
        let redriven = self.entries.dead_from(Slot::redriven(Offset(0)));
        let has_none = self.entries.dead_from(Slot::redriven(Offset(0))).next().is_none();
        redriven.chain(self.entries.dead().take_while(move |_| has_none && !is_full))
    }

    pub fn are_dead(&self, slots: &[Slot]) -> bool {
        slots
            .iter()
            .all(|slot| self.entries.get(*slot).is_some_and(|entry| entry.state == State::Dead))
    }

    /// `kind` says where their records have gone.
    pub(crate) fn bury(&mut self, slots: &[Slot], kind: EventKind, events: &mut Events) {
        for slot in slots {
            let Some(entry) = self.entries.remove(*slot) else { continue };
            self.head.totals.dead_lettered += 1;
            events.add(kind, &entry, None);
            self.retire(*slot, entry);
        }
    }

    /// Clears the letters that are within `log`, and with `redrive` gives each a new life.
    /// That is the letters a second, if there is a limit. Gives those that it cleared.
    pub(crate) fn clear(
        &mut self,
        now: Timestamp,
        letters: Vec<Letter>,
        log: Range<Offset>,
        redrive: Option<Option<u32>>,
        events: &mut Events,
    ) -> OffsetSet {
        let per_second = redrive.flatten().map(|rate| u64::from(rate.max(1)));
        let waiting = self.entries.from(Slot::redriven(Offset(0))).filter_map(|(_, entry)| {
            match entry.state {
                State::Waiting { until }
                    if entry.attempts == 0 && self.job_marks.new_time(entry.origin).is_none() =>
                {
                    Some(until)
                }
                _ => None,
            }
        });
        // A rate holds across commands, so these go after any that still wait their turn.
        let (start, skip) =
            per_second.and_then(|_| waiting.max()).map_or((now, 0), |last| (last, 1));
        let (mut cleared, mut count) = (OffsetSet::default(), 0);
        for Letter { offset, origin, priority, key } in letters {
            // A fair queue takes on much of its backlog, which must not shut the dead letters out.
            let is_full = match self.head.config.fair_by_key {
                true => self.room() == 0,
                false => self.entries.len() >= limits::UNSETTLED,
            };
            let is_full = is_full && redrive.is_some();
            if is_full || !log.contains(&offset) || self.is_cleared(offset) {
                continue;
            }
            self.mark_cleared(offset);
            let until = start.plus_ms(per_second.map_or(0, |rate| (count + skip) * 1000 / rate));
            let state = if until > now { State::Waiting { until } } else { State::Ready };
            let priority = if self.head.config.ordered_by_key { 0 } else { priority };
            let entry = Entry {
                state,
                since: now,
                origin,
                attempts: 0,
                priority,
                expires_at: None,
                key,
                behind: None,
                reason: None,
                is_overtaken: false,
            };
            match redrive {
                None => events.add(EventKind::Discarded, &entry, None),
                Some(_) if self.job_marks.forbids_redrive(origin) => {
                    events.add(EventKind::Cancelled, &entry, None)
                }
                Some(_) => {
                    events.add(EventKind::Redriven, &entry, None);
                    self.entries.insert(Slot::redriven(offset), entry);
                }
            }
            cleared.add(offset);
            count += 1;
        }
        cleared
    }

    /// Retention has removed `offsets` of the dead letter log.
    pub(crate) fn dead_letters_removed(&mut self, offsets: Range<Offset>, events: &mut Events) {
        let mut dropped = offsets.end.since(offsets.start);
        for (word, bits) in self.cleared.range_mut(..=offsets.end.0 / WORD_BITS) {
            let kept =
                u64::MAX.unbounded_shl((offsets.end.0 - word * WORD_BITS).min(WORD_BITS) as u32);
            dropped = dropped.saturating_sub((*bits & !kept).count_ones().into());
            *bits &= kept;
            self.changed_words.push(*word);
        }
        self.cleared.retain(|_, bits| *bits != 0);
        self.head.totals.dead_letters_dropped += dropped;
        let gone = self.entries.from(Slot::redriven(offsets.start)).map(|(slot, _)| slot);
        let gone: Vec<_> = gone.take_while(|slot| slot.offset() < offsets.end).collect();
        self.lose(gone, events);
    }
}
