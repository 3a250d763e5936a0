"""Usage: with_pika.py ADDRESS SCENE."""

import datetime
import decimal
import os
import signal
import ssl
import sys
from collections.abc import Callable

import pika
from pika.adapters.blocking_connection import BlockingChannel

URL = f"amqp://guest:guest@{sys.argv[1]}/%2F"


def work(channel: BlockingChannel, numbers: range) -> None:
    channel.basic_qos(prefetch_count=10)
    for number, (method, properties, body) in zip(numbers, channel.consume("jobs")):
        assert (body, properties.headers) == (str(number).encode(), {"n": number})
        channel.basic_ack(method.delivery_tag)
    channel.cancel()


def first() -> None:
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.queue_declare("jobs", durable=True)
        channel.confirm_delivery()
        for number in range(100):
            properties = pika.BasicProperties(delivery_mode=2, headers={"n": number})
            channel.basic_publish("", "jobs", str(number), properties)
        work(channel, range(60))


def second() -> None:
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        work(connection.channel(), range(60, 100))


def fails(error: type[Exception], call: Callable[[], object]) -> Exception:
    try:
        call()
    except error as raised:
        return raised
    raise AssertionError(f"no {error}")


def features() -> None:
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        queue = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(queue, "amq.topic", "order.*")
        headers = {
            "price": decimal.Decimal("19.99"),
            "at": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
            "nested": {"list": [1, "é", None, True, 2**40], "bytes": b"\xff"},
        }
        sent = pika.BasicProperties(headers=headers, message_id="m", type="t", priority=3, app_id="a")
        channel.basic_publish("amq.topic", "order.new", b"\0" * 500_000, sent)
        _, properties, body = channel.basic_get(queue, auto_ack=True)
        assert (properties, body) == (sent, b"\0" * 500_000), properties
        fails(
            pika.exceptions.UnroutableError,
            lambda: channel.basic_publish("amq.topic", "other", "", mandatory=True),
        )

        replies = []
        channel.basic_consume("amq.rabbitmq.reply-to", lambda *it: replies.append(it[3]), auto_ack=True)
        channel.basic_publish("", queue, "ping", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
        channel.basic_publish("", channel.basic_get(queue)[1].reply_to, "pong")
        while not replies:
            connection.process_data_events(1)
        assert replies == [b"pong"]
        closed = fails(pika.exceptions.ChannelClosedByBroker, lambda: channel.queue_declare("jobs"))
        assert closed.reply_code == 406


def sign_in(credentials: object, context: ssl.SSLContext) -> None:
    host, port = sys.argv[1].split(":")
    options = pika.SSLOptions(context, os.environ["CERTIFIED_HOST"])
    parameters = pika.ConnectionParameters(host, int(port), credentials=credentials, ssl_options=options)
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.queue_declare("q")
        channel.basic_publish("", "q", "secret")
        assert channel.basic_get("q")[2] == b"secret"


def with_key() -> None:
    context = ssl.create_default_context(cafile="ca.pem")
    sign_in(pika.PlainCredentials("anyone", os.environ["KEY"]), context)
    wrong = pika.PlainCredentials("guest", "guest")
    fails(pika.exceptions.ProbableAuthenticationError, lambda: sign_in(wrong, context))


def with_certificate() -> None:
    context, external = ssl.create_default_context(cafile="ca.pem"), pika.credentials.ExternalCredentials()
    fails(Exception, lambda: sign_in(external, context))
    context.load_cert_chain("ops.pem")
    sign_in(external, context)


signal.alarm(120)
globals()[sys.argv[2]]()
