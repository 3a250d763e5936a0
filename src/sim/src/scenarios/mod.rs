//! Short uses of each durable feature, which run beside the steady load and check their own outcome.

mod amqp;
mod flows;
mod jobs;
mod kafka;
mod queues;
mod schedules;
mod sessions;
mod storage;
mod transactions;

use std::{
    cell::RefCell,
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use mq_harness::{
    Answer, Api, Hook, Mqtt, column,
    faults::{Clients, DEDUP_WINDOW_MS},
};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::faults::hold_back_any_node;

const AT_ONCE: usize = 4;
const PACE: Duration = Duration::from_millis(200);
const LOOK_AGAIN: Duration = Duration::from_millis(400);
/// No round of faults lasts nearly as long.
const PATIENCE: Duration = Duration::from_secs(180);

/// The errors after which a change may have been made.
const UNSURE: [&str; 2] = ["outcome_unknown", "queue_persistence_error"];

/// `None` if it had to give up, since a change of unknown outcome could still come into force later.
type Scenario = fn(&User<'_>) -> Option<()>;

const ALL: &[(&str, Scenario)] = &[
    ("delay", queues::delay),
    ("dead", queues::dead_letter),
    ("order", queues::key_order),
    ("filter", queues::change_filter),
    ("priority", queues::priority),
    ("schedule", schedules::fire),
    ("job", jobs::cancel_and_reschedule),
    ("fair", jobs::take_turns),
    ("push", jobs::push),
    ("bridge", jobs::bridge),
    ("session", sessions::publish_and_work),
    ("kafka", kafka::produce_and_commit),
    ("amqp", amqp::confirm_and_reject),
    ("transact", transactions::over_kafka),
    ("atomic", transactions::in_one_call),
    ("audit", storage::audit),
    ("switch", flows::change_detour),
    ("pause", flows::pause_router),
    ("reroute", flows::reroute),
    ("renew", flows::renew),
    ("replay", flows::tap_and_replay),
    ("proxy", flows::proxy),
    ("detour", flows::detour),
    ("site", flows::replicate),
    ("retain", storage::retention),
    ("compact", storage::stop_compacting),
    ("purge", storage::purge_and_grow),
    ("erase", storage::erase),
    ("tier", storage::tier_and_back_up),
    ("large", storage::large_records),
    ("access", storage::access),
];

pub fn names() -> Vec<&'static str> {
    ALL.iter().map(|(name, _)| *name).collect()
}

pub struct Scenarios<'a> {
    clients: &'a Clients,
    other_site: Api,
    hook: Hook,
    mqtt: Mqtt,
    kinds: Vec<(&'static str, Scenario)>,
    /// One in so many of the nodes that are held back is held for long.
    long_holds: u8,
    have_faults_ended: AtomicBool,
    started: AtomicU64,
    finished: AtomicU64,
}

impl<'a> Scenarios<'a> {
    /// With no `names`, it plays all.
    pub fn new(clients: &'a Clients, other_site: Api, names: &[String]) -> Self {
        let is_chosen = |name| names.is_empty() || names.iter().any(|it| it == name);
        let kinds = ALL.iter().copied().filter(|(name, _)| is_chosen(*name)).collect();
        let long_holds = [4, 30][fastrand::usize(..2)];
        let (have_faults_ended, started, finished) = Default::default();
        let status = |call: &Value| if call["attempt"] == 1 { "422 Not Yet" } else { "200 OK" };
        let hook = Hook::at((Ipv4Addr::LOCALHOST, 80).into(), move |it| {
            Some((status(it).into(), Value::Null))
        });
        let mqtt = Mqtt::at((Ipv4Addr::LOCALHOST, 1883).into());
        Self {
            clients,
            other_site,
            hook,
            mqtt,
            kinds,
            long_holds,
            have_faults_ended,
            started,
            finished,
        }
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    pub fn play_during(&self, faults: impl FnOnce()) {
        std::thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    while !self.have_faults_ended.load(Relaxed) {
                        self.play_any();
                    }
                });
            }
            faults();
            self.have_faults_ended.store(true, Relaxed);
        });
    }

    fn hold_back(&self) {
        hold_back_any_node(fastrand::u8(..self.long_holds) == 0);
    }

    fn play_any(&self) {
        let (kind, scenario) = self.kinds[fastrand::usize(..self.kinds.len())];
        let name = format!("{kind}{}", self.started.fetch_add(1, Relaxed));
        let user = User { of: self, name, made: RefCell::default() };
        self.finished.fetch_add(scenario(&user).is_some().into(), Relaxed);
        for path in user.made.take().iter().rev() {
            user.repeat("DELETE", path, Value::Null);
        }
    }
}

/// Calls any node, and again while the answer is that a fault is in the way.
struct User<'a> {
    of: &'a Scenarios<'a>,
    /// What the scenario makes is named after this.
    name: String,
    /// The paths to delete afterwards.
    made: RefCell<Vec<String>>,
}

impl User<'_> {
    /// Also says whether an earlier attempt may have taken effect, or still may.
    #[track_caller]
    fn call(
        &self,
        (method, path, body): (&str, &str, &Value),
        is_enough: fn(&Answer) -> bool,
    ) -> (Answer, bool) {
        // A change may have to wait until a node that is behind has been given up on.
        let timeout = Duration::from_secs(if method == "GET" { 3 } else { 12 });
        let (deadline, mut is_unsure) = (Instant::now() + PATIENCE, false);
        loop {
            // Often the next call comes at once, before a node that is behind has heard of the last.
            sleep(if fastrand::bool() { PACE } else { PACE / 200 });
            let node = self.of.clients.any_node();
            let body = if body.is_null() { String::new() } else { body.to_string() };
            let request = node.request(method, path).body(body).timeout(timeout);
            let outcome = node.try_send(request);
            let text = outcome.as_ref().map_or_else(
                |it| format!("{it:?}"),
                |it| format!("{} {:.300}", it.status, it.text),
            );
            tracing::debug!("{method} {path}: {text}");
            match outcome {
                Ok(answer) if !matches!(answer.status, 503 | 507) || is_enough(&answer) => {
                    return (answer, is_unsure);
                }
                Ok(answer) => is_unsure |= UNSURE.iter().any(|it| answer.text.contains(it)),
                Err(error) => is_unsure |= !error.is_connect(),
            }
            assert!(Instant::now() < deadline, "{method} {path} keeps failing: {text}");
        }
    }

    fn any_node(&self, port: u16) -> SocketAddr {
        let url = self.of.clients.any_node().url;
        let api: SocketAddr = url.trim_start_matches("http://").parse().expect("an address");
        (api.ip(), port).into()
    }

    /// Runs `work` on a new connection to a port of any node. `None` if a fault was in the way.
    fn connected<T>(&self, port: u16, work: impl AsyncFnOnce(TcpStream) -> Option<T>) -> Option<T> {
        let attempt = async { work(TcpStream::connect(self.any_node(port)).await.ok()?).await };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let limited = async { tokio::time::timeout(Duration::from_secs(3), attempt).await };
        runtime.expect("it starts").block_on(limited).ok()?
    }

    /// For a call that does no harm if it takes effect twice, or late.
    #[track_caller]
    fn repeat(&self, method: &str, path: &str, body: Value) -> Answer {
        self.call((method, path, &body), |_| false).0
    }

    /// For any other call.
    #[track_caller]
    fn once(&self, method: &str, path: &str, body: Value) -> Option<Value> {
        // What a node does after a change that it has not heard of is where the bugs have been.
        fastrand::bool().then(|| self.of.hold_back());
        let (answer, is_unsure) = self.call((method, path, &body), |_| false);
        (!is_unsure).then(|| self.body_of(path, &answer))
    }

    /// As [`Self::once`], but it goes on as soon as the change is recorded, even if it is not in force.
    #[track_caller]
    fn record(&self, method: &str, path: &str, body: Value) -> Option<()> {
        self.of.hold_back();
        let is_recorded =
            |answer: &Answer| answer.text.contains("is recorded but not yet in force");
        let (answer, is_unsure) = self.call((method, path, &body), is_recorded);
        (!is_unsure).then(|| {
            assert!(answer.status < 300 || is_recorded(&answer), "{path}: {}", answer.text)
        })
    }

    #[track_caller]
    fn body_of(&self, path: &str, answer: &Answer) -> Value {
        assert!(answer.status < 300, "{}: {path}: {}", self.name, answer.text);
        answer.is(answer.status)
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        self.body_of(path, &self.repeat("GET", path, Value::Null))
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.body_of(path, &self.repeat("POST", path, body))
    }

    /// Creates what is at `path`, until the scenario ends.
    #[track_caller]
    fn define(&self, path: &str, settings: Value) -> Option<Value> {
        self.made.borrow_mut().push(path.to_owned());
        self.once("PUT", path, settings)
    }

    /// Gives its name. A late request to create it changes nothing.
    #[track_caller]
    fn stream(&self, role: &str, mut settings: Value) -> String {
        let name = format!("{}-{role}", self.name);
        settings["dedup_window_ms"] = DEDUP_WINDOW_MS.into();
        self.made.borrow_mut().push(name.clone());
        self.body_of(&name, &self.repeat("PUT", &name, settings));
        name
    }

    /// Each record gets a message id from its payload, so it is stored once.
    #[track_caller]
    fn publish(&self, stream: &str, records: impl IntoIterator<Item = Value>) {
        let mut records = Vec::from_iter(records);
        for record in &mut records {
            record["message_id"] = format!("{stream}-{}", record["payload"]).into();
        }
        self.post(&format!("{stream}/records/batch"), json!({"records": records}));
    }

    #[track_caller]
    fn fill(&self, stream: &str, payloads: std::ops::Range<u64>) {
        self.publish(stream, payloads.map(|it| json!({"payload": it})));
    }

    #[track_caller]
    fn records(&self, stream: &str) -> Value {
        self.get(&format!("{stream}/records?start_offset=0"))["records"].take()
    }

    #[track_caller]
    fn payloads(&self, stream: &str) -> Value {
        column(&self.records(stream), "payload")
    }

    #[track_caller]
    fn command(&self, command: &str, target: &str) -> Option<Value> {
        self.once("POST", "/v1/control/commands", json!({"command": command, "target": target}))
    }

    #[track_caller]
    fn until<T>(&self, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(found) = look() {
                return found;
            }
            assert!(Instant::now() < deadline, "{}: gave up waiting until {what}", self.name);
            sleep(LOOK_AGAIN);
        }
    }

    #[track_caller]
    fn until_field(&self, path: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        self.until(&format!("{path} has {field} {value}"), || {
            (self.get(path)[field] == value).then_some(())
        });
    }

    #[track_caller]
    fn expect(&self, found: Value, expected: Value) {
        assert!(found == expected, "{}: found {found}, and not {expected}", self.name);
    }
}
