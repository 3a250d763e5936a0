//! An order flow that uses all eight system-management patterns, with a poison message that the
//! operator finds, traces and redrives. `docs/walkthrough.md` goes through it with the CLI.
//!
//! Start a broker, then `cargo run --example order_pipeline`.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use mq_client::*;
use serde_json::{Value, json};

/// The warehouse has a bug: it knows no teapots, until it is fixed.
static KNOWS_TEAPOTS: AtomicBool = AtomicBool::new(false);

#[tokio::main]
async fn main() -> Result<()> {
    let client =
        Client::new(&std::env::var("MQ_TARGET").unwrap_or("http://127.0.0.1:9101".into()))?;
    define(&client).await?;
    let worker = |stream, name| client.subscription(stream, name).worker(WorkerOptions::default());
    let (pricing, warehouse) = (worker("shop.pricing", "pricer"), worker("shop.eu", "warehouse"));
    let (stop, stopped) = tokio::sync::watch::channel(());
    let until_stopped = || async { drop(stopped.clone().changed().await) };
    let (priced, shipped, outcome) = tokio::join!(
        pricing.run(|delivery| price(client.clone(), delivery), until_stopped()),
        warehouse.run(|delivery| ship(client.clone(), delivery), until_stopped()),
        async { (operate(&client).await, drop(stop)).0 },
    );
    outcome.and(Ok(priced.and(shipped).map(drop)?))
}

async fn define(client: &Client) -> Result<()> {
    for stream in ["shop.orders", "shop.eu", "shop.us", "shop.seen", "shop.quotes", "shop.pricing"]
    {
        client.create_stream(stream, &StreamSettings::default()).await?;
    }
    let of_type = |text| Filter::default().record_type(text);
    let routes = RouterSettings::new("shop.orders")
        .rule(of_type("order.eu"), ["shop.eu"])
        .rule(of_type("order.us"), ["shop.us"]);
    client.put_router("by-region", &routes).await?;
    client
        .put_tap("watch", &TapSettings::new("shop.orders", "shop.seen").include_payload(false))
        .await?;
    let schema = json!({"required": ["item", "cents"], "properties": {"cents": {"minimum": 1}}});
    client
        .put_detour(
            "check",
            &DetourSettings::new("shop.orders", vec![DetourStep::validate(schema)]),
        )
        .await?;
    client.control(&ControlCommand::new(ControlVerb::Enable, "detour:check")).await?;
    client.put_proxy("prices", &ProxySettings::new("shop.quotes", "shop.pricing")).await?;
    client.subscription("shop.pricing", "pricer").put(&SubscriptionSettings::default()).await?;
    client
        .subscription("shop.eu", "warehouse")
        .put(&SubscriptionSettings::default().max_deliveries(2).backoff_ms(vec![50]))
        .await?;
    Ok(())
}

async fn price(client: Client, Delivery { record, .. }: Delivery) -> Result<(), Failure> {
    let reply = NewRecord::json(&(100 * record.bytes().len()))?
        .correlation_id(record.correlation_id.unwrap_or_default());
    client.publish(&record.reply_to.unwrap_or_default(), reply).await?;
    Ok(())
}

async fn ship(client: Client, Delivery { record, .. }: Delivery) -> Result<(), Failure> {
    if record.json::<Value>()?["item"] == "teapot" && !KNOWS_TEAPOTS.load(Relaxed) {
        return Err(Failure::retry("no shelf for a teapot"));
    }
    client.add_step(&record.message_id, &NewStep::new("shipped").stream("shop.eu")).await?;
    Ok(())
}

async fn order(client: &Client, item: &str, region: &str) -> Result<String> {
    let cents: u64 = client.request("prices", &NewRecord::text(item)).await?.reply.json()?;
    let record = NewRecord::json(&json!({"item": item, "cents": cents}))?
        .record_type(format!("order.{region}"))
        .key(item);
    Ok(client.publish("shop.orders", record).await?.message_id)
}

/// Waits until a message's history has `step`, and gives all its steps.
async fn await_step(client: &Client, message_id: &str, step: &str) -> Result<String> {
    for _ in 0..1000 {
        let history =
            match client.history(message_id, &HistoryQuery::default().stream("shop.eu")).await {
                Err(not_there_yet) if not_there_yet.code() == Some(ErrorCode::MessageNotFound) => {
                    History::default()
                }
                other => other?,
            };
        let steps: Vec<_> = history.steps.iter().map(|it| it.step.as_str()).collect();
        if steps.contains(&step) {
            return Ok(steps.join(" → "));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    anyhow::bail!("{message_id} was never {step}")
}

async fn operate(client: &Client) -> Result<()> {
    let sample = ProbeSettings::new("shop.orders")
        .expect_stream("shop.eu")
        .record_type("order.eu")
        .payload(json!({"item": "probe", "cents": 1}));
    client.put_probe("to-eu", &sample).await?;
    println!("test message:  the path to shop.eu is {}", client.send_test(&sample).await?.status);

    client.control(&ControlCommand::new(ControlVerb::Pause, "router:by-region")).await?;
    let (mug, teapot) = (order(client, "mug", "eu").await?, order(client, "teapot", "eu").await?);
    order(client, "kettle", "us").await?;
    println!(
        "smart proxy:   three orders were priced, in at most {} ms each",
        client.proxy("prices").await?.max_latency_ms
    );
    println!("control bus:   {} wait at the paused router", client.router("by-region").await?.lag);
    client.control(&ControlCommand::new(ControlVerb::Resume, "router:by-region")).await?;

    let refused =
        client.publish("shop.orders", NewRecord::json(&json!({"item": "gift", "cents": 0}))?).await;
    println!("detour:        {}", refused.err().context("a free order was let in")?);

    await_step(client, &mug, "acked").await?;
    await_step(client, &teapot, "dead_lettered").await?;
    let warehouse = client.subscription("shop.eu", "warehouse");
    let poison = warehouse
        .dead_letters(&DeadLetterQuery::default())
        .await?
        .dead_letters
        .pop()
        .context("no dead letter")?;
    println!("dead letter:   {}, because of: {}", poison.record.message_id, poison.reason);
    let found = client
        .search(&MessageQuery::default().message_id(&poison.record.message_id))
        .await?
        .records;
    println!(
        "message store: it is in {}",
        found.iter().filter_map(|it| it.stream.clone()).collect::<Vec<_>>().join(", ")
    );
    KNOWS_TEAPOTS.store(true, Relaxed);
    ensure!(
        warehouse.redrive(&RedriveRequest::default()).await?.redriven > 0,
        "nothing was redriven"
    );
    println!("history:       {}", await_step(client, &teapot, "acked").await?);

    println!(
        "wire tap:      {} copies without payloads are in shop.seen",
        client.tap("watch").await?.copied_records
    );
    let purge = ControlCommand::new(ControlVerb::Purge, "stream:shop.seen")
        .confirm("stream:shop.seen")
        .reason("done watching");
    println!(
        "purger:        removed {} of them",
        client.control(&purge).await?.records.unwrap_or(0)
    );
    Ok(())
}
