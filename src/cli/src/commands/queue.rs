//! `mq cli queue`.

use anyhow::Result;
use clap::Subcommand;
use mq_client::{Client, QueueInfo, QueueList, QueueSettings, build};

use super::{
    all_pages, confirm,
    exchange::{ArgumentArgs, Lifetime, describe_arguments, describe_flags},
};
use crate::output::{self, Output};

#[derive(Debug, Subcommand)]
pub enum QueueCommand {
    /// Create an AMQP queue: a stream that empties as its subscription, amqp, acks
    Create {
        /// The queue's name
        queue: String,
        #[command(flatten)]
        lifetime: Lifetime,
        #[command(flatten)]
        arguments: ArgumentArgs,
    },
    /// List the AMQP queues with their messages and consumers
    #[command(visible_alias = "ls")]
    List,
    /// Show a queue, and which stream it is
    #[command(visible_alias = "get")]
    Show {
        /// The queue's name
        queue: String,
    },
    /// Delete a queue with its messages; a stream that was there before it stays
    Delete {
        /// The queue's name
        queue: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl QueueCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { queue, lifetime, arguments } => {
                let settings = build!(QueueSettings {
                    durable: Some(!lifetime.transient),
                    auto_delete: Some(lifetime.auto_delete),
                    arguments: arguments.into_arguments(),
                });
                output.show(&client.declare_queue(&queue, &settings).await?, describe)
            }
            Self::List => {
                let queues = all_pages(async |query| {
                    client.queues(query).await.map(|it| (it.queues, it.next_page))
                })
                .await?;
                output.show(&build!(QueueList { queues }), describe_list)
            }
            Self::Show { queue } => output.show(&client.queue(&queue).await?, describe),
            Self::Delete { queue, yes } => {
                if !yes {
                    let it = client.queue(&queue).await?;
                    let messages = output::count(it.ready + it.delayed + it.in_flight, "message");
                    confirm(&format!(
                        "Delete queue {}, with {messages}?",
                        output::printable(&queue)
                    ))?;
                }
                client.delete_queue(&queue).await?;
                output.deleted("queue", &queue)
            }
        }
    }
}

fn describe_list(list: &QueueList) -> String {
    if list.queues.is_empty() {
        return "There are no AMQP queues. Clients declare theirs, or create one with: mq cli queue create NAME".to_owned();
    }
    let row = |it: &QueueInfo| {
        let [ready, in_flight, consumers] =
            [it.ready, it.in_flight, it.consumers].map(|it| it.to_string());
        [it.name.clone(), it.queue_type.clone(), ready, in_flight, consumers, it.stream.clone()]
    };
    output::table(
        ["QUEUE", "TYPE", "READY", "UNACKED", "CONSUMERS", "STREAM"],
        list.queues.iter().map(row),
    )
}

fn describe(it: &QueueInfo) -> String {
    output::fields([
        ("queue", it.name.clone()),
        ("stream", it.stream.clone()),
        ("type", it.queue_type.clone()),
        (
            "features",
            describe_flags([
                ("durable", it.durable),
                ("exclusive", it.exclusive),
                ("auto-delete", it.auto_delete),
            ]),
        ),
        ("arguments", describe_arguments(&it.arguments)),
        (
            "messages",
            format!("{} ready, {} delayed, {} unacked", it.ready, it.delayed, it.in_flight),
        ),
        ("consumers", it.consumers.to_string()),
    ])
}
