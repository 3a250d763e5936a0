"""Everything that a call can fail with."""

from .types import ErrorCode, ErrorDetail, QuotaExcess

_UNKNOWN = {"outcome_unknown", "queue_persistence_error"}
_TRANSIENT = _UNKNOWN | {"overloaded", "paused", "request_timeout", "throttled", "unavailable"}


class MqError(Exception):
    """The base of all this package's errors."""

    is_transient = False
    """Whether the same call may work a little later."""
    is_outcome_unknown = False
    """Whether the call may have taken effect although it failed."""


class UnreachableError(MqError):
    """No connection could be made, so nothing was sent."""

    is_transient = True


class NoAnswerError(MqError):
    """The request may have arrived, but no answer of the broker's did."""

    is_transient = True
    is_outcome_unknown = True


class SkippedError(MqError):
    """A consumer has passed over records that were removed, damaged or in quarantine. It can go on."""


class ApiError(MqError):
    """The broker has refused the call."""

    def __init__(self, detail: ErrorDetail) -> None:
        super().__init__(detail)
        self.code: ErrorCode = detail["code"]
        self.message = detail["message"]
        self.quota: QuotaExcess | None = detail.get("quota")
        self.is_outcome_unknown = self.code in _UNKNOWN or self.code == "proxy_timeout"
        self.is_transient = self.code in _TRANSIENT
        if quota := self.quota:
            refills = quota["name"].endswith("_per_second") or quota["name"] == "connections"
            self.is_transient = refills and quota["requested"] <= quota["limit"]

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class AccessError(ApiError):
    """The credential is wrong, or lacks a grant."""


class NotFoundError(ApiError):
    """Something that the call names does not exist."""


class ConflictError(ApiError):
    """The call contradicts what is stored, or another member has taken the partition."""


def to_error(detail: ErrorDetail) -> ApiError:
    code = detail["code"]
    if code in ("unauthenticated", "forbidden"):
        return AccessError(detail)
    if code.endswith("_not_found"):
        return NotFoundError(detail)
    if code.endswith("_conflict") or code == "fenced":
        return ConflictError(detail)
    return ApiError(detail)


def code_of(outcome: object) -> ErrorCode | None:
    return outcome.code if isinstance(outcome, ApiError) else None
