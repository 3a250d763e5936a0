//! Printing, for people and for scripts. Users' text never reaches a terminal as control codes.

use std::{
    fmt::Display,
    io::{self, BufWriter, IsTerminal, StdoutLock, Write},
    path::Path,
};

use anyhow::{Context, Result};
use chrono::SecondsFormat;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use mq_client::{Filter, Record, Time};
use serde::Serialize;

use crate::values::PayloadArgs;

/// Standard output was closed, as by `| head`. That ends a command quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct ReaderGone;

pub fn to_stdout(
    write: impl FnOnce(&mut BufWriter<StdoutLock<'_>>) -> io::Result<()>,
) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        outcome => outcome.context("cannot write the output"),
    }
}

/// Writes a file, or standard output if there is no path or it is `-`.
pub fn to_file(path: Option<&Path>, text: &str) -> Result<()> {
    match path.filter(|path| *path != "-") {
        Some(path) => std::fs::write(path, text).with_context(|| format!("cannot write {path:?}")),
        None => to_stdout(|out| out.write_all(text.as_bytes())),
    }
}

/// Tells the person something on standard error, where it stays out of a script's data.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()));
}

fn is_unprintable(character: char) -> bool {
    // The two ranges are bidirectional controls, which reorder the text around them.
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut shown, character| {
        match is_unprintable(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
        shown
    })
}

/// JSON on one line. The characters that it replaces occur only between tokens or inside strings,
/// so the JSON stays valid.
pub fn json_line(value: &impl Serialize) -> io::Result<String> {
    let json = serde_json::to_string(value)?;
    Ok(json.chars().fold(String::with_capacity(json.len()), |mut line, character| {
        match character {
            '\n' | '\r' | '\t' => line.push(' '),
            _ if is_unprintable(character) => {
                line.push_str(&format!("\\u{:04x}", u32::from(character)))
            }
            _ => line.push(character),
        }
        line
    }))
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    if header.iter().any(|title| !title.is_empty()) {
        table.set_header(header);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Named values, one to a line.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    table(["", ""], fields.into_iter().map(|(name, value)| [name.to_owned(), value]))
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// In the units that the options take.
pub fn duration(ms: u64) -> String {
    let mut rest = ms;
    let parts = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")].map(
        |(size, unit)| {
            let count = rest / size;
            rest %= size;
            if count == 0 { String::new() } else { format!("{count}{unit}") }
        },
    );
    if ms == 0 { "0s".to_owned() } else { parts.concat() }
}

/// As [`duration`], without the milliseconds once there are seconds.
pub fn age(ms: u64) -> String {
    duration(if ms < 1000 { ms } else { ms - ms % 1000 })
}

pub fn time(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Drawn only if standard error is a terminal.
pub fn progress(total: Option<u64>, template: &str) -> ProgressBar {
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    )
    .with_finish(indicatif::ProgressFinish::AndClear)
}

/// Progress through records that are being printed, unless they go to the terminal themselves.
pub fn record_progress(total: u64) -> ProgressBar {
    match io::stdout().is_terminal() {
        true => ProgressBar::hidden(),
        false => progress(Some(total), "{wide_bar} {human_pos}/{human_len} records, {eta} left"),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as JSON for a script, or else what `describe` makes of it.
    pub fn show<T: Serialize>(self, value: &T, describe: impl FnOnce(&T) -> String) -> Result<()> {
        to_stdout(|out| {
            writeln!(out, "{}", if self.json { json_line(value)? } else { describe(value) })
        })
    }

    /// Prints a line for each record.
    pub fn records<'a>(
        self,
        records: impl IntoIterator<Item = &'a Record>,
        only: PayloadArgs,
    ) -> Result<()> {
        to_stdout(|out| {
            records.into_iter().try_for_each(|record| {
                match (&record.payload, &record.payload_base64) {
                    _ if only.raw => {
                        out.write_all(&record.bytes()).and_then(|()| out.write_all(b"\n"))
                    }
                    (Some(json), _) if only.jsonl => {
                        writeln!(out, "{}", json.get().replace(['\r', '\n'], " "))
                    }
                    (_, base64) if only.jsonl => writeln!(out, "{}", json_line(base64)?),
                    _ if self.json => writeln!(out, "{}", json_line(record)?),
                    _ => writeln!(out, "{}", printable(&describe_record(record))),
                }
            })
        })
    }

    pub fn deleted(self, kind: &str, name: &str) -> Result<()> {
        self.show(&serde_json::json!({ "deleted": name }), |_| format!("Deleted {kind} {name}."))
    }
}

pub fn filter(filter: &Filter) -> String {
    let labels = [("type", &filter.record_type), ("key", &filter.key)];
    let labels =
        labels.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
    let headers =
        filter.headers.iter().flatten().map(|(name, value)| format!("header.{name}={value}"));
    labels
        .chain(headers)
        .reduce(|all, next| format!("{all},{next}"))
        .unwrap_or_else(|| "all".to_owned())
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |it| it.to_string())
}

pub fn describe_record(record: &Record) -> String {
    let labels = [("type", &record.record_type), ("key", &record.key)];
    let labels: String = labels
        .iter()
        .filter_map(|(name, label)| Some(format!("{name}={}  ", label.as_ref()?)))
        .collect();
    let payload = match &record.payload_base64 {
        Some(encoded) => format!("base64:{encoded}"),
        None if record.is_tombstone() => "(tombstone)".to_owned(),
        None => String::from_utf8_lossy(&record.bytes()).into_owned(),
    };
    format!(
        "{:<10} {}  {labels}{payload}",
        format!("{}:{}", record.partition, record.offset),
        time(record.timestamp)
    )
}
