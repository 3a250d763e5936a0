//! The Rust SDK's side of the scenarios. See `../driver.rs`.

use std::{env, time::Duration};

use anyhow::Result;
use futures_util::StreamExt;
use mq_client::{
    Client, ClientOptions, ConsumerOptions, Delivery, Error, ErrorCode, Failure, NewRecord,
    ProducerOptions, StreamSettings, WorkerOptions,
};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

fn say(outcome: Result<Value, Error>) {
    let code = |error: Error| error.code().map_or(json!("other"), |it| json!(it));
    println!("{}", outcome.unwrap_or_else(code));
}

async fn handle(Delivery { record, attempt, .. }: Delivery) -> Result<(), Failure> {
    let payload = record.json().unwrap_or_else(|_| json!(record.text()));
    say(Ok(json!([payload, attempt, record.headers.get("traceparent")])));
    match payload.as_str() {
        Some("slow") => tokio::time::sleep(Duration::from_secs(5)).await,
        Some("fail") => Err(std::io::Error::other("it broke"))?,
        Some("reject") => Err(Failure::reject("no use"))?,
        Some("retry") if attempt == 1 => {
            Err(Failure::retry_after("not yet", Duration::from_millis(10)))?
        }
        _ => {}
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (arguments, mut options) = (Vec::from_iter(env::args()), ClientOptions::default());
    if let (Ok(key), Ok(file)) = (env::var("KEY"), env::var("CA_FILE")) {
        options = options.api_key(key).ca_certificates(std::fs::read(file)?);
    }
    let mq = Client::with_options(&arguments[1], options)?
        .with_traceparent(&env::var("TRACEPARENT")?)?;
    let worker = mq.subscription("s", "q").worker(WorkerOptions::default().concurrency(4));
    let mut terminated = signal(SignalKind::terminate())?;
    match &*arguments[2] {
        "publish" => {
            let (producer, mut sent) = (mq.producer("s", ProducerOptions::default()), Vec::new());
            for line in std::io::stdin().lines() {
                let payload: Value = serde_json::from_str(&line?)?;
                sent.push(producer.send(NewRecord::json(&payload)?.key("k")).await);
            }
            for one in sent {
                say(one.await.map(|it| json!(it.offset)));
            }
        }
        "work" => drop(worker.run(handle, terminated.recv()).await?),
        "consume" => {
            let mut consumer = mq.group("s", "g").consumer(ConsumerOptions::default());
            while let Some(message) = consumer.next().await {
                say(Ok(json!([message?.json::<Value>()?])));
                match consumer.commit_all().await {
                    Err(error) if error.code() == Some(ErrorCode::Fenced) => {}
                    other => other?,
                }
            }
        }
        _ => {
            say(mq.stream("absent").await.map(|_| json!("none")));
            for partitions in [1, 2] {
                let settings = StreamSettings::default().partitions(partitions);
                say(mq.create_stream("s", &settings).await.map(|_| json!("none")));
            }
            say(worker.run(handle, terminated.recv()).await.map(|_| json!("none")));
        }
    }
    Ok(())
}
