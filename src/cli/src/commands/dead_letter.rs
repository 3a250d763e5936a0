//! `mq cli dead-letter`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{Client, DeadLetter, DeadLetterQuery, DiscardRequest, RedriveRequest, build};

use super::{LARGEST_PAGE, confirm, subscription::SubscriptionName};
use crate::{
    Transient,
    output::{self, Output},
    values::FilterArgs,
};

#[derive(Debug, Args)]
pub struct Choice {
    #[command(flatten)]
    name: SubscriptionName,
    /// Only these, by the ids that list prints [default: all]
    #[arg(value_name = "ID")]
    ids: Option<Vec<String>>,
    /// Only the record with this message id; may be repeated
    #[arg(long = "message-id", value_name = "ID")]
    message_ids: Option<Vec<String>>,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Debug, Subcommand)]
pub enum DeadLetterCommand {
    /// Print dead letters, with why they failed
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        name: SubscriptionName,
        /// Stop after this many
        #[arg(long, short = 'n', value_name = "N")]
        count: Option<u64>,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Deliver dead letters again, to this subscription only
    Redrive {
        #[command(flatten)]
        choice: Choice,
        /// At most this many a second
        #[arg(long, value_name = "N")]
        rate: Option<u32>,
    },
    /// Remove dead letters for good
    Discard {
        #[command(flatten)]
        choice: Choice,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl DeadLetterCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::List { name, count, filter } => {
                list(client, &name, count.unwrap_or(u64::MAX), filter, output).await
            }
            Self::Redrive { choice: Choice { name, ids, message_ids, filter }, rate } => {
                let request = build!(RedriveRequest {
                    filter: filter.into_filter(),
                    ids,
                    message_ids,
                    records_per_second: rate
                });
                let outcome = name.of(client).redrive(&request).await?;
                output.show(&outcome, |it| {
                    format!("Redrove {}.", output::count(it.redriven, "dead letter"))
                })?;
                match outcome.remaining {
                    0 => Ok(()),
                    left => Err(Transient(format!(
                        "{left} more found no room; redrive again once workers have caught up"
                    ))
                    .into()),
                }
            }
            Self::Discard { choice: Choice { name, ids, message_ids, filter }, yes } => {
                let mut request =
                    build!(DiscardRequest { filter: filter.into_filter(), ids, message_ids });
                if !yes {
                    let is_all = request.filter.is_none()
                        && request.ids.is_none()
                        && request.message_ids.is_none();
                    let info = name.of(client).info().await?;
                    let letters = output::count(info.dead_letters, "dead letter");
                    request.end_offsets = Some(info.dead_letter_end_offsets);
                    confirm(&format!(
                        "Discard {} of the {letters}?",
                        if is_all { "all" } else { "those chosen" }
                    ))?;
                }
                let outcome = name.of(client).discard(&request).await?;
                output.show(&outcome, |it| {
                    format!("Discarded {}.", output::count(it.discarded, "dead letter"))
                })
            }
        }
    }
}

async fn list(
    client: &Client,
    name: &SubscriptionName,
    count: u64,
    filter: FilterArgs,
    output: Output,
) -> Result<()> {
    let (mut query, mut shown) = (build!(DeadLetterQuery { filter: filter.into_query() }), 0);
    while shown < count && (shown == 0 || query.page.is_some()) {
        query.max_records = Some((count - shown).min(LARGEST_PAGE.into()) as u32);
        let page = name.of(client).dead_letters(&query).await?;
        if page.dead_letters.is_empty() {
            break;
        }
        page.dead_letters.iter().try_for_each(|letter| output.show(letter, describe))?;
        (shown, query.page) = (shown + page.dead_letters.len() as u64, page.next_page);
    }
    if shown == 0 && !output.json {
        output::note("There are no such dead letters.");
    }
    Ok(())
}

fn describe(letter: &DeadLetter) -> String {
    let (at, attempts) =
        (output::time(letter.dead_lettered_at), output::count(letter.attempts.into(), "attempt"));
    let (reason, record) = (
        output::printable(&letter.reason),
        output::printable(&output::describe_record(&letter.record)),
    );
    format!("id {}, at {at} after {attempts}: {reason}\n  {record}", letter.id)
}
