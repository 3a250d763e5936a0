"""A worker's side of its session: credit, leases and settlements. Threads or tasks run the handlers."""

import asyncio
import inspect
import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from ._errors import MqError, to_error
from ._records import Delivery, to_ms
from ._transport import Backoff, Session, Transport, segment

# Its verb, reason and delay.
Verdict = tuple[str, str | None, int | None]
ACK: Verdict = ("ack", None, None)
_RELEASE: Verdict = ("release", None, None)
_EXTEND: Verdict = ("extend", None, None)

_REASON_CHARS = 250
_MOST_HELD = 10_000
# The broker pings every 15 seconds.
_SILENCE_SECONDS = 40
_RESEND_SECONDS = 0.2
# After a session has lasted so long, retries start afresh.
_SOUND_SECONDS = 1
# With any code but 1000, what the worker holds uses an attempt.
_BROKEN = 1011

_log = logging.getLogger("mq_client")


class Retry(Exception):
    """Raise it in a handler to try again after `delay`, and not after the subscription's backoff."""

    def __init__(
        self, reason: str = "the handler asked for a retry", *, delay: float | timedelta | None = None
    ) -> None:
        super().__init__(reason)
        self.delay_ms = None if delay is None else max(0, to_ms(delay))


class Reject(Exception):
    """Raise it in a handler to make the record a dead letter at once."""


def check_has_run(result: object) -> None:
    """A handler that gives one of these has not done its work, so its record must not be acked."""
    if inspect.iscoroutine(result):
        result.close()
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler gave a coroutine or a generator, which nothing runs")


def verdict_of(failure: BaseException, delivery: Delivery) -> Verdict:
    is_meant = isinstance(failure, (Retry, Reject))
    if not is_meant:
        _log.error("the handler failed on %r", delivery, exc_info=failure)
    text = str(failure) if is_meant else f"{type(failure).__name__}: {failure}"
    reason = text[:_REASON_CHARS].encode(errors="replace").decode() or None
    if isinstance(failure, Reject):
        return ("reject", reason, None)
    return ("nack", reason, failure.delay_ms if isinstance(failure, Retry) else None)


class Leases:
    """`claim`, `finish` and `stop` may be used from any thread."""

    def __init__(
        self,
        transport: Transport,
        names: tuple[str, str],
        *,
        concurrency: int,
        prefetch: int | None,
        shutdown_grace: float,
    ) -> None:
        self._most = max(concurrency, prefetch or 0)
        if concurrency < 1 or self._most > _MOST_HELD:
            raise ValueError(f"concurrency and prefetch must be from 1 to {_MOST_HELD}")
        stream, subscription = map(segment, names)
        query = urlencode({"consumer_id": uuid.uuid4().hex})
        self._path = f"/v1/streams/{stream}/subscriptions/{subscription}/consume?{query}"
        self._transport, self._grace = transport, shutdown_grace
        self._held: dict[str, Delivery] = {}
        # Those that no handler has begun. Whoever pops one has it.
        self._waiting: dict[str, Delivery] = {}
        self._finished: deque[tuple[str, Verdict]] = deque()
        self._unanswered: deque[tuple[Verdict, list[str]]] = deque()
        self._unsent: list[tuple[Verdict, list[str]]] = []
        self._credit, self._lease_seconds, self._extended_at, self._resend_at = 0, 30.0, 0.0, 0.0
        self._stop_by: float | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake, self._is_woken = asyncio.Event(), False

    def claim(self, delivery: Delivery) -> bool:
        """Says whether a handler should run on it."""
        return self._stop_by is None and self._waiting.pop(delivery.delivery_id, None) is not None

    def finish(self, delivery: Delivery, verdict: Verdict) -> None:
        self._finished.append((delivery.delivery_id, verdict))
        self._notify()

    def stop(self) -> None:
        self._stop_by = self._stop_by or time.monotonic() + self._grace
        self._notify()

    def _notify(self) -> None:
        if (loop := self._loop) and not self._is_woken:
            self._is_woken = True
            loop.call_soon_threadsafe(self._wake.set)

    async def run(self, hand_over: Callable[[Delivery], None]) -> None:
        self._loop, backoff = asyncio.get_running_loop(), Backoff(self._transport.retry_for)
        try:
            while not self._is_done():
                opened_at = None
                try:
                    session = await self._transport.connect(self._path)
                    opened_at = time.monotonic()
                    await self._serve(session, hand_over)
                except MqError as error:
                    if opened_at and time.monotonic() - opened_at >= _SOUND_SECONDS:
                        backoff = Backoff(self._transport.retry_for)
                    if not await backoff.allows_retry(error):
                        raise
        finally:
            self._loop = None
            self._waiting.clear()
            for delivery in self._held.values():
                delivery.is_lost = True

    def _is_done(self) -> bool:
        if self._stop_by is None:
            return False
        # Settlements get a moment more than handlers.
        is_settled = not (self._finished or self._unsent or self._unanswered)
        overdue = time.monotonic() - self._stop_by
        return is_settled and (not self._held or overdue >= 0) or overdue >= 5

    async def _serve(self, session: Session, hand_over: Callable[[Delivery], None]) -> None:
        reading, code = asyncio.create_task(self._read(session, hand_over)), _BROKEN
        reading.add_done_callback(lambda _: self._wake.set())
        try:
            while not reading.done() and not self._is_done():
                self._wake.clear()
                self._is_woken = False
                await self._write(session)
                is_hurried = self._unsent or self._stop_by is not None
                pause = _RESEND_SECONDS if is_hurried else min(1, self._lease_seconds / 8)
                timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
                await self._wake.wait()
                timer.cancel()
            if reading.done():
                reading.result()
            code = 1000
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
            await session.close(code)
            # Their leases outlast a broker that has stopped, and may have ended otherwise.
            self._release_waiting()
            self._unsent[:0] = self._unanswered
            self._unanswered.clear()
            self._credit, self._extended_at, self._resend_at = 0, 0, 0

    def _release_waiting(self) -> None:
        ids = [it for it in list(self._waiting) if self._waiting.pop(it, None)]
        self._finished.extend((it, _RELEASE) for it in ids)

    async def _write(self, session: Session) -> None:
        now, groups = time.monotonic(), dict[Verdict, list[str]]()
        if self._stop_by is not None:
            self._release_waiting()
        while self._finished:
            delivery_id, verdict = self._finished.popleft()
            self._held.pop(delivery_id, None)
            groups.setdefault(verdict, []).append(delivery_id)
        if not self._held:
            self._extended_at = now
        elif now - self._extended_at >= self._lease_seconds / 3:
            self._extended_at, groups[_EXTEND] = now, list(self._held)
        settlements = list(groups.items())
        if now >= self._resend_at:
            settlements, self._unsent = self._unsent + settlements, []
        self._unanswered.extend(settlements)
        messages: list[dict[str, Any]] = []
        for (verb, reason, delay_ms), ids in settlements:
            fields = {"delivery_ids": ids, "reason": reason, "delay_ms": delay_ms}
            messages.append({verb: {name: it for name, it in fields.items() if it is not None}})
        if self._stop_by is None and (credit := self._most - len(self._held) - self._credit) > 0:
            self._credit += credit
            messages = messages or [{}]
            messages[-1]["credit"] = credit
        for message in messages:
            await session.send(json.dumps(message))

    async def _read(self, session: Session, hand_over: Callable[[Delivery], None]) -> None:
        while True:
            event = await session.receive(_SILENCE_SECONDS)
            if "error" in event:
                raise to_error(event["error"])
            if deliveries := event.get("deliveries"):
                self._credit -= len(deliveries)
                self._lease_seconds = event["lease_ms"] / 1000
                if not self._held:
                    self._extended_at = time.monotonic()
                for it in deliveries:
                    delivery = Delivery(it["record"], it["delivery_id"], it["attempt"])
                    self._held[delivery.delivery_id] = self._waiting[delivery.delivery_id] = delivery
                    hand_over(delivery)
            elif "not_settled" in event:
                if not (error := to_error(event["not_settled"])).is_transient:
                    raise error
                self._unsent.append(self._unanswered.popleft())
                self._resend_at = time.monotonic() + _RESEND_SECONDS
            elif "settled" in event:
                self._unanswered.popleft()
                for delivery_id in event["settled"]["stale"]:
                    if lost := self._held.get(delivery_id):
                        lost.is_lost = True
                    if self._waiting.pop(delivery_id, None):
                        del self._held[delivery_id]
            self._wake.set()
