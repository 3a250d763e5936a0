//! Cancelled and rescheduled jobs, as a shipment has them.

use mq_api::{ShippedJobs, ShippedTime, build};
use mq_model::{
    Lane, LaneKey, Offset, Refusal, Schedule, Timestamp,
    queue::{Found, JobBlock, NewTime},
};

fn time_to_wire(NewTime { job: Found { schedule, key }, due }: &NewTime) -> ShippedTime {
    build!(ShippedTime {
        offset: schedule.key.offset.0,
        due: due.0,
        first_due: schedule.lane.is_delayed.then_some(schedule.key.due.0),
        expires_at: schedule.expires_at.map(|it| it.0),
        priority: schedule.lane.priority,
        key_hash: *key,
    })
}

fn time_from_wire(it: ShippedTime) -> Result<NewTime, Refusal> {
    Refusal::check_range("a job's priority", it.priority.into(), 0..=9)?;
    let schedule = Schedule {
        lane: Lane { priority: it.priority, is_delayed: it.first_due.is_some() },
        key: LaneKey { due: Timestamp(it.first_due.unwrap_or(0)), offset: Offset(it.offset) },
        expires_at: it.expires_at.map(Timestamp),
    };
    Ok(NewTime { job: Found { schedule, key: it.key_hash }, due: Timestamp(it.due) })
}

pub fn to_wire(block: &JobBlock) -> ShippedJobs {
    build!(ShippedJobs {
        block: block.index,
        cancelled: block
            .cancelled
            .iter()
            .map(|(lane, bits)| (lane.priority, lane.is_delayed, *bits))
            .collect(),
        new_times: block.new_times.iter().map(time_to_wire).collect(),
        maybe_dead: block.maybe_dead,
    })
}

pub fn from_wire(it: ShippedJobs) -> Result<JobBlock, Refusal> {
    Refusal::check_range("a block of jobs", it.block, 0..=u64::MAX >> 8)?;
    Refusal::check_range(
        "the length of a block of jobs",
        (it.cancelled.len() + it.new_times.len()) as u64,
        0..=64,
    )?;
    let lane = |(priority, is_delayed, bits)| (Lane { priority, is_delayed }, bits);
    let own = it.new_times.into_iter().filter(|time| time.offset / 64 == it.block);
    Ok(JobBlock {
        index: it.block,
        revision: 0,
        cancelled: it.cancelled.into_iter().map(lane).collect(),
        new_times: own.map(time_from_wire).collect::<Result<_, _>>()?,
        maybe_dead: it.maybe_dead,
    })
}
