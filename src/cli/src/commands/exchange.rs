//! `mq cli exchange`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Arguments, Client, ExchangeBinding, ExchangeBindingInfo, ExchangeInfo, ExchangeList,
    ExchangeSettings, build,
};
use serde_json::{Value, json};

use super::{all_pages, confirm};
use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Subcommand)]
pub enum ExchangeCommand {
    /// Create an exchange
    Create {
        /// The exchange's name
        exchange: String,
        /// direct, fanout, topic, headers or x-delayed-message [default: direct]
        #[arg(long = "type", value_name = "TYPE")]
        exchange_type: Option<String>,
        /// Let only other exchanges send to it
        #[arg(long)]
        internal: bool,
        #[command(flatten)]
        lifetime: Lifetime,
        #[command(flatten)]
        arguments: ArgumentArgs,
    },
    /// List the exchanges
    #[command(visible_alias = "ls")]
    List,
    /// Show an exchange and its bindings
    #[command(visible_alias = "get")]
    Show {
        /// The exchange's name
        exchange: String,
    },
    /// Have an exchange send messages to a queue, a stream or another exchange
    Bind(Binding),
    /// Remove a binding
    Unbind(Binding),
    /// Delete an exchange with its bindings; the messages that it has routed stay
    Delete {
        /// The exchange's name
        exchange: String,
        /// Don't ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub struct Lifetime {
    /// For clients that declare it as not durable; it lasts all the same
    #[arg(long)]
    pub transient: bool,
    /// Delete it when it is no longer used
    #[arg(long)]
    pub auto_delete: bool,
}

#[derive(Debug, Args)]
pub struct ArgumentArgs {
    /// An AMQP argument; may be repeated. A value that is JSON, such as 60000 or true, has that type
    #[arg(long = "arg", value_name = "NAME=VALUE", value_parser = argument)]
    all: Vec<(String, Value)>,
}

impl ArgumentArgs {
    pub fn into_arguments(self) -> Option<Arguments> {
        Some(self.all.into_iter().collect())
    }
}

fn argument(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("give NAME=VALUE, as in x-message-ttl=60000")?;
    Ok((name.trim().into(), values::json_or_text(value)))
}

#[derive(Debug, Args)]
pub struct Binding {
    /// The exchange that messages come from
    exchange: String,
    /// The queue or the stream that they go to
    #[arg(long, value_name = "NAME", required_unless_present = "to_exchange")]
    queue: Option<String>,
    /// Or the exchange that they go to
    #[arg(long, value_name = "NAME", conflicts_with = "queue")]
    to_exchange: Option<String>,
    /// The routing key, or for a topic exchange a pattern such as order.*.eu or order.#
    #[arg(long, value_name = "KEY")]
    key: Option<String>,
    #[command(flatten)]
    arguments: ArgumentArgs,
}

pub async fn all_bindings(client: &Client, exchange: &str) -> Result<Vec<ExchangeBindingInfo>> {
    all_pages(async |query| {
        client.exchange_bindings(exchange, query).await.map(|it| (it.bindings, it.next_page))
    })
    .await
}

impl ExchangeCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let binds = matches!(self, Self::Bind(_));
        match self {
            Self::Create { exchange, exchange_type, internal, lifetime, arguments } => {
                let settings = build!(ExchangeSettings {
                    exchange_type,
                    durable: Some(!lifetime.transient),
                    auto_delete: Some(lifetime.auto_delete),
                    internal: Some(internal),
                    arguments: arguments.into_arguments(),
                });
                output.show(&client.declare_exchange(&exchange, &settings).await?, describe)
            }
            Self::List => {
                let exchanges = all_pages(async |query| {
                    client.exchanges(query).await.map(|it| (it.exchanges, it.next_page))
                })
                .await?;
                output.show(&build!(ExchangeList { exchanges }), |list| {
                    let row = |it: &ExchangeInfo| {
                        [it.name.clone(), it.exchange_type.clone(), it.bindings.to_string()]
                    };
                    output::table(["EXCHANGE", "TYPE", "BINDINGS"], list.exchanges.iter().map(row))
                })
            }
            Self::Show { exchange } => {
                let (info, bindings) =
                    (client.exchange(&exchange).await?, all_bindings(client, &exchange).await?);
                let mut both = serde_json::to_value(&info)?;
                both["bindings"] = json!(bindings);
                output.show(&both, |_| {
                    format!("{}\n\n{}", describe(&info), describe_bindings(&bindings))
                })
            }
            Self::Bind(asked) | Self::Unbind(asked) => {
                let Binding { exchange, queue, to_exchange, key, arguments } = asked;
                let binding = build!(ExchangeBinding {
                    queue,
                    exchange: to_exchange,
                    routing_key: key,
                    arguments: arguments.into_arguments()
                });
                if binds {
                    client.bind(&exchange, &binding).await?
                } else {
                    client.unbind(&exchange, &binding).await?
                }
                output.show(&binding, |_| if binds { "Bound." } else { "Unbound." }.to_owned())
            }
            Self::Delete { exchange, yes } => {
                if !yes {
                    let bindings =
                        output::count(client.exchange(&exchange).await?.bindings, "binding");
                    confirm(&format!(
                        "Delete exchange {}, with {bindings}?",
                        output::printable(&exchange)
                    ))?;
                }
                client.delete_exchange(&exchange).await?;
                output.deleted("exchange", &exchange)
            }
        }
    }
}

pub fn describe_arguments(arguments: &Arguments) -> String {
    let pairs = Vec::from_iter(arguments.iter().map(|(name, value)| format!("{name}={value}")));
    output::or_dash(Some(pairs.join(" ")).filter(|it| !it.is_empty()))
}

/// The names of those that are set.
pub fn describe_flags<const N: usize>(flags: [(&str, bool); N]) -> String {
    let set = Vec::from_iter(flags.into_iter().filter(|it| it.1).map(|it| it.0));
    output::or_dash(Some(set.join(", ")).filter(|it| !it.is_empty()))
}

fn describe(it: &ExchangeInfo) -> String {
    output::fields([
        ("exchange", it.name.clone()),
        ("type", it.exchange_type.clone()),
        (
            "features",
            describe_flags([
                ("durable", it.durable),
                ("auto-delete", it.auto_delete),
                ("internal", it.internal),
            ]),
        ),
        ("arguments", describe_arguments(&it.arguments)),
    ])
}

fn describe_bindings(all: &[ExchangeBindingInfo]) -> String {
    if all.is_empty() {
        return "Nothing is bound to it. Bind a queue with: mq cli exchange bind EXCHANGE --queue NAME --key KEY".to_owned();
    }
    let row = |it: &ExchangeBindingInfo| {
        let to = it.queue.as_ref().map_or_else(
            || format!("exchange {}", output::or_dash(it.exchange.as_ref())),
            |name| format!("queue {name}"),
        );
        [it.routing_key.clone(), describe_arguments(&it.arguments), to]
    };
    output::table(["ROUTING KEY", "ARGUMENTS", "GOES TO"], all.iter().map(row))
}
