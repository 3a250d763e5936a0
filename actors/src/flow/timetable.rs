//! When a schedule fires.

use chrono::DateTime;
use chrono_tz::Tz;
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};
use mq_model::{Missed, Recurrence, Refusal, Times, Timestamp};

/// A time that is later than this has been missed. A restart or an election takes less.
const MISSED_AFTER_MS: u64 = 60_000;

enum Rule {
    Cron(Box<Cron>, Tz),
    Every(u64),
}

pub struct Timetable {
    rule: Rule,
    since: Timestamp,
    missed: Missed,
}

impl Timetable {
    pub fn new(&Recurrence { ref times, since, missed, .. }: &Recurrence) -> Result<Self, Refusal> {
        let rule = match times {
            Times::Every { ms } => Rule::Every((*ms).max(1)),
            Times::Cron { expression, timezone } => {
                let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
                let cron =
                    parser.year(Year::Disallowed).build().parse(expression).map_err(|it| {
                        Refusal::Invalid(format!(
                            "cron {expression:?} is not like \"30 2 * * MON\", which has the minute (0-59), hour (0-23), day (1-31), month and weekday, with ranges that rise: {it}"
                        ))
                    })?;
                check_steps(expression)?;
                let zone = Tz::from_str_insensitive(timezone).map_err(|_| {
                    Refusal::Invalid(format!(
                        "timezone {timezone:?} is unknown; give one like Europe/Paris"
                    ))
                })?;
                Rule::Cron(cron.into(), zone)
            }
        };
        Ok(Self { rule, since, missed })
    }

    /// The first time after `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let time = time.max(self.since);
        match &self.rule {
            Rule::Every(ms) => Some(self.since.plus_ms((time.ms_since(self.since) / ms + 1) * ms)),
            Rule::Cron(cron, zone) => {
                let next = cron.find_next_occurrence(&to_second(time, *zone)?, false).ok()?;
                Some(Timestamp(next.timestamp_millis()))
            }
        }
    }

    fn at_or_before(&self, time: Timestamp) -> Option<Timestamp> {
        match &self.rule {
            Rule::Every(ms) => Some(self.since.plus_ms(time.ms_since(self.since) / ms * ms)),
            Rule::Cron(cron, zone) => {
                let last = cron.find_previous_occurrence(&to_second(time, *zone)?, true).ok()?;
                Some(Timestamp(last.timestamp_millis()))
            }
        }
    }

    /// The time that is to fire after `last`. It is due unless it is after `now`.
    pub fn next(&self, last: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let (next, oldest) = (self.after(last)?, now.minus_ms(MISSED_AFTER_MS));
        match self.missed {
            Missed::Once if next <= oldest => self.at_or_before(now).max(Some(next)),
            Missed::Skip if next <= oldest => self.after(oldest),
            _ => Some(next),
        }
    }
}

/// Cron counts anew in each hour or day, so `*/90` would fire every 60 minutes.
fn check_steps(expression: &str) -> Result<(), Refusal> {
    for (field, size) in expression.split_whitespace().rev().zip([7, 12, 31, 24, 60, 60]) {
        let mut steps = field.split(',').filter_map(|it| it.split_once('/')?.1.parse::<u32>().ok());
        if let Some(step) = steps.find(|step| *step > size) {
            return Err(Refusal::Invalid(format!(
                "cron {expression:?} has a step of {step} in a field of {size} values; give an interval instead"
            )));
        }
    }
    Ok(())
}

fn to_second(time: Timestamp, zone: Tz) -> Option<DateTime<Tz>> {
    Some(DateTime::from_timestamp(time.0.div_euclid(1000), 0)?.with_timezone(&zone))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Timestamp {
        Timestamp(DateTime::parse_from_rfc3339(text).unwrap().timestamp_millis())
    }

    fn in_paris(expression: &str, missed: Missed) -> Timetable {
        let times = Times::Cron { expression: expression.into(), timezone: "europe/paris".into() };
        Timetable::new(&Recurrence { times, missed, since: Timestamp(0), job: Default::default() })
            .unwrap()
    }

    #[test]
    fn a_fixed_time_fires_once_when_the_clocks_change_and_an_interval_keeps_its_pace() {
        for (expression, start, expected) in [
            (
                "30 2 * * *",
                "2026-03-29T00:00:00Z",
                ["2026-03-29T01:00:00Z", "2026-03-30T00:30:00Z"],
            ),
            (
                "30 2,14 * * *",
                "2026-10-25T00:00:00Z",
                ["2026-10-25T00:30:00Z", "2026-10-25T13:30:00Z"],
            ),
            (
                "30 * * * *",
                "2026-03-29T00:00:00Z",
                ["2026-03-29T00:30:00Z", "2026-03-29T01:30:00Z"],
            ),
            (
                "30 * * * *",
                "2026-10-25T00:00:00Z",
                ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z"],
            ),
        ] {
            let table = in_paris(expression, Missed::Once);
            let first = table.after(at(start)).unwrap();
            assert_eq!(
                [first, table.after(first).unwrap()],
                expected.map(at),
                "{expression} from {start}"
            );
        }
    }

    #[test]
    fn whenever_it_is_asked_a_time_is_given_once_and_missed_ones_go_by_the_setting() {
        let start = at("2026-10-24T00:00:00Z");
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let missed = [Missed::Once, Missed::CatchUp, Missed::Skip][rng.usize(..3)];
            let table = match rng.usize(..4) {
                3 => Timetable {
                    rule: Rule::Every(rng.u64(600_000..9_000_000)),
                    since: start,
                    missed,
                },
                other => in_paris(["30 2 * * *", "*/20 * * * *", "0 1-4 * * *"][other], missed),
            };
            let (mut now, mut last) = (start, start);
            for _ in 0..20 {
                let before = now;
                let next = table.after(now).unwrap();
                now = if rng.bool() {
                    next.plus_ms(rng.u64(..120_000))
                } else {
                    now.plus_ms(rng.u64(..20_000_000))
                };
                let due = |it: &Timestamp| *it <= now;
                let mut expected = Vec::from_iter(
                    std::iter::successors(table.after(before), |it| table.after(*it))
                        .take_while(due),
                );
                let is_missed = |it: &Timestamp| now.ms_since(*it) >= MISSED_AFTER_MS;
                match missed {
                    Missed::Once => drop(expected.drain(..expected.len().saturating_sub(1))),
                    Missed::Skip => expected.retain(|it| !is_missed(it)),
                    Missed::CatchUp => {}
                }
                let fired = Vec::from_iter(
                    std::iter::successors(table.next(last, now), |it| table.next(*it, now))
                        .take_while(due),
                );
                assert_eq!(fired, expected, "seed {seed}");
                last = fired.last().copied().unwrap_or(last);
            }
        }
    }
}
