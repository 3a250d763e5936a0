//! Cancelled and rescheduled jobs, as a shipment has them.

use mq_api::{ShippedJobs, build};
use mq_model::{
    Lane, Offset, Refusal, Timestamp,
    queue::{JobBlock, NewTime},
};

pub fn to_wire(block: &JobBlock) -> ShippedJobs {
    build!(ShippedJobs {
        block: block.index,
        cancelled: block
            .cancelled
            .iter()
            .map(|(lane, bits)| (lane.priority, lane.is_delayed, *bits))
            .collect(),
        new_times: block
            .new_times
            .iter()
            .map(|it| (it.offset.0, it.due.0, it.matters_until.0))
            .collect(),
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
    let time = |(offset, due, until)| NewTime {
        offset: Offset(offset),
        due: Timestamp(due),
        matters_until: Timestamp(until),
    };
    let own = it.new_times.into_iter().filter(|(offset, ..)| offset / 64 == it.block);
    Ok(JobBlock {
        index: it.block,
        revision: 0,
        cancelled: it.cancelled.into_iter().map(lane).collect(),
        new_times: own.map(time).collect(),
    })
}
