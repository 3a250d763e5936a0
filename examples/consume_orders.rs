//! Reads the orders as the group `billing`. A second run finds none left.
//!
//! Run the example `publish_orders` first, then `cargo run --example consume_orders`.

use futures_util::TryStreamExt;
use mq_client::{Client, ConsumerOptions};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client =
        Client::new(&std::env::var("MQ_TARGET").unwrap_or("http://127.0.0.1:9101".into()))?;
    let mut consumer =
        client.group("orders", "billing").consumer(ConsumerOptions::default().stop_at_end(true));

    let (mut orders, mut cents) = (0, 0);
    while let Some(message) = consumer.try_next().await? {
        orders += 1;
        cents += message.json::<serde_json::Value>()?["cents"].as_u64().unwrap_or(0);
        // Commit after the work, so that a crash repeats an order and never skips one.
        if consumer.items_ready() == 0 {
            consumer.commit_all().await?;
        }
    }
    consumer.close().await?;
    println!("billed {orders} orders, {cents} cents in all");
    Ok(())
}
