//! `mq cli subscription`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Client, Filter, Retention, RetentionSettings, StartAt, Subscription, SubscriptionInfo,
    SubscriptionList, SubscriptionSettings, build,
};

use super::{
    all_pages, confirm,
    delivery::DeliveryCommand,
    push::{self, PushArgs},
};
use crate::{
    output::{self, Output},
    removal,
    values::{self, FilterArgs, SeekArgs},
};

#[derive(Debug, Args)]
pub struct SubscriptionName {
    /// The stream's name
    pub stream: String,
    /// The subscription's name
    pub subscription: String,
}

impl SubscriptionName {
    pub fn of(&self, client: &Client) -> Subscription {
        client.subscription(&self.stream, &self.subscription)
    }
}

#[derive(Debug, Subcommand)]
pub enum SubscriptionCommand {
    /// Create a subscription
    Create(Definition),
    /// Change the given settings of a subscription that exists
    Update(Definition),
    /// List a stream's subscriptions with their counts
    #[command(visible_alias = "ls")]
    List {
        /// The stream's name
        stream: String,
    },
    /// Show a subscription's counts, consumers and settings
    #[command(visible_alias = "get")]
    Show(SubscriptionName),
    /// Delete a subscription with its dead letters and its journal
    Delete {
        #[command(flatten)]
        name: SubscriptionName,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Move a subscription, to deliver records again or to skip them
    Seek {
        #[command(flatten)]
        name: SubscriptionName,
        #[command(flatten)]
        to: SeekArgs,
    },
    #[command(flatten)]
    Delivery(DeliveryCommand),
}

#[derive(Debug, Args)]
pub struct Definition {
    #[command(flatten)]
    name: SubscriptionName,
    #[command(flatten)]
    settings: Box<Settings>,
    #[command(flatten)]
    push: Box<PushArgs>,
    /// Don't ask first, even if the change removes dead letters
    #[arg(long, short)]
    yes: bool,
}

#[derive(Debug, Args)]
pub struct Settings {
    /// earliest or latest [default: earliest]
    #[arg(long, value_name = "WHERE")]
    start: Option<StartAt>,
    #[command(flatten)]
    filter: FilterArgs,
    /// Remove the filter
    #[arg(long, conflicts_with = "FilterArgs")]
    no_filter: bool,
    /// How long a worker has a delivery, unless it extends it [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    lease: Option<u64>,
    /// Failed attempts until a record is a dead letter [default: 5]
    #[arg(long, value_name = "N")]
    max_deliveries: Option<u32>,
    /// The wait after each failure; the last repeats [default: 1s,10s,1m,10m]
    #[arg(long, value_name = "DURATIONS", value_delimiter = ',', value_parser = values::milliseconds)]
    backoff: Option<Vec<u64>>,
    /// The end of extending a lease [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    max_processing: Option<u64>,
    /// Deliveries that all consumers together may hold [default: 10000]
    #[arg(long, value_name = "N")]
    max_in_flight: Option<u32>,
    /// Deliveries that one consumer may hold [default: 10000]
    #[arg(long, value_name = "N")]
    prefetch: Option<u32>,
    /// One record of a key at a time, in order; only when creating
    #[arg(long)]
    ordered_by_key: bool,
    /// Take turns between keys
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    fair_by_key: Option<bool>,
    /// With --fair-by-key: deliveries that one key may have; 0 is no limit [default: 0]
    #[arg(long, value_name = "N")]
    max_in_flight_per_key: Option<u32>,
    /// Deliver test messages too
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    include_test: Option<bool>,
    /// Keep its unfinished records against the stream's limits [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    holds_records: Option<bool>,
    /// Make a dead letter of a record whose TTL ends [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    dead_letter_expired: Option<bool>,
    /// How long dead letters are kept [default: 14d]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    dead_letter_max_age: Option<u64>,
    /// The most dead letters of each partition [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    dead_letter_max_bytes: Option<u64>,
    /// How long the journal is kept [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    journal_max_age: Option<u64>,
    /// The largest journal of each partition [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    journal_max_bytes: Option<u64>,
}

impl From<Settings> for SubscriptionSettings {
    fn from(given: Settings) -> Self {
        let retention =
            |max_age_ms, max_bytes| Some(build!(RetentionSettings { max_age_ms, max_bytes }));
        build!(SubscriptionSettings {
            start: given.start,
            filter: given.filter.into_filter().or(given.no_filter.then(Filter::default)),
            lease_ms: given.lease,
            max_deliveries: given.max_deliveries,
            backoff_ms: given.backoff,
            max_processing_ms: given.max_processing,
            max_in_flight: given.max_in_flight,
            prefetch: given.prefetch,
            ordered_by_key: given.ordered_by_key.then_some(true),
            fair_by_key: given.fair_by_key,
            max_in_flight_per_key: given.max_in_flight_per_key,
            include_test: given.include_test,
            holds_records: given.holds_records,
            dead_letter_expired: given.dead_letter_expired,
            dead_letter_retention: retention(
                given.dead_letter_max_age,
                given.dead_letter_max_bytes
            ),
            journal_retention: retention(given.journal_max_age, given.journal_max_bytes),
        })
    }
}

impl SubscriptionCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(it) | Self::Update(it) => {
                let (name, mut settings) = (it.name, SubscriptionSettings::from(*it.settings));
                settings.push = it.push.into_settings()?;
                let shown = settings.without_secrets();
                if is_update && !it.yes {
                    let old = name.of(client).info().await?;
                    if let Some(removal) = removal::by_subscription_update(&old, &settings) {
                        confirm(&format!(
                            "Change subscription {}, and remove {removal}?",
                            old.name
                        ))?;
                    }
                }
                let defined = super::define(
                    (client, is_update),
                    &shown,
                    async |client| name.of(client).info().await,
                    async |client| name.of(client).put(&settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::List { stream } => {
                let list = async |query: &_| {
                    client
                        .subscriptions(&stream, query)
                        .await
                        .map(|it| (it.subscriptions, it.next_page))
                };
                output.show(
                    &build!(SubscriptionList { subscriptions: all_pages(list).await? }),
                    |list| describe_list(&stream, list),
                )
            }
            Self::Show(name) => output.show(&name.of(client).info().await?, describe),
            Self::Delete { name, yes } => {
                if !yes {
                    let info = name.of(client).info().await?;
                    let unsettled = output::count(
                        info.ready + info.in_flight + info.delayed,
                        "unsettled record",
                    );
                    confirm(&format!(
                        "Delete subscription {}, with {unsettled} and {}?",
                        info.name,
                        output::count(info.dead_letters, "dead letter")
                    ))?;
                }
                name.of(client).delete().await?;
                output.deleted("subscription", &name.subscription)
            }
            Self::Seek { name, to } => {
                output.show(&name.of(client).seek(&to.into()).await?, describe)
            }
            Self::Delivery(command) => command.run(client, output).await,
        }
    }
}

fn describe_list(stream: &str, list: &SubscriptionList) -> String {
    if list.subscriptions.is_empty() {
        return format!(
            "The stream has no subscriptions. Create one with: mq cli subscription create {stream} NAME"
        );
    }
    let row = |it: &SubscriptionInfo| {
        let [ready, in_flight, delayed, dead] =
            [it.ready, it.in_flight, it.delayed, it.dead_letters].map(|count| count.to_string());
        [
            it.name.clone(),
            ready,
            in_flight,
            delayed,
            dead,
            output::or_dash(it.oldest_age_ms.map(output::age)),
        ]
    };
    output::table(
        ["SUBSCRIPTION", "READY", "IN FLIGHT", "DELAYED", "DEAD LETTERS", "OLDEST"],
        list.subscriptions.iter().map(row),
    )
}

fn describe(it: &SubscriptionInfo) -> String {
    let with_part = |all: u64, part: u64, what: &str| {
        if part == 0 { all.to_string() } else { format!("{all} ({part} {what})") }
    };
    let keep = |it: &Retention| {
        format!("{} or {} a partition", output::duration(it.max_age_ms), output::size(it.max_bytes))
    };
    let summary = output::fields(
        [
            ("subscription", format!("{} of stream {}", it.name, it.stream)),
            ("ready", with_part(it.ready, it.blocked, "behind their key")),
            ("in flight", it.in_flight.to_string()),
            ("delayed", with_part(it.delayed, it.retrying, "to be retried")),
            (
                "dead letters",
                with_part(
                    it.dead_letters,
                    it.dead_letters_dropped,
                    "more were removed by their retention",
                ),
            ),
            ("oldest", output::or_dash(it.oldest_age_ms.map(output::age))),
            (
                "so far",
                format!(
                    "{} acked, {} dead-lettered, {} cancelled, {} expired, {} lost",
                    it.acked, it.dead_lettered, it.cancelled, it.expired, it.lost
                ),
            ),
            ("filter", output::filter(&it.filter)),
            (
                "lease",
                format!(
                    "{}, extended to at most {}",
                    output::duration(it.lease_ms),
                    output::duration(it.max_processing_ms)
                ),
            ),
            ("max deliveries", it.max_deliveries.to_string()),
            (
                "backoff",
                it.backoff_ms.iter().map(|ms| output::duration(*ms)).collect::<Vec<_>>().join(","),
            ),
            ("max in flight", format!("{}, and {} a consumer", it.max_in_flight, it.prefetch)),
            ("ordered by key", it.ordered_by_key.to_string()),
            (
                "fair by key",
                match it.max_in_flight_per_key {
                    0 => it.fair_by_key.to_string(),
                    most => format!("true, with up to {most} in flight for each"),
                },
            ),
            ("holds records", it.holds_records.to_string()),
            ("dead-letters expired", it.dead_letter_expired.to_string()),
            ("keeps dead letters", keep(&it.dead_letter_retention)),
            ("keeps journal", keep(&it.journal_retention)),
        ]
        .into_iter()
        .chain(it.push.iter().flat_map(push::fields)),
    );
    if it.consumers.is_empty() {
        return summary;
    }
    let rows = it.consumers.iter().map(|it| [it.consumer_id.clone(), it.in_flight.to_string()]);
    format!("{summary}\n\n{}", output::table(["CONSUMER", "IN FLIGHT"], rows))
}
