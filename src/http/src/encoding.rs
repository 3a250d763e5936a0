//! Request bodies that come compressed.

use std::io::{self, Write};

use axum::http::{HeaderMap, header};
use flate2::write::MultiGzDecoder;
use mq_api::ErrorCode;
use mq_gateway::Received;
use mq_model::{Refusal, limits};
use tokio::task::coop::consume_budget;

use crate::error::ApiError;

/// Refuses any `Content-Encoding` but gzip and none.
pub fn is_gzip(headers: &HeaderMap) -> Result<bool, ApiError> {
    let values = headers.get_all(header::CONTENT_ENCODING).iter();
    let mut codings = values
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(|coding| coding.trim_ascii().to_ascii_lowercase())
        .filter(|coding| !coding.is_empty() && coding != b"identity");
    match (codings.next().as_deref(), codings.next()) {
        (None, _) => Ok(false),
        (Some(b"gzip" | b"x-gzip"), None) => Ok(true),
        _ => Err(ApiError::new(
            ErrorCode::UnsupportedEncoding,
            "this Content-Encoding is not supported; send the body as it is, or compressed once with gzip",
        )),
    }
}

/// Decompresses some 32 KiB at a time, so a small body can't unfold past the limit or the budget.
pub async fn gunzip(Received { bytes, memory }: Received) -> Result<Received, ApiError> {
    let admit = async |size: usize| {
        Refusal::check_size("the decompressed request", size, limits::REQUEST_BYTES)?;
        Ok::<_, ApiError>(memory.grow((2 * size).saturating_sub(memory.bytes())).await?)
    };
    let invalid = |error: io::Error| {
        ApiError::invalid(format!(
            "Content-Encoding is gzip, but the body is not whole gzip: {error}"
        ))
    };
    let (mut decoder, mut input) = (MultiGzDecoder::new(Vec::new()), &bytes[..]);
    while !input.is_empty() {
        match decoder.write(input).map_err(invalid)? {
            0 => return Err(invalid(io::ErrorKind::InvalidData.into())),
            taken => input = &input[taken..],
        }
        admit(decoder.get_ref().len()).await?;
        // Other requests get their turn on this thread.
        consume_budget().await;
    }
    let output = decoder.finish().map_err(invalid)?;
    admit(output.len()).await?;
    Ok(Received { bytes: output.into(), memory })
}
