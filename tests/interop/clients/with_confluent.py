"""Usage: with_confluent.py BOOTSTRAP SCENE."""

import os
import select
import signal
import sys
import time
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

BASE = {"bootstrap.servers": sys.argv[1]}
GROUP = BASE | {"group.id": "g", "auto.offset.reset": "earliest"}


def produce(topic: str, values: range, settings: dict[str, Any]) -> None:
    outcomes: list[KafkaError | None] = []
    producer = Producer(BASE | settings)
    for value in values:
        producer.produce(
            topic, f"{value:0100}", on_delivery=lambda error, _: outcomes.append(error)
        )
    producer.flush()
    assert outcomes == [None] * len(values), outcomes


def take(consumer: Consumer, count: int) -> list[int]:
    messages: list[Message] = []
    while len(messages) < count:
        messages += consumer.consume(count - len(messages), 0.2)
    return [int(it.value()) for it in messages]


def consume(values: range) -> None:
    consumer = Consumer(GROUP)
    consumer.subscribe(["s"])
    assert take(consumer, len(values)) == list(values)
    consumer.close()


def first() -> None:
    for turn, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        produce("s", range(20 * turn, 20 * turn + 20), {"compression.type": codec})
    consume(range(60))


def second() -> None:
    consume(range(60, 100))


def settle(consumers: list[Consumer], share: int) -> None:
    while any(len(it.assignment()) != share for it in consumers):
        assert [it.poll(0.05) for it in consumers] == [None] * len(consumers)


def rebalance() -> None:
    admin = AdminClient(BASE)
    for created in admin.create_topics([NewTopic(name, 2) for name in "ab"]).values():
        created.result()
    revoked: list[TopicPartition] = []

    def member(instance: str) -> Consumer:
        own = {"partition.assignment.strategy": "cooperative-sticky", "group.instance.id": instance}
        consumer = Consumer(GROUP | own | {"group.id": "shared"})
        consumer.subscribe(["a", "b"], on_revoke=lambda _, gone: revoked.extend(gone))
        return consumer

    one = member("one")
    settle([one], 4)
    two = member("two")
    settle([one, two], 2)
    assert len(revoked) == 2, revoked
    held = set(two.assignment())
    two.close()
    two = member("two")
    settle([one, two], 2)
    assert set(two.assignment()) == held
    group = admin.describe_consumer_groups(["shared"])["shared"].result()
    assert sorted(it.group_instance_id for it in group.members) == ["one", "two"]
    one.close()
    two.close()


def rebalance_on_the_broker() -> None:
    """With the consumer protocol of KIP-848, and a pattern."""
    admin = AdminClient(BASE)
    for created in admin.create_topics([NewTopic(f"x-{name}", 2) for name in "ab"]).values():
        created.result()

    def member() -> Consumer:
        consumer = Consumer(GROUP | {"group.id": "team/app: 1", "group.protocol": "consumer"})
        consumer.subscribe(["^x-.*"])
        return consumer

    one = member()
    settle([one], 4)
    two = member()
    settle([one, two], 2)
    assert not set(one.assignment()) & set(two.assignment())
    two.close()
    settle([one], 4)
    produce("x-a", range(10), {})
    assert sorted(take(one, 10)) == list(range(10))
    one.commit(asynchronous=False)
    one.close()


def transform() -> None:
    """Copies `in` to `out` until it is killed, and says when a transaction is open."""
    # After a new bootstrap, this librdkafka sends its offsets to a handle that it has dropped.
    producer = Producer(BASE | {"transactional.id": "app", "metadata.recovery.strategy": "none"})
    producer.init_transactions()
    consumer = Consumer(GROUP | {"enable.auto.commit": False, "group.instance.id": "only"})
    consumer.subscribe(["in"])
    while True:
        if messages := consumer.consume(50, 0.1):
            producer.begin_transaction()
            for message in messages:
                producer.produce("out", message.value(), message.value())
            producer.flush()
            print("open", flush=True)
            positions = consumer.position(consumer.assignment())
            producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
            producer.commit_transaction()


def administer() -> None:
    admin = AdminClient(BASE)
    admin.create_topics([NewTopic("t", 1, config={"cleanup.policy": "compact"})])["t"].result()
    admin.create_partitions([NewPartitions("t", 3)])["t"].result()
    change = ConfigEntry("retention.bytes", "123456", incremental_operation=AlterConfigOpType.SET)
    topic = ConfigResource("topic", "t", incremental_configs=[change])
    admin.incremental_alter_configs([topic])[topic].result()
    configs = admin.describe_configs([topic])[topic].result()
    assert [configs[it].value for it in ("retention.bytes", "cleanup.policy")] == [
        "123456",
        "compact",
    ]
    assert len(admin.list_topics().topics["t"].partitions) == 3
    assert len(admin.describe_cluster().result().nodes) == 1
    place = TopicPartition("s", 0, 10)
    assert admin.delete_records([place])[place].result().low_watermark == 10
    assert admin.list_offsets({place: OffsetSpec.for_timestamp(1)})[place].result().offset == 10
    assert "g" in [it.group_id for it in admin.list_consumer_groups().result().valid]
    admin.delete_consumer_groups(["g"])["g"].result()
    admin.delete_topics(["t"])["t"].result()
    assert "t" not in admin.list_topics().topics


def sign_in() -> None:
    sasl = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.username": "u"}
    produce("s", range(3), sasl | {"sasl.password": os.environ["KEY"]})
    for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
        scram = {"sasl.mechanism": mechanism, "sasl.username": "mq.admin"}
        produce("s", range(3), sasl | scram | {"sasl.password": os.environ["KEY"]})
    errors: list[KafkaError] = []
    stranger = Producer(BASE | sasl | {"sasl.password": "wrong", "error_cb": errors.append})
    while not any("API key is wrong" in it.str() for it in errors):
        stranger.poll(0.1)


def reach_the_end() -> None:
    """As Kafka Connect does at its start."""
    consumer, place = Consumer(GROUP | {"enable.partition.eof": True}), TopicPartition("s", 0, 0)
    consumer.assign([place])
    assert take(consumer, 1) == [1]
    end = consumer.poll()
    assert (end.error().code(), end.offset()) == (KafkaError._PARTITION_EOF, 3)


def wait_for_resume() -> None:
    """Its group is paused. It says when it has been told so, and must then get all."""
    consumer = Consumer(GROUP)
    assignments: list[list[TopicPartition]] = []
    consumer.subscribe(["s"], on_assign=lambda _, given: assignments.append(given))
    while not assignments:
        assert consumer.poll(0.1) is None
    assert assignments == [[]], assignments
    print("held", flush=True)
    assert take(consumer, 3) == [0, 1, 2]


def outlive() -> None:
    """Produces until its standard input ends, and for 2,000 records more."""
    offsets: list[int | None] = []
    producer = Producer(BASE | {"enable.idempotence": True, "linger.ms": 0})
    sent, left, told = 0, 2000, False
    while left:
        producer.produce("s", str(sent), on_delivery=lambda _, it: offsets.append(it.offset()))
        ended, _, _ = select.select([sys.stdin], [], [], 0)
        sent, left = sent + 1, left - bool(ended)
        time.sleep(0.0005)
        producer.poll(0)
        if len(offsets) > 500 and not told:
            told = True
            print("under way", flush=True)
    producer.flush()
    assert offsets == list(range(sent))
    consume(range(sent))


signal.alarm(120)
globals()[sys.argv[2]]()
