//! Publishes 1,000 orders with a batching producer.
//!
//! Start a broker, then run `cargo run --example publish_orders`.

use mq_client::{Client, NewRecord, ProducerOptions, StreamSettings};
use serde_json::json;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client =
        Client::new(&std::env::var("MQ_TARGET").unwrap_or("http://127.0.0.1:9101".into()))?;
    client.create_stream("orders", &StreamSettings::default().partitions(4)).await?;

    let producer = client.producer("orders", ProducerOptions::default());
    for number in 0..1000 {
        let order = json!({"number": number, "cents": 100 + number % 50});
        // One customer's orders share a key, so they stay in order.
        let record = NewRecord::json(&order)?
            .key(format!("customer-{}", number % 20))
            .record_type("orders.created");
        producer.send(record).await;
    }
    producer.flush().await?;
    println!("stored 1000 orders");
    Ok(())
}
