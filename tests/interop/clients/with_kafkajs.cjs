// Usage: with_kafkajs.cjs BOOTSTRAP SCENE
"use strict";

const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");
const { CompressionTypes, ConfigResourceTypes, Kafka } = require("kafkajs");

const base = { brokers: [process.argv[2]] };
const kafka = new Kafka(base);

/** @param {number} from @param {number} to */
const range = (from, to) => Array.from({ length: to - from }, (_, index) => from + index);

/** @param {() => boolean} condition */
async function until(condition) {
  while (!condition()) await sleep(20);
}

/** @param {number[]} values @param {Kafka} client @param {object} settings @param {number} compression */
async function produce(values, client, settings = {}, compression = CompressionTypes.None) {
  const producer = client.producer(settings);
  await producer.connect();
  const messages = values.map((value) => ({ value: `${value}`, headers: { h: ["1", "2"] } }));
  const [stored] = await producer.send({ topic: "s", messages, compression });
  assert.equal(stored.baseOffset, `${values[0]}`);
  await producer.disconnect();
}

/** @param {number[]} values */
async function consume(values) {
  const [consumer, seen] = [kafka.consumer({ groupId: "g" }), []];
  await consumer.subscribe({ topic: "s", fromBeginning: true });
  await consumer.run({ eachMessage: async ({ message }) => void seen.push(`${message.value} ${message.headers.h}`) });
  await until(() => seen.length >= values.length);
  assert.deepEqual(seen, values.map((value) => `${value} 1,2`));
  await consumer.disconnect();
}

const scenes = {
  async first() {
    await produce(range(0, 60), kafka);
    await consume(range(0, 60));
    await produce(range(60, 100), kafka, { idempotent: true }, CompressionTypes.GZIP);
  },

  second: () => consume(range(60, 100)),

  async rebalance() {
    await kafka.admin().createTopics({ topics: [{ topic: "a", numPartitions: 4 }] });
    const shares = [0, 0];
    for (const [number, expected] of ["4,0", "2,2"].entries()) {
      const consumer = kafka.consumer({ groupId: "shared" });
      consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => (shares[number] = payload.memberAssignment.a.length));
      await consumer.subscribe({ topic: "a" });
      await consumer.run({ eachMessage: async () => {} });
      await until(() => `${shares}` === expected);
    }
  },

  async administer() {
    const [admin, topic] = [kafka.admin(), { type: ConfigResourceTypes.TOPIC, name: "t" }];
    const create = () => admin.createTopics({ topics: [{ topic: "t" }] });
    assert.deepEqual([await create(), await create()], [true, false]);
    await admin.createPartitions({ topicPartitions: [{ topic: "t", count: 2 }] });
    await admin.alterConfigs({ resources: [{ ...topic, configEntries: [{ name: "retention.ms", value: "777000" }] }] });
    const { resources } = await admin.describeConfigs({ resources: [{ ...topic, configNames: ["retention.ms"] }] });
    assert.equal(resources[0].configEntries[0].configValue, "777000");
    await admin.deleteTopicRecords({ topic: "s", partitions: [{ partition: 0, offset: "10" }] });
    assert.deepEqual(await admin.fetchTopicOffsets("s"), [{ partition: 0, offset: "100", high: "100", low: "10" }]);
    assert.equal((await admin.describeGroups(["g"])).groups[0].state, "Empty");
    await admin.deleteGroups(["g"]);
    await admin.deleteTopics({ topics: ["t"] });
    assert.deepEqual(await admin.listTopics(), ["a", "s"]);
  },

  async sign_in() {
    const client = (password) => new Kafka({ ...base, sasl: { mechanism: "plain", username: "u", password } });
    await produce([0], client(process.env.KEY));
    await assert.rejects(client("wrong").producer().connect(), /API key is wrong/);
  },
};

setTimeout(() => assert.fail("it took too long"), 120_000);
scenes[process.argv[3]]().then(() => process.exit(0));
