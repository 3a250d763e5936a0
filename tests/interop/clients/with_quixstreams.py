"""Usage: with_quixstreams.py BOOTSTRAP SCENE."""

import signal
import sys
from itertools import count

from quixstreams import Application


def transform() -> None:
    """Copies `in` to `out` until it is killed, and says when a transaction is open."""
    application = Application(
        broker_address=sys.argv[1],
        consumer_group="g",
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_every=50,
        commit_interval=0.5,
        consumer_extra_config={"group.instance.id": "only"},
        producer_extra_config={"transactional.id": "app"},
        loglevel="WARNING",
    )
    seen = count()

    def report(_: bytes) -> None:
        if next(seen) % 50 == 25:
            print("open", flush=True)

    source = application.topic("in", value_deserializer="bytes")
    sink = application.topic("out", value_serializer="bytes")
    application.dataframe(source).update(report).to_topic(sink)
    application.run()


signal.alarm(120)
globals()[sys.argv[2]]()
