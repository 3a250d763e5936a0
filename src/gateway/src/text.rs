//! Reads the text files that users write.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;

/// Drops a byte order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass unchanged.
pub fn decode<R: Read>(source: R) -> impl Read {
    DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(source)
}

/// All of `source`, through [`decode`].
pub fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decode(source).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    read(File::open(path)?)
}

/// Parses TOML that has been through [`decode`], and names the line of a mistake.
pub fn parse_toml<T: DeserializeOwned>(bytes: Vec<u8>) -> Result<T, String> {
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or("it is not UTF-8 text; save it as UTF-8")?;
    toml::from_str(&text).map_err(|error| {
        let before = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(before).filter(|byte| *byte == b'\n').count() + 1;
        format!("line {line}: {}", error.message())
    })
}
