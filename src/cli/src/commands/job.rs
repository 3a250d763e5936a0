//! `mq cli job`.

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{
    Client, JobChanged, JobInfo, JobList, JobQuery, JobStage, ListedJob, RescheduleRequest, Time,
    build,
};

use crate::{
    output::{self, Output},
    values,
};

#[derive(Debug, Args)]
pub struct JobName {
    /// The stream's name
    stream: String,
    /// The id that the job was published with, or was given
    message_id: String,
}

#[derive(Debug, Subcommand)]
pub enum JobCommand {
    /// Show how far each subscription is with a job
    #[command(visible_aliases = ["show", "get"])]
    Status(JobName),
    /// See to it that no worker gets a job; it fails if that is too late
    Cancel(JobName),
    /// Give a job a new time, earlier or later
    Reschedule {
        #[command(flatten)]
        name: JobName,
        /// How long from now; 0s is at once
        #[arg(long, value_name = "DURATION", value_parser = values::milliseconds, required_unless_present = "deliver_at")]
        delay: Option<u64>,
        /// When it is due, as in 2030-01-31T12:00:00Z or 2030-01-31 (UTC)
        #[arg(long, value_name = "TIME", conflicts_with = "delay", value_parser = values::future_time)]
        deliver_at: Option<Time>,
    },
    /// List the jobs that a subscription has not finished
    #[command(visible_alias = "ls")]
    List {
        /// The stream's name
        stream: String,
        /// The subscription's name, if the stream has several
        subscription: Option<String>,
        /// Only those that are waiting, delayed, retrying or in_flight
        #[arg(long)]
        state: Option<JobStage>,
        /// The most to list
        #[arg(long, short = 'n', value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
    },
}

impl JobCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Status(it) => {
                output.show(&client.job(&it.stream, &it.message_id).await?, describe)
            }
            Self::Cancel(it) => {
                output.show(&client.cancel_job(&it.stream, &it.message_id).await?, describe_change)
            }
            Self::Reschedule { name, delay, deliver_at } => {
                let to = build!(RescheduleRequest { delay_ms: delay, deliver_at });
                output.show(
                    &client.reschedule_job(&name.stream, &name.message_id, &to).await?,
                    describe_change,
                )
            }
            Self::List { stream, subscription, state, limit } => {
                let (mut query, mut all) =
                    (build!(JobQuery { subscription, state }), JobList::default());
                while let wanted @ 1.. = limit - all.jobs.len() as u32 {
                    query.max_records = Some(wanted.min(super::LARGEST_PAGE));
                    let mut page = client.jobs(&stream, &query).await?;
                    all.jobs.append(&mut page.jobs);
                    (all.subscription, all.next_page) = (page.subscription, page.next_page);
                    query.page.clone_from(&all.next_page);
                    if query.page.is_none() {
                        break;
                    }
                }
                output.show(&all, describe_list)
            }
        }
    }
}

fn headline(job: &JobInfo) -> String {
    let until =
        job.deliver_at.map(|it| format!(", until {}", output::time(it))).unwrap_or_default();
    format!("Job {}: {}{until}", output::printable(&job.message_id), job.state.replace('_', " "))
}

fn describe(job: &JobInfo) -> String {
    if job.subscriptions.is_empty() {
        return format!("{}\nThe stream has no subscription.", headline(job));
    }
    let rows = job.subscriptions.iter().map(|it| {
        [
            it.subscription.clone(),
            it.state.clone(),
            it.attempts.to_string(),
            output::or_dash(it.reason.as_ref()),
        ]
    });
    format!(
        "{}\n\n{}",
        headline(job),
        output::table(["SUBSCRIPTION", "STATE", "ATTEMPTS", "WHY"], rows)
    )
}

fn describe_change(JobChanged { job, too_late_for, .. }: &JobChanged) -> String {
    match too_late_for.is_empty() {
        true => headline(job),
        false => format!("{}\nIt was too late for: {}", describe(job), too_late_for.join(", ")),
    }
}

fn describe_list(list: &JobList) -> String {
    if list.jobs.is_empty() {
        return format!("Subscription {} has no such jobs.", list.subscription);
    }
    let row = |it: &ListedJob| {
        let (due, attempts) =
            (output::or_dash(it.deliver_at.map(output::time)), it.attempts.to_string());
        [
            it.message_id.clone(),
            it.state.to_string(),
            due,
            attempts,
            output::or_dash(it.key.as_ref()),
            output::or_dash(it.record_type.as_ref()),
        ]
    };
    let table = output::table(
        ["MESSAGE ID", "STATE", "DUE", "ATTEMPTS", "KEY", "TYPE"],
        list.jobs.iter().map(row),
    );
    if list.next_page.is_some() {
        format!("{table}\nThere may be more; raise --limit.")
    } else {
        table
    }
}
