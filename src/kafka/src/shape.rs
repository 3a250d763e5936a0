//! Checks that a frame has all that its counts claim, and not too much, before anything is allocated for it.

use crate::reader::Reader;

/// The most list elements that one request may have.
pub const MOST_ELEMENTS: usize = 50_000;

#[derive(Debug)]
pub enum Field {
    Fixed(usize),
    Text,
    Blob,
    List(&'static Field),
    Struct(&'static [Field]),
    /// A field that only the versions from the first to the second have.
    In(i16, i16, &'static Field),
}

pub struct Walk<'a> {
    pub input: Reader<'a>,
    pub version: i16,
    /// Whether lengths are varints, and structs end with tagged fields.
    pub is_flexible: bool,
    pub elements: usize,
}

impl Walk<'_> {
    /// Passes over `field`, unless that is malformed.
    pub fn over(&mut self, field: &Field) -> Option<()> {
        match field {
            Field::Fixed(bytes) => self.input.take(*bytes).map(drop),
            Field::Text | Field::Blob => {
                let length = self.length(matches!(field, Field::Text))?;
                // Kafka's strings are this short in every version, and an answer may have to quote one.
                (matches!(field, Field::Blob) || length <= i16::MAX.into()).then_some(())?;
                self.input.nullable(length).map(drop)
            }
            Field::List(element) => match self.length(false)? {
                -1 => Some(()),
                count => {
                    (0..self.count(count.try_into().ok()?)?).try_for_each(|_| self.over(element))
                }
            },
            Field::Struct(fields) => {
                fields.iter().try_for_each(|field| self.over(field)).and_then(|()| self.over_tags())
            }
            Field::In(from, to, field) if (*from..=*to).contains(&self.version) => self.over(field),
            Field::In(..) => Some(()),
        }
    }

    pub fn over_tags(&mut self) -> Option<()> {
        let count = if self.is_flexible { self.input.unsigned_varint()? } else { 0 };
        (0..self.count(count as usize)?).try_for_each(|_| {
            let (_tag, bytes) = (self.input.unsigned_varint()?, self.input.unsigned_varint()?);
            self.input.take(bytes as usize).map(drop)
        })
    }

    fn length(&mut self, is_short: bool) -> Option<i64> {
        match (self.is_flexible, is_short) {
            (true, _) => self.input.unsigned_varint().map(|it| i64::from(it) - 1),
            (false, true) => self.input.i16().map(i64::from),
            (false, false) => self.input.i32().map(i64::from),
        }
    }

    fn count(&mut self, count: usize) -> Option<usize> {
        self.elements = self.elements.saturating_add(count);
        (self.elements <= MOST_ELEMENTS).then_some(count)
    }
}
