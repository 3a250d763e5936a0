//! Works through the orders as the subscription `mail`, and publishes a receipt for each exactly once.
//!
//! Run the example `publish_orders` first, then `cargo run --example mail_worker`.

use mq_client::{
    Client, Delivery, Failure, NewRecord, StreamSettings, SubscriptionSettings, WorkerOptions,
};

async fn mail(client: Client, Delivery { record, .. }: Delivery) -> Result<(), Failure> {
    // No retry would fix this, so it goes straight to the dead letters.
    let order: serde_json::Value =
        record.json().map_err(|error| Failure::reject(error.to_string()))?;
    // The id comes from the input, so a repeat of this delivery stores no second receipt.
    let receipt = NewRecord::text(format!("Thank you for {} cents", order["cents"]));
    client
        .publish("receipts", receipt.message_id(format!("receipt-{}", record.message_id)))
        .await?;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client =
        Client::new(&std::env::var("MQ_TARGET").unwrap_or("http://127.0.0.1:9101".into()))?;
    client.create_stream("receipts", &StreamSettings::default().dedup_window_ms(3_600_000)).await?;
    let subscription = client.subscription("orders", "mail");
    subscription.put(&SubscriptionSettings::default().max_deliveries(3)).await?;

    let worker = subscription.worker(WorkerOptions::default().concurrency(16).stop_at_end(true));
    let report =
        worker.run(|delivery| mail(client.clone(), delivery), tokio::signal::ctrl_c()).await?;
    println!("mailed {} receipts", report.acked);
    Ok(())
}
