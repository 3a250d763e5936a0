"""The SDK of the mq message broker. `Client` blocks, and `AsyncClient` is for asyncio."""

from ._async import AsyncClient, AsyncConsumer, AsyncProducer, AsyncWorker
from ._blocking import Client, Consumer, Producer, Worker
from ._errors import (
    AccessError,
    ApiError,
    ConflictError,
    MqError,
    NoAnswerError,
    NotFoundError,
    SkippedError,
    UnreachableError,
)
from ._producer import Pending
from ._records import Delivery, Message, RecordOptions, Stored
from ._transport import ClientOptions
from ._worker import Reject, Retry

__all__ = [
    "AccessError",
    "ApiError",
    "AsyncClient",
    "AsyncConsumer",
    "AsyncProducer",
    "AsyncWorker",
    "Client",
    "ClientOptions",
    "ConflictError",
    "Consumer",
    "Delivery",
    "Message",
    "MqError",
    "NoAnswerError",
    "NotFoundError",
    "Pending",
    "Producer",
    "RecordOptions",
    "Reject",
    "Retry",
    "SkippedError",
    "Stored",
    "UnreachableError",
    "Worker",
]
