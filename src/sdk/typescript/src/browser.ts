import { BaseClient } from "./base.js";
import { type ClientOptions, Transport } from "./transport.js";

export * from "./common.js";

/** A broker at the page's own origin, or behind a proxy that answers CORS. */
export class Client extends BaseClient {
  constructor(target: string = location.origin, options: ClientOptions = {}) {
    super(new Transport(target, options));
  }
}
