// Several batches are under way on a session. When one fails, the session stores nothing behind it. All that
// were under way are then settled one at a time by plain requests, as they are where no session can be had.

import { ApiError, hasCode, MqError, NoAnswerError, toError } from "./errors.js";
import { encode, type RecordOptions, type Stored } from "./records.js";
import { Backoff, type Connect, randomId, segment, type Session, type Transport } from "./transport.js";
import type { BatchReceipt, ErrorBody, ErrorCode } from "./types.js";

const BATCH_CHARS = 1 << 20;
const BUFFER_CHARS = 8 << 20;
const RECORD_OVERHEAD_CHARS = 200;
const BATCHES_IN_FLIGHT = 4;
/** An open session keeps Node running, so an idle one is soon closed. */
const IDLE_MS = 2000;
/** The broker remembers a sequence for at least 10 minutes, so a later retry might be stored again. */
const LONGEST_RETRY_MS = 8 * 60_000;
/** The broker gives these only after its dedup check, which proves that no earlier try was stored. */
const AFTER_DEDUP: ErrorCode[] = ["duplicate_conflict", "offset_conflict"];
const OF_ONE_RECORD: ErrorCode[] = [...AFTER_DEDUP, "detour_rejected", "invalid_request", "payload_too_large"];

type Outcome = Stored | MqError;

interface Queued {
  json: string;
  resolve(stored: Stored): void;
  reject(error: MqError): void;
}

interface Batch {
  records: Queued[];
  body: string;
  since: number;
}

const isError = (outcome: Outcome): outcome is MqError => outcome instanceof MqError;
const ignore = () => {};

/** Whether it was refused for its size alone. */
function isOverQuota(outcome: Outcome): boolean {
  const quota = outcome instanceof ApiError ? outcome.quota : undefined;
  return quota !== undefined && quota.requested > quota.limit && quota.limit > 0;
}

function toOutcomes(answer: unknown, { records }: Batch): Outcome[] {
  const { error, records: receipts } = (answer ?? {}) as Partial<BatchReceipt & ErrorBody>;
  if (receipts?.length !== records.length) {
    const failure = error ? toError(error) : new NoAnswerError("the receipts do not match the records");
    return records.map(() => failure);
  }
  return receipts.map(({ error, partition, offset, message_id, duplicate = false, quarantined = false }) =>
    error
      ? toError(error)
      : { partition, offset: offset as number, messageId: message_id as string, duplicate, quarantined },
  );
}

/** Publishes records in batches and in order. A retry stores none twice. */
export class Producer<T = unknown> {
  readonly #transport: Transport;
  readonly #connect: Connect | undefined;
  readonly #path: string;
  readonly #id = randomId();
  /** Each is a batch's records, or a flush that waits for those before it. */
  readonly #queue: Array<{ records: Queued[]; chars: number } | (() => void)> = [];
  readonly #inFlight: Batch[] = [];
  readonly #awaitingRoom: Array<() => void> = [];
  #sequence = 0;
  #batchRecords = 1000;
  #chars = 0;
  #isRunning = false;
  #isClosed = false;
  #session: Session | undefined;
  #connectAt = 0;
  #idle: ReturnType<typeof setTimeout> | undefined;
  #unreported: MqError | undefined;
  /** All that is queued shares it, so a broker that stays away is not waited for once for each batch. */
  #backoff: Backoff | undefined;

  constructor(transport: Transport, stream: string, connect?: Connect) {
    this.#transport = transport;
    this.#connect = connect;
    this.#path = `/v1/streams/${segment(stream)}`;
  }

  /** Queues text, bytes or any JSON value. Await what it gives, or call `flush`. */
  send(payload: T, options: RecordOptions = {}): Promise<Stored> {
    if (this.#isClosed) throw new Error("the producer is closed");
    const json = encode(payload, options, this.#transport.traceparent());
    const last = this.#queue.at(-1);
    const hasRoom = typeof last === "object" && last.records.length < this.#batchRecords && last.chars < BATCH_CHARS;
    const batch = hasRoom ? last : { records: [], chars: 0 };
    if (!hasRoom) this.#queue.push(batch);
    batch.chars += json.length;
    this.#chars += json.length + RECORD_OVERHEAD_CHARS;
    const stored: Promise<Stored> = new Promise((resolve, reject) => {
      const fail = (error: MqError) => {
        // A flush reports it, so it is not an unhandled rejection.
        stored.catch(ignore);
        reject(error);
      };
      batch.records.push({ json, resolve, reject: fail });
    });
    this.#start();
    return stored;
  }

  /** Waits while 8 MiB are not stored yet. Await it in a loop that does not await each `send`. */
  async ready(): Promise<void> {
    while (this.#chars >= BUFFER_CHARS) await new Promise<void>((done) => this.#awaitingRoom.push(done));
  }

  /** Waits for all that was sent, and throws the first failure since the last flush. */
  async flush(): Promise<void> {
    await new Promise<void>((done) => {
      this.#queue.push(done);
      this.#start();
    });
    const error = this.#unreported;
    this.#unreported = undefined;
    if (error) throw error;
  }

  /** Flushes first. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await this.flush().finally(() => this.#disconnect());
  }

  #start(): void {
    if (this.#isRunning) return;
    this.#isRunning = true;
    clearTimeout(this.#idle);
    queueMicrotask(() => void this.#run());
  }

  async #disconnect(): Promise<void> {
    const session = this.#session;
    this.#session = undefined;
    clearTimeout(this.#idle);
    await session?.close();
  }

  async #run(): Promise<void> {
    while (this.#queue.length + this.#inFlight.length > 0) {
      const next = this.#queue[0];
      if (typeof next === "object" && this.#inFlight.length < BATCHES_IN_FLIGHT) {
        const records = next.records.splice(0, this.#batchRecords);
        if (next.records.length === 0) this.#queue.shift();
        await this.#send(records);
      } else if (this.#session && this.#inFlight.length > 0) {
        await this.#receive(this.#session);
      } else {
        (this.#queue.shift() as () => void)();
      }
    }
    [this.#isRunning, this.#backoff] = [false, undefined];
    if (this.#session) this.#idle = setTimeout(() => void this.#disconnect(), IDLE_MS);
  }

  #encode(records: Queued[]): Batch {
    const producer = JSON.stringify({ id: this.#id, sequence: ++this.#sequence });
    const body = `{"producer":${producer},"records":[${records.map((it) => it.json).join()}]}`;
    return { records, body, since: Date.now() };
  }

  async #send(records: Queued[]): Promise<void> {
    if (!this.#session && performance.now() >= this.#connectAt) {
      this.#session = await this.#connect?.(`${this.#path}/publish`).catch(() => undefined);
      this.#connectAt = performance.now() + 1000;
    }
    const batch = this.#encode(records);
    if (!this.#session) return this.#finish(batch, await this.#post(batch));
    this.#inFlight.push(batch);
    this.#session.send(batch.body);
  }

  /** After a failure it reads the answers to all that are in flight, to learn which were stored. */
  async #receive(session: Session): Promise<void> {
    const known: Outcome[][] = [];
    const timer = setTimeout(() => void session.close(), this.#transport.timeoutMs);
    try {
      for (const batch of this.#inFlight) {
        const outcomes = toOutcomes(await session.receive(), batch);
        if (known.length === 0 && !outcomes.some(isError)) {
          this.#inFlight.shift();
          return this.#settle(batch.records, outcomes);
        }
        known.push(outcomes);
      }
    } catch {
      // The rest have no answer, and are sent again.
    } finally {
      clearTimeout(timer);
    }
    await this.#disconnect();
    this.#connectAt = performance.now() + 1000;
    const cause = new NoAnswerError("the session ended before its answer, so it may or may not be stored");
    for (const batch of this.#inFlight.splice(0)) {
      await this.#finish(batch, known.shift() ?? batch.records.map(() => cause));
    }
  }

  async #post(batch: Batch): Promise<Outcome[]> {
    try {
      return toOutcomes(await this.#transport.call("POST", `${this.#path}/records/batch`, { text: batch.body }), batch);
    } catch (error) {
      return batch.records.map(() => error as MqError);
    }
  }

  /** Sends it again while a failure may pass, and the broker would still know a repeat. */
  async #retry(batch: Batch, outcomes: Outcome[]): Promise<Outcome[]> {
    const backoff = (this.#backoff ??= new Backoff(this.#transport.retryForMs));
    const wasSkipped = (it: Outcome) => hasCode(it, "earlier_batch_failed");
    const since = outcomes.every(wasSkipped) ? Date.now() : batch.since;
    let inDoubt: boolean[] = [];
    for (let isUntried = outcomes.some(wasSkipped); ; isUntried = false) {
      inDoubt = outcomes.map((it, index) => isError(it) && (it.isOutcomeUnknown || inDoubt[index] === true));
      const transient = outcomes.find((it) => isError(it) && it.isTransient);
      if (Date.now() - since >= LONGEST_RETRY_MS || !(isUntried || (await backoff.allowsRetry(transient)))) break;
      const later = await this.#post(batch);
      outcomes = outcomes.map((it, index) => (isError(it) ? (later[index] as Outcome) : it));
    }
    // The last refusal says nothing about an earlier try, so none may be sent under a new sequence.
    const mayBeStored = inDoubt.includes(true);
    return outcomes.map((it) =>
      mayBeStored && isError(it) && !it.isOutcomeUnknown && !hasCode(it, ...AFTER_DEDUP)
        ? new NoAnswerError(`an earlier try may have been stored; then: ${it.message}`, { cause: it })
        : it,
    );
  }

  /** A refused batch is halved until only the record at fault fails, or until it fits its quota. */
  async #finish(batch: Batch, first: Outcome[]): Promise<void> {
    const [outcomes, suspects] = [await this.#retry(batch, first), [] as Queued[]];
    if (outcomes.length > 1 && outcomes.some(isOverQuota)) {
      this.#batchRecords = Math.min(this.#batchRecords, outcomes.length >> 1);
    }
    outcomes.forEach((it, index) => {
      const record = batch.records[index] as Queued;
      if (outcomes.length > 1 && (isOverQuota(it) || hasCode(it, ...OF_ONE_RECORD))) suspects.push(record);
      else this.#settle([record], [it]);
    });
    for (const records of [suspects.splice(0, suspects.length >> 1), suspects].filter((it) => it.length > 0)) {
      const half = this.#encode(records);
      await this.#finish(half, await this.#post(half));
    }
  }

  #settle(records: Queued[], outcomes: Outcome[]): void {
    records.forEach((record, index) => {
      const outcome = outcomes[index] as Outcome;
      this.#chars -= record.json.length + RECORD_OVERHEAD_CHARS;
      if (!isError(outcome)) return record.resolve(outcome);
      this.#unreported ??= outcome;
      record.reject(outcome);
    });
    if (!outcomes.some(isError)) this.#backoff = undefined;
    this.#awaitingRoom.splice(0).forEach((wake) => wake());
  }
}
