//! A thread that takes jobs in order, and comes back to one that it could not finish.

use std::{
    io,
    sync::mpsc::{self, RecvTimeoutError},
    thread::JoinHandle,
    time::Duration,
};

pub const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Dropping it waits for the jobs given so far, but not for one that keeps failing.
pub struct Worker<J> {
    running: Option<(mpsc::Sender<J>, JoinHandle<()>)>,
}

impl<J: Send + 'static> Worker<J> {
    /// `work` says whether it has nothing left to do. If it has, it is soon called with no job.
    pub fn start(
        name: String,
        mut work: impl FnMut(Option<J>) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            let mut is_done = true;
            loop {
                is_done = match queue.recv_timeout(if is_done {
                    Duration::MAX
                } else {
                    RETRY_INTERVAL
                }) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    job => work(job.ok()),
                };
            }
        })?;
        Ok(Self { running: Some((jobs, thread)) })
    }

    pub fn send(&self, job: J) {
        self.running.as_ref().map(|(jobs, _)| jobs.send(job));
    }
}

impl<J> Drop for Worker<J> {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}
