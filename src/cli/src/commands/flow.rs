//! Listing, showing and deleting, which are alike for taps, detours, proxies, probes, schedules, bridges and replays.

use anyhow::Result;
use clap::Subcommand;
use serde::Serialize;
use serde_json::Value;

use super::{all_pages, confirm};
use crate::output::{self, Output};

#[derive(Debug, Subcommand)]
pub enum FlowCommand {
    /// List them with their state
    #[command(visible_alias = "ls")]
    List,
    /// Show one's settings, state and counts
    #[command(visible_alias = "get")]
    Show {
        /// Its name
        name: String,
    },
    /// Delete one; the records that it stored stay
    Delete {
        /// Its name
        name: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

/// A kind's name, its plural, and the fields that its list shows.
type Kind<const N: usize> = (&'static str, &'static str, [&'static str; N]);
type Answer<T> = Result<T, mq_client::Error>;

impl FlowCommand {
    pub async fn run<T: Serialize, const N: usize>(
        self,
        (kind, plural, columns): Kind<N>,
        output: Output,
        list: impl AsyncFn(&mq_client::ListQuery) -> Answer<(Vec<T>, Option<String>)>,
        get: impl AsyncFn(&str) -> Answer<T>,
        delete: impl AsyncFn(&str) -> Answer<()>,
    ) -> Result<()> {
        match self {
            Self::List => output.show(
                &serde_json::json!({plural: all_pages(list).await?, "next_page": null}),
                |page| {
                    let rows: Vec<_> = page[plural]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .map(|it| columns.map(|column| cell(&it[column])))
                        .collect();
                    let header = columns.map(|column| column.to_uppercase().replace('_', " "));
                    if rows.is_empty() {
                        format!("There are no {plural}. See: mq cli {kind} --help")
                    } else {
                        output::table(header.each_ref().map(String::as_str), rows)
                    }
                },
            ),
            Self::Show { name } => output.show(&get(&name).await?, describe),
            Self::Delete { name, yes } => {
                if !yes {
                    get(&name).await?;
                    confirm(&format!("Delete {kind} {name}?"))?;
                }
                delete(&name).await?;
                output.deleted(kind, &name)
            }
        }
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".to_owned(),
        other => other.to_string(),
    }
}

/// Its name and state, and then its other fields. Of a probe's results it shows the last.
pub fn describe(info: &impl Serialize) -> String {
    let info = serde_json::to_value(info).unwrap_or_default();
    let mut fields: Vec<_> = info
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| **value != serde_json::json!({}))
        .collect();
    fields.sort_by_key(|(name, _)| {
        (
            !matches!(name.as_str(), "name" | "id"),
            !name.ends_with("stream"),
            !matches!(name.as_str(), "state" | "enabled" | "obstacle"),
        )
    });
    let row = |(name, value): (&String, &Value)| match value
        .as_array()
        .filter(|_| name == "results")
    {
        Some(results) => ["last result".to_owned(), cell(results.last().unwrap_or(&Value::Null))],
        None => [name.replace('_', " "), cell(value)],
    };
    output::table(["", ""], fields.into_iter().map(row))
}
