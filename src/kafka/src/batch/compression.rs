//! Decompression that stops at a limit.

use std::io::Read;

use kafka_protocol::ResponseError as Code;

use crate::{
    failure::{Failure, Outcome},
    reader::Reader,
};

/// How Java frames snappy: this, two versions, and then blocks with their lengths.
const XERIAL: &[u8] = b"\x82SNAPPY\0";
/// 32 MiB, which all but zstd's two highest levels fit in.
const ZSTD_WINDOW_LOG: u32 = 25;

pub fn decompress(codec: i16, input: &[u8], limit: usize) -> Outcome<Vec<u8>> {
    let mut out = Vec::new();
    let mut drain =
        |reader: &mut dyn Read| reader.take(limit as u64 + 1).read_to_end(&mut out).ok();
    let bytes = match codec {
        1 => drain(&mut flate2::bufread::MultiGzDecoder::new(input)),
        2 => snappy(input, limit, &mut out),
        3 => drain(&mut lz4_flex::frame::FrameDecoder::new(input)),
        4 => zstd::Decoder::with_buffer(input).ok().and_then(|mut it| {
            it.window_log_max(ZSTD_WINDOW_LOG).ok().and_then(|()| drain(&mut it))
        }),
        _ => {
            return Err(Failure::new(
                Code::UnsupportedCompressionType,
                "use gzip, snappy, lz4 or zstd",
            ));
        }
    };
    match bytes {
        None => Err(Failure::new(Code::InvalidRecord, "the batch can't be decompressed")),
        Some(bytes) if bytes > limit => Err(Failure::new(
            Code::MessageTooLarge,
            "a request's records may take 32 MiB once they are decompressed",
        )),
        Some(_) => Ok(out),
    }
}

/// Gives the size, or one that is over `limit`.
fn snappy(input: &[u8], limit: usize, out: &mut Vec<u8>) -> Option<usize> {
    let framed = input.strip_prefix(XERIAL);
    let mut rest = Reader(framed.map_or(Some(input), |it| it.get(8..))?);
    while !rest.0.is_empty() {
        let length = if framed.is_some() { rest.i32()?.try_into().ok()? } else { input.len() };
        let (block, start) = (rest.take(length)?, out.len());
        let end = start + snap::raw::decompress_len(block).ok()?;
        if end > limit {
            return Some(end);
        }
        out.resize(end, 0);
        snap::raw::Decoder::new().decompress(block, &mut out[start..]).ok()?;
    }
    Some(out.len())
}
