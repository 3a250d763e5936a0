"""Usage: with_aio_pika.py ADDRESS SCENE."""

import asyncio
import signal
import sys

import aio_pika
from aio_pika.abc import AbstractChannel
from aio_pika.patterns import JsonRPC


async def work(channel: AbstractChannel, numbers: range) -> None:
    await channel.set_qos(prefetch_count=10)
    queue = await channel.get_queue("jobs")
    async with queue.iterator() as messages:
        for number in numbers:
            async with (await anext(messages)).process() as message:
                assert (message.body, message.headers) == (str(number).encode(), {"n": number})


async def first(channel: AbstractChannel) -> None:
    await channel.declare_queue("jobs", durable=True, arguments={"x-queue-type": "quorum"})
    messages = [aio_pika.Message(str(it).encode(), headers={"n": it}) for it in range(100)]
    await asyncio.gather(*(channel.default_exchange.publish(it, "jobs") for it in messages))
    await work(channel, range(60))


async def second(channel: AbstractChannel) -> None:
    await channel.set_qos(prefetch_count=100)
    seen = []
    async with (await channel.get_queue("jobs")).iterator() as messages:
        while len(seen) < 40:
            async with (await anext(messages)).process() as message:
                seen.append(int(message.body))
    assert seen == list(range(60, 100)), seen


async def features(channel: AbstractChannel) -> None:
    """Its calls use a headers exchange, dead-lettering and returns."""

    async def add(*, first: int, second: int) -> int:
        return first + second

    rpc = await JsonRPC.create(channel)
    await rpc.register("add", add, auto_delete=True)
    sums = await asyncio.gather(*(rpc.proxy.add(first=it, second=1) for it in range(50)))
    assert sums == list(range(1, 51))
    await channel.declare_queue("idle", auto_delete=True, arguments={"x-dead-letter-exchange": rpc.DLX_NAME})
    calls = [rpc.call("absent"), rpc.call("idle", expiration=1)]
    returned, expired = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(returned, aio_pika.exceptions.MessageProcessError), repr(returned)
    assert isinstance(expired, asyncio.TimeoutError), repr(expired)
    await rpc.close()


async def main() -> None:
    async with await aio_pika.connect_robust(f"amqp://guest:guest@{sys.argv[1]}/") as connection:
        await globals()[sys.argv[2]](await connection.channel())


signal.alarm(120)
asyncio.run(main())
