"""Aims most of schemathesis's requests at things that exist, and keeps them from waiting."""

import json
import random
import urllib.error
import urllib.request
from typing import Any

import schemathesis

THINGS: list[tuple[str, str, dict[str, Any]]] = [
    ("PUT", "streams/x", {}),
    ("PUT", "streams/y", {}),
    ("POST", "streams/x/records", {"payload": 1, "message_id": "x", "key": "x"}),
    ("PUT", "streams/x/groups/x", {}),
    ("PUT", "streams/x/subscriptions/x", {}),
    ("PUT", "routers/x", {"source": "x", "unmatched": "y"}),
    ("PUT", "taps/x", {"stream": "x", "to_stream": "y"}),
    ("PUT", "detours/x", {"stream": "x", "steps": [{"validate": {"schema": True}}]}),
    ("PUT", "proxies/x", {"request_stream": "x", "service_stream": "y", "timeout_ms": 100}),
    ("PUT", "probes/x", {"stream": "x"}),
    ("PUT", "tenants/x", {}),
    ("PUT", "principals/x", {"grants": []}),
]
NAMES = {
    "stream": "x",
    "source": "x",
    "request_stream": "x",
    "to_stream": "y",
    "service_stream": "y",
}
dice = random.Random(1)
last_operation = [""]


def make_things() -> None:
    for method, path, body in THINGS:
        url = f"http://127.0.0.1:9101/v1/{path}"
        try:
            urllib.request.urlopen(
                urllib.request.Request(url, json.dumps(body).encode(), method=method)
            )
        except urllib.error.HTTPError:
            continue


@schemathesis.hook
def before_call(_context: Any, case: Any, _kwargs: Any) -> None:
    if last_operation != [case.operation.label]:
        last_operation[0] = case.operation.label
        make_things()
    aims = dice.random() < 0.8
    if aims:
        case.path_parameters = dict.fromkeys(case.path_parameters or {}, "x")
        (case.headers or {}).pop("X-Tenant", None)
    for fields in (case.query, case.body):
        for name, value in list(fields.items()) if isinstance(fields, dict) else []:
            if (
                name in ("wait_ms", "timeout_ms")
                and str(value).isdigit()
                and 100 < int(value) <= 86_400_000
            ):
                fields[name] = 100
            elif aims and name in NAMES:
                fields[name] = NAMES[name]
    if case.operation.path == "/v1/test-messages" and isinstance(case.body, dict):
        case.body.setdefault("timeout_ms", 100)
