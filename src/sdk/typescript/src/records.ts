// Records on their way out and in.

import type { NewRecord, Record } from "./types.js";

/** What a record may have besides its payload. */
export interface RecordOptions {
  /** Records with the same key go to the same partition, and keep their order. */
  key?: string;
  /** A repeat within the stream's dedup window stores nothing. */
  messageId?: string;
  type?: string;
  correlationId?: string;
  replyTo?: string;
  headers?: { [name: string]: string };
  partition?: number;
  /** 0 to 9, where 9 is first. */
  priority?: number;
  delayMs?: number;
  deliverAt?: Date;
  ttlMs?: number;
  traceparent?: string | undefined;
}

/** Where a record was stored. */
export interface Stored {
  partition: number;
  offset: number;
  messageId: string;
  /** Whether it was there already: its `messageId` was a repeat, or a retry found it. */
  duplicate: boolean;
  quarantined: boolean;
}

function toBase64(bytes: Uint8Array): string {
  if (typeof Buffer !== "undefined")
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString("base64");
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

export function encode(payload: unknown, options: RecordOptions, currentTrace: string | undefined): string {
  // What is left goes as it is, so that the broker names an option that it does not know.
  const { messageId, correlationId, replyTo, delayMs, deliverAt, ttlMs, traceparent = currentTrace, ...rest } = options;
  if (payload === undefined) throw new TypeError("the payload is undefined; give text, bytes or a JSON value");
  // JSON would make it null, which deletes its key.
  if (typeof payload === "number" && !Number.isFinite(payload)) throw new RangeError(`the payload is ${payload}`);
  if (![delayMs, ttlMs].every((it) => it === undefined || Number.isFinite(it))) {
    throw new RangeError("delayMs and ttlMs must be finite numbers");
  }
  const record: NewRecord = rest;
  const bytes = payload instanceof ArrayBuffer ? new Uint8Array(payload) : payload;
  if (bytes instanceof Uint8Array) record.payload_base64 = toBase64(bytes);
  else record.payload = payload;
  if (messageId !== undefined) record.message_id = messageId;
  if (correlationId !== undefined) record.correlation_id = correlationId;
  if (replyTo !== undefined) record.reply_to = replyTo;
  if (delayMs !== undefined) record.delay_ms = Math.round(delayMs);
  if (deliverAt !== undefined) record.deliver_at = deliverAt.toISOString();
  if (ttlMs !== undefined) record.ttl_ms = Math.round(ttlMs);
  if (traceparent) record.headers = { traceparent, ...record.headers };
  return JSON.stringify(record);
}

/** A stored record, whose payload you expect to be a `T`. */
export class Message<T = unknown> {
  /** All its fields, as the HTTP API gives them. */
  readonly record: Record;

  constructor(record: Record) {
    this.record = record;
  }

  /** What was published: text, a `Uint8Array` or any JSON value. */
  get payload(): T {
    const encoded = this.record.payload_base64;
    if (encoded == null) return this.record.payload as T;
    if (typeof Buffer !== "undefined") return Buffer.from(encoded, "base64") as T;
    return Uint8Array.from(atob(encoded), (it) => it.charCodeAt(0)) as T;
  }

  get key(): string | undefined {
    return this.record.key ?? undefined;
  }

  get messageId(): string {
    return this.record.message_id;
  }

  get headers(): { [name: string]: string } {
    return this.record.headers ?? {};
  }

  get traceparent(): string | undefined {
    return this.record.headers?.traceparent;
  }

  get partition(): number {
    return this.record.partition;
  }

  get offset(): number {
    return this.record.offset;
  }

  /** When the broker stored it. */
  get timestamp(): Date {
    return new Date(this.record.timestamp);
  }
}
