//! A schedule fires each of its times once.

use serde_json::{Value, json};

use super::User;

pub fn fire(user: &User<'_>) -> Option<()> {
    let stream = user.stream("s", json!({"partitions": 2}));
    let (path, key) = (format!("/v1/schedules/{}", user.name), fastrand::bool().then_some("k"));
    // A leader whose clock is ahead catches up on more times than are looked at.
    let settings = json!({"stream": stream, "every_ms": 1000, "missed": "catch_up", "key": key});
    user.define(&path, settings)?;
    let ids = user.until("it has fired a few times", || {
        user.of.hold_back();
        let page =
            |partition| user.get(&format!("{stream}/records?start_offset=0&partition={partition}"));
        let records =
            [0, 1].into_iter().flat_map(|it| page(it)["records"].as_array().cloned()).flatten();
        let ids = Vec::from_iter(records.map(|mut it| it["headers"]["mq-scheduled-for"].take()));
        (ids.len() >= 5 || is_ahead(&user.get(&path))).then_some(ids)
    });
    let time = |it: &Value| humantime::parse_rfc3339(it.as_str().expect("a time")).expect("a time");
    for pair in ids.windows(2) {
        let step = time(&pair[1]).duration_since(time(&pair[0])).unwrap_or_default();
        user.expect(json!(step.as_millis()), json!(1000));
    }
    Some(())
}

/// It is if a leader whose clock was ahead has defined it.
fn is_ahead(schedule: &Value) -> bool {
    let next = schedule["next_times"][0].as_str().and_then(|it| humantime::parse_rfc3339(it).ok());
    next.is_some_and(|it| it > std::time::SystemTime::now() + std::time::Duration::from_secs(60))
}
