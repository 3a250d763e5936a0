"""The SDK for asyncio."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Self, Unpack

from ._consumer import Member
from ._producer import Pipeline
from ._records import Delivery, Message, RecordOptions, Stored, encode
from ._transport import DEFAULT_TARGET, ClientOptions, Transport
from ._worker import ACK, Leases, check_has_run, verdict_of
from .api import AsyncApi


class _Closing:
    async def close(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncProducer(_Closing):
    """Publishes records in batches and in order. A retry stores none twice."""

    def __init__(self, transport: Transport, stream: str, open_ones: set[_Closing]) -> None:
        self._transport, self._loop, self._open_ones = transport, asyncio.get_running_loop(), open_ones
        self._pipeline = Pipeline(transport, stream, self._loop)
        open_ones.add(self)

    async def send(self, payload: object, **options: Unpack[RecordOptions]) -> asyncio.Future[Stored]:
        """Queues text, bytes or any JSON value, and waits only while the buffer is full.

        Await the future that it gives, or call `flush`.
        """
        text = encode(payload, options, self._transport.traceparent())
        if self._pipeline.is_full():
            await self._pipeline.await_room()
        future: asyncio.Future[Stored] = self._loop.create_future()
        self._pipeline.add((text, future))
        return future

    async def send_and_wait(self, payload: object, **options: Unpack[RecordOptions]) -> Stored:
        return await (await self.send(payload, **options))

    async def flush(self) -> None:
        """Waits for all that was sent, and raises the first failure since the last flush."""
        await self._pipeline.flush()

    async def close(self) -> None:
        """Flushes first."""
        self._open_ones.discard(self)
        await self._pipeline.close()


class AsyncConsumer(_Closing):
    """Iterates over a group's records as one of its members. Whatever is not committed comes again."""

    def __init__(self, member: Member, open_ones: set[_Closing]) -> None:
        self._member, self._open_ones = member, open_ones
        open_ones.add(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        while (message := self._member.take()) is None:
            if self._member.is_closed:
                raise StopAsyncIteration
            await self._member.poll()
        return message

    async def commit(self, message: Message | None = None) -> None:
        """Commits `message` and all before it in its partition, or without one all that were handed out."""
        await self._member.commit(message)

    async def close(self) -> None:
        """Hands its partitions to the other members at once. It commits nothing."""
        self._open_ones.discard(self)
        await self._member.close()


class AsyncWorker:
    """Runs a handler on a subscription's records. A return is an ack, and an exception a nack."""

    def __init__(self, leases: Leases, handler: Callable[[Delivery], Awaitable[object]], concurrency: int) -> None:
        self._leases, self._handler, self._concurrency = leases, handler, concurrency
        self._has_ended = False

    def stop(self) -> None:
        """Takes no more records. `run` ends once the running handlers have, or their grace is over."""
        self._leases.stop()

    async def run(self) -> None:
        """Works until it is stopped. If it is cancelled, it stops as gracefully first."""
        queue = asyncio.Queue[Delivery]()
        handlers = [asyncio.create_task(self._handle(queue)) for _ in range(self._concurrency)]
        session = asyncio.create_task(self._leases.run(queue.put_nowait))
        try:
            await asyncio.shield(session)
        except asyncio.CancelledError:
            self.stop()
            await session
            raise
        finally:
            self._has_ended = True
            for handler in handlers:
                handler.cancel()
            await asyncio.gather(*handlers, return_exceptions=True)

    async def _handle(self, queue: asyncio.Queue[Delivery]) -> None:
        while not self._has_ended:
            if self._leases.claim(delivery := await queue.get()):
                try:
                    check_has_run(await self._handler(delivery))
                    self._leases.finish(delivery, ACK)
                except (Exception, asyncio.CancelledError) as failure:  # noqa: BLE001
                    if not self._has_ended:
                        self._leases.finish(delivery, verdict_of(failure, delivery))


class AsyncClient(_Closing):
    """A broker, or a cluster whose nodes `target` names with commas between them."""

    def __init__(self, target: str = DEFAULT_TARGET, **options: Unpack[ClientOptions]) -> None:
        self._transport, self._open_ones = Transport(target, options), set[_Closing]()
        self.api = AsyncApi(self._transport.call)

    def producer(self, stream: str) -> AsyncProducer:
        return AsyncProducer(self._transport, stream, self._open_ones)

    def consumer(self, stream: str, group: str, *, consumer_id: str | None = None) -> AsyncConsumer:
        return AsyncConsumer(Member(self._transport, stream, group, consumer_id), self._open_ones)

    def worker(
        self,
        stream: str,
        subscription: str,
        handler: Callable[[Delivery], Awaitable[object]],
        *,
        concurrency: int = 1,
        prefetch: int | None = None,
        shutdown_grace: float = 10,
    ) -> AsyncWorker:
        """`prefetch` is how many it may hold, with those that are running. Short jobs go faster with more."""
        names = (stream, subscription)
        leases = Leases(
            self._transport, names, concurrency=concurrency, prefetch=prefetch, shutdown_grace=shutdown_grace
        )
        return AsyncWorker(leases, handler, concurrency)

    async def close(self) -> None:
        """Closes its producers and consumers first."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._transport.close)
            for it in self._open_ones:
                stack.push_async_callback(it.close)
