//! One call for each route about transactions.

use mq_api::{ListQuery, TransactionInfo, TransactionList, TransactionReceipt, TransactionRequest};
use reqwest::Method;

use crate::{Client, Error};

impl Client {
    /// Publishes to several streams and settles deliveries, all or nothing.
    ///
    /// ```no_run
    /// use mq_client::{Client, Delivery, NewRecord, SettleAction, TransactionRequest};
    ///
    /// # async fn ship(client: Client, order: Delivery) -> Result<(), mq_client::Error> {
    /// let both = TransactionRequest::default()
    ///     .publish("invoices", NewRecord::text("invoice 7"))
    ///     .publish("shipments", NewRecord::text("parcel 7"))
    ///     .settle(("orders", "fulfil"), SettleAction::Ack, &order.delivery_id);
    /// client.transact(&both).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn transact(
        &self,
        request: &TransactionRequest,
    ) -> Result<TransactionReceipt, Error> {
        self.transport.call(Method::POST, &["v1", "transactions"]).json(request).answer().await
    }

    pub async fn transactions(&self, query: &ListQuery) -> Result<TransactionList, Error> {
        self.transport.call(Method::GET, &["v1", "transactions"]).query(query).answer().await
    }

    pub async fn transaction(&self, id: &str) -> Result<TransactionInfo, Error> {
        self.transport.call(Method::GET, &["v1", "transactions", id]).answer().await
    }

    /// Aborts the id's open transaction, and fences its producer.
    pub async fn abort_transaction(&self, id: &str) -> Result<(), Error> {
        self.transport
            .call(Method::POST, &["v1", "transactions", id, "abort"])
            .send()
            .await
            .map(drop)
    }
}
