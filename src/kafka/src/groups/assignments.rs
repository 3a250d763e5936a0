//! Parses consumers' subscriptions and assignments, and removes paused streams from an assignment.

use bytes::{BufMut, Bytes};
use mq_model::{Name, coordination::Share};

use crate::{reader::Reader, shape::MOST_ELEMENTS};

/// The version and the count that come before a list.
const LIST_START: usize = 2 + 4;

/// The list that a consumer's subscription or assignment has after its version, as far as it is well formed.
pub(super) fn list_in<'a, T>(
    encoded: &'a [u8],
    mut element: impl FnMut(&mut Reader<'a>) -> Option<T>,
) -> impl Iterator<Item = T> {
    let mut input = Reader(encoded);
    let count = input.i16().and_then(|_| input.i32()).unwrap_or(0);
    (0..count).take(MOST_ELEMENTS).map_while(move |_| element(&mut input))
}

/// An assignment without the streams that are `left_out`. All else stays as its leader wrote it.
pub(super) fn to_share(encoded: &[u8], left_out: impl Fn(&Name) -> bool) -> Share {
    let entries = list_in(encoded, |input| {
        let start = input.0;
        let (name, count) = (Name::new("topic", input.string()?).ok()?, input.i32()?);
        let partitions: Vec<_> =
            (0..count).map(|_| input.i32().map(i32::cast_unsigned)).collect::<Option<_>>()?;
        Some((name, partitions, &start[..start.len() - input.0.len()]))
    });
    let (removed, kept): (Vec<_>, Vec<_>) = entries.partition(|(name, ..)| left_out(name));
    let mut head = Reader(encoded);
    let encoded = match head.i16().zip(head.i32()).filter(|_| !removed.is_empty()) {
        Some((version, count)) => {
            let (mut bytes, read) =
                (Vec::new(), removed.iter().chain(&kept).map(|it| it.2.len()).sum::<usize>());
            bytes.put_i16(version);
            bytes.put_i32(count - removed.len() as i32);
            kept.iter()
                .map(|it| it.2)
                .chain([&encoded[LIST_START + read..]])
                .for_each(|it| bytes.put_slice(it));
            bytes.into()
        }
        // A slice would keep its whole request in memory.
        None => Bytes::copy_from_slice(encoded),
    };
    Share {
        encoded,
        partitions: kept.into_iter().map(|(name, partitions, _)| (name, partitions)).collect(),
    }
}
