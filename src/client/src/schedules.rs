//! Records that are published at set times.

use mq_api::{ListQuery, ScheduleInfo, ScheduleList, ScheduleSettings};
use reqwest::Method;

use crate::{Client, Error};

impl Client {
    /// Creates a schedule, or replaces its settings.
    pub async fn put_schedule(
        &self,
        name: &str,
        settings: &ScheduleSettings,
    ) -> Result<ScheduleInfo, Error> {
        self.transport.call(Method::PUT, &["v1", "schedules", name]).json(settings).answer().await
    }

    pub async fn schedule(&self, name: &str) -> Result<ScheduleInfo, Error> {
        self.transport.call(Method::GET, &["v1", "schedules", name]).answer().await
    }

    pub async fn schedules(&self, query: &ListQuery) -> Result<ScheduleList, Error> {
        self.transport.call(Method::GET, &["v1", "schedules"]).query(query).answer().await
    }

    pub async fn delete_schedule(&self, name: &str) -> Result<(), Error> {
        self.transport.call(Method::DELETE, &["v1", "schedules", name]).send().await.map(drop)
    }
}
