import { Api } from "./api.js";
import { Consumer, type ConsumerOptions } from "./consumer.js";
import { Producer } from "./producer.js";
import type { Message } from "./records.js";
import { tail, type TailOptions } from "./tail.js";
import type { Connect, Transport } from "./transport.js";

/** What a client can do both in Node and in a browser. */
export class BaseClient {
  readonly api: Api;
  readonly #transport: Transport;
  readonly #connect: Connect | undefined;

  constructor(transport: Transport, connect?: Connect) {
    this.api = new Api(transport);
    this.#transport = transport;
    this.#connect = connect;
  }

  producer<T = unknown>(stream: string): Producer<T> {
    return new Producer(this.#transport, stream, this.#connect);
  }

  consumer<T = unknown>(stream: string, group: string, options: ConsumerOptions = {}): Consumer<T> {
    return new Consumer(this.#transport, stream, group, options);
  }

  /** Gives records as they arrive, and resumes after a lost connection. */
  tail<T = unknown>(stream: string, options: TailOptions = {}): AsyncGenerator<Message<T>> {
    return tail(this.#transport, stream, options);
  }
}
