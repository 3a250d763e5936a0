// Everything that a call can fail with.

import type { ErrorCode, ErrorDetail, QuotaExcess } from "./types.js";

const UNKNOWN: ErrorCode[] = ["outcome_unknown", "queue_persistence_error"];
const TRANSIENT: ErrorCode[] = [...UNKNOWN, "overloaded", "paused", "request_timeout", "throttled", "unavailable"];

/** The base of all this package's errors. */
export class MqError extends Error {
  override name = "MqError";
  /** Whether the same call may work a little later. */
  isTransient = false;
  /** Whether the call may have taken effect although it failed. */
  isOutcomeUnknown = false;
}

/** No connection could be made, so nothing was sent. */
export class UnreachableError extends MqError {
  override name = "UnreachableError";
  override isTransient = true;
}

/** The request may have arrived, but no answer of the broker's did. */
export class NoAnswerError extends MqError {
  override name = "NoAnswerError";
  override isTransient = true;
  override isOutcomeUnknown = true;
}

/** A consumer or a tail has passed over records that were removed, damaged or in quarantine. It can go on. */
export class SkippedError extends MqError {
  override name = "SkippedError";

  constructor(gap: { partition: number; skipped_records: number }) {
    super(`${gap.skipped_records} records of partition ${gap.partition} were skipped`);
  }
}

/** The broker has refused the call. */
export class ApiError extends MqError {
  override name = "ApiError";
  readonly code: ErrorCode;
  /** With `quota_exceeded`. */
  readonly quota: QuotaExcess | undefined;

  constructor({ code, message, quota }: ErrorDetail) {
    super(`${message} (${code})`);
    this.code = code;
    this.quota = quota ?? undefined;
    this.isOutcomeUnknown = UNKNOWN.includes(code) || code === "proxy_timeout";
    this.isTransient = quota
      ? quota.requested <= quota.limit && /_per_second$|^connections$/.test(quota.name)
      : TRANSIENT.includes(code);
  }
}

/** The credential is wrong, or lacks a grant. */
export class AccessError extends ApiError {
  override name = "AccessError";
}

/** Something that the call names does not exist. */
export class NotFoundError extends ApiError {
  override name = "NotFoundError";
}

/** The call contradicts what is stored, or another member has taken the partition. */
export class ConflictError extends ApiError {
  override name = "ConflictError";
}

export function toError(detail: ErrorDetail): ApiError {
  const { code } = detail;
  if (code === "unauthenticated" || code === "forbidden") return new AccessError(detail);
  if (code.endsWith("_not_found")) return new NotFoundError(detail);
  return code.endsWith("_conflict") || code === "fenced" ? new ConflictError(detail) : new ApiError(detail);
}

export function hasCode(outcome: unknown, ...codes: ErrorCode[]): boolean {
  return outcome instanceof ApiError && codes.includes(outcome.code);
}
