//! Values as people type them.

use std::{fs::File, io, path::Path, time::Duration};

use anyhow::Context;
use chrono::{NaiveDate, NaiveTime, TimeDelta, Utc};
use clap::Args;
use mq_client::{Filter, SeekRequest, SeekTo, Time, build};

pub use mq_server::parse_size as size;

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|_| "give a duration with its unit, as in 500ms, 30s, 2h or 7d".to_owned())
}

pub fn milliseconds(text: &str) -> Result<u64, String> {
    duration(text)?.as_millis().try_into().map_err(|_| "that is too long".to_owned())
}

/// An RFC 3339 time, or in UTC a date, perhaps with a time as the console shows it.
fn absolute_time(text: &str) -> Option<Time> {
    let text = text.trim();
    let date = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc());
    let in_utc = || format!("{text}Z").parse().ok();
    text.parse().ok().or_else(date).or_else(in_utc)
}

fn time_delta(text: &str) -> Option<TimeDelta> {
    TimeDelta::from_std(duration(text).ok()?).ok()
}

/// A time, a date, or a duration that means so long ago.
pub fn time(text: &str) -> Result<Time, String> {
    let ago = || Utc::now().checked_sub_signed(time_delta(text.trim_end_matches("ago"))?);
    absolute_time(text).or_else(ago).ok_or_else(|| {
        "give a time as in 2030-01-31T12:00:00Z, a date, or how long ago, as in 15m".to_owned()
    })
}

/// A time, a date, or a duration that means so long from now.
pub fn future_time(text: &str) -> Result<Time, String> {
    let ahead = || Utc::now().checked_add_signed(time_delta(text.trim_start_matches("in"))?);
    absolute_time(text).or_else(ahead).ok_or_else(|| {
        "give a time as in 2030-01-31T12:00:00Z, a date, or how long from now, as in 15m".to_owned()
    })
}

pub fn header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("give a header as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn text_in(path: &Path) -> anyhow::Result<String> {
    File::open(path)
        .and_then(|file| io::read_to_string(mq_gateway::text::decode(file)))
        .with_context(|| format!("cannot read {path:?}"))
}

pub fn json_or_text(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

#[derive(Debug, Args)]
pub struct FilterArgs {
    /// Only records of this type; * matches one dotted part and > the rest
    #[arg(long = "type", value_name = "PATTERN")]
    record_type: Option<String>,
    /// Only records with this key
    #[arg(long)]
    key: Option<String>,
    /// Only records with this header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<(String, String)>,
}

impl FilterArgs {
    pub fn into_filter(self) -> Option<Filter> {
        let headers = Some(self.headers)
            .filter(|headers| !headers.is_empty())
            .map(|it| it.into_iter().collect());
        let is_empty = self.record_type.is_none() && self.key.is_none() && headers.is_none();
        (!is_empty)
            .then(|| build!(Filter { record_type: self.record_type, key: self.key, headers }))
    }

    pub fn into_query(self) -> Option<String> {
        self.into_filter().map(Into::into)
    }
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
struct Destination {
    /// To this offset
    #[arg(long, value_name = "N")]
    offset: Option<u64>,
    /// To this time, or this long ago, as in 15m
    #[arg(long, value_parser = time)]
    time: Option<Time>,
    /// To the start or the end
    #[arg(long, value_name = "start|end")]
    to: Option<SeekTo>,
}

#[derive(Debug, Args)]
pub struct SeekArgs {
    #[command(flatten)]
    destination: Destination,
    /// Only this partition
    #[arg(long, short, value_name = "N")]
    partition: Option<u32>,
}

impl From<SeekArgs> for SeekRequest {
    fn from(
        SeekArgs { destination: Destination { offset, time, to }, partition }: SeekArgs,
    ) -> Self {
        build!(SeekRequest { partition, offset, time, to })
    }
}

#[derive(Clone, Copy, Debug, Default, Args)]
pub struct PayloadArgs {
    /// Print only the payloads, byte for byte, each followed by a newline
    #[arg(long, conflicts_with = "json")]
    pub raw: bool,
    /// Print only the payloads, as JSON Lines; unlike --raw, it keeps a string's quotes
    #[arg(long, conflicts_with_all = ["json", "raw"])]
    pub jsonl: bool,
}
