"""Records on their way out and in."""

import base64
import json
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypedDict

from .types import Record

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class RecordOptions(TypedDict, total=False):
    """What a record may have besides its payload."""

    key: str
    """Records with the same key go to the same partition, and keep their order."""
    message_id: str
    """A repeat within the stream's dedup window stores nothing."""
    type: str
    correlation_id: str
    reply_to: str
    headers: dict[str, str]
    partition: int
    priority: int
    """0 to 9, where 9 is first."""
    delay: float | timedelta
    """A number is seconds."""
    deliver_at: datetime
    """It must have a time zone."""
    ttl: float | timedelta
    traceparent: str | None


class Stored(NamedTuple):
    """Where a record was stored."""

    partition: int
    offset: int
    message_id: str
    duplicate: bool
    """Whether it was there already: its `message_id` was a repeat, or a retry found it."""
    quarantined: bool


def to_ms(time: float | timedelta) -> int:
    return round(1000 * (time.total_seconds() if isinstance(time, timedelta) else time))


def encode(payload: object, options: RecordOptions, traceparent: str | None) -> str:
    record: dict[str, Any] = dict(options)
    if isinstance(payload, (bytes, bytearray, memoryview)):
        record["payload_base64"] = base64.b64encode(payload).decode()
    else:
        record["payload"] = payload
    if options:
        traceparent = record.pop("traceparent", None) or traceparent
        for name in ("delay", "ttl"):
            if (time := record.pop(name, None)) is not None:
                record[f"{name}_ms"] = to_ms(time)
        if (due := record.get("deliver_at")) is not None:
            if due.tzinfo is None:
                raise ValueError("deliver_at has no time zone; give one, as in datetime.now(UTC)")
            record["deliver_at"] = due.isoformat()
    if traceparent:
        record["headers"] = {"traceparent": traceparent, **(record.get("headers") or {})}
    return _encode(record)


class Message:
    """A stored record."""

    __slots__ = ("record",)

    def __init__(self, record: Record) -> None:
        self.record = record
        """All its fields, as the HTTP API gives them."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.message_id!r} at {self.partition}:{self.offset}>"

    @property
    def payload(self) -> Any:
        """What was published: text, bytes or any JSON value."""
        encoded = self.record.get("payload_base64")
        return self.record.get("payload") if encoded is None else base64.b64decode(encoded)

    @property
    def key(self) -> str | None:
        return self.record.get("key")

    @property
    def message_id(self) -> str:
        return self.record["message_id"]

    @property
    def headers(self) -> dict[str, str]:
        return self.record.get("headers", {})

    @property
    def traceparent(self) -> str | None:
        return self.headers.get("traceparent")

    @property
    def partition(self) -> int:
        return self.record["partition"]

    @property
    def offset(self) -> int:
        return self.record["offset"]

    @property
    def timestamp(self) -> datetime:
        """When the broker stored it."""
        return datetime.fromisoformat(self.record["timestamp"])


class Delivery(Message):
    """A record that a worker has leased."""

    __slots__ = ("attempt", "delivery_id", "is_lost")

    def __init__(self, record: Record, delivery_id: str, attempt: int) -> None:
        self.record = record
        self.delivery_id = delivery_id
        self.attempt = attempt
        """From 1."""
        self.is_lost = False
        """Set once its lease is known to be lost. It comes again, so a long handler may as well stop."""
