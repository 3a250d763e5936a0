//! Varints and length-prefixed byte strings.

use super::Malformed;

pub fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

pub fn take(input: &mut &[u8]) -> Result<u64, Malformed> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let (&byte, rest) = input.split_first().ok_or(Malformed)?;
        *input = rest;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed)
}

/// Takes a varint that must fit a narrower type.
pub fn take_as<T: TryFrom<u64>>(input: &mut &[u8]) -> Result<T, Malformed> {
    T::try_from(take(input)?).map_err(|_| Malformed)
}

pub fn take_bytes<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = take_as(input)?;
    let (bytes, rest) = input.split_at_checked(length).ok_or(Malformed)?;
    *input = rest;
    Ok(bytes)
}

pub fn take_text<'a>(input: &mut &'a [u8]) -> Result<&'a str, Malformed> {
    str::from_utf8(take_bytes(input)?).map_err(|_| Malformed)
}
