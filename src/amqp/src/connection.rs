//! One client's connection. It reads frames and hands them to their channels, each of which is a task.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::BytesMut;
use futures_util::{FutureExt, future::BoxFuture};
use mq_actors::memory::{Direction, Reservation};
use mq_gateway::{Session, Socket, amqp::AmqpClient};
use mq_model::limits::{KIB, MIB};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    channel::{self, Command},
    content::{Assembler, PUBLISH, Step},
    failure::{Code, Failure, MethodId, Outcome},
    frames::{self, Frame, HEARTBEAT, METHOD},
    handshake::{self, Refused, Terms},
    output::{self, Frames, method},
    shared::Shared,
};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// A client gets this long to answer a close.
const FAREWELL: Duration = Duration::from_secs(1);
/// No more is read while its channels have this much to do.
const BACKLOG_BYTES: usize = 4 * MIB as usize;
/// What a command is taken to weigh besides its bytes.
const COMMAND_BYTES: usize = 128;
/// The buffer grows from the one to the other while reads fill it.
const READ_BYTES: (usize, usize) = (4 * KIB as usize, 256 * KIB as usize);
const QUEUED_WRITES: usize = 8;

const CLOSE: MethodId = (10, 50);
const CLOSE_OK: MethodId = (10, 51);
const CHANNEL_OPEN: MethodId = (20, 10);
pub const CHANNEL_CLOSE: MethodId = (20, 40);
const CHANNEL_CLOSE_OK: MethodId = (20, 41);

/// What one read has brought for a channel.
pub struct Batch {
    pub commands: Vec<Command>,
    pub memory: Reservation,
    /// Its share of the connection's backlog.
    pub room: Arc<OwnedSemaphorePermit>,
}

struct OpenChannel {
    batches: mpsc::UnboundedSender<Batch>,
    assembler: Assembler,
    /// What its assembler holds.
    held: Reservation,
}

enum End {
    Gone,
    ByClient,
    Failed(Failure),
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

struct Reader {
    shared: Arc<Shared>,
    channels: BTreeMap<u16, OpenChannel>,
    tasks: TaskTracker,
    room: Arc<Semaphore>,
    /// The commands of the current read, in runs for one channel each.
    unsent: Vec<(mpsc::UnboundedSender<Batch>, Vec<Command>)>,
    /// The size of their frames.
    unsent_bytes: usize,
}

pub fn serve(socket: &mut dyn Socket, session: Session) -> BoxFuture<'_, ()> {
    async move {
        let (mut buffer, stopping) =
            (BytesMut::with_capacity(READ_BYTES.0), session.connection.stopping.clone());
        let opened = timeout(HANDSHAKE, handshake::open(socket, &mut buffer, session.clone()));
        match stopping.run_until_cancelled(opened).await {
            Some(Ok(Ok((client, terms)))) => run(socket, buffer, client, terms).await,
            Some(Ok(Err(Refused(Some(failure))))) => {
                failure.note(&session, "connection");
                let _ =
                    socket.write_all(&Frames::of_connection(&failure.to_connection_close())).await;
                let _ = socket.flush().await;
                await_close_ok(&mut *socket, &mut buffer).await;
            }
            _ => {}
        }
        let _ = timeout(FAREWELL, socket.shutdown()).await;
    }
    .boxed()
}

async fn await_close_ok(mut input: impl AsyncRead + Unpin, buffer: &mut BytesMut) {
    let skip = async {
        loop {
            match frames::take(buffer, READ_BYTES.1) {
                Ok(Some(it))
                    if it.kind == METHOD
                        && [CLOSE, CLOSE_OK].contains(&frames::method_id(&it.payload)) =>
                {
                    return;
                }
                Ok(Some(_)) => {}
                Ok(None) if input.read_buf(buffer).await.is_ok_and(|count| count > 0) => {}
                _ => return,
            }
        }
    };
    let _ = timeout(FAREWELL, skip).await;
}

async fn run(socket: &mut dyn Socket, mut buffer: BytesMut, client: AmqpClient, terms: Terms) {
    let ((mut input, socket_out), (output, writes)) =
        (tokio::io::split(socket), mpsc::channel(QUEUED_WRITES));
    let ((failures, mut failed), gone) = (mpsc::channel(1), CancellationToken::new());
    let writing = output::write(socket_out, writes, terms.heartbeat.map(|it| it / 2));
    // Also when the connection is evicted, which drops this future.
    let _guard = gone.clone().drop_guard();
    let shared = Arc::new(Shared {
        client: client.into(),
        terms,
        output,
        gone,
        failures,
        blocked: 0.into(),
    });
    let reading = async move {
        let (channels, tasks, unsent) = Default::default();
        let room = Semaphore::new(BACKLOG_BYTES).into();
        let mut reader =
            Reader { shared: Arc::clone(&shared), channels, tasks, room, unsent, unsent_bytes: 0 };
        let session = &shared.client.session;
        let stopped = || Code::ConnectionForced.because("the broker is shutting down").into();
        let end = tokio::select! {
            end = reader.read(&mut input, &mut buffer) => end,
            Some(failure) = failed.recv() => failure.into(),
            error = shared.client.ended() => Code::ConnectionForced.because(error.0.message).into(),
            () = session.connection.stopping.cancelled() => stopped(),
        };
        // The channels finish what they have been given, and return what is unacknowledged.
        let tasks = reader.finish();
        if matches!(end, End::ByClient) {
            tokio::select! {
                () = tasks.wait() => {}
                () = skip_to_end(&mut input) => {}
                () = session.connection.stopping.cancelled() => {}
            }
        }
        shared.gone.cancel();
        tasks.wait().await;
        shared.client.close().await;
        match end {
            End::Gone => {}
            End::ByClient => shared.send(&method!(Connection, connection, CloseOk {})).await,
            End::Failed(failure) => {
                failure.note(session, "connection");
                shared.send(&failure.to_connection_close()).await;
                await_close_ok(&mut input, &mut buffer).await;
            }
        }
        Ok(())
    };
    let _ = tokio::try_join!(reading, writing);
}

async fn skip_to_end(input: &mut (impl AsyncRead + Unpin)) {
    let _ = tokio::io::copy(input, &mut tokio::io::sink()).await;
}

impl Reader {
    /// Lets the channels know that nothing more is coming.
    fn finish(self) -> TaskTracker {
        self.tasks.close();
        self.tasks
    }

    async fn read(&mut self, input: &mut (impl AsyncRead + Unpin), buffer: &mut BytesMut) -> End {
        let connection = Arc::clone(&self.shared.client.session.connection);
        let (partial, mut read_bytes) = (connection.reserve(Direction::In), READ_BYTES.0);
        // A peer is dead after two intervals, and its last heartbeat may have been a little late.
        let silence = self.shared.terms.heartbeat.map_or(Duration::MAX, |it| it * 5 / 2);
        loop {
            let taken = self.take_frames(buffer).await;
            self.hand_over().await;
            if let Err(end) = taken {
                return end;
            }
            if buffer.is_empty() && read_bytes == READ_BYTES.0 && !buffer.try_reclaim(READ_BYTES.0)
                || buffer.capacity() > 4 * read_bytes.max(buffer.len())
            {
                *buffer = BytesMut::from(&buffer[..]);
            }
            buffer.reserve(read_bytes);
            // A buffer that small is the connection's own.
            partial.resize(buffer.capacity().saturating_sub(2 * READ_BYTES.0));
            let offered = buffer.capacity() - buffer.len();
            partial.set_awaits_client(true);
            let outcome = timeout(silence, input.read_buf(buffer)).await;
            partial.set_awaits_client(false);
            match outcome {
                Ok(Ok(count @ 1..)) if count == offered => {
                    read_bytes = (4 * read_bytes).min(READ_BYTES.1)
                }
                Ok(Ok(count @ 1..)) => read_bytes = (2 * count).clamp(READ_BYTES.0, read_bytes),
                _ => return End::Gone,
            }
        }
    }

    async fn take_frames(&mut self, buffer: &mut BytesMut) -> Result<(), End> {
        while let Some(frame) = frames::take(buffer, self.shared.terms.frame_max)? {
            self.unsent_bytes += frame.payload.len() + frames::OVERHEAD;
            match (frame.kind, frame.channel) {
                (HEARTBEAT, 0) => {}
                (METHOD, 0) if frames::method_id(&frame.payload) == CLOSE => {
                    return Err(End::ByClient);
                }
                (METHOD, 0) => {
                    let text = "channel 0 takes only connection.close";
                    return Err(Code::CommandInvalid
                        .because(text)
                        .during(frames::method_id(&frame.payload))
                        .into());
                }
                (HEARTBEAT, _) | (_, 0) => {
                    return Err(Code::UnexpectedFrame
                        .because("a frame is on the wrong channel")
                        .into());
                }
                _ => self.take_frame(frame).await?,
            }
        }
        Ok(())
    }

    async fn take_frame(&mut self, frame: Frame) -> Outcome<()> {
        if self.channels.get(&frame.channel).is_some_and(|it| it.assembler.starts_upload(&frame)) {
            // It may have to wait for the memory that those before it hold, and must not be half done
            // while they wait.
            self.hand_over().await;
        }
        let (number, connection) = (frame.channel, &self.shared.client.session.connection);
        let method = (frame.kind == METHOD).then(|| frames::method_id(&frame.payload));
        let refuse =
            |code: Code, text: &str| Err(code.because(text).during(method.unwrap_or_default()));
        let Some(channel) = self.channels.get_mut(&number) else {
            return match method {
                Some(CHANNEL_OPEN) if number > self.shared.terms.channel_max => {
                    refuse(Code::NotAllowed, "the channel's number is over channel_max")
                }
                Some(CHANNEL_OPEN) => {
                    let (batches, input) = mpsc::unbounded_channel();
                    self.tasks.spawn(channel::run(Arc::clone(&self.shared), number, input));
                    self.unsent.push((batches.clone(), vec![Command::Open]));
                    let held = connection.reserve(Direction::In);
                    held.set_awaits_client(true);
                    self.channels.insert(
                        number,
                        OpenChannel { batches, assembler: Assembler::default(), held },
                    );
                    Ok(())
                }
                // Both sides have closed it at once.
                Some(CHANNEL_CLOSE_OK) => Ok(()),
                _ => refuse(Code::ChannelError, "expected 'channel.open'"),
            };
        };
        let command = match method {
            Some(CHANNEL_OPEN) => return refuse(Code::ChannelError, "second 'channel.open' seen"),
            Some(PUBLISH) => {
                return channel
                    .assembler
                    .check_idle()
                    .and_then(|()| channel.assembler.begin(&frame.payload));
            }
            Some(CHANNEL_CLOSE_OK) => None,
            Some(_) => {
                channel.assembler.check_idle().map(|()| Some(Command::Method(frame.payload)))?
            }
            None => {
                let step = channel.assembler.add(frame, connection).await?;
                if channel.held.bytes() > 0 && !matches!(step, Step::Incomplete) {
                    channel.held.resize(0);
                }
                match step {
                    Step::Incomplete => return Ok(()),
                    Step::Complete(publish) => Some(Command::Publish(publish)),
                    Step::Refused(failure) => Some(Command::Fail(failure)),
                }
            }
        };
        match self.unsent.last_mut().filter(|(to, _)| to.same_channel(&channel.batches)) {
            Some((_, commands)) => commands.extend(command),
            None => self.unsent.push((channel.batches.clone(), Vec::from_iter(command))),
        }
        if matches!(method, Some(CHANNEL_CLOSE | CHANNEL_CLOSE_OK)) {
            self.channels.remove(&number);
        }
        Ok(())
    }

    /// Waits until the connection's backlog and the broker's memory have room. Acks need none, since they free it.
    async fn hand_over(&mut self) {
        let connection = &self.shared.client.session.connection;
        let commands = || self.unsent.iter().flat_map(|(_, commands)| commands);
        let (count, has_messages) =
            (commands().count(), commands().any(|it| matches!(it, Command::Publish(_))));
        let (bytes, memory) =
            (std::mem::take(&mut self.unsent_bytes), connection.reserve(Direction::In));
        // Only the last frames of a read can have left a message unfinished for long.
        for channel in self.channels.values_mut().filter(|_| bytes > 0) {
            if let held @ 1.. = channel.assembler.detach() {
                channel.held.resize(held);
            }
        }
        if count == 0 {
            return self.unsent.clear();
        }
        let large = commands().filter_map(|it| match it {
            Command::Publish(it) => it.memory.as_ref().map(Reservation::bytes),
            _ => None,
        });
        let size = bytes + count * COMMAND_BYTES;
        let weight = (size + large.sum::<usize>() / 2).min(BACKLOG_BYTES) as u32;
        memory.add(size + bytes);
        let Ok(room) = Arc::clone(&self.room).acquire_many_owned(weight).await.map(Arc::new) else {
            return;
        };
        for (channel, commands) in self.unsent.drain(..) {
            let _ =
                channel.send(Batch { commands, memory: memory.clone(), room: Arc::clone(&room) });
        }
        drop((memory, room));
        if has_messages {
            self.shared.await_memory(bytes).await;
        }
    }
}
