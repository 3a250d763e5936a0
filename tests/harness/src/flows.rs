//! Plain HTTP calls about flows, the control bus and histories.

use serde_json::{Value, json};

use crate::{Answer, Api, Broker, column, eventually};

impl Broker {
    pub fn with_streams(streams: &[&str]) -> Self {
        let broker = Self::start();
        broker.create_all(streams);
        broker
    }

    /// Has the broker end as `kill -9` would at a named step, which `cause` leads to, and starts it again.
    pub fn crash_at(&mut self, step: &str, (method, path, body): (&str, &str, Value)) {
        self.inject(&format!("crash-{step}"), "");
        let _ = self.try_send(self.request(method, path).body(body.to_string()));
        self.wait();
        self.launch();
    }
}

impl Api {
    pub fn create_all(&self, streams: &[&str]) {
        streams.iter().for_each(|stream| drop(self.create(stream, json!({}))));
    }

    /// Creates or updates what is at a path beneath `/v1/`, such as `taps/t`.
    #[track_caller]
    pub fn define(&self, path: &str, settings: Value) -> Value {
        let answer = self.call("PUT", &format!("/v1/{path}"), settings);
        answer.is(answer.status.clamp(200, 201))
    }

    #[track_caller]
    pub fn show(&self, path: &str) -> Value {
        self.get(&format!("/v1/{path}")).is(200)
    }

    /// Waits until a field of what [`Self::show`] gives has a value.
    #[track_caller]
    pub fn until(&self, path: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        eventually(&format!("{path} has {field} {value}"), || self.show(path)[field] == value);
    }

    /// Sends a command with the fields of `more`.
    #[track_caller]
    pub fn command_with(&self, command: &str, target: &str, mut more: Value) -> Answer {
        (more["command"], more["target"]) = (command.into(), target.into());
        self.post("/v1/control/commands", more)
    }

    /// Gives the target's state after the command.
    /// Gives how many records it has removed.
    #[track_caller]
    pub fn purge(&self, target: &str, mut more: Value) -> Value {
        (more["confirm"], more["reason"]) = (target.into(), "bad data".into());
        self.command_with("purge", target, more).is(200)["records"].take()
    }

    #[track_caller]
    pub fn steer(&self, command: &str, target: &str) -> Value {
        self.command_with(command, target, json!({})).is(200)["state"].take()
    }

    /// The names of a message's steps, with spaces between.
    #[track_caller]
    pub fn steps(&self, message_id: &str) -> String {
        let steps = column(&self.show(&format!("messages/{message_id}/history"))["steps"], "step");
        serde_json::from_value::<Vec<String>>(steps).unwrap().join(" ")
    }
}
