// Three nodes, and TLS.

import assert from "node:assert/strict";
import { type TestContext, test } from "node:test";
import type { Page } from "playwright-core";
import { ADMIN_KEY, Broker, watch } from "./harness";
import { answer, browser, press, see, signIn } from "./scenario";

async function threeNodes(context: TestContext): Promise<[Page, Broker, Broker, Broker]> {
  const [[first, second, third], page] = await Promise.all([Broker.cluster(), browser.newPage()]);
  assert.ok(first && second && third);
  context.after(() => Promise.all([page.close(), ...[first, second, third].map((node) => node.remove())]));
  return [page, first, second, third];
}

test("the cluster's page drains a node, and shows one that is down and then the loss of the majority", async (context) => {
  const [page, first, second, third] = await threeNodes(context);
  await first.call("PUT", "streams/s", { partitions: 4 });
  await page.goto(`${first.url}/console#/cluster`);
  await see(page, "3 of 3");
  await press(page, "Add shards");
  await answer(page, "Add", { "Data shards in all": "7" });
  await page.getByRole("row", { name: /^7 .*leader.* ok/ }).waitFor();
  await press(page, "Drain");
  await answer(page, "Drain");
  await see(page, "no other node can take its replicas");
  await third.stop();
  await see(page, "under replicated");
  await second.stop();
  await page.getByText("leaderless", { exact: true }).first().waitFor();
  await see(page, "1 of 3");
});

test("each of three nodes shows what was done through another, also once that is down", async (context) => {
  const [page, first, second, third] = await threeNodes(context);
  const queue = "streams/jobs/subscriptions/q";
  await first.call("PUT", "streams/jobs", { partitions: 4, cleanup: "acked" });
  await first.call("PUT", queue, {});
  await first.call("POST", "streams/jobs/records", { payload: 1, correlation_id: "cart" });
  const { deliveries } = await first.call<{ deliveries: { delivery_id: string }[] }>("POST", `${queue}/receive`, {
    consumer_id: "w",
  });
  await first.call("POST", `${queue}/ack`, { delivery_ids: deliveries.map((it) => it.delivery_id) });
  await first.call("POST", "control/commands", { command: "pause", target: "stream:jobs" });
  await first.call("POST", "streams/jobs/records", { payload: 2 }).then(() => assert.fail("it is paused"), String);

  await page.goto(`${second.url}/console`);
  await see(page, "publishes refused");
  await page.goto(`${second.url}/console#/streams/jobs`);
  await press(page, "Settings");
  await third.call("PATCH", "streams/jobs", { protected: true });
  await answer(page, "Review", { "Dedup window": "1 h" });
  await answer(page, "Save");
  await page.getByRole("dialog").getByRole("alert").getByText("changed").waitFor();

  await first.stop();
  await page.goto(`${third.url}/console#/trace?id=cart`);
  await page.locator(".waiting li", { hasText: "subscription:jobs/q" }).getByText("acked", { exact: true }).waitFor();
  await page.goto(`${third.url}/console`);
  await page.getByRole("row", { name: "down cluster" }).waitFor();
});

test("over TLS a viewer signs in, publishes, traces and copies a new key", async (context) => {
  const [secure, page] = await Promise.all([
    new Broker().serveTls(),
    browser.newPage({ ignoreHTTPSErrors: true, permissions: ["clipboard-read", "clipboard-write"] }),
  ]);
  context.after(() => Promise.all([page.close(), secure.remove()]));
  const faults = watch(page, secure);
  assert.match(secure.url, /^https:/);
  await page.goto(`${secure.url}/console#/streams`);
  await signIn(page, ADMIN_KEY);
  await press(page, "New stream");
  await answer(page, "Create", { Name: "safe" });
  await press(page, "Publish");
  await answer(page, "Publish", { Payload: "hello", "Message id": "one" });
  await page.getByRole("link", { name: "one", exact: true }).click();
  await see(page, "Where it is now");
  await page.goto(`${secure.url}/console#/control/principals`);
  await press(page, "New principal");
  await answer(page, "Create", { Name: "robot", Tenant: "default" });
  await press(page, "New key");
  await answer(page, "Create");
  await press(page, "Copy");
  await see(page, "Copied.");
  assert.match(await page.evaluate(() => navigator.clipboard.readText()), /^mq_/);
  assert.deepEqual(faults, []);
});
