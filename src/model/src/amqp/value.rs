//! The typed values of AMQP's field tables, with the type tags that RabbitMQ uses.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use bytes::BufMut;
use serde::{Deserialize, Serialize};

use super::SHORT_BYTES;
use crate::format::Malformed;

const DEPTH: usize = 32;

pub type Table = BTreeMap<String, Value>;

/// Numbers of all widths compare alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    /// The bits of an `f64`.
    Float(u64),
    /// Seconds since the Unix epoch.
    Time(u64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Table(Table),
}

pub(super) fn take<'a>(input: &mut &'a [u8], count: usize) -> Result<&'a [u8], Malformed> {
    input.split_off(..count).ok_or(Malformed)
}

pub(super) fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Malformed> {
    take(input, N)?.try_into().map_err(|_| Malformed)
}

pub(super) fn take_short<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let [length] = take_array(input)?;
    take(input, length.into())
}

pub(super) fn take_long<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = u32::from_be_bytes(take_array(input)?);
    take(input, length as usize)
}

/// Takes a value with its tag.
fn take_raw<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let (&tag, mut rest) = input.split_first().ok_or(Malformed)?;
    let length = match tag {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'u' | b'U' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'l' | b'L' | b'd' | b'T' => 8,
        b'S' | b'x' | b'A' | b'F' => 4 + take_long(&mut rest)?.len(),
        _ => return Err(Malformed),
    };
    take(input, 1 + length)
}

/// The names of a table, each with its value as it is encoded. It ends after a malformed one.
pub(super) fn fields(mut table: &[u8]) -> impl Iterator<Item = Result<(&str, &[u8]), Malformed>> {
    std::iter::from_fn(move || {
        let mut rest = Some(std::mem::take(&mut table)).filter(|it| !it.is_empty())?;
        let name = take_short(&mut rest).and_then(|it| str::from_utf8(it).map_err(|_| Malformed));
        let field = name.and_then(|name| Ok((name, take_raw(&mut rest)?)));
        Some(field.inspect(|_| table = rest))
    })
}

/// A longer name is cut.
pub(super) fn put_name(out: &mut Vec<u8>, name: &str) {
    let name = &name[..name.floor_char_boundary(SHORT_BYTES)];
    out.push(name.len() as u8);
    out.extend_from_slice(name.as_bytes());
}

/// Puts the length before what `write` adds.
pub(super) fn put_long(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u32(0);
    write(out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

pub(super) fn put_tagged(out: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    out.push(tag);
    put_long(out, |out| out.extend_from_slice(bytes));
}

/// An encoded value as other protocols see it in a header.
pub(super) fn to_header(raw: &[u8]) -> Result<Option<Cow<'_, [u8]>>, Malformed> {
    Ok(match raw {
        [b'V'] => None,
        [b'S' | b'x', _, _, _, _, bytes @ ..] => Some(bytes.into()),
        _ => Some(Value::decode(raw)?.to_string().into_bytes().into()),
    })
}

impl Value {
    /// `fields` are a table without its length.
    pub fn decode_table(fields: &[u8]) -> Result<Table, Malformed> {
        Self::table_at(fields, 0)
    }

    pub(super) fn decode(raw: &[u8]) -> Result<Self, Malformed> {
        Self::decode_at(raw, 0)
    }

    fn table_at(table: &[u8], depth: usize) -> Result<Table, Malformed> {
        let decode = |(name, raw): (&str, _)| Ok((name.to_owned(), Self::decode_at(raw, depth)?));
        fields(table).map(|field| decode(field?)).collect()
    }

    fn decode_at(raw: &[u8], depth: usize) -> Result<Self, Malformed> {
        let (&tag, mut rest) = raw.split_first().filter(|_| depth < DEPTH).ok_or(Malformed)?;
        let input = &mut rest;
        macro_rules! number {
            ($type:ty) => {
                <$type>::from_be_bytes(take_array(input)?)
            };
        }
        Ok(match tag {
            b'V' => Self::Null,
            b't' => Self::Bool(number!(u8) != 0),
            b'b' => Self::Integer(number!(i8).into()),
            b'B' => Self::Integer(number!(u8).into()),
            b's' | b'U' => Self::Integer(number!(i16).into()),
            b'u' => Self::Integer(number!(u16).into()),
            b'I' => Self::Integer(number!(i32).into()),
            b'i' => Self::Integer(number!(u32).into()),
            b'l' | b'L' => Self::Integer(number!(i64)),
            b'f' => Self::Float(f64::from(number!(f32)).to_bits()),
            b'd' => Self::Float(number!(u64)),
            b'D' => {
                let scale = 10_f64.powi(number!(u8).into());
                Self::Float((f64::from(number!(i32)) / scale).to_bits())
            }
            b'T' => Self::Time(number!(u64)),
            b'S' | b'x' => match String::from_utf8(take_long(input)?.to_vec()) {
                Ok(text) => Self::Text(text),
                Err(error) => Self::Bytes(error.into_bytes()),
            },
            b'F' => Self::Table(Self::table_at(take_long(input)?, depth + 1)?),
            b'A' => {
                let (mut items, mut list) = (take_long(input)?, Vec::new());
                while !items.is_empty() {
                    list.push(Self::decode_at(take_raw(&mut items)?, depth + 1)?);
                }
                Self::List(list)
            }
            _ => return Err(Malformed),
        })
    }

    /// Adds it to a table under `name`.
    pub fn encode_field(&self, name: &str, out: &mut Vec<u8>) {
        put_name(out, name);
        self.encode(out);
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let mut wide = |tag, bits: u64| {
            out.push(tag);
            out.put_u64(bits);
        };
        match self {
            Self::Integer(it) => wide(b'l', it.cast_unsigned()),
            Self::Float(bits) => wide(b'd', *bits),
            Self::Time(seconds) => wide(b'T', *seconds),
            Self::Null => out.push(b'V'),
            Self::Bool(it) => out.extend([b't', (*it).into()]),
            Self::Text(text) => put_tagged(out, b'S', text.as_bytes()),
            Self::Bytes(bytes) => put_tagged(out, b'x', bytes),
            Self::List(items) => {
                out.push(b'A');
                put_long(out, |out| items.iter().for_each(|it| it.encode(out)));
            }
            Self::Table(table) => {
                out.push(b'F');
                put_long(out, |out| table.iter().for_each(|(name, it)| it.encode_field(name, out)));
            }
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Null => serde_json::Value::Null,
            Self::Bool(it) => (*it).into(),
            Self::Integer(it) => (*it).into(),
            Self::Float(bits) => f64::from_bits(*bits).into(),
            Self::Time(seconds) => (*seconds).into(),
            Self::Text(text) => text.as_str().into(),
            Self::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Table(table) => Self::table_to_json(table).into(),
        }
    }

    pub fn table_to_json(table: &Table) -> serde_json::Map<String, serde_json::Value> {
        table.iter().map(|(name, it)| (name.clone(), it.to_json())).collect()
    }

    pub fn table_from_json(object: &serde_json::Map<String, serde_json::Value>) -> Table {
        object.iter().map(|(name, it)| (name.clone(), Self::from_json(it))).collect()
    }

    fn from_json(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(it) => Self::Bool(*it),
            Json::Number(it) => it
                .as_i64()
                .map_or_else(|| Self::Float(it.as_f64().unwrap_or(0.0).to_bits()), Self::Integer),
            Json::String(text) => Self::Text(text.clone()),
            Json::Array(items) => Self::List(items.iter().map(Self::from_json).collect()),
            Json::Object(object) => Self::Table(Self::table_from_json(object)),
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => formatter.write_str(text),
            other => other.to_json().fmt(formatter),
        }
    }
}
