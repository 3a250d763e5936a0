// Requests, on whichever node answers.

import { hasCode, MqError, NoAnswerError, toError, UnreachableError } from "./errors.js";
import type { ErrorBody } from "./types.js";

export const DEFAULT_TARGET = "http://127.0.0.1:9101";
/** After a connection has lasted so long, retries start afresh. */
export const SOUND_MS = 1000;
/** The causes after which nothing can have been sent. */
const UNREACHED = /^(ECONNREFUSED|EHOSTUNREACH|ENETUNREACH|ENOTFOUND|EAI_AGAIN|UND_ERR_CONNECT_TIMEOUT)$/;
const UNTRUSTED = /CERT|SSL|TLS|SIGNATURE/;

export interface ClientOptions {
  apiKey?: string | undefined;
  /** For an administrator of the broker who acts in another tenant. */
  tenant?: string | undefined;
  /** Send the API key unencrypted, also to another machine. */
  allowPlainHttp?: boolean;
  /** How long to wait for an answer. Default 30,000. */
  timeoutMs?: number;
  /** How long producers, consumers, workers and tails keep trying a broker that is away. Default 60,000. */
  retryForMs?: number;
  /** Gives the caller's current trace, which is added to each record and request. */
  traceparent?: () => string | undefined;
}

export interface Call {
  query?: object | undefined;
  body?: unknown;
  /** In place of `body`, if that is JSON already. */
  text?: string;
  signal?: AbortSignal;
}

/** A WebSocket whose messages are JSON. */
export interface Session {
  send(text: string): void;
  /** It fails if the session has ended. */
  receive(): Promise<unknown>;
  close(code?: number): Promise<void>;
}

export type Connect = (path: string) => Promise<Session>;

export function segment(name: string): string {
  if (["", ".", ".."].includes(name)) throw new TypeError(`"${name}" can't be a name`);
  return encodeURIComponent(name);
}

export function randomId(): string {
  return crypto.getRandomValues(new BigUint64Array(2)).join("-");
}

export function withQuery(path: string, query: object = {}): string {
  const given = Object.entries(query).filter(([, it]) => it != null);
  const pairs = given.map(([name, it]) => [name, typeof it === "string" ? it : JSON.stringify(it)]);
  return pairs.length > 0 ? `${path}?${new URLSearchParams(pairs).toString()}` : path;
}

function parse(target: string, options: ClientOptions): string {
  const text = target.includes("://") ? target : `http://${target}`;
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !["http:", "https:"].includes(url.protocol)) {
    throw new TypeError(`"${target}" is not a broker's address, such as ${DEFAULT_TARGET}`);
  }
  const isLocal = /^(localhost|127(\.\d+){3}|\[::1\])$/.test(url.hostname);
  if (options.apiKey && url.protocol === "http:" && !isLocal && !options.allowPlainHttp) {
    throw new TypeError(`the API key would go to ${url.origin} unencrypted; use https://, or allowPlainHttp`);
  }
  return url.origin + url.pathname.replace(/\/$/, "");
}

/** Allows retries for `patienceMs` after the first failure. */
export class Backoff {
  readonly #patienceMs: number;
  #failingSince: number | undefined;
  #pauseMs = 15;

  constructor(patienceMs: number) {
    this.#patienceMs = patienceMs;
  }

  async allowsRetry(error: unknown): Promise<boolean> {
    const failingFor = performance.now() - (this.#failingSince ??= performance.now());
    if (!(error instanceof MqError && error.isTransient) || failingFor >= this.#patienceMs) return false;
    await new Promise((done) => setTimeout(done, this.#pauseMs * (1 + Math.random())));
    this.#pauseMs = Math.min(2 * this.#pauseMs, 750);
    return true;
  }
}

export class Transport {
  readonly #urls: string[];
  readonly #fetch: typeof fetch;
  #current = 0;
  readonly headers: { [name: string]: string } = {};
  readonly timeoutMs: number;
  readonly retryForMs: number;
  readonly traceparent: () => string | undefined;

  constructor(target: string, options: ClientOptions, request: typeof fetch = (...call) => fetch(...call)) {
    const targets = target.replace(/[, ]+$/, "").split(",");
    this.#urls = targets.map((it) => parse(it.trim(), options));
    this.#fetch = request;
    if (options.apiKey) this.headers.authorization = `Bearer ${options.apiKey.trim()}`;
    if (options.tenant) this.headers["x-tenant"] = options.tenant;
    // The error that a request would fail with has the key in it.
    if (!Object.values(this.headers).every((it) => /^[ -~]*$/.test(it))) {
      throw new TypeError("the API key or the tenant has a character that a header can't hold");
    }
    this.timeoutMs = options.timeoutMs ?? 30_000;
    this.retryForMs = options.retryForMs ?? 60_000;
    this.traceparent = options.traceparent ?? (() => undefined);
  }

  get url(): string {
    return this.#urls[this.#current] as string;
  }

  #leave(url: string): void {
    if (this.url === url) this.#current = (this.#current + 1) % this.#urls.length;
  }

  /** Also moves on to the next node. */
  failure(url: string, cause: unknown): MqError {
    this.#leave(url);
    const root = (cause instanceof Error && cause.cause instanceof Error ? cause.cause : cause) as { code?: unknown };
    const [code, text] = [String(root.code), root instanceof Error ? root.message : String(cause)];
    if (UNREACHED.test(code)) {
      return new UnreachableError(`cannot reach the broker at ${url}: ${code}; check that \`mq serve\` runs there`);
    }
    if (UNTRUSTED.test(code)) {
      return new MqError(`no TLS connection could be made with ${url}: ${text}; check the certificates`, { cause });
    }
    const message = `no answer came from ${url}, so the request may or may not have taken effect: ${text}`;
    return new NoAnswerError(message, { cause });
  }

  /** For an answer that is not a success. */
  refusal(url: string, status: number, body: string): MqError {
    try {
      const error = toError((JSON.parse(body) as ErrorBody).error);
      if (error.code === "unavailable") this.#leave(url);
      return error;
    } catch {
      const error = this.failure(url, `something else than mq answered, with status ${status}`);
      return Object.assign(error, { isTransient: [502, 503, 504].includes(status) });
    }
  }

  /** Gives the answer once its head has come, if that is a success. */
  async open(url: string, path: string, init: RequestInit & { headers?: object }): Promise<Response> {
    const traceparent = this.traceparent();
    const headers = { ...this.headers, ...(traceparent ? { traceparent } : {}), ...init.headers } as HeadersInit;
    let [status, body] = [0, ""];
    try {
      const response = await this.#fetch(url + path, { ...init, headers, redirect: "manual" });
      if (response.ok) return response;
      [status, body] = [response.status, await response.text()];
    } catch (cause) {
      throw this.failure(url, cause);
    }
    throw this.refusal(url, status, body);
  }

  async #request(method: string, path: string, body: string | null, waitMs: number, stop?: AbortSignal) {
    const [url, abort] = [this.url, new AbortController()];
    const timer = setTimeout(() => abort.abort(new Error("it took too long")), this.timeoutMs + waitMs);
    const onStop = () => abort.abort();
    stop?.addEventListener("abort", onStop);
    try {
      stop?.throwIfAborted();
      const response = await this.open(url, path, { method, body, signal: abort.signal });
      return response.status === 204 ? undefined : ((await response.json()) as unknown);
    } catch (cause) {
      stop?.throwIfAborted();
      throw cause instanceof MqError ? cause : this.failure(url, cause);
    } finally {
      clearTimeout(timer);
      stop?.removeEventListener("abort", onStop);
    }
  }

  /** It goes on to the next node if it is a read, or is known to have done nothing. */
  async call(method: string, path: string, { query, body, text, signal }: Call = {}): Promise<unknown> {
    const fields: object = typeof body === "object" && body ? body : (query ?? {});
    const waitMs = "wait_ms" in fields ? Number(fields.wait_ms ?? 0) : 0;
    const encoded = text ?? (body == null ? null : JSON.stringify(body));
    for (let left = this.#urls.length - 1; ; left--) {
      try {
        return await this.#request(method, withQuery(path, query), encoded, waitMs, signal);
      } catch (error) {
        const didNothing = error instanceof UnreachableError || hasCode(error, "unavailable");
        if (left === 0 || !(didNothing || (method === "GET" && error instanceof NoAnswerError))) throw error;
      }
    }
  }

  /** For a call that is safe to repeat. */
  async retrying<T>(call: () => Promise<T>): Promise<T> {
    for (const backoff = new Backoff(this.retryForMs); ;) {
      try {
        return await call();
      } catch (error) {
        if (!(await backoff.allowsRetry(error))) throw error;
      }
    }
  }
}
