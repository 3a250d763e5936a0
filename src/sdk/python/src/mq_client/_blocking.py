"""The SDK for code that blocks. Its connections run on an event loop in a thread of its own."""

import asyncio
import atexit
import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Self, TypeVar, Unpack

from ._consumer import Member
from ._producer import Pending, Pipeline
from ._records import Delivery, Message, RecordOptions, encode
from ._transport import DEFAULT_TARGET, ClientOptions, Transport
from ._worker import ACK, Leases, check_has_run, verdict_of
from .api import Api

T = TypeVar("T")


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Lookups(ThreadPoolExecutor):
    """Looks names up on the event loop's own thread once the program is ending, when no other may start."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        try:
            return super().submit(call, *arguments, **options)
        except RuntimeError:
            done = Future[T]()
            done.set_result(call(*arguments, **options))
            return done


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


class _Background:
    def __init__(self) -> None:
        self.loop, self.pid, self.open_ones = asyncio.new_event_loop(), os.getpid(), set[_Closing]()
        self.loop.set_default_executor(_Lookups())
        self.thread = threading.Thread(target=self.loop.run_forever, name="mq-client", daemon=True)
        self.thread.start()

    def check(self) -> None:
        if self.pid != os.getpid():
            raise RuntimeError("a client can't be used after a fork; make one in each process")
        if self.loop.is_closed():
            raise RuntimeError("the client is closed")

    def run(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        self.check()
        future = asyncio.run_coroutine_threadsafe(work(*arguments), self.loop)
        try:
            return future.result()
        finally:
            future.cancel()


class Producer(_Closing):
    """Publishes records in batches and in order. A retry stores none twice. Threads may share it."""

    def __init__(self, transport: Transport, stream: str, background: _Background) -> None:
        self._transport, self._background = transport, background
        self._pipeline, self._settled = Pipeline(transport, stream, background.loop), threading.Condition()
        background.open_ones.add(self)

    def send(self, payload: object, **options: Unpack[RecordOptions]) -> Pending:
        """Queues text, bytes or any JSON value, and waits only while the buffer is full.

        Take the `result()` of what it gives, or call `flush`.
        """
        self._background.check()
        text, future = encode(payload, options, self._transport.traceparent()), Pending(self._settled)
        if self._pipeline.is_full():
            self._background.run(self._pipeline.await_room)
        self._pipeline.add((text, future))
        return future

    def flush(self) -> None:
        """Waits for all that was sent, and raises the first failure since the last flush."""
        self._background.run(self._pipeline.flush)

    def close(self) -> None:
        """Flushes first."""
        if self in self._background.open_ones:
            self._background.open_ones.discard(self)
            self._background.run(self._pipeline.close)


class Consumer(_Closing):
    """Iterates over a group's records as one of its members. Whatever is not committed comes again."""

    def __init__(self, member: Member, background: _Background) -> None:
        self._member, self._background = member, background
        background.open_ones.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        while (message := self._member.take()) is None:
            if self._member.is_closed:
                raise StopIteration
            self._background.run(self._member.poll)
        return message

    def commit(self, message: Message | None = None) -> None:
        """Commits `message` and all before it in its partition, or without one all that were handed out."""
        self._background.run(self._member.commit, message)

    def close(self) -> None:
        """Hands its partitions to the other members at once. It commits nothing."""
        if self in self._background.open_ones:
            self._background.open_ones.discard(self)
            self._background.run(self._member.close)


class Worker:
    """Runs a handler on a subscription's records, in threads. A return is an ack, and an exception a nack."""

    def __init__(
        self, leases: Leases, handler: Callable[[Delivery], object], concurrency: int, background: _Background
    ) -> None:
        self._leases, self._handler, self._concurrency, self._background = leases, handler, concurrency, background

    def stop(self) -> None:
        """Takes no more records. `run` ends once the running handlers have, or their grace is over."""
        self._leases.stop()

    def run(self) -> None:
        """Works until it is stopped. In the main thread, SIGINT and SIGTERM stop it too."""
        queue = SimpleQueue[Delivery | None]()
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, lambda *_: self.stop()))
            for _ in range(self._concurrency):
                threading.Thread(target=self._handle, args=[queue], name="mq-handler", daemon=True).start()
                stack.callback(queue.put, None)
            self._background.run(self._leases.run, queue.put)

    def _handle(self, queue: SimpleQueue[Delivery | None]) -> None:
        while delivery := queue.get():
            if self._leases.claim(delivery):
                try:
                    check_has_run(self._handler(delivery))
                    self._leases.finish(delivery, ACK)
                except BaseException as failure:  # noqa: BLE001
                    self._leases.finish(delivery, verdict_of(failure, delivery))


class Client(_Closing):
    """A broker, or a cluster whose nodes `target` names with commas between them. Threads may share it."""

    def __init__(self, target: str = DEFAULT_TARGET, **options: Unpack[ClientOptions]) -> None:
        self._transport, self._background = Transport(target, options), _Background()
        self.api = Api(lambda *call: self._background.run(self._transport.call, *call))
        atexit.register(self.close)

    def producer(self, stream: str) -> Producer:
        return Producer(self._transport, stream, self._background)

    def consumer(self, stream: str, group: str, *, consumer_id: str | None = None) -> Consumer:
        return Consumer(Member(self._transport, stream, group, consumer_id), self._background)

    def worker(
        self,
        stream: str,
        subscription: str,
        handler: Callable[[Delivery], object],
        *,
        concurrency: int = 1,
        prefetch: int | None = None,
        shutdown_grace: float = 10,
    ) -> Worker:
        """`prefetch` is how many it may hold, with those that are running. Short jobs go faster with more."""
        if inspect.iscoroutinefunction(handler):
            raise TypeError("the handler is async; use AsyncClient")
        names = (stream, subscription)
        leases = Leases(
            self._transport, names, concurrency=concurrency, prefetch=prefetch, shutdown_grace=shutdown_grace
        )
        return Worker(leases, handler, concurrency, self._background)

    def close(self) -> None:
        """Closes its producers and consumers, and cancels all else. It is also called when the program ends."""
        background = self._background
        atexit.unregister(self.close)
        if background.loop.is_closed() or background.pid != os.getpid():
            return
        with contextlib.ExitStack() as stack:
            stack.callback(background.loop.close)
            stack.callback(background.thread.join)
            stack.callback(background.loop.call_soon_threadsafe, background.loop.stop)
            stack.callback(background.run, self._transport.close)
            stack.callback(background.run, _cancel_others)
            for it in list(background.open_ones):
                stack.callback(it.close)
