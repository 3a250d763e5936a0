// Usage: load.mjs CLIENT ADDRESS COUNT. Publishes so many jobs, works them, and prints both rates.

import assert from "node:assert/strict";
import amqp from "amqplib";
import { Client } from "mq-client";

const [address, count] = [process.argv[3], Number(process.argv[4])];
const [PAYLOAD, WINDOW, PREFETCH] = ["x".repeat(100), 1000, 100];
const times = [];
const lap = () => times.push(performance.now());
let handled = 0;

const clients = {
  async typescript() {
    const mq = new Client(address);
    await mq.api.putStream("bench", { cleanup: "acked" });
    await mq.api.putSubscription("bench", "q");
    lap();
    const producer = mq.producer("bench");
    for (let sent = 0; sent < count; sent++) {
      producer.send(PAYLOAD);
      await producer.ready();
    }
    await producer.close();
    lap();
    const worker = mq.worker("bench", "q", () => ++handled < count || worker.stop(), { prefetch: PREFETCH });
    await worker.run();
    lap();
    assert.equal((await mq.api.getSubscription("bench", "q")).acked, count);
    await mq.api.deleteStream("bench");
  },

  async amqplib() {
    const connection = await amqp.connect(`amqp://${address}`, { noDelay: true });
    const [channel, body] = [await connection.createConfirmChannel(), Buffer.from(PAYLOAD)];
    await channel.assertQueue("bench", { arguments: { "x-queue-type": "quorum" } });
    lap();
    await new Promise((done, fail) => {
      let [sent, confirmed] = [0, 0];
      const confirm = (error) => (error ? fail(error) : ++confirmed === count ? done() : send());
      const send = () => sent++ < count && channel.sendToQueue("bench", body, { persistent: true }, confirm);
      Array.from({ length: WINDOW }, send);
    });
    lap();
    await channel.prefetch(PREFETCH);
    await new Promise((done) =>
      channel.consume("bench", (message) => {
        if (message) channel.ack(message);
        if (++handled === count) done();
      }),
    );
    lap();
    await channel.deleteQueue("bench");
    await connection.close();
  },
};

await clients[process.argv[2]]();
console.log([1, 2].map((it) => Math.round((1000 * count) / (times[it] - times[it - 1]))).join(" "));
