//! The random operations of the comparison with RabbitMQ.

use fastrand::Rng;
use serde_json::{Value, json};

pub const EXCHANGES: [&str; 4] = ["e0", "e1", "e 2", "e3"];
/// The last has a length limit, and never a consumer.
pub const QUEUES: [&str; 4] = ["q0", "q/é 1", "q2", "limited"];
const KEYS: [&str; 9] = ["", "a", "b", "a.b", "a.b.c", "a..c", "b.c", ".", "q0"];
const PATTERNS: [&str; 12] =
    ["", "a", "b", "a.b", "#", "*", "a.*", "a.#", "#.c", "*.*.c", "#.#", "a.#.b.#"];

#[derive(Clone, Debug)]
pub enum Operation {
    Exchange(&'static str, &'static str, Value),
    DeleteExchange(&'static str, bool),
    Queue(&'static str, Value),
    DeleteQueue(&'static str, bool, bool),
    Purge(&'static str),
    /// To a queue or an exchange, and whether it binds or unbinds.
    Bind {
        source: &'static str,
        to: &'static str,
        key: &'static str,
        arguments: Value,
        binds: bool,
    },
    Publish((&'static str, &'static str), Value),
    Get(&'static str, bool),
    Consume(&'static str, u16, bool),
    Cancel(&'static str),
    /// One of the unacked deliveries, by a number. `None` is an ack, and otherwise it says whether to requeue.
    Settle(usize, Option<bool>),
    SettleAll(bool),
    SettleUnknown,
    Recover,
    Transaction(Vec<Operation>, bool),
    CloseChannel,
    Reconnect,
}

fn pick<T: Clone>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())].clone()
}

/// Mostly the same for one name and seed, so that most declarations succeed.
fn queue_settings(random: &mut Rng, seed: u64, name: &str) -> Value {
    let index = QUEUES.iter().position(|it| *it == name).unwrap();
    let random = &mut if random.u8(..8) == 0 {
        random.fork()
    } else {
        Rng::with_seed(seed * 10 + index as u64)
    };
    let mut settings = match name {
        "limited" => {
            let overflow = pick(random, &["drop-head", "reject-publish", "reject-publish-dlx"]);
            pick(
                random,
                &[
                    json!({"x-max-length": 2, "x-overflow": overflow}),
                    json!({"x-max-length-bytes": 9, "x-overflow": overflow}),
                ],
            )
        }
        _ => pick(
            random,
            &[
                json!({}),
                json!({}),
                json!({"auto_delete": true}),
                json!({"exclusive": true}),
                json!({"x-max-priority": 10}),
                json!({"x-message-ttl": 600_000}),
            ],
        ),
    };
    if random.bool() {
        (settings["x-dead-letter-exchange"], settings["x-dead-letter-routing-key"]) =
            ("".into(), format!("dead-{index}").into());
    }
    settings
}

fn exchange(random: &mut Rng, seed: u64) -> Operation {
    let index = random.usize(..EXCHANGES.len());
    let name = if random.u8(..20) == 0 {
        pick(random, &["", "amq.direct", "amq.new"])
    } else {
        EXCHANGES[index]
    };
    let random = &mut if random.u8(..8) == 0 {
        random.fork()
    } else {
        Rng::with_seed(seed * 10 + 5 + index as u64)
    };
    let alternate = json!({"alternate-exchange": pick(random, &EXCHANGES)});
    let settings = pick(
        random,
        &[
            json!({}),
            json!({}),
            json!({}),
            json!({"auto_delete": true}),
            json!({"internal": true}),
            alternate.clone(),
            alternate,
        ],
    );
    Operation::Exchange(
        name,
        pick(random, &["direct", "fanout", "topic", "topic", "headers"]),
        settings,
    )
}

fn publish(random: &mut Rng) -> Operation {
    let to = match random.u8(..3) {
        0 => ("", pick(random, &QUEUES)),
        _ => (pick(random, &EXCHANGES), pick(random, &KEYS)),
    };
    let headers = [
        json!({}),
        json!({"h": 1}),
        json!({"h": "1", "i": true}),
        json!({"h": 1, "i": true, "x-h": 1.5}),
        json!({"CC": ["a", "q2"], "n": {"l": [1, null]}}),
        json!({"BCC": ["b"], "h": 1}),
    ];
    let optional = [
        ("headers", pick(random, &headers)),
        ("priority", random.u8(..13).into()),
        ("message_id", pick(random, &["m", "n"]).into()),
        ("correlation_id", "c".into()),
        ("kind", "t".into()),
        ("content_type", "text/plain".into()),
        ("delivery_mode", 2.into()),
        ("expiration", "500000".into()),
        ("timestamp", 1_700_000_000.into()),
    ];
    let mut properties = Value::from_iter(optional.into_iter().filter(|_| random.bool()));
    // RabbitMQ leaves BCC out of a message that it returns, and mq returns what was sent.
    properties["mandatory"] = (random.bool() && properties["headers"]["BCC"].is_null()).into();
    Operation::Publish(to, properties)
}

fn bind(random: &mut Rng) -> Operation {
    let arguments = [
        json!({}),
        json!({}),
        json!({"h": 1}),
        json!({"x-match": "any", "h": "1", "i": true}),
        json!({"x-match": "all-with-x", "x-h": 1.5}),
        json!({"i": null}),
    ];
    Operation::Bind {
        source: if random.u8(..30) == 0 { "" } else { pick(random, &EXCHANGES) },
        to: if random.u8(..4) == 0 { pick(random, &EXCHANGES) } else { pick(random, &QUEUES) },
        key: pick(random, &PATTERNS),
        arguments: pick(random, &arguments),
        binds: random.u8(..6) > 0,
    }
}

pub fn any_operation(random: &mut Rng, seed: u64, step: usize) -> Operation {
    let (queue, consumed) = (pick(random, &QUEUES), pick(random, &QUEUES[..3]));
    let settle = |random: &mut Rng| {
        Operation::Settle(random.usize(..100), pick(random, &[None, Some(true), Some(false)]))
    };
    match random.u8(..if step < 30 { 24 } else { 100 }) {
        0..6 => exchange(random, seed),
        6..12 => Operation::Queue(queue, queue_settings(random, seed, queue)),
        12..24 => bind(random),
        24..58 => publish(random),
        58..68 => Operation::Get(queue, random.u8(..4) == 0),
        68..73 => Operation::Consume(consumed, random.u16(..3), random.u8(..5) == 0),
        73..76 => Operation::Cancel(consumed),
        76..87 => settle(random),
        87..89 => Operation::SettleAll(random.bool()),
        89 => Operation::SettleUnknown,
        90 => Operation::Recover,
        91 => Operation::Purge(queue),
        92 | 93 => Operation::DeleteQueue(queue, random.bool(), random.bool()),
        94 => {
            Operation::DeleteExchange(pick(random, &["e0", "e1", "e3", "amq.topic"]), random.bool())
        }
        95..98 => {
            let to_queue = |random: &mut Rng| {
                Operation::Publish(("", pick(random, &QUEUES[..3])), json!({"mandatory": true}))
            };
            Operation::Transaction(vec![to_queue(random), to_queue(random)], random.bool())
        }
        98 => Operation::CloseChannel,
        _ => Operation::Reconnect,
    }
}
