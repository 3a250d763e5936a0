// What a page says is what the broker has.

import assert from "node:assert/strict";
import { answer, broker, deadLetter, keyOf, numbered, open, press, publish, scenario, see } from "./scenario";

scenario("the trace tells a message that was consumed from one that was purged", async (page) => {
  await publish("fates", [
    { payload: 1, message_id: "read" },
    { payload: 2, message_id: "unread" },
  ]);
  await deadLetter("fates", "no shelf");
  await broker.call("POST", "streams/fates/groups/g/commit", { partition: 0, next_offset: 1 });
  for (const target of ["dead-letters:fates/q", "stream:fates"])
    await broker.call("POST", "control/commands", { command: "purge", target, confirm: target, reason: "spam" });
  const fate = async (id: string, component: string): Promise<string | null> => {
    await open(page, `trace?id=${id}`);
    await page.getByRole("heading", { name: id, exact: true }).waitFor();
    return page.locator(".waiting li", { hasText: component }).locator(".badge").first().textContent();
  };
  assert.equal(await fate("read", "group:fates/g"), "passed");
  assert.equal(await fate("read", "subscription:fates/q"), "purged");
  assert.equal(await fate("unread", "group:fates/g"), "purged");
});

scenario(
  "a viewer who may not see payloads pages through a whole conversation",
  async (page) => {
    await publish("talk", numbered(30, { correlation_id: "cart-9" }));
    await open(page, "trace?id=cart-9");
    await see(page, "Showing 20 of 30 messages");
    await press(page, "Next page");
    await see(page, "Showing 10 of 30 messages");
  },
  () => keyOf("observer", [{ action: "observe", streams: "*" }]),
);

scenario("the overview puts a failing worker first, and leads on to all the rest", async (page) => {
  for (let number = 0; number < 14; number++) {
    await broker.call("PUT", `streams/idle-${number}`);
    await broker.call("POST", "control/commands", { command: "pause", target: `stream:idle-${number}` });
  }
  await publish("poison", numbered(5));
  for (let number = 0; number < 3; number++) await deadLetter("poison", "it fails");
  await page.locator("tbody tr:first-child", { hasText: "failing" }).waitFor();
  await see(page, /12 of \d\d, the gravest first/);
  await press(page, "Next page");
  await page.getByRole("button", { name: "First page" }).waitFor();
  await open(page, "consumers/poison/subscription/q");
  await see(page, "Its last attempts have failed");
});

scenario("a broker that hangs is not shown as healthy", async (page) => {
  broker.signal("SIGSTOP");
  await see(page, "The broker does not answer.").finally(() => broker.signal("SIGCONT"));
  await page.locator(".banner").waitFor({ state: "detached" });
});

scenario("JSON keeps its order and its repeated keys, and a cut is noted", async (page) => {
  const json = '{"name":"x","2024":"b","name":"y"}';
  await publish("json", [{ payload: numbered(9000) }]);
  await open(page, "streams/json");
  await press(page, "Publish");
  await page.getByLabel("Format").selectOption("JSON");
  await answer(page, "Publish", { Payload: json, Headers: "list = a,b" });
  await see(page, "Stored at 0:1");
  await press(page, "Go");
  await press(page, json);
  assert.equal((await page.locator("dialog pre").textContent())?.replace(/\s/g, ""), json);
  await see(page, `${json.length} B`);
  await page.getByRole("dialog").getByText("a,b", { exact: true }).waitFor();
  await press(page, "Close");
  await page.locator("button.payload").last().click();
  await see(page, "of which only the start is shown");
});

scenario("records of any partition are listed, and found by the offsets and times that are shown", async (page) => {
  await publish("wide", numbered(8, { partition: 2 }), { partitions: 3 });
  await broker.call("POST", "streams/wide/quarantine", { partition: 2, offset: 1, reason: "odd" });
  await open(page, "streams/wide");
  const shown = await page.getByRole("row", { name: "2:7" }).getByRole("cell").nth(1).textContent();
  await page.getByLabel("From offset").fill(" 2:5 ");
  await press(page, "Go");
  await page.getByRole("cell", { name: "2:4" }).waitFor({ state: "detached" });
  await page.getByRole("cell", { name: "2:5" }).waitFor();
  await open(page, "streams/wide/search");
  await page.getByLabel("From a time").fill(shown ?? "");
  await press(page, "Search");
  await page.getByRole("cell", { name: "2:1 quarantined" }).waitFor();
  await broker.call("POST", "streams/wide/records", { payload: "later", partition: 0 });
  await press(page, "Search");
  await see(page, "later");
});

scenario("a list that is not whole says so", async (page) => {
  await broker.call("PUT", "streams/busy");
  await open(page, "streams/busy/tail");
  await see(page, "Waiting for records.");
  await publish("busy", numbered(80));
  await see(page, "80 arrived. 80 of the newest are shown.");
  await broker.call("PUT", "streams/busy/subscriptions/q", {});
  await broker.call("POST", "streams/busy/subscriptions/q/receive", { consumer_id: "w", max_records: 80 });
  await open(page, "consumers/busy/subscription/q");
  await see(page, "50 on this page, and there are more");
  // The list of jobs has a next page too.
  const deliveries = page.locator("section", { hasText: "In flight or waiting to retry" });
  await deliveries.getByText("Next page").click();
  await see(page, "30 on this page");
});

scenario("the audit log shows new events and denials, and a row opens", async (page) => {
  await open(page, "control/audit?outcome=denied&principal=nosy");
  await see(page, "No event matches");
  const headers = { "x-api-key": await keyOf("nosy", []) };
  assert.equal((await fetch(`${broker.url}/v1/streams/fates`, { method: "DELETE", headers })).status, 403);
  await page.getByRole("row", { name: "nosy" }).waitFor();
  await open(page, "control/audit?log=changes");
  await broker.call("PUT", "streams/newest", { dedup_window_ms: 4711 });
  await page.getByRole("row", { name: "newest" }).getByRole("button").click();
  for (const text of ["4711", "127.0.0.1"]) await page.getByRole("dialog").getByText(text).waitFor();
});

scenario("the map finds a part of a name, and draws a troubled consumer among many", async (page) => {
  await publish("crowded.orders", numbered(1));
  for (let number = 0; number < 130; number++)
    await broker.call("PUT", `streams/crowded.orders/subscriptions/worker-${number}`, { start: "latest" });
  await broker.call("POST", "control/commands", { command: "pause", target: "subscription:crowded.orders/worker-99" });
  await open(page, "map?stream=rowded");
  await page.getByRole("link", { name: "subscription:crowded.orders/worker-99 paused" }).click();
  await see(page, "with what needs attention first");
  await page.mouse.wheel(0, 5000);
  const box = await page.getByRole("button", { name: "Resume" }).boundingBox();
  assert.ok(box && box.y >= 0 && box.y < 720, JSON.stringify(box));
  await press(page, "Resume");
  await answer(page, "Resume");
  await see(page, "worker-99 is running.");
});

scenario("an expired key, a grant on all tenants and a tap's filter are shown", async (page) => {
  await broker.call("PUT", "principals/auditor", { grants: [{ action: "observe", streams: "*", all_tenants: true }] });
  await broker.call("POST", "principals/auditor/keys", { expires_in_ms: 1000 });
  await open(page, "control/principals?search=auditor");
  await see(page, "observe:*/*");
  await page.locator(".keys .badge", { hasText: "expired" }).waitFor();
  await broker.call("PUT", "streams/sieved");
  await broker.call("PUT", "taps/sieve", { stream: "sieved", to_stream: "grains", filter: { type: "order.*" } });
  await open(page, "map?stream=sieved&select=tap:sieve");
  await see(page, /Only records that match .*order\.\*.* are copied to grains/);
});

scenario(
  "a viewer whose key stops working is told why",
  async (page) => {
    await page.getByRole("button", { name: "Sign out" }).waitFor();
    await broker.call("DELETE", "principals/leaver");
    await see(page, /Your session has ended: \w/);
  },
  () => keyOf("leaver", [{ action: "observe", streams: "*" }]),
);
