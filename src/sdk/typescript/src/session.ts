// Sessions, for Node. A browser's WebSocket can't carry an API key.

import { text } from "node:stream/consumers";
import type { SecureContextOptions } from "node:tls";
import WebSocket from "ws";
import type { MqError } from "./errors.js";
import type { Session, Transport } from "./transport.js";

/** The broker pings every 15 seconds. */
const SILENCE_MS = 40_000;

export function connect(transport: Transport, tls: SecureContextOptions, path: string): Promise<Session> {
  const { url, headers, timeoutMs } = transport;
  const options = { ...tls, headers, handshakeTimeout: timeoutMs, maxPayload: 0, perMessageDeflate: false };
  const socket = new WebSocket(url + path, options);
  const messages: Buffer[] = [];
  const closed = new Promise<void>((done) => socket.once("close", () => done()));
  let [wake, isClosing] = [() => {}, false];
  let failure: MqError | undefined;
  const fail = (cause: unknown) => {
    failure ??= isClosing ? undefined : transport.failure(url, cause);
    socket.terminate();
    wake();
  };
  const silence = setTimeout(() => fail("it has fallen silent"), SILENCE_MS).unref();
  socket.on("error", fail).on("ping", () => silence.refresh());
  socket.on("close", () => {
    clearTimeout(silence);
    fail("the session has ended");
  });
  socket.on("message", (message: Buffer) => {
    silence.refresh();
    messages.push(message);
    wake();
  });
  const session: Session = {
    send: (message) => socket.send(message),
    async receive() {
      for (;;) {
        const message = messages.shift();
        if (message) return JSON.parse(message.toString()) as unknown;
        if (failure) throw failure;
        if (isClosing) throw transport.failure("the session", "it was closed");
        await new Promise<void>((done) => (wake = done));
      }
    },
    async close(code = 1000) {
      isClosing = true;
      wake();
      socket.close(code);
      const timer = setTimeout(() => socket.terminate(), 1000);
      await closed;
      clearTimeout(timer);
    },
  };
  return new Promise((opened, refused) => {
    socket.on("open", () => opened(session));
    socket.on("unexpected-response", (_, response) => {
      text(response).then((body) => {
        failure = transport.refusal(url, response.statusCode ?? 0, body);
        socket.terminate();
      }, fail);
    });
    void closed.then(() => refused(failure ?? new Error("it was closed")));
  });
}
