//! A sorted set of offsets, stored as ranges.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::Offset;

/// Unlike the set that it wraps, it takes empty ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<Offset>>", into = "Vec<Range<Offset>>")]
pub struct OffsetSet(RangeSet<Offset>);

impl OffsetSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn range_count(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, offset: Offset) -> bool {
        self.0.contains(&offset)
    }

    pub fn first(&self) -> Option<Offset> {
        self.0.first().map(|range| range.start)
    }

    /// The shortest range that has them all.
    pub fn bounds(&self) -> Option<Range<Offset>> {
        Some(self.first()?..self.0.last()?.end)
    }

    pub fn insert(&mut self, range: Range<Offset>) {
        if !range.is_empty() {
            self.0.insert(range);
        }
    }

    pub fn add(&mut self, offset: Offset) {
        self.insert(offset..offset.plus(1));
    }

    pub fn remove(&mut self, range: Range<Offset>) {
        if !range.is_empty() {
            self.0.remove(range);
        }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<Offset>> {
        self.0.iter().cloned()
    }

    /// Its ranges, cut to `bounds`.
    pub fn within(&self, bounds: Range<Offset>) -> impl Iterator<Item = Range<Offset>> {
        let cut = self.0.overlapping(bounds.clone());
        cut.map(move |it| it.start.max(bounds.start)..it.end.min(bounds.end))
            .filter(|it| !it.is_empty())
    }

    pub fn count_within(&self, bounds: Range<Offset>) -> u64 {
        self.within(bounds).map(|it| it.end.since(it.start)).sum()
    }

    pub fn overlaps(&self, bounds: Range<Offset>) -> bool {
        self.within(bounds).next().is_some()
    }

    pub fn offsets(&self) -> impl Iterator<Item = Offset> {
        self.0.iter().flat_map(|range| range.start.0..range.end.0).map(Offset)
    }
}

impl Extend<Range<Offset>> for OffsetSet {
    fn extend<I: IntoIterator<Item = Range<Offset>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

impl FromIterator<Range<Offset>> for OffsetSet {
    fn from_iter<I: IntoIterator<Item = Range<Offset>>>(ranges: I) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

impl FromIterator<Offset> for OffsetSet {
    fn from_iter<I: IntoIterator<Item = Offset>>(offsets: I) -> Self {
        offsets.into_iter().map(|offset| offset..offset.plus(1)).collect()
    }
}

impl From<Vec<Range<Offset>>> for OffsetSet {
    fn from(ranges: Vec<Range<Offset>>) -> Self {
        ranges.into_iter().collect()
    }
}

impl From<OffsetSet> for Vec<Range<Offset>> {
    fn from(set: OffsetSet) -> Self {
        set.0.into_iter().collect()
    }
}
