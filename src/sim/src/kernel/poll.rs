//! epoll and eventfd, as tokio uses them: edge-triggered, with each descriptor in one instance.

use std::collections::BTreeSet;

use super::{Descriptor, Errno, Fd, Kernel, Map, Resource};

#[derive(Default)]
pub(super) struct Poller {
    /// For each descriptor, the instance that watches it and the token to report.
    watched: Map<Fd, (Fd, u64)>,
    /// For each instance, the descriptors that something has happened to.
    changed: Map<Fd, BTreeSet<Fd>>,
}

impl Kernel {
    pub fn open_epoll(&mut self) -> Fd {
        self.add_descriptor(self.host(), Descriptor::Epoll(self.last_fd + 1))
    }

    pub fn open_event(&mut self) -> Fd {
        self.add_descriptor(self.host(), Descriptor::Event)
    }

    pub fn epoll_instance(&mut self, fd: Fd) -> Result<Fd, Errno> {
        match self.descriptor(fd)? {
            Descriptor::Epoll(first) => Ok(*first),
            _ => Err(libc::EINVAL),
        }
    }

    pub fn watch(&mut self, instance: Fd, fd: Fd, token: u64) {
        self.poller.watched.insert(fd, (instance, token));
        if matches!(self.descriptor(fd), Ok(Descriptor::Socket(_))) {
            self.notify(fd);
        }
    }

    pub fn unwatch(&mut self, fd: Fd) {
        self.poller.watched.remove(&fd);
    }

    pub(super) fn notify(&mut self, fd: Fd) {
        if let Some(&(instance, _)) = self.poller.watched.get(&fd) {
            self.poller.changed.entry(instance).or_default().insert(fd);
            self.wake(Resource::Epoll(instance), 1);
        }
    }

    /// The flags and the token of the next descriptor that is ready.
    pub fn next_event(&mut self, instance: Fd) -> Option<(i32, u64)> {
        loop {
            let fd = self.poller.changed.get_mut(&instance)?.pop_first()?;
            let flags = match self.descriptor(fd) {
                Ok(Descriptor::Socket(socket)) => socket.readiness(),
                _ => libc::EPOLLIN,
            };
            if let Some((_, token)) = self.poller.watched.get(&fd).filter(|_| flags != 0) {
                return Some((flags, *token));
            }
        }
    }
}
