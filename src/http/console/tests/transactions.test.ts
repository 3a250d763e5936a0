// What only Kafka's clients make: open transactions, and groups of any name.

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { ADMIN_KEY } from "./harness";
import { answer, broker, KAFKA_HOST, open, press, scenario, see } from "./scenario";

const int = (value: number, bytes: number): Buffer => Buffer.from(value.toString(16).padStart(2 * bytes, "0"), "hex");
const text = (value: string, bytes = 2): Buffer => Buffer.concat([int(value.length, bytes), Buffer.from(value)]);

async function beginTransaction(id: string, topic: string): Promise<void> {
  const socket = connect(9092, KAFKA_HOST);
  const call = async (key: number, version: number, ...fields: Buffer[]): Promise<Buffer> => {
    const frame = Buffer.concat([int(key, 2), int(version, 2), int(1, 4), text("test"), ...fields]);
    socket.write(Buffer.concat([int(frame.length, 4), frame]));
    return (await once(socket, "data"))[0];
  };
  await call(17, 1, text("PLAIN"));
  await call(36, 0, text(`\0\0${ADMIN_KEY}`, 4));
  const producer = (await call(22, 0, text(id), int(600_000, 4))).subarray(-10);
  await call(24, 0, text(id), producer, int(1, 4), text(topic), int(1, 4), int(0, 4));
  socket.destroy();
}

scenario("an open transaction is listed, and can be aborted", async (page) => {
  await broker.call("PUT", "streams/ledger");
  await beginTransaction("billing/1", "ledger");
  await open(page, "control/transactions");
  await see(page, "ledger");
  await press(page, "Abort");
  await answer(page, "Abort", { "Type billing/1 to confirm": "billing/1", Reason: "stuck" });
  await see(page, "Aborted billing/1.");
  assert.equal((await broker.call("GET", "transactions/billing%2F1")).aborted_by, "operator");
});

scenario("a group whose name has a slash and a colon has its page", async (page) => {
  await broker.call("PUT", "streams/named");
  await broker.call("PUT", `streams/named/groups/${encodeURIComponent("team/app: 1")}`);
  await open(page, "consumers?search=team");
  await page.getByRole("link", { name: "team/app: 1" }).click();
  await page.getByRole("heading", { name: "team/app: 1" }).waitFor();
});
