//! Turns a file or standard input into records.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use mq_client::{NewRecord, Record, build};
use mq_gateway::text;

/// No stream takes a larger payload, so no more than this is held of a line that never ends.
const LINE_BYTES: u64 = 24 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Each line of a text is a payload, without its LF or CRLF
    Lines,
    /// What lies between two LFs is a payload, byte for byte, as read --raw prints it
    Raw,
    /// Each line is a JSON payload; blank lines are skipped
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    /// Each line is a whole record as the API takes it, or as read --json prints it
    Records,
    /// The whole input is one payload, byte for byte
    Whole,
}

impl Format {
    pub fn of_file(path: &Path) -> Self {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "jsonl" || extension == "ndjson" { Self::Jsonl } else { Self::Lines }
    }

    fn is_text(self) -> bool {
        !matches!(self, Self::Raw | Self::Whole)
    }

    pub fn parse(self, bytes: Vec<u8>) -> Result<NewRecord> {
        let explain = |error: serde_json::Error| {
            let message = error.to_string();
            anyhow!(
                "{} at column {}",
                message.rsplit_once(" at line ").map_or(&*message, |it| it.0),
                error.column()
            )
        };
        match (self, String::from_utf8(bytes)) {
            (Self::Lines | Self::Raw | Self::Whole, Ok(text)) => Ok(NewRecord::text(text)),
            (Self::Lines | Self::Raw | Self::Whole, Err(binary)) => {
                Ok(NewRecord::bytes(binary.as_bytes()))
            }
            (Self::Jsonl | Self::Records, Err(_)) => {
                bail!("it is not UTF-8; convert the file to UTF-8")
            }
            (Self::Jsonl, Ok(json)) => {
                NewRecord::raw_json(json).map_err(explain).context("it is not JSON")
            }
            (Self::Records, Ok(json)) => serde_json::from_str(&json).or_else(|error| {
                let read = serde_json::from_str(&json).map_err(|_| explain(error));
                from_read_back(read.context("it is not a record")?)
            }),
        }
    }
}

/// Takes a record as `read --json` prints it, leaving out where and when it was stored.
fn from_read_back(read: Record) -> Result<NewRecord> {
    ensure!(read.key_base64.is_none(), "its key is not text; only a Kafka client can publish that");
    Ok(build!(NewRecord {
        payload: read.payload,
        payload_base64: read.payload_base64,
        message_id: Some(read.message_id),
        key: read.key,
        record_type: read.record_type,
        correlation_id: read.correlation_id,
        reply_to: read.reply_to,
        headers: Some(read.headers),
        priority: read.priority,
        deliver_at: read.deliver_at,
        ttl_ms: read.ttl_ms,
    }))
}

/// A record, and where it was in the input.
#[derive(Debug)]
pub struct Line {
    pub number: u64,
    /// How far into the input it ends.
    pub end_byte: u64,
    pub record: Result<NewRecord>,
}

/// The lines of an input, up to and including the first bad one.
pub struct Lines {
    reader: Option<BufReader<Box<dyn Read + Send>>>,
    format: Format,
    pub total_bytes: Option<u64>,
    first_wanted: u64,
    number: u64,
    end_byte: u64,
}

impl Lines {
    /// Opens a file, or standard input if there is none.
    pub fn open(path: Option<&Path>, format: Format) -> Result<Self> {
        let (reader, total_bytes): (Box<dyn Read + Send>, _) = match path {
            Some(path) => {
                let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
                let metadata = file.metadata()?;
                ensure!(!metadata.is_dir(), "{path:?} is a directory; name a file");
                (Box::new(file), metadata.is_file().then_some(metadata.len()))
            }
            None => (Box::new(io::stdin()), None),
        };
        // The decoder waits for three bytes, which would hold back a short line that is typed.
        let is_typed = path.is_none() && io::stdin().is_terminal();
        let reader =
            if format.is_text() && !is_typed { Box::new(text::decode(reader)) } else { reader };
        Ok(Self {
            reader: Some(BufReader::with_capacity(1 << 16, reader)),
            format,
            total_bytes,
            first_wanted: 1,
            number: 0,
            end_byte: 0,
        })
    }

    /// Passes over earlier lines, whatever they hold.
    pub fn starting_at(self, first_wanted: u64) -> Self {
        Self { first_wanted, ..self }
    }

    fn read(&mut self) -> Result<Option<NewRecord>> {
        loop {
            let Some(reader) = &mut self.reader else { return Ok(None) };
            self.number += 1;
            if self.number < self.first_wanted {
                match reader.skip_until(b'\n')? {
                    0 => return Ok(None),
                    skipped => self.end_byte += skipped as u64,
                }
                continue;
            }
            let (mut bytes, mut limited) = (Vec::new(), reader.take(LINE_BYTES));
            self.end_byte += match self.format {
                Format::Whole => limited.read_to_end(&mut bytes)?,
                _ => limited.read_until(b'\n', &mut bytes)?,
            } as u64;
            ensure!(limited.limit() > 0, "it is larger than any record can be, which is 16 MiB");
            if self.format == Format::Whole {
                self.reader = None;
                return self.format.parse(bytes).map(Some);
            }
            if bytes.is_empty() {
                return Ok(None);
            }
            if bytes.pop_if(|last| *last == b'\n').is_some() && self.format.is_text() {
                bytes.pop_if(|last| *last == b'\r');
            }
            if matches!(self.format, Format::Lines | Format::Raw) || !bytes.trim_ascii().is_empty()
            {
                return self.format.parse(bytes).map(Some);
            }
        }
    }
}

impl Iterator for Lines {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        let record = self.read().transpose()?;
        self.reader.take_if(|_| record.is_err());
        Some(Line { number: self.number, end_byte: self.end_byte, record })
    }
}
