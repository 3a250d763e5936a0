//! Running a driver. Each takes `TARGET SCENE`, works on the stream `s`, and prints lines of JSON.
//!
//! | Scene | Does |
//! |---|---|
//! | `publish` | Sends each line of its input as a payload with the key `k`. At the end it prints each offset or error code |
//! | `work` | Works on the subscription `q` until SIGTERM. It prints each payload with its attempt and trace, and acts as that says |
//! | `consume` | Prints and commits each payload, in the group `g` |
//! | `errors` | Prints the codes of some calls that fail |
//!
//! `KEY` and `CA_FILE` are its credentials, if they are set.

use std::{
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc,
};

use mq_harness::{PATIENCE, built, signal};
use rustix::process::Signal;
use serde_json::Value;

pub const TRACEPARENT: &str = "00-11111111111111111111111111111111-2222222222222222-01";

#[derive(Clone, Copy, Debug)]
pub enum Sdk {
    Rust,
    Python,
    Asyncio,
    TypeScript,
}

/// Where the packages are installed.
pub fn installed() -> PathBuf {
    std::env::var("MQ_TEST_SDKS").expect("run .ci/sdk").into()
}

/// Runs a file of Python or JavaScript beside the installed packages.
pub fn script(extension: &str, text: &str) -> Command {
    let path = installed().join(format!("script{}.{extension}", fastrand::u64(..)));
    std::fs::write(&path, text).unwrap();
    let mut command = Command::new(match extension {
        "py" => installed().join("bin/python"),
        _ => "node".into(),
    });
    command.arg(path).current_dir(installed()).env("PYTHONUNBUFFERED", "1");
    command
}

impl Sdk {
    pub fn command(self, target: &str, scene: &str) -> Command {
        let mut command = match self {
            Self::Rust => Command::new(built("examples/sdk_driver")),
            Self::Python => script("py", include_str!("drivers/driver.py")),
            Self::Asyncio => script("py", include_str!("drivers/driver_asyncio.py")),
            Self::TypeScript => script("mjs", include_str!("drivers/driver.mjs")),
        };
        command.args([target, scene]).env("TRACEPARENT", TRACEPARENT);
        command
    }

    pub fn start(self, target: &str, scene: &str) -> Driver {
        Driver::start(self.command(target, scene))
    }
}

pub struct Driver {
    process: Child,
    lines: mpsc::Receiver<String>,
}

impl Driver {
    pub fn start(mut command: Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (process.stdout.take().unwrap(), mpsc::channel());
        let mut printed = BufReader::new(output).lines().map_while(Result::ok);
        std::thread::spawn(move || printed.try_for_each(|it| sender.send(it)));
        Self { process, lines }
    }

    pub fn give(&mut self, payloads: impl IntoIterator<Item = impl Into<Value>>) {
        let text = String::from_iter(payloads.into_iter().map(|it| format!("{}\n", it.into())));
        self.process.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).unwrap()
    }

    #[track_caller]
    pub fn next(&self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// Ends its input, and gives all that it prints until it has ended well.
    #[track_caller]
    pub fn finish(mut self) -> Value {
        drop(self.process.stdin.take());
        let lines = std::iter::from_fn(|| self.lines.recv_timeout(PATIENCE).ok());
        let rest = lines.map(|it| serde_json::from_str(&it).unwrap_or(Value::String(it))).collect();
        mq_harness::eventually("it has ended", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success(), "{rest}");
        rest
    }

    #[track_caller]
    pub fn stop(self) -> Value {
        signal(self.process.id(), Signal::TERM);
        self.finish()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
