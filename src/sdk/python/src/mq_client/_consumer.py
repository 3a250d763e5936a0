"""A member of a consumer group."""

import asyncio
import contextlib
import uuid
from collections import deque
from functools import partial

from ._errors import MqError, NotFoundError, SkippedError, code_of
from ._records import Message
from ._transport import Transport
from .api import AsyncApi
from .types import CommitRequest, PollRequest, Record

_POLL_WAIT_MS = 20_000


class _Polled(Message):
    __slots__ = ("generation",)

    def __init__(self, record: Record, generation: int) -> None:
        self.record, self.generation = record, generation


class Member:
    def __init__(self, transport: Transport, stream: str, group: str, consumer_id: str | None) -> None:
        self._transport, self._api, self._names = transport, AsyncApi(transport.call), (stream, group)
        self._id = consumer_id or uuid.uuid4().hex
        self._request: PollRequest = {"consumer_id": self._id, "from_cursor": True}
        self._buffer: deque[_Polled | SkippedError] = deque()
        # For each partition, the last message that was handed out.
        self._uncommitted: dict[int, _Polled] = {}
        self._lease_ms = 0
        self._heartbeats: asyncio.Task[None] | None = None
        self._polling: asyncio.Task[None] | None = None
        self.is_closed = False

    def take(self) -> Message | None:
        if self.is_closed or not self._buffer:
            return None
        item = self._buffer.popleft()
        if isinstance(item, SkippedError):
            raise item
        self._uncommitted[item.partition] = item
        return item

    async def poll(self) -> None:
        """A poll outlasts a caller who is cancelled, since the next would otherwise start again at the cursor."""
        if self._polling is None:
            self._polling = asyncio.create_task(self._poll())
        await asyncio.wait([polling := self._polling])
        self._polling = None
        if not polling.cancelled():
            polling.result()

    async def _poll(self) -> None:
        request: PollRequest = {**self._request, "wait_ms": _POLL_WAIT_MS, "max_records": 1000}
        page = await self._transport.retrying(partial(self._api.poll, *self._names, request))
        self._request = {"consumer_id": self._id, "after_poll": page["poll_id"]}
        self._buffer.extend(
            SkippedError(f"{it['skipped_records']} records of partition {it['partition']} were skipped")
            for it in page["partitions"]
            if it["skipped_records"]
        )
        self._buffer.extend(_Polled(it, page["generation"]) for it in page["records"])
        self._lease_ms = page["lease_ms"]
        self._heartbeats = self._heartbeats or asyncio.create_task(self._keep_lease())

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._lease_ms / 3000)
            # If the lease is lost, the next poll joins again.
            with contextlib.suppress(MqError):
                await self._api.heartbeat(*self._names, {"consumer_id": self._id})

    async def commit(self, message: Message | None) -> None:
        failure = None
        for it in [message] if message else list(self._uncommitted.values()):
            if not isinstance(it, _Polled):
                raise TypeError("only a message that a consumer has given can be committed")
            try:
                await self._commit(it)
            except MqError as error:
                failure = failure or error
        if failure:
            raise failure

    async def _commit(self, message: _Polled) -> None:
        partition, generation = message.partition, message.generation
        request: CommitRequest = {
            "consumer_id": self._id,
            "generation": generation,
            "partition": partition,
            "next_offset": message.offset + 1,
        }

        def is_lost(it: object) -> bool:
            return isinstance(it, _Polled) and it.partition == partition and it.generation <= generation

        try:
            await self._transport.retrying(partial(self._api.commit, *self._names, request))
        except MqError as error:
            if code_of(error) == "fenced":
                self._buffer = deque(it for it in self._buffer if not is_lost(it))
                self._uncommitted = {key: it for key, it in self._uncommitted.items() if not is_lost(it)}
            raise
        if self._uncommitted.get(partition) is message:
            del self._uncommitted[partition]

    async def close(self) -> None:
        self.is_closed = True
        for task in filter(None, (self._heartbeats, self._polling)):
            task.cancel()
        with contextlib.suppress(NotFoundError):
            await self._api.leave(*self._names, {"consumer_id": self._id})
