//! Compression, and decompression that stops at a limit.

use std::io::{Read, Write};

use kafka_protocol::ResponseError as Code;

use crate::{
    failure::{Failure, Outcome},
    reader::Reader,
};

/// How Java frames snappy: this, two versions, and then blocks with their lengths.
const XERIAL: &[u8] = b"\x82SNAPPY\0";
/// 32 MiB, which all but zstd's two highest levels fit in.
const ZSTD_WINDOW_LOG: u32 = 25;

/// By its number in a batch's attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Gzip = 1,
    Snappy,
    Lz4,
    Zstd,
}

impl Codec {
    pub fn named(name: &str) -> Option<Self> {
        let all = [
            ("gzip", Self::Gzip),
            ("snappy", Self::Snappy),
            ("lz4", Self::Lz4),
            ("zstd", Self::Zstd),
        ];
        all.into_iter().find(|(own, _)| *own == name).map(|(_, it)| it)
    }

    /// At the fastest level, since it is done again for each fetch.
    pub fn compress(self, input: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Gzip => {
                let mut out =
                    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                out.write_all(input).and_then(|()| out.finish()).ok()
            }
            Self::Snappy => {
                let versions = [1_u32; 2].map(u32::to_be_bytes);
                let (mut out, mut encoder) =
                    ([XERIAL, versions.as_flattened()].concat(), snap::raw::Encoder::new());
                for block in input.chunks(32 * 1024) {
                    let packed = encoder.compress_vec(block).ok()?;
                    out.extend((packed.len() as u32).to_be_bytes().into_iter().chain(packed));
                }
                Some(out)
            }
            Self::Lz4 => {
                let frame = lz4_flex::frame::FrameInfo::new()
                    .block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut out = lz4_flex::frame::FrameEncoder::with_frame_info(frame, Vec::new());
                out.write_all(input).ok().and_then(|()| out.finish().ok())
            }
            Self::Zstd => zstd::bulk::compress(input, 1).ok(),
        }
    }
}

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
