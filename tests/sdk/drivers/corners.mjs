// Usage: corners.mjs TARGET ADDRESS_OF_NOTHING. The stream `s` has the records 0, 1 and 2.

import assert from "node:assert/strict";
import { Client, UnreachableError } from "mq-client";

const mq = new Client(process.argv[2]);
const handle = async ({ payload }) => {
  if (payload === 0) throw Object.create(null);
  return payload === 1 ? (function* () {})() : await worker.stop();
};
const worker = mq.worker("s", "q", handle, { onError: () => assert.fail("it fails too") });
await worker.run();

for await (const _ of mq.consumer("s", "g")) break;
assert.throws(() => mq.producer("s").send(Number.NaN), RangeError);

// These are 40 batches, which would take longer than the test waits if each had its own retries.
const producer = new Client(process.argv[3], { retryForMs: 2000 }).producer("s");
for (let sent = 0; sent < 40_000; sent++) producer.send("");
await assert.rejects(producer.close(), UnreachableError);
