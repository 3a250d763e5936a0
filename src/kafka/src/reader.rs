//! Takes Kafka's numbers and strings from the front of a slice. Each gives `None` if the slice is too short.

#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..bytes)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub fn i16(&mut self) -> Option<i16> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Option<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Option<i64> {
        self.array().map(i64::from_be_bytes)
    }

    fn leb128(&mut self, most_bytes: u32) -> Option<u64> {
        let mut value = 0;
        for place in 0..most_bytes {
            let byte = *self.0.split_off_first()?;
            value |= u64::from(byte & 0x7f) << (7 * place);
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn unsigned_varint(&mut self) -> Option<u32> {
        self.leb128(5)?.try_into().ok()
    }

    pub fn varlong(&mut self) -> Option<i64> {
        self.leb128(10).map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    /// Takes `length` bytes, where -1 stands for null.
    pub fn nullable(&mut self, length: i64) -> Option<Option<&'a [u8]>> {
        if length == -1 { Some(None) } else { self.take(length.try_into().ok()?).map(Some) }
    }

    /// Bytes within a record.
    pub fn field(&mut self) -> Option<Option<&'a [u8]>> {
        let length = self.varlong()?;
        self.nullable(length)
    }

    pub fn string(&mut self) -> Option<&'a str> {
        let length = self.i16()?;
        str::from_utf8(self.nullable(length.into())??).ok()
    }
}
