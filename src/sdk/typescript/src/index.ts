import type { SecureContextOptions } from "node:tls";
import { Agent, fetch as request } from "undici";
import { BaseClient } from "./base.js";
import { connect } from "./session.js";
import { type ClientOptions, type Connect, DEFAULT_TARGET, Transport } from "./transport.js";
import { type Handler, Worker, type WorkerOptions } from "./worker.js";

export * from "./common.js";
export { type Delivery, type Handler, Reject, Retry, type Worker, type WorkerOptions } from "./worker.js";

export interface NodeClientOptions extends ClientOptions {
  /** For a CA of your own, or a client certificate. */
  tls?: Pick<SecureContextOptions, "ca" | "cert" | "key" | "passphrase">;
}

/** A broker, or a cluster whose nodes `target` names with commas between them. */
export class Client extends BaseClient {
  readonly #transport: Transport;
  readonly #connect: Connect;

  constructor(target: string = DEFAULT_TARGET, { tls = {}, ...options }: NodeClientOptions = {}) {
    // The transport has its own time limits.
    const dispatcher = new Agent({ connect: { ...tls, timeout: 5000 }, headersTimeout: 0, bodyTimeout: 0 });
    const withTls = (url: string, init: object) => request(url, { ...init, dispatcher });
    const transport = new Transport(target, options, withTls as unknown as typeof fetch);
    const open = (path: string) => connect(transport, tls, path);
    super(transport, open);
    this.#transport = transport;
    this.#connect = open;
  }

  worker<T = unknown>(stream: string, subscription: string, handler: Handler<T>, options: WorkerOptions = {}) {
    return new Worker(this.#transport, this.#connect, [stream, subscription], handler, options);
  }
}
