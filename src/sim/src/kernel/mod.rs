//! The operating system that the simulated nodes run on: threads, clocks, disks and a network.
//!
//! Only one thread runs at a time, until it blocks. The seed decides which is
//! next, and time passes only while all are blocked. So a run depends on nothing but its seed.

mod content;
mod disk;
mod files;
mod net;
mod poll;
mod threads;

use std::{
    cell::Cell,
    collections::HashMap,
    fmt::Write,
    net::Ipv4Addr,
    ops::Range,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use fastrand::Rng;
use xxhash_rust::xxh3::Xxh3;

use self::{disk::Disk, files::OpenFile, net::Network, poll::Poller, threads::Scheduler};
pub use self::{
    disk::Kind,
    files::sync,
    net::Link,
    threads::{Resource, ThreadId, block, enter, exit, join, on_host},
};
use crate::calls::context::Context;

/// Its order is the same in every run.
type Map<K, V> = HashMap<K, V, foldhash::fast::FixedState>;

pub type Errno = i32;
pub type Fd = i32;
pub type HostId = usize;
/// Nanoseconds since the run began.
pub type Time = u64;

pub const MICROSECOND: Time = 1000;
pub const MILLISECOND: Time = 1000 * MICROSECOND;
pub const SECOND: Time = 1000 * MILLISECOND;

/// The clients and the faults run here. It never fails.
pub const OUTSIDE: HostId = 0;
/// Real descriptors are all below this.
pub const FIRST_FD: Fd = 1 << 20;
/// Reading a clock takes this long, so that a loop which only watches the clock ends.
const CLOCK_READ: Time = 50;
const BOOTED_FOR: Time = 3600 * SECOND;
const WALL_CLOCK_START: i64 = 1_800_000_000 * SECOND as i64;

static KERNEL: Mutex<Option<Kernel>> = Mutex::new(None);

thread_local! {
    static IS_SIMULATED: Cell<bool> = const { Cell::new(false) };
}

pub fn is_simulated() -> bool {
    IS_SIMULATED.get()
}

/// Lets this thread use the real system from now on. No other thread runs again.
pub fn leave() {
    IS_SIMULATED.set(false);
}

/// Runs `work` on the real system.
pub fn unsimulated<T>(work: impl FnOnce() -> T) -> T {
    let was_simulated = IS_SIMULATED.replace(false);
    let outcome = work();
    IS_SIMULATED.set(was_simulated);
    outcome
}

pub fn with<T>(work: impl FnOnce(&mut Kernel) -> T) -> T {
    unsimulated(|| {
        let mut kernel = KERNEL.lock().unwrap_or_else(PoisonError::into_inner);
        work(kernel.as_mut().expect("the simulation has begun"))
    })
}

/// Makes the calling thread the first of a simulation.
pub fn begin(seed: u64) {
    let mut kernel = Kernel {
        rng: Rng::with_seed(seed),
        now: 0,
        hosts: Vec::new(),
        scheduler: Scheduler::default(),
        network: Network::default(),
        descriptors: Map::default(),
        last_fd: FIRST_FD,
        poller: Poller::default(),
        digest: Xxh3::new(),
        log: String::new(),
    };
    kernel.add_host("outside", Ipv4Addr::LOCALHOST);
    kernel.add_thread(Context::new());
    *KERNEL.lock().unwrap_or_else(PoisonError::into_inner) = Some(kernel);
    IS_SIMULATED.set(true);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// As by `kill -9`: the disk keeps all that was written, and the connections are closed.
    Process,
    /// All that was not synced is lost, and the other ends of the connections are not told.
    Power,
    /// As `Power`, but any sector that was not synced may have reached the disk.
    TornWrites,
}

pub struct Host {
    pub name: String,
    address: Ipv4Addr,
    /// Its files are beneath `/name`.
    pub disk: Disk,
    /// In nanoseconds. Only the wall clock is off.
    pub clock_error: i64,
    /// Now and then, one of its threads waits for up to this long before it runs.
    pub longest_stall: Time,
    /// What its packets take beyond their link's latency, as when it is in another zone.
    pub distance: Time,
    /// How often its process has ended. Threads from before that never run again.
    pub crashes: u64,
    is_paused: bool,
    is_off: bool,
}

enum Descriptor {
    File(OpenFile),
    Socket(Box<net::Socket>),
    /// With the first descriptor of the same instance.
    Epoll(Fd),
    Event,
}

pub struct Kernel {
    pub rng: Rng,
    now: Time,
    pub hosts: Vec<Host>,
    scheduler: Scheduler,
    network: Network,
    descriptors: Map<Fd, (HostId, Descriptor)>,
    last_fd: Fd,
    poller: Poller,
    /// Of every switch between threads, and every byte that is written to a file or a socket.
    digest: Xxh3,
    log: String,
}

impl Kernel {
    pub fn add_host(&mut self, name: &str, address: Ipv4Addr) -> HostId {
        self.hosts.push(Host {
            name: name.to_owned(),
            address,
            disk: Disk::default(),
            clock_error: 0,
            longest_stall: 0,
            distance: 0,
            crashes: 0,
            is_paused: false,
            is_off: false,
        });
        self.hosts.len() - 1
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn digest(&self) -> u64 {
        self.digest.digest()
    }

    pub fn take_log(&mut self) -> String {
        std::mem::take(&mut self.log)
    }

    /// Adds to the log what the running thread writes to its standard output or error.
    pub fn print(&mut self, text: &[u8]) {
        for line in String::from_utf8_lossy(text).split_inclusive('\n') {
            if self.log.is_empty() || self.log.ends_with('\n') {
                let seconds = Duration::from_nanos(self.now).as_secs_f64();
                let host = self.host();
                let _ = write!(self.log, "{seconds:9.3} {:7} ", self.hosts[host].name);
            }
            self.log.push_str(line);
        }
    }

    pub fn read_monotonic_clock(&mut self) -> Time {
        self.now += CLOCK_READ;
        self.now + BOOTED_FOR
    }

    pub fn time_of_monotonic(&self, reading: Time) -> Time {
        reading.saturating_sub(BOOTED_FOR)
    }

    pub fn read_wall_clock(&mut self) -> Time {
        self.now += CLOCK_READ;
        self.wall_clock(self.host())
    }

    fn wall_clock(&self, host: HostId) -> Time {
        self.now.saturating_add_signed(WALL_CLOCK_START + self.hosts[host].clock_error)
    }

    fn after(&mut self, delay: Range<Time>) -> Time {
        self.now + self.rng.u64(delay)
    }

    fn add_descriptor(&mut self, host: HostId, descriptor: Descriptor) -> Fd {
        self.last_fd += 1;
        self.descriptors.insert(self.last_fd, (host, descriptor));
        self.last_fd
    }

    fn descriptor(&mut self, fd: Fd) -> Result<&mut Descriptor, Errno> {
        self.descriptors.get_mut(&fd).map(|(_, it)| it).ok_or(libc::EBADF)
    }

    pub fn duplicate(&mut self, fd: Fd) -> Result<Fd, Errno> {
        let (host, copy) = match self.descriptors.get(&fd).ok_or(libc::EBADF)? {
            (host, Descriptor::File(file)) => (*host, Descriptor::File(file.clone())),
            (host, Descriptor::Epoll(first)) => (*host, Descriptor::Epoll(*first)),
            _ => return Err(libc::ENOTSUP),
        };
        Ok(self.add_descriptor(host, copy))
    }

    pub fn read(&mut self, fd: Fd, into: &mut [u8]) -> Result<usize, Errno> {
        match self.descriptor(fd)? {
            Descriptor::File(_) => self.read_file(fd, into, None),
            Descriptor::Socket(_) => self.receive(fd, into),
            Descriptor::Epoll(_) | Descriptor::Event => Err(libc::EAGAIN),
        }
    }

    pub fn write(&mut self, fd: Fd, bytes: &[u8]) -> Result<usize, Errno> {
        match self.descriptor(fd)? {
            Descriptor::File(_) => self.write_file(fd, bytes, None),
            Descriptor::Socket(_) => self.send(fd, bytes),
            Descriptor::Epoll(_) | Descriptor::Event => {
                self.notify(fd);
                Ok(bytes.len())
            }
        }
    }

    pub fn close(&mut self, fd: Fd) {
        self.close_socket(fd);
        self.unwatch(fd);
        self.descriptors.remove(&fd);
    }

    pub fn crash(&mut self, host: HostId, how: Crash) {
        self.hosts[host].crashes += 1;
        self.hosts[host].is_off |= how != Crash::Process;
        self.set_paused(host, false);
        let open = self.descriptors.iter().filter(|(_, (owner, _))| *owner == host);
        for fd in Vec::from_iter(open.map(|(fd, _)| *fd)) {
            self.close(fd);
        }
        let disk = &mut self.hosts[host].disk;
        disk.crash_at_sync = None;
        if how != Crash::Process {
            disk.cut_power(&mut self.rng, how == Crash::TornWrites);
        }
    }

    pub fn power_on(&mut self, host: HostId) {
        self.hosts[host].is_off = false;
        self.retransmit();
    }
}
