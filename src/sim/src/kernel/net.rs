//! TCP between the hosts, for sockets that don't block. As with real TCP, a packet that is lost
//! arrives late, and holds up those behind it on its connection.

use std::{
    collections::{BTreeMap, VecDeque},
    io::Read,
    net::{Ipv4Addr, SocketAddrV4},
    ops::Range,
};

use super::{
    Descriptor, Errno, Fd, HostId, Kernel, MICROSECOND, MILLISECOND, Time, threads::Timer,
};

/// A sender waits while its peer has this much to read.
const WINDOW_BYTES: usize = 1 << 20;
const RETRANSMISSION: Range<Time> = MILLISECOND..400 * MILLISECOND;

/// How packets get from one host to another. The way back is a link of its own.
#[derive(Clone, Debug)]
pub struct Link {
    pub latency: Range<Time>,
    /// In parts of a hundred.
    pub loss: u8,
    pub is_cut: bool,
}

impl Default for Link {
    fn default() -> Self {
        Self { latency: 50 * MICROSECOND..400 * MICROSECOND, loss: 0, is_cut: false }
    }
}

#[derive(Default)]
pub(super) struct Network {
    links: BTreeMap<(HostId, HostId), Link>,
    listeners: BTreeMap<SocketAddrV4, Fd>,
    /// They wait for a link to be restored, or for a host to be powered on.
    undelivered: Vec<Packet>,
}

enum Payload {
    Connect(SocketAddrV4),
    Accepted,
    Data(Vec<u8>),
    End,
    Reset,
}

type Endpoint = (HostId, Fd);

pub(super) struct Packet {
    from: Endpoint,
    to: Endpoint,
    number: u64,
    payload: Payload,
}

#[derive(Default)]
pub(super) struct Socket {
    address: Option<SocketAddrV4>,
    peer: Option<Endpoint>,
    backlog: VecDeque<Fd>,
    sent: u64,
    received: u64,
    /// By number, those that have overtaken another.
    early: BTreeMap<u64, Payload>,
    unread: VecDeque<u8>,
    unread_by_peer: usize,
    has_ended: bool,
    error: Option<Errno>,
}

impl Socket {
    /// As the flags of epoll.
    pub fn readiness(&self) -> i32 {
        let flag = |is_so, flags| if is_so { flags } else { 0 };
        flag(!self.unread.is_empty() || !self.backlog.is_empty(), libc::EPOLLIN)
            | flag(self.peer.is_some() && self.unread_by_peer < WINDOW_BYTES, libc::EPOLLOUT)
            | flag(self.has_ended, libc::EPOLLIN | libc::EPOLLRDHUP)
            | flag(
                self.error.is_some(),
                libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLERR | libc::EPOLLHUP,
            )
    }
}

impl Kernel {
    pub fn set_link(&mut self, from: HostId, to: HostId, link: Link) {
        self.network.links.insert((from, to), link);
    }

    pub fn restore_links(&mut self) {
        self.network.links.clear();
        self.retransmit();
    }

    /// Breaks about half the connections of `host`, as a firewall that forgets them would.
    pub fn reset_connections(&mut self, host: HostId) {
        let own = self.descriptors.iter().filter(|(_, (owner, _))| *owner == host);
        for fd in Vec::from_iter(own.map(|(fd, _)| *fd)) {
            if self.rng.bool() && self.transmit(fd, Payload::Reset).is_ok() {
                self.socket(fd).into_iter().for_each(|it| it.error = Some(libc::ECONNRESET));
                self.notify(fd);
            }
        }
    }

    fn socket(&mut self, fd: Fd) -> Result<&mut Socket, Errno> {
        match self.descriptor(fd)? {
            Descriptor::Socket(socket) => Ok(socket),
            _ => Err(libc::ENOTSOCK),
        }
    }

    pub fn open_socket(&mut self) -> Fd {
        self.add_descriptor(self.host(), Descriptor::Socket(Box::default()))
    }

    pub fn bind(&mut self, fd: Fd, address: SocketAddrV4) -> Result<(), Errno> {
        if self.network.listeners.contains_key(&address) {
            return Err(libc::EADDRINUSE);
        }
        self.socket(fd).map(|socket| socket.address = Some(address))
    }

    pub fn listen(&mut self, fd: Fd) -> Result<(), Errno> {
        let address = self.socket(fd)?.address.ok_or(libc::EINVAL)?;
        self.network.listeners.insert(address, fd);
        Ok(())
    }

    /// The socket's own address, and its peer's. Only a listener's port is real.
    pub fn addresses(&mut self, fd: Fd) -> Result<[Option<SocketAddrV4>; 2], Errno> {
        let (bound, peer) = self.socket(fd).map(|it| (it.address, it.peer))?;
        let of = |host: HostId| SocketAddrV4::new(self.hosts[host].address, 1);
        Ok([bound.or(Some(of(self.host()))), peer.map(|(host, _)| of(host))])
    }

    pub fn socket_error(&mut self, fd: Fd) -> Result<Errno, Errno> {
        Ok(self.socket(fd)?.error.unwrap_or(0))
    }

    pub fn accept(&mut self, fd: Fd) -> Result<Fd, Errno> {
        self.socket(fd)?.backlog.pop_front().ok_or(libc::EAGAIN)
    }

    fn host_at(&self, address: Ipv4Addr) -> Option<HostId> {
        self.hosts.iter().position(|it| it.address == address)
    }

    pub fn connect(&mut self, fd: Fd, address: SocketAddrV4) -> Result<(), Errno> {
        let (from, host) = ((self.host(), fd), self.host_at(*address.ip()));
        let to = (host.ok_or(libc::EHOSTUNREACH)?, 0);
        self.launch(Packet { from, to, number: 0, payload: Payload::Connect(address) });
        Err(libc::EINPROGRESS)
    }

    pub(super) fn send(&mut self, fd: Fd, bytes: &[u8]) -> Result<usize, Errno> {
        let socket = self.socket(fd)?;
        socket.error.map_or(Ok(()), Err)?;
        if socket.unread_by_peer >= WINDOW_BYTES {
            return Err(libc::EAGAIN);
        }
        socket.unread_by_peer += bytes.len();
        self.digest.update(bytes);
        self.transmit(fd, Payload::Data(bytes.to_vec())).map(|()| bytes.len())
    }

    pub(super) fn receive(&mut self, fd: Fd, into: &mut [u8]) -> Result<usize, Errno> {
        let socket = self.socket(fd)?;
        if socket.unread.is_empty() {
            return socket.has_ended.then_some(0).ok_or(socket.error.unwrap_or(libc::EAGAIN));
        }
        // A short read tells tokio that nothing is left.
        let count = socket.unread.len().min(into.len());
        socket.unread.read_exact(&mut into[..count]).or(Err(libc::EIO))?;
        if let Some((_, peer)) = socket.peer
            && let Ok(sender) = self.socket(peer)
        {
            let was_full = sender.unread_by_peer >= WINDOW_BYTES;
            sender.unread_by_peer -= count;
            was_full.then(|| self.notify(peer));
        }
        Ok(count)
    }

    pub fn shut_down(&mut self, fd: Fd) -> Result<(), Errno> {
        self.transmit(fd, Payload::End)
    }

    pub(super) fn close_socket(&mut self, fd: Fd) {
        let Ok(socket) = self.socket(fd) else { return };
        let (address, backlog) = (socket.address, std::mem::take(&mut socket.backlog));
        let last = if socket.unread.is_empty() { Payload::End } else { Payload::Reset };
        let _ = self.transmit(fd, last);
        address.and_then(|it| self.network.listeners.remove(&it));
        backlog.into_iter().for_each(|fd| self.close(fd));
    }

    fn transmit(&mut self, fd: Fd, payload: Payload) -> Result<(), Errno> {
        let socket = self.socket(fd)?;
        let (to, number) = (socket.peer.ok_or(libc::ENOTCONN)?, socket.sent);
        socket.sent += 1;
        self.launch(Packet { from: (self.descriptors[&fd].0, fd), to, number, payload });
        Ok(())
    }

    fn link_of(&self, packet: &Packet) -> Link {
        self.network.links.get(&(packet.from.0, packet.to.0)).cloned().unwrap_or_default()
    }

    fn launch(&mut self, packet: Packet) {
        if !self.hosts[packet.from.0].is_off {
            let link = self.link_of(&packet);
            let is_lost = self.rng.u8(..100) < link.loss;
            let at = self.after(if is_lost { RETRANSMISSION } else { link.latency });
            let distance = self.hosts[packet.from.0].distance + self.hosts[packet.to.0].distance;
            self.set_timer(at + distance, Timer::Arrival(packet));
        }
    }

    pub(super) fn retransmit(&mut self) {
        for packet in std::mem::take(&mut self.network.undelivered) {
            let at = self.after(RETRANSMISSION);
            self.set_timer(at, Timer::Arrival(packet));
        }
    }

    pub(super) fn deliver(&mut self, packet: Packet) {
        if self.link_of(&packet).is_cut || self.hosts[packet.to.0].is_off {
            return self.network.undelivered.push(packet);
        }
        let Packet { from, to, number, payload } = packet;
        let refusal = Packet { from: to, to: from, number: 0, payload: Payload::Reset };
        if let Payload::Connect(address) = payload {
            let Some(&listener) = self.network.listeners.get(&address) else {
                return self.launch(refusal);
            };
            let socket = Socket { peer: Some(from), ..Socket::default() };
            let fd = self.add_descriptor(to.0, Descriptor::Socket(socket.into()));
            self.socket(listener).into_iter().for_each(|it| it.backlog.push_back(fd));
            let _ = self.transmit(fd, Payload::Accepted);
            return self.notify(listener);
        }
        match (self.socket(to.1), payload) {
            (Err(_), Payload::End | Payload::Reset) => return,
            (Err(_), _) => return self.launch(refusal),
            (Ok(socket), Payload::Reset) => {
                let is_open = socket.peer.is_some();
                socket.error = Some(if is_open { libc::ECONNRESET } else { libc::ECONNREFUSED });
            }
            (Ok(socket), _) if socket.error.is_some() => return,
            (Ok(socket), payload) => {
                socket.early.insert(number, payload);
                while let Some(next) = socket.early.remove(&socket.received) {
                    socket.received += 1;
                    match next {
                        Payload::Accepted => socket.peer = Some(from),
                        Payload::Data(bytes) => socket.unread.extend(bytes),
                        _ => socket.has_ended = true,
                    }
                }
            }
        }
        self.notify(to.1);
    }
}
