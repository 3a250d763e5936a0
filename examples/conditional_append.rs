//! Keeps an account as a stream of changes. Five withdrawals race, and `expected_offset` makes sure
//! that none is decided on a stale balance.
//!
//! Start a broker, then run `cargo run --example conditional_append`.

use futures_util::future::try_join_all;
use mq_client::{Client, ErrorCode, NewRecord, ReadQuery, StreamSettings};

/// The balance, and the offset that the next change will get.
async fn balance(client: &Client, account: &str) -> anyhow::Result<(i64, u64)> {
    let page = client.read(account, &ReadQuery::default()).await?;
    let changes = page.records.iter().map(|record| record.json::<i64>());
    Ok((changes.sum::<Result<_, _>>()?, page.next_offset))
}

async fn withdraw(client: &Client, account: &str, amount: i64) -> anyhow::Result<bool> {
    loop {
        let (available, next_offset) = balance(client, account).await?;
        if available < amount {
            return Ok(false);
        }
        match client.publish(account, NewRecord::json(&-amount)?.expected_offset(next_offset)).await
        {
            Ok(_) => return Ok(true),
            Err(error) if error.code() == Some(ErrorCode::OffsetConflict) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client =
        Client::new(&std::env::var("MQ_TARGET").unwrap_or("http://127.0.0.1:9101".into()))?;
    let account = format!("account-{}", std::process::id());
    client.create_stream(&account, &StreamSettings::default()).await?;
    client.publish(&account, NewRecord::json(&100)?).await?;

    let outcomes = try_join_all((0..5).map(|_| withdraw(&client, &account, 30))).await?;
    let declined = outcomes.iter().filter(|granted| !**granted).count();
    println!(
        "the balance is {}; {declined} withdrawals were declined",
        balance(&client, &account).await?.0
    );
    Ok(client.delete_stream(&account).await?)
}
