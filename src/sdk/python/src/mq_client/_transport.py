"""Requests and sessions, on whichever node answers."""

import asyncio
import ipaddress
import json
import random
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
from yarl import URL

from ._errors import MqError, NoAnswerError, UnreachableError, code_of, to_error

T = TypeVar("T")
Socket = aiohttp.ClientWebSocketResponse[Any]

DEFAULT_TARGET = "http://127.0.0.1:9101"
_CONNECT_SECONDS = 5
_FAILURES = (aiohttp.ClientError, OSError)


class ClientOptions(TypedDict, total=False):
    api_key: str
    tenant: str
    """For an administrator of the broker who acts in another tenant."""
    ssl: ssl.SSLContext
    """For a CA of your own, or a client certificate."""
    allow_plain_http: bool
    """Send the API key unencrypted, also to another machine."""
    timeout: float
    """Seconds to wait for an answer. Default 30."""
    retry_for: float
    """Seconds for which producers, consumers and workers keep trying a broker that is away. Default 60."""
    traceparent: Callable[[], str | None]
    """Gives the caller's current trace, which is added to each record and request."""


def segment(name: str) -> str:
    if name in ("", ".", ".."):
        raise ValueError(f"{name!r} can't be a name")
    return quote(name, safe="")


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse(target: str, options: ClientOptions) -> str:
    url = urlsplit(target if "://" in target else f"http://{target}")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"{target!r} is not a broker's address, such as {DEFAULT_TARGET}")
    is_safe = url.scheme == "https" or _is_local(url.hostname) or options.get("allow_plain_http")
    if options.get("api_key") and not is_safe:
        raise ValueError(f"the API key would go to {url.hostname} unencrypted; use https://, or allow_plain_http")
    return url.geturl().rstrip("/")


class Backoff:
    """Allows retries for `patience` seconds after the first failure."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._failing_since: float | None = None
        self._pause = 0.015

    async def allows_retry(self, error: MqError) -> bool:
        self._failing_since = self._failing_since or time.monotonic()
        if not error.is_transient or time.monotonic() - self._failing_since >= self._patience:
            return False
        await asyncio.sleep(self._pause * random.uniform(1, 2))
        self._pause = min(2 * self._pause, 0.75)
        return True


class Transport:
    def __init__(self, target: str, options: ClientOptions) -> None:
        if unknown := options.keys() - ClientOptions.__optional_keys__:
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        self._urls = [_parse(it.strip(), options) for it in target.strip(", ").split(",")]
        self._url = self._urls[0]
        self._ssl: ssl.SSLContext | bool = options.get("ssl", True)
        self._headers = {"X-Tenant": options["tenant"]} if options.get("tenant") else {}
        if key := options.get("api_key"):
            self._headers["Authorization"] = f"Bearer {key.strip()}"
        if not all(it.isascii() and it.isprintable() for it in self._headers.values()):
            raise ValueError("the API key or the tenant has a character that a header can't hold")
        self._session: aiohttp.ClientSession | None = None
        self.timeout = options.get("timeout", 30)
        self.retry_for = options.get("retry_for", 60)
        self.traceparent = options.get("traceparent", lambda: None)

    def _http(self) -> aiohttp.ClientSession:
        if self._session is None:
            connector = aiohttp.TCPConnector(ssl=self._ssl, limit=0)
            timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
            self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout)
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def failure(self, url: str, cause: BaseException | str) -> MqError:
        """Also moves on to the next node."""
        self._leave(url)
        if isinstance(cause, aiohttp.ClientSSLError):
            return MqError(f"no TLS connection could be made with {url}: {cause}; check the certificates")
        if isinstance(cause, (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)):
            return UnreachableError(f"cannot reach the broker at {url}: {cause}; check that `mq serve` runs there")
        text = str(cause) or "it took too long"
        return NoAnswerError(f"no answer came from {url}, so the request may or may not have taken effect: {text}")

    def _leave(self, url: str) -> None:
        if self._url == url:
            self._url = self._urls[(self._urls.index(url) + 1) % len(self._urls)]

    async def _request(self, method: str, path: str, body: bytes | None, wait: float) -> Any:
        url = self._url
        headers = {"traceparent": trace} if (trace := self.traceparent()) else {}
        try:
            async with asyncio.timeout(self.timeout + wait):
                address = URL(url + path, encoded=True)
                request = self._http().request(method, address, data=body, headers=headers, allow_redirects=False)
                async with request as response:
                    status, content = response.status, await response.read()
        except _FAILURES as cause:
            raise self.failure(url, cause) from cause
        try:
            answer: Any = json.loads(content) if status != 204 else None
            if status < 300:
                return answer
            error = to_error(answer["error"])
        except (ValueError, LookupError, TypeError, AttributeError) as cause:
            failure = self.failure(url, f"something else than mq answered, with status {status}")
            failure.is_transient = status in (502, 503, 504)
            raise failure from cause
        if error.code == "unavailable":
            self._leave(url)
        raise error

    async def send(self, method: str, path: str, body: bytes | None, wait: float = 0) -> Any:
        """It goes on to the next node if it is a read, or is known to have done nothing."""
        for _ in self._urls[1:]:
            try:
                return await self._request(method, path, body, wait)
            except MqError as error:
                did_nothing = isinstance(error, UnreachableError) or code_of(error) == "unavailable"
                if not did_nothing and not (method == "GET" and isinstance(error, NoAnswerError)):
                    raise
        return await self._request(method, path, body, wait)

    async def call(self, method: str, path: str, query: dict[str, Any], body: object) -> Any:
        given = {name: it if isinstance(it, str) else json.dumps(it) for name, it in query.items() if it is not None}
        wait_ms = (body if isinstance(body, dict) else query).get("wait_ms") or 0
        encoded = None if body is None else json.dumps(body, allow_nan=False).encode()
        return await self.send(method, f"{path}?{urlencode(given)}" if given else path, encoded, wait_ms / 1000)

    async def retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        """For a call that is safe to repeat."""
        backoff = Backoff(self.retry_for)
        while True:
            try:
                return await call()
            except MqError as error:
                if not await backoff.allows_retry(error):
                    raise

    async def connect(self, path: str) -> "Session":
        url = self._url
        try:
            async with asyncio.timeout(self.timeout):
                return Session(self, url, await self._http().ws_connect(URL(url + path, encoded=True), max_msg_size=0))
        except aiohttp.WSServerHandshakeError as refusal:
            status = refusal.status
        except _FAILURES as cause:
            raise self.failure(url, cause) from cause
        # aiohttp drops the body of a refusal. A plain request gets the same one, unless that has passed.
        try:
            await self._request("GET", path, None, 0)
        except MqError as error:
            if status == 426 or code_of(error) != "upgrade_required":
                raise
        raise UnreachableError(f"{url} refused a session with status {status}")


class Session:
    """A WebSocket whose messages are JSON."""

    def __init__(self, transport: Transport, url: str, socket: Socket) -> None:
        self._transport, self._url, self._socket = transport, url, socket

    def broken(self, cause: BaseException | str) -> MqError:
        return self._transport.failure(self._url, cause)

    async def send(self, text: str) -> None:
        try:
            async with asyncio.timeout(self._transport.timeout):
                await self._socket.send_str(text)
        except _FAILURES as cause:
            raise self.broken(cause) from cause

    async def receive(self, silence: float) -> dict[str, Any]:
        """The broker's pings count as a sign of life."""
        try:
            message = await self._socket.receive(silence)
            if message.type == aiohttp.WSMsgType.TEXT:
                return dict(json.loads(message.data))
        except (*_FAILURES, ValueError, TypeError) as cause:
            raise self.broken(cause) from cause
        raise self.broken("the session has ended")

    async def close(self, code: int = 1000) -> None:
        try:
            async with asyncio.timeout(1):
                await self._socket.close(code=code)
        except _FAILURES:
            pass
