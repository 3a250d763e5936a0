//! A broker process with a data directory of its own.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::Deref,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Api, Finished, eventually, mq, run, signal};

/// A free port on a loopback address that no other test uses, so it stays free across a restart.
pub fn private_address() -> SocketAddr {
    let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap()
}

/// It derefs to its [`Api`], and is killed when it is dropped.
#[derive(Debug)]
pub struct Broker {
    pub address: SocketAddr,
    pub data_dir: PathBuf,
    /// For the test's own files.
    pub scratch: TempDir,
    pub(crate) api: Api,
    pub(crate) args: Vec<String>,
    process: Option<Child>,
    /// With `MQ_TEST_NODES`, the rest of the cluster in which it is a follower.
    pub(crate) company: Vec<Broker>,
    pub(crate) faults: PathBuf,
}

impl Deref for Broker {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Broker {
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// Starts a broker that has one stream, `s`.
    pub fn with_stream(settings: serde_json::Value) -> Self {
        let broker = Self::start();
        broker.create("s", settings);
        broker
    }

    pub fn with(args: &[&str]) -> Self {
        let mut broker = Self::stopped(args);
        broker.launch();
        broker
    }

    pub fn at(data_dir: &Path, args: &[&str]) -> Self {
        let mut broker = Self::stopped(args);
        broker.data_dir = data_dir.to_owned();
        broker.launch();
        broker
    }

    /// A broker that has not been launched yet. With `MQ_TEST_NODES=3`, it is a node of a cluster that leads nothing.
    pub fn stopped(args: &[&str]) -> Self {
        let mut broker = Self::alone(args);
        let nodes = std::env::var("MQ_TEST_NODES").map_or(1, |count| count.parse().unwrap());
        (nodes > 1).then(|| broker.keep_company(nodes - 1));
        broker
    }

    pub(crate) fn alone(args: &[&str]) -> Self {
        let (scratch, address) = (TempDir::new().unwrap(), private_address());
        fs::create_dir_all(scratch.path().join("faults/panic")).unwrap();
        let (data_dir, api) = (scratch.path().join("data"), Api::new(format!("http://{address}")));
        Self {
            address,
            data_dir,
            faults: scratch.path().join("faults"),
            company: Vec::new(),
            scratch,
            api,
            args: args.iter().map(|arg| arg.to_string()).collect(),
            process: None,
        }
    }

    pub fn command(&self) -> Command {
        let mut command = mq(&["serve", "--listen", &self.address.to_string(), "--data-dir"]);
        command.arg(&self.data_dir).args(&self.args);
        command
            .env("MQ_METRICS_EXPOSURE", "http")
            // Its commits would take faults that are meant for a test's own.
            .env("MQ_SELF_PROBE_INTERVAL", "0s")
            .env("MQ_FAULT_DIR", &self.faults);
        command
    }

    pub fn launch(&mut self) {
        self.launch_as(self.command());
    }

    /// Runs `command`, and waits until it says that it is listening.
    pub fn launch_as(&mut self, command: Command) {
        self.launch_company();
        self.spawn(command);
        self.await_listening();
    }

    pub fn spawn(&mut self, mut command: Command) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.scratch.path().join("log"))
            .unwrap();
        self.process = Some(command.stdout(Stdio::piped()).stderr(log).spawn().unwrap());
        self.api = self.api.afresh();
    }

    pub fn await_listening(&mut self) {
        let (stdout, (said, heard)) =
            (self.process.as_mut().unwrap().stdout.take().unwrap(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(stdout)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| drop(said.send(line)))
        });
        let line = heard.recv_timeout(crate::PATIENCE).unwrap_or_default();
        assert!(line.contains(&self.address.to_string()), "the broker did not start");
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.company.iter_mut().filter(|it| it.is_running()).for_each(Self::kill);
        signal(self.pid(), Signal::KILL);
        self.wait();
    }

    /// SIGTERM, which must end in exit code 0.
    pub fn stop(&mut self) {
        signal(self.pid(), Signal::TERM);
        assert_eq!(self.wait().code(), Some(0));
    }

    fn has_ended(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.try_wait().unwrap().is_some())
    }

    /// An injected crash strikes the node that does the work, and the others are then killed too.
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the broker has ended", || {
            self.has_ended() || self.company.iter_mut().any(Self::has_ended)
        });
        let crashed = self.company.iter_mut().position(Self::has_ended);
        let Some(status) = crashed.map(|node| self.company[node].wait()) else {
            return self.process.take().unwrap().wait().unwrap();
        };
        self.kill();
        status
    }

    pub fn crash_and_restart(&mut self) {
        self.kill();
        self.launch();
    }

    /// Switches on one of the faults that `mq_store::faults` offers. Gives the file that is its switch.
    pub fn inject(&self, fault: &str, value: impl ToString) -> PathBuf {
        let (draft, path) =
            (self.scratch.path().join("fault"), self.scratch.path().join("faults").join(fault));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, value.to_string()).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    /// With those of its company, since an injected panic strikes wherever the actor runs.
    pub fn actor_restarts(&self) -> u64 {
        let restarts = |node: &Self| node.health()["actors"]["restarts"].as_u64().unwrap();
        self.company.iter().chain([self]).map(restarts).sum()
    }

    /// Fails the next sync of a command log. Reading the audit log first leaves that none to make.
    pub fn fail_next_sync(&self) -> PathBuf {
        self.get("/v1/audit/events?max_records=1").is(200);
        self.inject("fail-log-sync", "")
    }

    /// Sets the broker's clock this far from the real one.
    pub fn set_clock_minutes(&self, minutes: i64) {
        self.inject("clock-step-ms", minutes * 60_000);
    }

    /// The files of streams, and so not of the audit logs, whose path contains `part`.
    pub fn stream_files(&self, part: &str) -> Vec<PathBuf> {
        let mut files = crate::files_in(&self.data_dir, part);
        files.retain(|path| !path.starts_with(self.data_dir.join("shards/0")));
        files
    }

    /// Whether a stream's records are on the local disk. Histories, whose ids have 19 digits, always are.
    pub fn has_local_records(&self) -> bool {
        let id_digits = |path: &PathBuf| path.file_name()?.to_str()?.find('-');
        self.stream_files(".seg").iter().any(|it| id_digits(it) < Some(19))
    }

    /// Whether any file of this node or of its company has `text`.
    pub fn stores(&self, text: &str) -> bool {
        self.company
            .iter()
            .chain([self])
            .any(|it| !crate::files_with(&it.data_dir, text).is_empty())
    }

    #[track_caller]
    pub fn await_wiped(&self, text: &str) {
        eventually(&format!("no file has {text:?}"), || !self.stores(text));
    }

    /// Writes a file of the test's own all at once, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let [draft, path] = ["draft", name].map(|name| self.scratch.path().join(name));
        fs::write(&draft, content).unwrap();
        fs::rename(draft, &path).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap_or_default()
    }

    pub fn cli_command(&self, args: &[&str]) -> Command {
        let mut command = mq(&[&["cli", "--target", &self.api.url], args].concat());
        command.env("MQ_API_KEY", crate::ADMIN_KEY);
        command
    }

    /// For a command whose arguments have no spaces.
    #[track_caller]
    pub fn cli_line(&self, line: &str) -> Finished {
        self.cli(&Vec::from_iter(line.split(' ')))
    }

    #[track_caller]
    pub fn cli(&self, args: &[&str]) -> Finished {
        run(&mut self.cli_command(args), b"")
    }

    /// A field of `/proc/PID/status` that is a size, such as `RssAnon`.
    pub fn memory_bytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    }

    /// What it and its company have read from files so far.
    pub fn bytes_read(&self) -> u64 {
        let read = |node: &Self| {
            let counts = fs::read_to_string(format!("/proc/{}/io", node.pid())).unwrap();
            counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
        };
        self.company.iter().chain([self]).map(read).sum()
    }

    /// Its log, and those of its company.
    pub fn all_logs(&self) -> String {
        self.company.iter().chain([self]).map(Self::log).collect()
    }

    pub fn open_sockets(&self) -> usize {
        let links = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        links
            .filter(|link| {
                fs::read_link(link.path())
                    .is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
            })
            .count()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
        if std::thread::panicking() {
            eprintln!("--- the log of {} ---\n{}", self.address, self.log());
        }
    }
}
