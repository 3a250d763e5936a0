// Usage: with_amqplib.cjs ADDRESS SCENE
"use strict";

const assert = require("node:assert/strict");
const { once } = require("node:events");
const amqp = require("amqplib");

/** @param {import("amqplib").Channel} channel @param {number} from @param {number} to */
async function work(channel, from, to) {
  await channel.prefetch(10);
  let next = from;
  await new Promise((done) =>
    channel.consume("jobs", (message) => {
      if (next === to) return;
      assert.deepEqual([`${message.content}`, message.properties.headers], [`${next}`, { n: next }]);
      channel.ack(message);
      if (++next === to) done();
    }),
  );
}

/** @type {Record<string, (channel: import("amqplib").ConfirmChannel) => Promise<void>>} */
const scenes = {
  async first(channel) {
    await channel.assertQueue("jobs");
    for (let n = 0; n < 100; n++) channel.sendToQueue("jobs", Buffer.from(`${n}`), { headers: { n } });
    await channel.waitForConfirms();
    await work(channel, 0, 60);
  },

  second: (channel) => work(channel, 60, 100),

  async features(channel) {
    await channel.assertExchange("later", "x-delayed-message", { arguments: { "x-delayed-type": "direct" } });
    await channel.assertQueue("dead");
    const options = { maxPriority: 5, messageTtl: 1, deadLetterExchange: "", deadLetterRoutingKey: "dead" };
    await channel.assertQueue("brief", options);
    await channel.bindQueue("brief", "later", "k");
    const started = Date.now();
    channel.publish("later", "k", Buffer.from("m"), { headers: { "x-delay": 500, half: 0.5 } });
    const { headers } = (await new Promise((got) => channel.consume("dead", got))).properties;
    assert.ok(Date.now() - started >= 500);
    assert.deepEqual([headers.half, headers["x-death"][0].reason, headers["x-death"][0].count], [0.5, "expired", 1]);

    channel.publish("later", "other", Buffer.from("m"), { mandatory: true });
    assert.equal((await once(channel, "return"))[0].fields.replyText, "NO_ROUTE");
    const notice = new Promise((told) => channel.consume("brief", told));
    await channel.deleteQueue("brief");
    assert.equal(await notice, null);
  },
};

setTimeout(() => assert.fail("it took too long"), 120_000).unref();
(async () => {
  const connection = await amqp.connect(`amqp://${process.argv[2]}`);
  const channel = await connection.createConfirmChannel();
  await scenes[process.argv[3]](channel);
  await channel.close();
  await connection.close();
})();
