//! A message's properties, as a content header has them: flags, and then the ones that are present.

use bytes::BufMut;

use super::value::{put_long, take, take_array, take_long, take_short};
use crate::format::Malformed;

#[derive(Clone, Copy)]
enum Width {
    Short,
    Long,
    Fixed(usize),
}

macro_rules! properties {
    ($($field:ident: $width:expr,)+) => {
        /// Each is the bytes of its value, without a length.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $(pub $field: Option<&'a [u8]>,)+
        }

        impl<'a> Properties<'a> {
            pub fn decode(mut input: &'a [u8]) -> Result<Self, Malformed> {
                let mut flags = u16::from_be_bytes(take_array(&mut input)?);
                let mut next = |width| {
                    let is_present = flags & 0x8000 != 0;
                    flags <<= 1;
                    is_present.then(|| take_as(width, &mut input)).transpose()
                };
                let properties = Self { $($field: next($width)?,)+ };
                (flags == 0 && input.is_empty()).then_some(properties).ok_or(Malformed)
            }

            /// A short string must have at most 255 bytes.
            pub fn encode(&self, out: &mut Vec<u8>) {
                let all = [$((self.$field, $width),)+];
                out.put_u16(all.iter().fold(0, |flags, (it, _)| flags << 1 | u16::from(it.is_some())) << 2);
                for (value, width) in all {
                    value.into_iter().for_each(|bytes| put_as(width, bytes, out));
                }
            }
        }
    };
}

properties! {
    content_type: Width::Short,
    content_encoding: Width::Short,
    headers: Width::Long,
    delivery_mode: Width::Fixed(1),
    priority: Width::Fixed(1),
    correlation_id: Width::Short,
    reply_to: Width::Short,
    expiration: Width::Short,
    message_id: Width::Short,
    timestamp: Width::Fixed(8),
    message_type: Width::Short,
    user_id: Width::Short,
    app_id: Width::Short,
    cluster_id: Width::Short,
}

fn take_as<'a>(width: Width, input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    match width {
        Width::Short => take_short(input),
        Width::Long => take_long(input),
        Width::Fixed(count) => take(input, count),
    }
}

fn put_as(width: Width, bytes: &[u8], out: &mut Vec<u8>) {
    match width {
        Width::Short => out.push(bytes.len() as u8),
        Width::Long => return put_long(out, |out| out.extend_from_slice(bytes)),
        Width::Fixed(_) => {}
    }
    out.extend_from_slice(bytes);
}

impl Properties<'_> {
    pub(super) fn priority_number(&self) -> Option<u8> {
        self.priority?.first().copied()
    }
}
