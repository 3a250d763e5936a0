// The TypeScript SDK's side of the scenarios. See ../driver.rs.

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { ApiError, Client, ConflictError, Reject, Retry } from "mq-client";

const { KEY, CA_FILE, TRACEPARENT } = process.env;
const tls = CA_FILE ? { ca: readFileSync(CA_FILE) } : {};
const mq = new Client(process.argv[2], { apiKey: KEY, tls, traceparent: () => TRACEPARENT });

/** @param {unknown} value */
const say = (value) => console.log(JSON.stringify(value));

/** @param {Promise<{ offset?: number } | void>} call */
const outcomeOf = (call) =>
  call.then(
    (it) => it?.offset ?? "none",
    (error) => (error instanceof ApiError ? error.code : "other"),
  );

/** @param {import("mq-client").Delivery} job */
async function handle({ payload, attempt, traceparent }) {
  say([payload, attempt, traceparent]);
  if (payload === "slow") await sleep(5000);
  if (payload === "fail") throw new Error("it broke");
  if (payload === "reject") throw new Reject("no use");
  if (payload === "retry" && attempt === 1) throw new Retry("not yet", { delayMs: 10 });
}

const scenes = {
  async publish() {
    const [producer, sent] = [mq.producer("s"), []];
    for await (const line of createInterface(process.stdin)) sent.push(producer.send(JSON.parse(line), { key: "k" }));
    for (const one of sent) say(await outcomeOf(one));
    await outcomeOf(producer.close());
  },

  async work() {
    const worker = mq.worker("s", "q", handle, { concurrency: 4, onError: () => {} });
    process.once("SIGTERM", () => worker.stop());
    await worker.run();
  },

  async consume() {
    const consumer = mq.consumer("s", "g");
    for await (const message of consumer) {
      say([message.payload]);
      await consumer.commit().catch((error) => error instanceof ConflictError || Promise.reject(error));
    }
  },

  async errors() {
    say(await outcomeOf(mq.api.getStream("absent")));
    say(await outcomeOf(mq.api.putStream("s", { partitions: 1 })));
    say(await outcomeOf(mq.api.putStream("s", { partitions: 2 })));
    say(await outcomeOf(scenes.work()));
  },
};

await scenes[process.argv[3]]();
