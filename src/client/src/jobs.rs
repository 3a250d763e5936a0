//! Jobs, by their message ids.

use mq_api::{JobChanged, JobInfo, JobList, JobQuery, RescheduleRequest};
use reqwest::Method;

use crate::{Client, Error};

impl Client {
    /// How far each of the stream's subscriptions is with a job.
    pub async fn job(&self, stream: &str, message_id: &str) -> Result<JobInfo, Error> {
        self.transport
            .call(Method::GET, &["v1", "streams", stream, "jobs", message_id])
            .answer()
            .await
    }

    /// One page of those that a subscription has not finished.
    pub async fn jobs(&self, stream: &str, query: &JobQuery) -> Result<JobList, Error> {
        self.transport
            .call(Method::GET, &["v1", "streams", stream, "jobs"])
            .query(query)
            .answer()
            .await
    }

    /// It fails with [`ErrorCode::TooLate`](crate::ErrorCode::TooLate) if a worker has the job, or it is finished.
    pub async fn cancel_job(&self, stream: &str, message_id: &str) -> Result<JobChanged, Error> {
        self.transport
            .call(Method::POST, &["v1", "streams", stream, "jobs", message_id, "cancel"])
            .answer()
            .await
    }

    /// It fails as [`Self::cancel_job`] does.
    pub async fn reschedule_job(
        &self,
        stream: &str,
        message_id: &str,
        to: &RescheduleRequest,
    ) -> Result<JobChanged, Error> {
        let path = ["v1", "streams", stream, "jobs", message_id, "reschedule"];
        self.transport.call(Method::POST, &path).json(to).answer().await
    }
}
