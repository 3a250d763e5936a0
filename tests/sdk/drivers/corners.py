"""Usage: corners.py TARGET ADDRESS_OF_NOTHING. The stream `s` has the records 0, 1 and 2."""

import asyncio
import contextlib
import sys
import threading

from mq_client import AsyncClient, Client, Delivery, MqError


async def fail() -> None:
    raise OSError("it broke")


async def main() -> None:
    async def handle(job: Delivery) -> object:
        if job.payload == 0:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(fail())
                await asyncio.sleep(60)
        return (it for it in []) if job.payload == 1 else worker.stop()

    async with AsyncClient(sys.argv[1]) as mq:
        worker = mq.worker("s", "q", handle)
        await worker.run()
        consumer = mq.consumer("s", "g")
        assert [(await anext(consumer)).payload for _ in range(3)] == [0, 1, 2]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(anext(consumer), 0.3)
        await mq.api.put_stream("other")
        await mq.producer("s").send_and_wait(3, delay=3600)
        assert (await anext(consumer)).payload == 3
        await consumer.close()
        assert [it async for it in consumer] == []


asyncio.run(main())

with Client(sys.argv[1]) as client:
    reader = threading.Thread(target=list, args=[client.consumer("other", "g")])
    reader.start()
reader.join()

with contextlib.suppress(MqError), Client(sys.argv[2], retry_for=2) as away:
    producer = away.producer("s")
    # These are 40 batches, which would take longer than the test waits if each had its own retries.
    for _ in range(40_000):
        producer.send("")
    producer.flush()
    print("no error")
