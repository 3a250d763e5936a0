//! `mq demo`: the order pipeline, running on a broker whose data goes when it stops.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use clap::Args;
use futures_util::TryStreamExt;
use mq_client::{
    Client, ConsumerOptions, ControlCommand, ControlVerb, Delivery, DetourSettings, DetourStep,
    Error, Failure, Filter, NewRecord, OnFailure, ProbeSettings, ProxySettings, RetentionSettings,
    RouterSettings, StreamSettings, SubscriptionSettings, TapSettings, WorkerOptions,
};
use mq_server::{ServeArgs, parse_address};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::output;

const ITEMS: [&str; 6] = ["mug", "kettle", "spoon", "tray", "jug", "saucer"];
/// One order in this many is for a teapot, which the warehouse can't ship, and one is free, which the detour stops.
const MISHAP_EVERY: u64 = 300;

#[derive(Debug, Args)]
pub struct Demo {
    /// The address of the HTTP API and the console
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9101", value_parser = parse_address)]
    listen: SocketAddr,
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let (home, runtime) = (
            tempfile::Builder::new().prefix("mq-demo-").tempdir()?,
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
        );
        // A broker ignores SIGHUP, but the demo should end when its terminal closes.
        let mut hangup = runtime.block_on(async { signal(SignalKind::hangup()) })?;
        runtime.spawn(async move {
            hangup.recv().await;
            kill_process(getpid(), Signal::TERM)
        });
        let outcome = mq_server::serve(
            ServeArgs::throwaway(home.path().into(), self.listen),
            |url| {
                output::note(
                    "Orders are flowing, and now and then one is poison. Ctrl-C ends the demo and deletes its data.",
                );
                runtime.spawn(async move {
                    if let Err(error) = run_shop(&url).await {
                        output::note(format_args!("The demo could not be set up: {error}"));
                    }
                });
            },
        );
        runtime.shutdown_background();
        Ok(outcome?)
    }
}

async fn define(shop: &Client) -> Result<(), Error> {
    let small =
        StreamSettings::default().retention(RetentionSettings::default().max_bytes(64 << 20));
    for name in ["orders", "eu", "us", "seen", "quotes", "pricing"] {
        shop.create_stream(&format!("shop.{name}"), &small).await?;
    }
    let rules =
        ["eu", "us"].into_iter().fold(RouterSettings::new("shop.orders"), |rules, region| {
            rules.rule(
                Filter::default().record_type(format!("order.{region}")),
                [format!("shop.{region}")],
            )
        });
    shop.put_router("by-region", &rules).await?;
    shop.put_proxy("prices", &ProxySettings::new("shop.quotes", "shop.pricing")).await?;
    shop.put_tap("watch", &TapSettings::new("shop.orders", "shop.seen").sample(0.25)).await?;
    let steps = vec![DetourStep::validate(json!({"properties": {"cents": {"minimum": 1}}}))];
    shop.put_detour(
        "check",
        &DetourSettings::new("shop.orders", steps).on_failure(OnFailure::Quarantine),
    )
    .await?;
    shop.control(&ControlCommand::new(ControlVerb::Enable, "detour:check")).await?;
    let impatient = SubscriptionSettings::default().max_deliveries(2).backoff_ms(vec![400]);
    for (stream, name) in [("shop.pricing", "pricer"), ("shop.eu", "warehouse")] {
        shop.subscription(stream, name).put(&impatient).await?;
    }
    shop.put_probe(
        "to-eu",
        &ProbeSettings::new("shop.orders")
            .record_type("order.eu")
            .expect_stream("shop.eu")
            .interval_ms(2000),
    )
    .await
    .map(drop)
}

async fn run_shop(url: &str) -> Result<(), Error> {
    let shop = &Client::new(url)?;
    define(shop).await?;
    let [pricer, warehouse] =
        [("shop.pricing", "pricer"), ("shop.eu", "warehouse")].map(|(stream, name)| {
            shop.subscription(stream, name)
                .worker(WorkerOptions::default().consumer_id(format!("{name}-1")))
        });
    let price = |Delivery { record, .. }| {
        let shop = shop.clone();
        async move {
            let cents = NewRecord::json(&fastrand::u32(200..5000))?
                .correlation_id(record.correlation_id.unwrap_or_default());
            Ok(shop.publish(&record.reply_to.unwrap_or_default(), cents).await.map(drop)?)
        }
    };
    let ship = |Delivery { record, .. }| async move {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(5..60))).await;
        if record.json::<Value>()?["item"] == "teapot" {
            Err(Failure::retry("no shelf for a teapot"))
        } else {
            Ok(())
        }
    };
    let bill = async {
        let mut billing = shop.group("shop.us", "billing").consumer(ConsumerOptions::default());
        while let Some(order) = billing.try_next().await? {
            billing.commit(&order).await?;
        }
        Ok::<_, Error>(())
    };
    // Errors are ignored, so that a part that the user breaks does not stop the others.
    let _ = tokio::join!(
        pricer.run(price, std::future::pending::<()>()),
        warehouse.run(ship, std::future::pending::<()>()),
        bill,
        place_orders(shop)
    );
    Ok(())
}

async fn place_orders(shop: &Client) {
    for number in 1.. {
        let (shop, id) = (shop.clone(), format!("order-{}", 1000 + number));
        let (item, region) = match number % MISHAP_EVERY {
            3 => ("teapot", "eu"),
            _ => (
                ITEMS[fastrand::usize(..ITEMS.len())],
                if fastrand::u8(..3) == 0 { "us" } else { "eu" },
            ),
        };
        // Refusals are expected, as when the user pauses a stream.
        tokio::spawn(async move {
            let quoted: u64 = shop
                .request("prices", &NewRecord::text(item).correlation_id(&id))
                .await?
                .reply
                .json()?;
            let order = NewRecord::json(
                &json!({"item": item, "cents": if number % MISHAP_EVERY == 40 { 0 } else { quoted }}),
            )?;
            anyhow::Ok(
                shop.publish(
                    "shop.orders",
                    order.message_id(&id).record_type(format!("order.{region}")).key(item),
                )
                .await?,
            )
        });
        let wave = (number as f64 / 40.0).sin();
        tokio::time::sleep(Duration::from_secs_f64(0.09 + 0.04 * wave)).await;
    }
}
