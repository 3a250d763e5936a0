"""Batches records, keeps their order, and retries without storing any twice.

Several batches are under way on a session. When one fails, the session stores nothing behind it. All that
were under way are then settled one at a time by plain requests, as they are where no session can be had.
"""

import asyncio
import threading
import time
import uuid
from collections import deque
from typing import Any, NamedTuple

from ._errors import ApiError, MqError, NoAnswerError, code_of, to_error
from ._records import Stored
from ._transport import Backoff, Session, Transport, segment

Outcome = Stored | MqError

_BATCH_BYTES = 1 << 20
_BUFFER_BYTES = 8 << 20
_RECORD_OVERHEAD_BYTES = 200
_BATCHES_IN_FLIGHT = 4
_IDLE_SECONDS = 30
# The broker remembers a sequence for at least 10 minutes, so a later retry might be stored again.
_LONGEST_RETRY_SECONDS = 8 * 60
# The broker gives these only after its dedup check, which proves that no earlier try was stored.
_AFTER_DEDUP = {"duplicate_conflict", "offset_conflict"}
_OF_ONE_RECORD = _AFTER_DEDUP | {"detour_rejected", "invalid_request", "payload_too_large"}


class Pending:
    """The outcome of one record. It costs far less than a `concurrent.futures.Future`."""

    __slots__ = ("_is_awaited", "_outcome", "_settled")

    def __init__(self, settled: threading.Condition) -> None:
        self._settled, self._is_awaited = settled, False
        self._outcome: Outcome | None = None

    def done(self) -> bool:
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> Stored:
        """Waits until it is stored, and raises its failure if it is not."""
        with self._settled:
            self._is_awaited = True
            self._settled.wait_for(self.done, timeout)
        if not isinstance(outcome := self._outcome, Stored):
            raise outcome or TimeoutError("the record is still on its way")
        return outcome

    def _set(self, outcome: Outcome) -> None:
        self._outcome = outcome
        if self._is_awaited:
            with self._settled:
                self._settled.notify_all()


Queued = tuple[str, asyncio.Future[Stored] | Pending]


class _Batch(NamedTuple):
    records: list[Queued]
    body: str
    since: float


def _outcomes(answer: dict[str, Any], count: int) -> list[Outcome]:
    try:
        if "error" in answer:
            return [to_error(answer["error"])] * count
        return [
            to_error(it["error"])
            if it.get("error")
            else Stored(
                it["partition"],
                it["offset"],
                it["message_id"],
                it.get("duplicate", False),
                it.get("quarantined", False),
            )
            for it, _ in zip(answer["records"], range(count), strict=True)
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        return [NoAnswerError("the receipts do not match the records")] * count


def _is_over_quota(outcome: Outcome) -> bool:
    """Whether it was refused for its size alone."""
    quota = outcome.quota if isinstance(outcome, ApiError) else None
    return quota is not None and quota["requested"] > quota["limit"] > 0


class Pipeline:
    """`add` and `is_full` may be used from any thread, and the rest only on `loop`."""

    def __init__(self, transport: Transport, stream: str, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._path = f"/v1/streams/{segment(stream)}"
        self._id, self._sequence, self._batch_records = uuid.uuid4().hex, 0, 1000
        self._lock = threading.Lock()
        self._queue: deque[Queued | asyncio.Future[None]] = deque()
        self._bytes, self._is_idle, self._is_closed = 0, True, False
        self._wake, self._freed = asyncio.Event(), asyncio.Event()
        self._in_flight: deque[_Batch] = deque()
        self._session: Session | None = None
        self._connect_at = 0.0
        # All that is queued shares it, so a broker that stays away is not waited for once for each batch.
        self._backoff = Backoff(transport.retry_for)
        self._unreported: MqError | None = None
        self._task: asyncio.Task[None] | None = None

    def is_full(self) -> bool:
        return self._bytes >= _BUFFER_BYTES

    def add(self, record: Queued) -> None:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the producer is closed")
            self._bytes += len(record[0]) + _RECORD_OVERHEAD_BYTES
            self._queue.append(record)
            was_idle, self._is_idle = self._is_idle, False
        if was_idle:
            self._loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        self._task = self._task or asyncio.create_task(self._run())
        self._wake.set()

    async def await_room(self) -> None:
        while self.is_full():
            self._freed.clear()
            await self._freed.wait()

    async def flush(self) -> None:
        done = self._loop.create_future()
        with self._lock:
            self._queue.append(done)
        self._start()
        await asyncio.shield(done)
        error, self._unreported = self._unreported, None
        if error:
            raise error

    async def close(self) -> None:
        with self._lock:
            self._is_closed = True
        try:
            await self.flush()
        finally:
            if task := self._task:
                self._task = None
                task.cancel()
            await self._disconnect()

    async def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _run(self) -> None:
        while True:
            while len(self._in_flight) < _BATCHES_IN_FLIGHT and (records := self._take()):
                await self._send(records)
            if self._in_flight:
                await self._receive()
                continue
            with self._lock:
                while self._queue and isinstance(flush := self._queue[0], asyncio.Future):
                    self._queue.popleft()
                    flush.set_result(None)
                if self._queue:
                    continue
                self._is_idle = True
            self._wake.clear()
            self._backoff = Backoff(self._transport.retry_for)
            try:
                await asyncio.wait_for(self._wake.wait(), _IDLE_SECONDS)
            except TimeoutError:
                await self._disconnect()

    def _take(self) -> list[Queued]:
        """The next batch's records. It stops at a flush."""
        records: list[Queued] = []
        size = 0
        while self._queue and len(records) < self._batch_records and size < _BATCH_BYTES:
            if not isinstance(record := self._queue[0], tuple):
                break
            self._queue.popleft()
            records.append(record)
            size += len(record[0])
        return records

    def _encode(self, records: list[Queued]) -> _Batch:
        self._sequence += 1
        joined = ",".join([text for text, _ in records])
        body = f'{{"producer":{{"id":"{self._id}","sequence":{self._sequence}}},"records":[{joined}]}}'
        return _Batch(records, body, time.monotonic())

    async def _send(self, records: list[Queued]) -> None:
        if self._session is None and time.monotonic() >= self._connect_at:
            try:
                self._session = await self._transport.connect(f"{self._path}/publish")
            except Exception:  # noqa: BLE001
                # A plain request then finds the cause.
                self._connect_at = time.monotonic() + 1
        batch = self._encode(records)
        if self._session is None:
            await self._finish(batch, await self._post(batch))
            return
        self._in_flight.append(batch)
        try:
            await self._session.send(batch.body)
        except MqError as error:
            await self._recover([], error)

    async def _receive(self) -> None:
        """After a failure it reads the answers to all that are in flight, to learn which were stored."""
        assert self._session
        known: list[list[Outcome]] = []
        cause: MqError = NoAnswerError("the session has ended")
        try:
            for batch in list(self._in_flight):
                async with asyncio.timeout(self._transport.timeout):
                    outcomes = _outcomes(await self._session.receive(self._transport.timeout), len(batch.records))
                if not known and all(isinstance(it, Stored) for it in outcomes):
                    self._settle(self._in_flight.popleft().records, outcomes)
                    return
                known.append(outcomes)
        except TimeoutError as late:
            cause = self._session.broken(late)
        except MqError as error:
            cause = error
        await self._recover(known, cause)

    async def _recover(self, known: list[list[Outcome]], cause: MqError) -> None:
        await self._disconnect()
        self._connect_at = time.monotonic() + 1
        while self._in_flight:
            batch = self._in_flight.popleft()
            await self._finish(batch, known.pop(0) if known else [cause] * len(batch.records))

    async def _post(self, batch: _Batch) -> list[Outcome]:
        try:
            answer = await self._transport.send("POST", f"{self._path}/records/batch", batch.body.encode())
        except MqError as error:
            return [error] * len(batch.records)
        except Exception as cause:  # noqa: BLE001
            # Such as one from the caller's `traceparent`. The records would otherwise never be settled.
            return [MqError(f"the batch could not be sent: {cause!r}")] * len(batch.records)
        return _outcomes(answer, len(batch.records))

    async def _retry(self, batch: _Batch, outcomes: list[Outcome]) -> list[Outcome]:
        """Sends it again while a failure may pass, and the broker would still know a repeat."""
        in_doubt = [False] * len(outcomes)
        skipped = [code_of(it) == "earlier_batch_failed" for it in outcomes]
        since, is_untried = time.monotonic() if all(skipped) else batch.since, any(skipped)
        while True:
            in_doubt = [
                isinstance(it, MqError) and (doubt or it.is_outcome_unknown)
                for it, doubt in zip(outcomes, in_doubt, strict=True)
            ]
            transient = next((it for it in outcomes if isinstance(it, MqError) and it.is_transient), None)
            is_late = time.monotonic() - since >= _LONGEST_RETRY_SECONDS
            if is_late or not (is_untried or transient and await self._backoff.allows_retry(transient)):
                break
            is_untried, later = False, await self._post(batch)
            outcomes = [old if isinstance(old, Stored) else new for old, new in zip(outcomes, later, strict=True)]
        if not any(in_doubt):
            return outcomes
        # The last refusal says nothing about an earlier try, so none may be sent under a new sequence.
        return [
            it
            if isinstance(it, Stored) or it.is_outcome_unknown or code_of(it) in _AFTER_DEDUP
            else NoAnswerError(f"an earlier try may have been stored; then: {it}")
            for it in outcomes
        ]

    async def _finish(self, batch: _Batch, outcomes: list[Outcome]) -> None:
        """A refused batch is halved until only the record at fault fails, or until it fits its quota."""
        outcomes, suspects = await self._retry(batch, outcomes), []
        is_too_large = len(outcomes) > 1 and any(map(_is_over_quota, outcomes))
        if is_too_large:
            self._batch_records = min(self._batch_records, len(outcomes) // 2)
        for record, it in zip(batch.records, outcomes, strict=True):
            if len(outcomes) > 1 and (_is_over_quota(it) or code_of(it) in _OF_ONE_RECORD):
                suspects.append(record)
            else:
                self._settle([record], [it])
        middle = len(suspects) // 2
        for half in map(self._encode, filter(None, (suspects[:middle], suspects[middle:]))):
            await self._finish(half, await self._post(half))

    def _settle(self, records: list[Queued], outcomes: list[Outcome]) -> None:
        freed = 0
        if isinstance(outcomes[0], Stored):
            self._backoff = Backoff(self._transport.retry_for)
        for (text, future), outcome in zip(records, outcomes, strict=True):
            freed += len(text) + _RECORD_OVERHEAD_BYTES
            if not isinstance(outcome, Stored):
                self._unreported = self._unreported or outcome
            if isinstance(future, Pending):
                future._set(outcome)
            elif future.cancelled():
                continue
            elif isinstance(outcome, Stored):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)
                # A flush reports it, so asyncio need not.
                future.exception()
        with self._lock:
            self._bytes -= freed
        self._freed.set()
