import { hasCode, SkippedError } from "./errors.js";
import { Message } from "./records.js";
import { randomId, segment, type Transport } from "./transport.js";
import type { CommitRequest, PollRequest, PollResponse } from "./types.js";

const POLL_WAIT_MS = 20_000;

export interface ConsumerOptions {
  /** Default: a random one. No two members that run at once may share one. */
  consumerId?: string;
}

/** Iterates over a group's records as one of its members, until it is closed. Whatever is not committed comes again. */
export class Consumer<T = unknown> implements AsyncIterableIterator<Message<T>> {
  readonly #transport: Transport;
  readonly #path: string;
  readonly #member: { consumer_id: string };
  readonly #closed = new AbortController();
  readonly #generations = new WeakMap<Message<T>, number>();
  /** For each partition, the last message that was handed out. */
  readonly #uncommitted = new Map<number, Message<T>>();
  #buffer: Array<Message<T> | SkippedError> = [];
  #position: Partial<PollRequest> = { from_cursor: true };
  #heartbeats: ReturnType<typeof setInterval> | undefined;
  #leaseMs = 0;

  constructor(transport: Transport, stream: string, group: string, options: ConsumerOptions) {
    this.#transport = transport;
    this.#path = `/v1/streams/${segment(stream)}/groups/${segment(group)}`;
    this.#member = { consumer_id: options.consumerId ?? randomId() };
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  async next(): Promise<IteratorResult<Message<T>, undefined>> {
    const { signal } = this.#closed;
    while (!signal.aborted) {
      const item = this.#buffer.shift();
      if (item instanceof SkippedError) throw item;
      if (item) {
        this.#uncommitted.set(item.partition, item);
        return { value: item };
      }
      await this.#poll().catch((error: unknown) => {
        if (!signal.aborted) throw error;
      });
    }
    return { done: true, value: undefined };
  }

  #post(route: string, fields: object, signal?: AbortSignal): Promise<unknown> {
    const body = { ...this.#member, ...fields };
    return this.#transport.call("POST", `${this.#path}/${route}`, signal ? { body, signal } : { body });
  }

  async #poll(): Promise<void> {
    const { signal } = this.#closed;
    const request = { ...this.#position, wait_ms: POLL_WAIT_MS, max_records: 1000 };
    const page = (await this.#transport.retrying(() => this.#post("poll", request, signal))) as PollResponse;
    this.#position = { after_poll: page.poll_id };
    const messages = page.records.map((record) => new Message<T>(record));
    messages.forEach((it) => this.#generations.set(it, page.generation));
    const gaps = page.partitions.filter((it) => it.skipped_records > 0).map((it) => new SkippedError(it));
    this.#buffer.push(...gaps, ...messages);
    if (page.lease_ms !== this.#leaseMs && !signal.aborted) {
      this.#leaseMs = page.lease_ms;
      clearInterval(this.#heartbeats);
      // If the lease is lost, the next poll joins again.
      this.#heartbeats = setInterval(() => void this.#post("heartbeat", {}, signal).catch(() => {}), page.lease_ms / 3);
      // It must not keep Node running. A browser gives a number.
      (this.#heartbeats as { unref?: () => void }).unref?.();
    }
  }

  /** Commits `message` and all before it in its partition, or without one all that were handed out. */
  async commit(message?: Message<T>): Promise<void> {
    const commits = (message ? [message] : [...this.#uncommitted.values()]).map((it) => this.#commit(it));
    await Promise.allSettled(commits);
    await Promise.all(commits);
  }

  async #commit(message: Message<T>): Promise<void> {
    const [{ partition, offset }, generation] = [message, this.#generations.get(message)];
    if (generation === undefined) throw new TypeError("only a message that this consumer has given can be committed");
    const isLost = (it: Message<T> | SkippedError | undefined) =>
      it instanceof Message && it.partition === partition && (this.#generations.get(it) ?? 0) <= generation;
    const request: CommitRequest = { generation, partition, next_offset: offset + 1 };
    try {
      await this.#transport.retrying(() => this.#post("commit", request));
    } catch (error) {
      if (hasCode(error, "fenced")) {
        this.#buffer = this.#buffer.filter((it) => !isLost(it));
        if (isLost(this.#uncommitted.get(partition))) this.#uncommitted.delete(partition);
      }
      throw error;
    }
    if (this.#uncommitted.get(partition) === message) this.#uncommitted.delete(partition);
  }

  /** Hands its partitions to the other members at once. It commits nothing. */
  async close(): Promise<void> {
    if (this.#closed.signal.aborted) return;
    this.#closed.abort();
    clearInterval(this.#heartbeats);
    await this.#post("leave", {}).catch((error: unknown) => {
      if (!hasCode(error, "group_not_found", "stream_not_found")) throw error;
    });
  }
}
