"""The asyncio SDK's side of the scenarios. See ../driver.rs."""

import asyncio
import contextlib
import json
import os
import signal
import ssl
import sys
from collections.abc import Awaitable

from mq_client import (
    ApiError,
    AsyncClient,
    ConflictError,
    Delivery,
    MqError,
    Reject,
    Retry,
)


def say(value: object) -> None:
    print(json.dumps(value))


async def outcome_of(call: Awaitable[object]) -> object:
    try:
        return getattr(await call, "offset", "none")
    except MqError as error:
        return error.code if isinstance(error, ApiError) else "other"


async def handle(job: Delivery) -> None:
    say([job.payload, job.attempt, job.traceparent])
    match job.payload:
        case "slow":
            await asyncio.sleep(5)
        case "fail":
            raise OSError("it broke")
        case "reject":
            raise Reject("no use")
        case "retry" if job.attempt == 1:
            raise Retry(delay=0.01)


async def publish(mq: AsyncClient) -> None:
    producer, lines = mq.producer("s"), asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    for sent in [await producer.send(json.loads(line), key="k") async for line in lines]:
        say(await outcome_of(sent))
    await outcome_of(producer.close())


async def work(mq: AsyncClient) -> None:
    worker = mq.worker("s", "q", handle, concurrency=4)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop)
    await worker.run()


async def consume(mq: AsyncClient) -> None:
    consumer = mq.consumer("s", "g")
    async for message in consumer:
        say([message.payload])
        with contextlib.suppress(ConflictError):
            await consumer.commit()


async def errors(mq: AsyncClient) -> None:
    say(await outcome_of(mq.api.get_stream("absent")))
    say(await outcome_of(mq.api.put_stream("s", {"partitions": 1})))
    say(await outcome_of(mq.api.put_stream("s", {"partitions": 2})))
    say(await outcome_of(work(mq)))


async def main() -> None:
    tls = ssl.create_default_context(cafile=os.environ.get("CA_FILE"))
    key = os.environ.get("KEY", "")
    async with AsyncClient(sys.argv[1], api_key=key, ssl=tls, traceparent=lambda: os.environ["TRACEPARENT"]) as mq:
        await globals()[sys.argv[2]](mq)


asyncio.run(main())
