//! One call for each route about AMQP's exchanges, bindings and queues.

use mq_api::{
    ExchangeBinding, ExchangeBindingList, ExchangeInfo, ExchangeList, ExchangeSettings, ListQuery,
    QueueInfo, QueueList, QueueSettings,
};
use reqwest::Method;

use crate::{Client, Error};

impl Client {
    /// Creates an exchange, or confirms that it exists as given.
    ///
    /// ```no_run
    /// use mq_client::{Client, ExchangeBinding, ExchangeSettings};
    ///
    /// # async fn route(client: Client) -> Result<(), mq_client::Error> {
    /// client.declare_exchange("events", &ExchangeSettings::default().exchange_type("topic")).await?;
    /// client.bind("events", &ExchangeBinding::default().queue("orders").routing_key("order.#")).await
    /// # }
    /// ```
    pub async fn declare_exchange(
        &self,
        exchange: &str,
        settings: &ExchangeSettings,
    ) -> Result<ExchangeInfo, Error> {
        self.transport
            .call(Method::PUT, &["v1", "exchanges", exchange])
            .json(settings)
            .answer()
            .await
    }

    pub async fn exchange(&self, exchange: &str) -> Result<ExchangeInfo, Error> {
        self.transport.call(Method::GET, &["v1", "exchanges", exchange]).answer().await
    }

    pub async fn exchanges(&self, query: &ListQuery) -> Result<ExchangeList, Error> {
        self.transport.call(Method::GET, &["v1", "exchanges"]).query(query).answer().await
    }

    pub async fn delete_exchange(&self, exchange: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "exchanges", exchange]).send().await.map(drop)
    }

    pub async fn exchange_bindings(
        &self,
        exchange: &str,
        query: &ListQuery,
    ) -> Result<ExchangeBindingList, Error> {
        self.transport
            .call(Method::GET, &["v1", "exchanges", exchange, "bindings"])
            .query(query)
            .answer()
            .await
    }

    pub async fn bind(&self, exchange: &str, binding: &ExchangeBinding) -> Result<(), Error> {
        self.transport
            .call(Method::POST, &["v1", "exchanges", exchange, "bind"])
            .json(binding)
            .send()
            .await
            .map(drop)
    }

    pub async fn unbind(&self, exchange: &str, binding: &ExchangeBinding) -> Result<(), Error> {
        self.transport
            .call(Method::POST, &["v1", "exchanges", exchange, "unbind"])
            .json(binding)
            .send()
            .await
            .map(drop)
    }

    /// Creates an AMQP queue, or confirms that it exists as given.
    pub async fn declare_queue(
        &self,
        queue: &str,
        settings: &QueueSettings,
    ) -> Result<QueueInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "queues", queue]).json(settings).answer().await
    }

    pub async fn queue(&self, queue: &str) -> Result<QueueInfo, Error> {
        self.transport.call(Method::GET, &["v1", "queues", queue]).answer().await
    }

    pub async fn queues(&self, query: &ListQuery) -> Result<QueueList, Error> {
        self.transport.call(Method::GET, &["v1", "queues"]).query(query).answer().await
    }

    pub async fn delete_queue(&self, queue: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "queues", queue]).send().await.map(drop)
    }
}
