//! Decides which thread runs, and moves time on when none can.

use std::collections::{BTreeMap, VecDeque};

use super::{Fd, HostId, IS_SIMULATED, Kernel, Map, OUTSIDE, Time, net::Packet, with};
use crate::calls::context::Context;

pub type ThreadId = usize;
/// The number makes timers of the same time run in the order in which they were set.
type TimerId = (Time, u64);

/// What a thread can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Futex(usize),
    Epoll(Fd),
    Exit(ThreadId),
}

pub(super) enum Timer {
    Timeout(ThreadId),
    Run(ThreadId),
    Arrival(Packet),
}

struct Thread {
    host: HostId,
    /// The host's count of crashes when this thread began.
    crashes: u64,
    context: Context,
    awaited: Option<Resource>,
    timeout: Option<TimerId>,
    has_timed_out: bool,
    has_exited: bool,
    may_stall: bool,
}

#[derive(Default)]
pub(super) struct Scheduler {
    threads: Vec<Thread>,
    running: ThreadId,
    runnable: Vec<ThreadId>,
    /// They could run, if their host were not paused.
    paused: Vec<ThreadId>,
    waiting: Map<Resource, VecDeque<ThreadId>>,
    timers: BTreeMap<TimerId, Timer>,
    timers_set: u64,
    exiting: Option<Box<dyn FnOnce() + Send>>,
}

impl Kernel {
    /// The host of the thread that is running.
    pub fn host(&self) -> HostId {
        self.scheduler.threads.get(self.scheduler.running).map_or(OUTSIDE, |it| it.host)
    }

    /// Moves the running thread, and so all that it starts from now on.
    pub fn move_to(&mut self, host: HostId) {
        let thread = &mut self.scheduler.threads[self.scheduler.running];
        (thread.host, thread.crashes) = (host, self.hosts[host].crashes);
    }

    /// From now on, the running thread is not held up at random.
    pub fn never_stall(&mut self) {
        self.scheduler.threads[self.scheduler.running].may_stall = false;
    }

    pub(super) fn add_thread(&mut self, context: Context) -> ThreadId {
        let host = self.host();
        self.scheduler.threads.push(Thread {
            host,
            crashes: self.hosts[host].crashes,
            context,
            awaited: None,
            timeout: None,
            has_timed_out: false,
            has_exited: false,
            may_stall: true,
        });
        self.scheduler.threads.len() - 1
    }

    /// It has to call [`enter`] before anything else.
    pub fn start_thread(&mut self, context: Context) -> ThreadId {
        let id = self.add_thread(context);
        self.scheduler.runnable.push(id);
        id
    }

    pub fn set_paused(&mut self, host: HostId, is_paused: bool) {
        self.hosts[host].is_paused = is_paused;
        self.scheduler.runnable.append(&mut self.scheduler.paused);
    }

    pub(super) fn set_timer(&mut self, at: Time, timer: Timer) -> TimerId {
        self.scheduler.timers_set += 1;
        let id = (at, self.scheduler.timers_set);
        self.scheduler.timers.insert(id, timer);
        id
    }

    /// Gives the number of threads that it woke.
    pub fn wake(&mut self, resource: Resource, most: usize) -> usize {
        let mut woken = 0;
        while woken < most
            && let Some(&id) = self.scheduler.waiting.get(&resource).and_then(VecDeque::front)
        {
            self.unblock(id);
            woken += 1;
        }
        woken
    }

    fn unblock(&mut self, id: ThreadId) {
        let Scheduler { threads, waiting, timers, .. } = &mut self.scheduler;
        let thread = &mut threads[id];
        thread.timeout.take().and_then(|timer| timers.remove(&timer));
        if let Some(resource) = thread.awaited.take()
            && let Some(queue) = waiting.get_mut(&resource)
        {
            queue.retain(|it| *it != id);
            queue.is_empty().then(|| waiting.remove(&resource));
        }
        match self.hosts[thread.host].longest_stall {
            longest @ 1.. if thread.may_stall && self.rng.u8(..20) == 0 => {
                let at = self.after(0..longest);
                self.set_timer(at, Timer::Run(id));
            }
            _ => self.scheduler.runnable.push(id),
        }
    }

    fn choose_next(&mut self) -> Context {
        loop {
            let scheduler = &mut self.scheduler;
            let is_idle = scheduler.runnable.is_empty();
            if let Some(first) =
                scheduler.timers.first_entry().filter(|it| is_idle || it.key().0 <= self.now)
            {
                self.now = self.now.max(first.key().0);
                match first.remove() {
                    Timer::Timeout(id) => {
                        scheduler.threads[id].has_timed_out = true;
                        self.unblock(id);
                    }
                    Timer::Run(id) => scheduler.runnable.push(id),
                    Timer::Arrival(packet) => self.deliver(packet),
                }
                continue;
            }
            assert!(!is_idle, "every thread is waiting for another");
            let id = scheduler.runnable.swap_remove(self.rng.usize(..scheduler.runnable.len()));
            let (thread, host) = (&scheduler.threads[id], &self.hosts[scheduler.threads[id].host]);
            if thread.crashes < host.crashes {
                continue;
            }
            if host.is_paused {
                scheduler.paused.push(id);
                continue;
            }
            scheduler.running = id;
            self.digest.update(&(self.now ^ (id as u64) << 48).to_le_bytes());
            return thread.context;
        }
    }
}

/// Lets other threads run until `resource` is woken or `deadline` has come. Says whether it was woken.
pub fn block(resource: Option<Resource>, deadline: Option<Time>) -> bool {
    IS_SIMULATED.set(false);
    let (id, own, next) = with(|kernel| {
        let id = kernel.scheduler.running;
        let timeout = deadline.map(|at| kernel.set_timer(at, Timer::Timeout(id)));
        let Scheduler { threads, waiting, .. } = &mut kernel.scheduler;
        resource.into_iter().for_each(|it| waiting.entry(it).or_default().push_back(id));
        let thread = &mut threads[id];
        (thread.awaited, thread.timeout, thread.has_timed_out) = (resource, timeout, false);
        (id, thread.context, kernel.choose_next())
    });
    if own != next {
        own.switch_to(next);
    }
    enter();
    with(|kernel| !kernel.scheduler.threads[id].has_timed_out)
}

/// What a thread does whenever its turn has come.
pub fn enter() {
    // A thread can't free the stack that it runs on.
    if let Some(end_real_thread) = with(|kernel| kernel.scheduler.exiting.take()) {
        end_real_thread();
    }
    IS_SIMULATED.set(true);
}

/// Ends the running thread. The next one calls `end_real_thread` first.
pub fn exit(end_real_thread: impl FnOnce() + Send + 'static) {
    IS_SIMULATED.set(false);
    let (own, next) = with(|kernel| {
        let id = kernel.scheduler.running;
        kernel.scheduler.threads[id].has_exited = true;
        kernel.scheduler.exiting = Some(Box::new(end_real_thread));
        kernel.wake(Resource::Exit(id), usize::MAX);
        (kernel.scheduler.threads[id].context, kernel.choose_next())
    });
    own.switch_to(next);
}

pub fn join(id: ThreadId) {
    while !with(|kernel| kernel.scheduler.threads[id].has_exited) {
        block(Some(Resource::Exit(id)), None);
    }
}

/// The threads that `start` starts are those of `host`. It must not block.
pub fn on_host<T>(host: HostId, start: impl FnOnce() -> T) -> T {
    with(|kernel| kernel.move_to(host));
    let outcome = start();
    with(|kernel| kernel.move_to(OUTSIDE));
    outcome
}
