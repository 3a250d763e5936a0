"""The blocking SDK's side of the scenarios. See ../driver.rs."""

import contextlib
import json
import os
import ssl
import sys
import time
from collections.abc import Callable

from mq_client import ApiError, Client, ConflictError, Delivery, MqError, Reject, Retry


def say(value: object) -> None:
    sys.stdout.write(json.dumps(value) + "\n")


def outcome_of(call: Callable[[], object]) -> object:
    try:
        return getattr(call(), "offset", "none")
    except MqError as error:
        return error.code if isinstance(error, ApiError) else "other"


def handle(job: Delivery) -> None:
    say([job.payload, job.attempt, job.traceparent])
    match job.payload:
        case "slow":
            time.sleep(5)
        case "fail":
            raise OSError("it broke")
        case "reject":
            raise Reject("no use")
        case "retry" if job.attempt == 1:
            raise Retry(delay=0.01)


def publish(mq: Client) -> None:
    producer = mq.producer("s")
    for sent in [producer.send(json.loads(line), key="k") for line in sys.stdin.buffer]:
        say(outcome_of(sent.result))
    outcome_of(producer.close)


def work(mq: Client) -> None:
    mq.worker("s", "q", handle, concurrency=4).run()


def consume(mq: Client) -> None:
    consumer = mq.consumer("s", "g")
    for message in consumer:
        say([message.payload])
        with contextlib.suppress(ConflictError):
            consumer.commit()


def errors(mq: Client) -> None:
    say(outcome_of(lambda: mq.api.get_stream("absent")))
    say(outcome_of(lambda: mq.api.put_stream("s", {"partitions": 1})))
    say(outcome_of(lambda: mq.api.put_stream("s", {"partitions": 2})))
    say(outcome_of(lambda: work(mq)))


tls = ssl.create_default_context(cafile=os.environ.get("CA_FILE"))
key = os.environ.get("KEY", "")
with Client(sys.argv[1], api_key=key, ssl=tls, traceparent=lambda: os.environ["TRACEPARENT"]) as client:
    globals()[sys.argv[2]](client)
