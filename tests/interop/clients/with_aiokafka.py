"""Usage: with_aiokafka.py BOOTSTRAP SCENE."""

import asyncio
import signal
import sys

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def transform() -> None:
    """Copies `in` to `out` until it is killed, and says when a transaction is open."""
    producer = AIOKafkaProducer(bootstrap_servers=sys.argv[1], transactional_id="app")
    await producer.start()
    consumer = AIOKafkaConsumer(
        "in",
        bootstrap_servers=sys.argv[1],
        group_id="g",
        group_instance_id="only",
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
    )
    await consumer.start()
    while True:
        if batches := await consumer.getmany(timeout_ms=100, max_records=50):
            async with producer.transaction():
                for batch in batches.values():
                    for message in batch:
                        await producer.send("out", message.value, message.value)
                await producer.flush()
                print("open", flush=True)
                positions = {place: batch[-1].offset + 1 for place, batch in batches.items()}
                await producer.send_offsets_to_transaction(positions, "g")


signal.alarm(120)
asyncio.run(globals()[sys.argv[2]]())
