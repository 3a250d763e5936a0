//! The verbs of `mq cli subscription` that are about single deliveries.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use mq_client::{
    Client, Delivery, DeliveryInfo, DeliveryList, DeliveryQuery, DeliveryState, ExtendRequest,
    JournalEvent, JournalQuery, NackRequest, ReceiveRequest, ReceiveResponse, RejectRequest,
    SettleRequest, SettleResponse, build,
};

use super::{LARGEST_PAGE, all_pages, subscription::SubscriptionName};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Args)]
pub struct Chosen {
    #[command(flatten)]
    name: SubscriptionName,
    /// As receive printed them
    #[arg(required = true, value_name = "DELIVERY_ID")]
    ids: Vec<String>,
}

#[derive(Debug, Subcommand)]
pub enum DeliveryCommand {
    /// Lease records and print them; each comes again unless it is acked in time
    Receive {
        #[command(flatten)]
        name: SubscriptionName,
        /// This consumer's name
        #[arg(long, value_name = "ID", default_value = "cli")]
        consumer_id: String,
        /// At most this many records
        #[arg(long, short = 'n', value_name = "N", default_value_t = 1)]
        count: u32,
        /// How long to wait if there is no record
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        wait: Option<u64>,
        /// Ack them once they have been printed
        #[arg(long)]
        ack: bool,
    },
    /// Finish deliveries for good
    Ack(Chosen),
    /// Fail deliveries, so that they are tried again or become dead letters
    Nack {
        #[command(flatten)]
        chosen: Chosen,
        /// Why they failed
        #[arg(long)]
        reason: Option<String>,
        /// The wait until the next attempt [default: the backoff]
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        delay: Option<u64>,
    },
    /// Lengthen the leases of deliveries
    Extend {
        #[command(flatten)]
        chosen: Chosen,
        /// How long from now [default: the subscription's lease]
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
        lease: Option<u64>,
    },
    /// Give deliveries back without using an attempt
    Release(Chosen),
    /// Make deliveries dead letters at once
    Reject {
        #[command(flatten)]
        chosen: Chosen,
        /// Why they are given up on
        #[arg(long)]
        reason: Option<String>,
    },
    /// List what is in flight, waiting to retry or blocking a key
    Deliveries {
        #[command(flatten)]
        name: SubscriptionName,
        /// in_flight, retrying, waiting or blocking
        #[arg(long)]
        state: Option<DeliveryState>,
        /// Only what this consumer holds
        #[arg(long, value_name = "ID")]
        consumer_id: Option<String>,
    },
    /// Print what has happened to the records, a partition at a time
    Journal {
        #[command(flatten)]
        name: SubscriptionName,
        /// Only this partition
        #[arg(long, short, value_name = "N")]
        partition: Option<u32>,
        /// Only what happened to the record at this offset
        #[arg(long, value_name = "N")]
        offset: Option<u64>,
    },
}

impl DeliveryCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (done, settled) = match self {
            Self::Ack(Chosen { name, ids }) => {
                ("Acked", name.of(client).ack(&SettleRequest::new(ids)).await)
            }
            Self::Release(Chosen { name, ids }) => {
                ("Released", name.of(client).release(&SettleRequest::new(ids)).await)
            }
            Self::Nack { chosen: Chosen { name, ids }, reason, delay } => (
                "Nacked",
                name.of(client)
                    .nack(&build!(NackRequest { delivery_ids: ids, reason, delay_ms: delay }))
                    .await,
            ),
            Self::Extend { chosen: Chosen { name, ids }, lease } => (
                "Extended",
                name.of(client)
                    .extend(&build!(ExtendRequest { delivery_ids: ids, lease_ms: lease }))
                    .await,
            ),
            Self::Reject { chosen: Chosen { name, ids }, reason } => (
                "Rejected",
                name.of(client).reject(&build!(RejectRequest { delivery_ids: ids, reason })).await,
            ),
            Self::Receive { name, consumer_id, count, wait, ack } => {
                let request =
                    build!(ReceiveRequest { consumer_id, max_records: Some(count), wait_ms: wait });
                let received = name.of(client).receive(&request).await?;
                output.show(&received, describe_received)?;
                let acked = SettleRequest::new(
                    received.deliveries.into_iter().filter(|_| ack).map(|it| it.delivery_id),
                );
                return check_none_stale(&name.of(client).ack(&acked).await?);
            }
            Self::Deliveries { name, state, consumer_id } => {
                return list(client, &name, build!(DeliveryQuery { state, consumer_id }), output)
                    .await;
            }
            Self::Journal { name, partition, offset } => {
                return journal(client, &name, partition, offset, output).await;
            }
        };
        let settled = settled?;
        output.show(&settled, |it| {
            format!("{done} {} of {}.", it.accepted, it.accepted + it.stale.len() as u64)
        })?;
        check_none_stale(&settled)
    }
}

fn check_none_stale(SettleResponse { stale, .. }: &SettleResponse) -> Result<()> {
    ensure!(
        stale.is_empty(),
        "no live lease has the delivery id {}; it was settled before, ran out or is mistyped",
        stale.join(" or ")
    );
    Ok(())
}

fn describe_received(received: &ReceiveResponse) -> String {
    if received.deliveries.is_empty() {
        return "No record is ready.".to_owned();
    }
    let row = |it: &Delivery| {
        [it.delivery_id.clone(), it.attempt.to_string(), output::describe_record(&it.record)]
    };
    output::table(["DELIVERY ID", "ATTEMPT", "RECORD"], received.deliveries.iter().map(row))
}

async fn list(
    client: &Client,
    name: &SubscriptionName,
    query: DeliveryQuery,
    output: Output,
) -> Result<()> {
    let deliveries = all_pages(async |list| {
        let mut query = query.clone();
        (query.page, query.max_records) = (list.page.clone(), list.max_records);
        name.of(client).deliveries(&query).await.map(|it| (it.deliveries, it.next_page))
    });
    let row = |it: &DeliveryInfo| {
        let [id, consumer, key, reason] = [&it.delivery_id, &it.consumer_id, &it.key, &it.reason]
            .map(|text| output::or_dash(text.as_ref()));
        let place = format!("{}:{}", it.partition, it.offset);
        [
            place,
            it.state.to_string(),
            id,
            consumer,
            it.attempt.to_string(),
            output::age(it.age_ms),
            key,
            it.blocked_records.to_string(),
            reason,
        ]
    };
    output.show(&build!(DeliveryList { deliveries: deliveries.await? }), |list| {
        match list.deliveries.is_empty() {
            true => "There are none.".to_owned(),
            false => output::table(
                [
                    "RECORD",
                    "STATE",
                    "DELIVERY ID",
                    "CONSUMER",
                    "ATTEMPT",
                    "AGE",
                    "KEY",
                    "BLOCKS",
                    "LAST FAILURE",
                ],
                list.deliveries.iter().map(row),
            ),
        }
    })
}

#[derive(serde::Serialize)]
struct JournalLine {
    partition: u32,
    #[serde(flatten)]
    event: JournalEvent,
}

async fn journal(
    client: &Client,
    name: &SubscriptionName,
    only: Option<u32>,
    offset: Option<u64>,
    output: Output,
) -> Result<()> {
    let partitions = client.stream(&name.stream).await?.partitions;
    for partition in only.map_or(0..=partitions - 1, |only| only..=only) {
        let mut query = JournalQuery::default().partition(partition).max_records(LARGEST_PAGE);
        loop {
            let page = name.of(client).journal(&query).await?;
            for mut event in page.events {
                event.offsets.retain(|it| offset.is_none_or(|wanted| wanted == *it));
                if !event.offsets.is_empty() {
                    output.show(&JournalLine { partition, event }, describe_event)?;
                }
            }
            if page.end_of_journal {
                break;
            }
            query.start_offset = Some(page.next_offset);
        }
    }
    Ok(())
}

fn describe_event(JournalLine { partition, event }: &JournalLine) -> String {
    let runs = event.offsets.chunk_by(|first, second| first + 1 == *second).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let by = event.consumer_id.as_ref().map(|id| format!(" by {id}")).unwrap_or_default();
    let why = event.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let (at, step, records) =
        (output::time(event.at), event.step.as_str(), runs.collect::<Vec<_>>().join(","));
    output::printable(&format!(
        "{at}  {step:<13}  {partition}:{records}  attempt {}{by}{why}",
        event.attempt
    ))
}
