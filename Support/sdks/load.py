"""Usage: load.py CLIENT ADDRESS COUNT. Publishes so many jobs, works them, and prints both rates."""

import asyncio
import itertools
import sys
import time

import pika
from mq_client import AsyncClient, Client
from pika.channel import Channel

ADDRESS, COUNT, PAYLOAD, WINDOW, PREFETCH = sys.argv[2], int(sys.argv[3]), "x" * 100, 1000, 100
times = []
handled = itertools.count(1)


def lap() -> None:
    times.append(time.perf_counter())


def blocking() -> None:
    with Client(ADDRESS) as mq:
        mq.api.put_stream("bench", {"cleanup": "acked"})
        mq.api.put_subscription("bench", "q")
        lap()
        with mq.producer("bench") as producer:
            for _ in range(COUNT):
                producer.send(PAYLOAD)
        lap()
        worker = mq.worker("bench", "q", lambda _: next(handled) < COUNT or worker.stop(), prefetch=PREFETCH)
        worker.run()
        lap()
        assert mq.api.get_subscription("bench", "q")["acked"] == COUNT
        mq.api.delete_stream("bench")


async def with_asyncio() -> None:
    async def handle(_: object) -> None:
        if next(handled) == COUNT:
            worker.stop()

    async with AsyncClient(ADDRESS) as mq:
        await mq.api.put_stream("bench", {"cleanup": "acked"})
        await mq.api.put_subscription("bench", "q")
        lap()
        async with mq.producer("bench") as producer:
            for _ in range(COUNT):
                await producer.send(PAYLOAD)
        lap()
        worker = mq.worker("bench", "q", handle, prefetch=PREFETCH)
        await worker.run()
        lap()
        assert (await mq.api.get_subscription("bench", "q"))["acked"] == COUNT
        await mq.api.delete_stream("bench")


def with_pika() -> None:
    """Its asynchronous adapter, since the blocking one waits for each confirm."""
    sent, persistent = 0, pika.BasicProperties(delivery_mode=2)

    def publish(channel: Channel, confirmed: int) -> None:
        nonlocal sent
        while sent < min(COUNT, confirmed + WINDOW):
            channel.basic_publish("", "bench", PAYLOAD, persistent)
            sent += 1
        if confirmed == COUNT:
            lap()
            channel.basic_qos(prefetch_count=PREFETCH)
            channel.basic_consume("bench", handle)

    def handle(channel: Channel, method: pika.spec.Basic.Deliver, *_: object) -> None:
        channel.basic_ack(method.delivery_tag)
        if next(handled) == COUNT:
            lap()
            channel.queue_delete("bench", callback=lambda _: connection.ioloop.stop())

    def start(channel: Channel) -> None:
        channel.queue_declare("bench", durable=True, arguments={"x-queue-type": "quorum"})
        channel.confirm_delivery(
            lambda confirm: publish(channel, confirm.method.delivery_tag), lambda _: (lap(), publish(channel, 0))
        )

    parameters = pika.URLParameters(f"amqp://{ADDRESS}")
    connection = pika.SelectConnection(parameters, lambda it: it.channel(on_open_callback=start))
    connection.ioloop.start()


{"python": blocking, "asyncio": lambda: asyncio.run(with_asyncio()), "pika": with_pika}[sys.argv[1]]()
print(*(round(COUNT / (end - start)) for start, end in itertools.pairwise(times)))
