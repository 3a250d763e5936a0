"""Usage: with_celery.py ADDRESS classic|quorum. It starts its own workers."""

import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from celery import Celery, Task
from kombu import Exchange, Queue

if __name__ == "__main__":
    os.environ.update(ADDRESS=sys.argv[1], QUEUE_TYPE=sys.argv[2], C_FORCE_ROOT="1")

app = Celery("with_celery", broker=f"amqp://guest:guest@{os.environ['ADDRESS']}//", backend="rpc://")
if os.environ["QUEUE_TYPE"] == "quorum":
    # Celery then delays tasks in the broker, through 28 queues with TTLs and dead-letter exchanges.
    app.conf.task_queues = [
        Queue("celery", Exchange("celery", "topic"), "celery", queue_arguments={"x-queue-type": "quorum"})
    ]
    app.conf.broker_transport_options = {"confirm_publish": True}


@app.task(name="add")
def add(first: int, second: int) -> int:
    return first + second


@app.task(name="flaky", bind=True)
def flaky(task: Task) -> int:
    if task.request.retries < 2:
        raise task.retry(countdown=1)
    return task.request.retries


@app.task(name="hang_once", bind=True, acks_late=True)
def hang_once(task: Task) -> str:
    if not pathlib.Path("started").exists():
        pathlib.Path("started").touch()
        time.sleep(100)
    return task.request.hostname


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)


def start(name: str) -> subprocess.Popen[bytes]:
    command = ["timeout", "150", sys.executable, "-m", "celery", "-A", "with_celery", "worker"]
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parent)}
    options = ["--concurrency=1", f"--hostname={name}@test", "--task-events"]
    return subprocess.Popen(command + options, env=environment, start_new_session=True)


def main(workers: list[subprocess.Popen[bytes]]) -> None:
    workers.append(start("first"))
    until(lambda: app.control.ping(limit=1))
    assert [it.get(30) for it in [add.delay(it, 1) for it in range(20)]] == list(range(1, 21))

    # More of them wait than its prefetch of 4 allows, and must not hold up one that is due.
    waiting = [add.apply_async((it, 0), countdown=3600) for it in range(10)]
    assert add.delay(2, 2).get(30) == 4
    started = time.monotonic()
    assert add.apply_async((1, 1), countdown=2).get(30) == 2
    assert time.monotonic() - started >= 1.9
    assert flaky.delay().get(30) == 2

    assert "add" in app.control.inspect(timeout=30, limit=1).registered()["first@test"]
    assert app.control.revoke(waiting[0].id, reply=True, timeout=30, limit=1)
    assert app.control.add_consumer("extra", reply=True, timeout=30, limit=1)

    result = hang_once.delay()
    until(pathlib.Path("started").exists)
    workers.append(start("second"))
    os.killpg(workers.pop(0).pid, signal.SIGKILL)
    assert result.get(60) == "second@test"
    app.control.shutdown()
    assert workers[0].wait(60) == 0
    workers.clear()


if __name__ == "__main__":
    signal.alarm(150)
    running: list[subprocess.Popen[bytes]] = []
    try:
        main(running)
    finally:
        for worker in running:
            os.killpg(worker.pid, signal.SIGKILL)
