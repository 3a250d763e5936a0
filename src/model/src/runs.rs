//! A set of offsets, kept small by storing each unbroken run once.

use serde::{Deserialize, Serialize};

use crate::Offset;

/// Offsets in the order in which they were added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Runs(Vec<(Offset, u32)>);

impl Runs {
    pub fn push(&mut self, offset: Offset) {
        match self.0.last_mut() {
            Some((first, count)) if first.plus((*count).into()) == offset => *count += 1,
            _ => self.0.push((offset, 1)),
        }
    }

    pub fn contains(&self, offset: Offset) -> bool {
        self.0.iter().any(|(first, count)| (*first..first.plus((*count).into())).contains(&offset))
    }

    pub fn ranges(&self) -> impl Iterator<Item = std::ops::Range<Offset>> {
        self.0.iter().map(|(first, count)| *first..first.plus((*count).into()))
    }

    pub fn iter(&self) -> impl Iterator<Item = Offset> {
        self.0.iter().flat_map(|(first, count)| (0..*count).map(|step| first.plus(step.into())))
    }
}

impl FromIterator<Offset> for Runs {
    fn from_iter<I: IntoIterator<Item = Offset>>(offsets: I) -> Self {
        let mut runs = Self::default();
        offsets.into_iter().for_each(|offset| runs.push(offset));
        runs
    }
}
