import { inspect, types } from "node:util";
import { toError } from "./errors.js";
import { Message } from "./records.js";
import { Backoff, type Connect, randomId, segment, type Session, SOUND_MS, type Transport } from "./transport.js";
import type { Delivery as Leased, ErrorBody, WorkerEvent } from "./types.js";

const REASON_CHARS = 250;
const MOST_HELD = 10_000;
const TICK_MS = 200;
/** At a stop, settlements get this much longer than handlers. */
const SETTLING_MS = 5000;
/** With any code but 1000, what the worker holds uses an attempt. */
const BROKEN = 1011;

export interface WorkerOptions {
  /** How many handlers run at once. Default 1. */
  concurrency?: number;
  /** How many records it may hold, with those that are running. Short jobs go faster with more than `concurrency`. */
  prefetch?: number;
  /** How long running handlers get to finish at a stop. Default 10,000. */
  shutdownGraceMs?: number;
  /** Is told of a handler's unexpected errors. Default: `console.error`. */
  onError?: (error: unknown, delivery: Delivery) => void;
}

export type Handler<T> = (delivery: Delivery<T>) => unknown;

/** Throw it in a handler to try again after `delayMs`, and not after the subscription's backoff. */
export class Retry extends Error {
  override name = "Retry";
  readonly delayMs: number | undefined;

  constructor(reason = "the handler asked for a retry", { delayMs }: { delayMs?: number } = {}) {
    super(reason);
    this.delayMs = delayMs === undefined ? undefined : Math.max(0, Math.round(delayMs));
  }
}

/** Throw it in a handler to make the record a dead letter at once. */
export class Reject extends Error {
  override name = "Reject";
}

/** A record that a worker has leased. */
export class Delivery<T = unknown> extends Message<T> {
  readonly deliveryId: string;
  /** From 1. */
  readonly attempt: number;
  #abort: AbortController | undefined;

  constructor({ record, delivery_id, attempt }: Leased) {
    super(record);
    this.deliveryId = delivery_id;
    this.attempt = attempt;
  }

  /** Aborted once its lease is lost, or the worker has stopped without it. The record then comes again. */
  get signal(): AbortSignal {
    return (this.#abort ??= new AbortController()).signal;
  }

  /** @internal */
  lose(): void {
    (this.#abort ??= new AbortController()).abort();
  }
}

interface Settlement {
  verb: "ack" | "nack" | "reject" | "release" | "extend";
  fields: { delivery_ids: string[]; reason?: string | undefined; delay_ms?: number | undefined };
}

/** Runs a handler on a subscription's records. A return is an ack, and an error a nack. */
export class Worker<T = unknown> {
  readonly #transport: Transport;
  readonly #connect: () => Promise<Session>;
  readonly #handler: Handler<T>;
  readonly #options: Required<WorkerOptions>;
  readonly #running = new Map<string, Delivery<T>>();
  readonly #waiting = new Map<string, Delivery<T>>();
  readonly #unsent: Settlement[] = [];
  readonly #unanswered: Settlement[] = [];
  /** They failed, and are sent again at the next tick. */
  readonly #failed: Settlement[] = [];
  #session: Session | undefined;
  #credit = 0;
  #leaseMs = 30_000;
  #extendedAt = 0;
  #isWriteDue = false;
  #stopBy = Infinity;
  #run: Promise<void> | undefined;

  constructor(transport: Transport, connect: Connect, names: string[], handler: Handler<T>, options: WorkerOptions) {
    const { concurrency = 1, prefetch = 0, shutdownGraceMs = 10_000 } = options;
    const onError = options.onError ?? ((error, it) => console.error(`the handler failed on ${it.messageId}:`, error));
    this.#options = { concurrency, prefetch: Math.max(concurrency, prefetch), shutdownGraceMs, onError };
    if (![concurrency, prefetch].every(Number.isInteger) || concurrency < 1 || this.#options.prefetch > MOST_HELD) {
      throw new RangeError(`concurrency and prefetch must be whole numbers from 1 to ${MOST_HELD}`);
    }
    const path = `/v1/streams/${names.map(segment).join("/subscriptions/")}/consume?consumer_id=${randomId()}`;
    this.#transport = transport;
    this.#connect = () => connect(path);
    this.#handler = handler;
  }

  /** Works until it is stopped. */
  run(): Promise<void> {
    return (this.#run ??= this.#work());
  }

  /** Takes no more records. `run` ends once the running handlers have, or their grace is over. */
  stop(): void {
    this.#stopBy = Math.min(this.#stopBy, performance.now() + this.#options.shutdownGraceMs);
    this.#writeSoon();
  }

  #isDone(): boolean {
    const overdue = performance.now() - this.#stopBy;
    const isSettled = this.#unsent.length + this.#unanswered.length + this.#failed.length === 0;
    const isIdle = this.#stopBy < Infinity && this.#running.size === 0;
    return (isSettled && (isIdle || overdue >= 0)) || overdue >= SETTLING_MS;
  }

  async #work(): Promise<void> {
    const ticks = setInterval(() => {
      this.#unsent.push(...this.#failed.splice(0));
      this.#write();
    }, TICK_MS);
    try {
      for (let backoff = new Backoff(this.#transport.retryForMs); !this.#isDone();) {
        let openedAt = Infinity;
        try {
          const session = await this.#connect();
          openedAt = performance.now();
          await this.#serve(session);
        } catch (error) {
          if (performance.now() - openedAt >= SOUND_MS) backoff = new Backoff(this.#transport.retryForMs);
          if (!this.#isDone() && !(await backoff.allowsRetry(error))) throw error;
        }
      }
    } finally {
      clearInterval(ticks);
      this.#running.forEach((it) => it.lose());
    }
  }

  async #serve(session: Session): Promise<void> {
    [this.#session, this.#credit, this.#extendedAt] = [session, 0, -Infinity];
    try {
      for (this.#write(); ; this.#writeSoon())
        this.#take((await session.receive()) as WorkerEvent & Partial<ErrorBody>);
    } finally {
      const isDone = this.#isDone();
      this.#session = undefined;
      this.#unsent.unshift(...this.#unanswered.splice(0));
      // Their leases outlast a broker that has stopped, and may have ended otherwise.
      if (!isDone) this.#releaseWaiting();
      await session.close(isDone ? 1000 : BROKEN);
    }
  }

  #take({ error, deliveries, lease_ms, settled, not_settled }: WorkerEvent & Partial<ErrorBody>): void {
    if (error) throw toError(error);
    if (not_settled) {
      if (!toError(not_settled).isTransient) throw toError(not_settled);
      this.#failed.push(...this.#unanswered.splice(0, 1));
    } else if (settled) {
      this.#unanswered.shift();
      settled.stale.forEach((id) => this.#waiting.delete(id) || this.#running.get(id)?.lose());
    } else if (deliveries) {
      if (this.#running.size + this.#waiting.size === 0) this.#extendedAt = performance.now();
      [this.#credit, this.#leaseMs] = [this.#credit - deliveries.length, lease_ms ?? this.#leaseMs];
      deliveries.forEach((it) => this.#waiting.set(it.delivery_id, new Delivery<T>(it)));
      this.#startHandlers();
    }
  }

  #startHandlers(): void {
    for (const [id, delivery] of this.#waiting) {
      if (this.#running.size >= this.#options.concurrency || this.#stopBy < Infinity) return;
      this.#waiting.delete(id);
      this.#running.set(id, delivery);
      void this.#handle(delivery);
    }
  }

  async #handle(delivery: Delivery<T>): Promise<void> {
    const id = delivery.deliveryId;
    try {
      // Even one that throws at once ends in a later turn, so the next does not start inside it.
      const result = await new Promise((done) => done(this.#handler(delivery)));
      if (types.isGeneratorObject(result)) throw new TypeError("the handler is a generator, which nothing runs");
      const last = this.#unsent.at(-1);
      if (last?.verb === "ack" && last.fields.delivery_ids.length < MOST_HELD) last.fields.delivery_ids.push(id);
      else this.#unsent.push({ verb: "ack", fields: { delivery_ids: [id] } });
    } catch (error) {
      const isMeant = error instanceof Retry || error instanceof Reject;
      const text = error instanceof Error ? `${isMeant ? "" : `${error.name}: `}${error.message}` : inspect(error);
      const reason = Buffer.from(text.slice(0, REASON_CHARS)).toString() || undefined;
      const fields = { delivery_ids: [id], reason, delay_ms: error instanceof Retry ? error.delayMs : undefined };
      this.#unsent.push({ verb: error instanceof Reject ? "reject" : "nack", fields });
      if (!isMeant) await new Promise((done) => done(this.#options.onError(error, delivery))).catch(console.error);
    } finally {
      this.#running.delete(id);
      this.#startHandlers();
      this.#writeSoon();
    }
  }

  #releaseWaiting(): void {
    if (this.#waiting.size === 0) return;
    this.#unsent.push({ verb: "release", fields: { delivery_ids: [...this.#waiting.keys()] } });
    this.#waiting.clear();
  }

  #writeSoon(): void {
    if (this.#isWriteDue) return;
    this.#isWriteDue = true;
    setImmediate(() => this.#write());
  }

  #write(): void {
    const [session, now, isStopping] = [this.#session, performance.now(), this.#stopBy < Infinity];
    this.#isWriteDue = false;
    if (!session) return;
    if (isStopping) this.#releaseWaiting();
    if (this.#isDone()) return void session.close();
    const held = this.#running.size + this.#waiting.size;
    if (held > 0 && now - this.#extendedAt >= this.#leaseMs / 3) {
      this.#extendedAt = now;
      this.#unsent.push({
        verb: "extend",
        fields: { delivery_ids: [...this.#running.keys(), ...this.#waiting.keys()] },
      });
    }
    const messages: object[] = this.#unsent.map(({ verb, fields }) => ({ [verb]: fields }));
    this.#unanswered.push(...this.#unsent.splice(0));
    const credit = isStopping ? 0 : this.#options.prefetch - held - this.#credit;
    if (credit > 0) {
      this.#credit += credit;
      messages.push({ ...messages.pop(), credit });
    }
    messages.forEach((it) => session.send(JSON.stringify(it)));
  }
}
