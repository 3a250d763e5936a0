import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Broker, watch } from "./harness";
import { answer, broker, browser, deadLetter, keyOf, open, press, scenario, see, signIn } from "./scenario";

scenario("a wrong key is refused, and an empty broker says how to fill it", async (page) => {
  await see(page, "mq cli stream create orders");
  await press(page, "Sign out");
  await signIn(page, "wrong");
  await see(page, "wrong or has been revoked");
});

scenario("a record is published, shown digit for digit, and traced by either id", async (page) => {
  await open(page, "streams");
  await press(page, "New stream");
  await answer(page, "Create", { Name: "orders" });
  await press(page, "Publish");
  await page.getByLabel("Format").selectOption("JSON");
  await answer(page, "Publish", {
    Payload: '{"id": 12345678901234567890, "total": 1.10}',
    "Message id": "order/1",
    "Correlation id": "cart-7",
  });
  await press(page, '{"id": 12345678901234567890, "total": 1.10}');
  await press(page, "Hex");
  await see(page, "7b 22 69 64");
  await broker.call("PUT", "streams/orders/subscriptions/mail", {});
  await page.getByRole("dialog").getByRole("link", { name: "order/1" }).click();
  await see(page, "Nobody is asking for records here.");
  await page.keyboard.press("/");
  await page.keyboard.press("Control+A");
  await page.keyboard.type("cart-7\n");
  await page.reload();
  await page.getByRole("heading", { name: "order/1" }).waitFor();
});

scenario("the map pauses, resumes, taps and detours, and the overview shows the pause", async (page) => {
  await Promise.all(["in", "out"].map((name) => broker.call("PUT", `streams/${name}`)));
  await broker.call("PUT", "routers/r", { source: "in", unmatched: "out" });
  await open(page, "map?stream=out");
  await page.getByRole("link", { name: "router:r running" }).click();
  await press(page, "Pause");
  await answer(page, "Pause", { Reason: "größer" });
  await page.locator(".edge.warn").first().waitFor({ state: "attached" });
  assert.equal((await broker.call("GET", "routers/r")).state, "paused");
  await open(page, "");
  await page.getByRole("link", { name: "router:r" }).click();
  for (const [button, verb, result] of [
    ["Resume", "Resume", "router:r running"],
    ["Tap in", "Tap", "tap:in.tap running"],
    ["Detour in", "Detour", "detour:in.check enabled"],
  ] as const) {
    await press(page, button);
    await answer(page, verb);
    await page.getByRole("link", { name: result }).waitFor();
  }
  await open(page, "control/audit?action=control.pause");
  await see(page, "größer");
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, "Export")]);
  assert.match(readFileSync(await download.path(), "utf8"), /"control.pause"/);
});

scenario("a dead letter is redriven, and a purge asks for the name and a reason", async (page) => {
  await broker.call("PUT", "streams/jobs");
  await broker.call("POST", "streams/jobs/records/batch", { records: [1, 2, 3].map((payload) => ({ payload })) });
  await deadLetter("jobs", "no shelf");
  await open(page, "consumers/jobs/subscription/q");
  await see(page, "no shelf");
  await press(page, "Redrive");
  await see(page, "There are no dead letters.");

  await open(page, "streams/jobs/holders");
  await page.getByRole("link", { name: "subscription:jobs/q" }).waitFor();
  await broker.call("PUT", "streams/jobs/subscriptions/q", { holds_records: false });
  await see(page, "No consumer has unfinished records.");
  await press(page, "Settings");
  await answer(page, "Review", { "Age limit": "1 ms" });
  await see(page, "subscription:jobs/q loses 3 unread records.");
  await page.keyboard.press("Escape");
  await press(page, "Purge");
  await answer(page, "Purge", { "Type jobs to confirm": "job", Reason: "done" });
  await see(page, "That is not the name.");
  assert.equal((await broker.call("GET", "streams/jobs")).records, 3);
  await answer(page, "Purge", { "Type jobs to confirm": "jobs" });
  await see(page, "Purged 3 records.");
  await press(page, "Delete");
  await answer(page, "Delete", { "Type jobs to confirm": "jobs", Reason: "done" });
  await see(page, "Deleted stream:jobs.");
});

scenario("a key is erased after a dry run, and its erasure is followed to the end", async (page) => {
  await broker.call("PUT", "streams/people");
  const records = ["ann", "bob", "ann"].map((key) => ({ key, payload: key }));
  await broker.call("POST", "streams/people/records/batch", { records });
  await open(page, "streams/people/erasures");
  await press(page, "Erase records");
  await answer(page, "Review", { "Key or message id": "ann" });
  await see(page, "This removes 2 records and 0 dead letters from people,");
  assert.equal((await broker.call("GET", "streams/people")).records, 3);
  await answer(page, "Erase", { "Type people to confirm": "people", Reason: "asked" });
  await see(page, "finished");
  assert.equal((await broker.call("GET", "streams/people")).records, 1);
});

async function viewerKey(): Promise<string> {
  await Promise.all(["seen", "secret"].map((name) => broker.call("PUT", `streams/${name}`)));
  await broker.call("POST", "streams/seen/records", { payload: "private" });
  return keyOf("viewer", [{ action: "observe", streams: "seen" }]);
}

scenario(
  "a viewer without rights is told so, and sees and changes nothing more",
  async (page) => {
    await open(page, "map");
    await page.getByRole("link", { name: "stream:seen" }).waitFor();
    assert.doesNotMatch(await page.content(), /secret/);
    for (const view of ["streams/secret", "control/audit", "control/principals", "streams/seen"]) {
      await open(page, view);
      await see(page, "You don't have the rights for this.");
    }
    await press(page, "Pause");
    await answer(page, "Pause");
    await page.getByRole("dialog").getByText("needs the grant manage").waitFor();
    await broker.call("DELETE", "principals/viewer");
    await see(page, "Your session has ended");
  },
  viewerKey,
);

scenario("markup in any field is only text", async (page) => {
  const markup = (field: string): string => `<img src=x onerror=alert(1)><b id=injected>${field}</b>`;
  const labels = Object.fromEntries(
    ["payload", "key", "type", "message_id", "correlation_id", "reply_to"].map((field) => [field, markup(field)]),
  );
  await broker.call("PUT", "streams/evil");
  await broker.call("POST", "streams/evil/records/batch", {
    records: [{ ...labels, headers: { [markup("name")]: markup("value") } }, { payload: 2 }],
  });
  await deadLetter("evil", markup("reason"), markup("worker"));
  await broker.call("POST", "streams/evil/groups/g/poll", { consumer_id: markup("member") });
  await broker.call("POST", "streams/evil/quarantine", { offset: 1, reason: markup("held") });
  await broker.call("POST", "control/commands", { command: "pause", target: "stream:evil", reason: markup("audit") });
  const views = {
    "streams/evil/search": ["payload", "key", "type", "message_id"],
    "streams/evil/quarantine": ["held"],
    "consumers/evil/group/g": ["member"],
    "consumers/evil/subscription/q": ["reason", "worker"],
    "control/audit": ["audit"],
    [`trace?id=${encodeURIComponent(markup("correlation_id"))}`]: ["message_id", "reason", "worker"],
    [`map?select=${encodeURIComponent(markup("address"))}`]: ["address"],
  };
  const check = async (fields: string[]): Promise<void> => {
    for (const field of fields) await see(page, markup(field));
    assert.equal(await page.locator("#injected, img[src=x]").count(), 0);
  };
  for (const [view, fields] of Object.entries(views)) {
    await open(page, view);
    await check(fields);
  }
  await open(page, "streams/evil");
  await press(page, markup("payload"));
  await check(["name", "value", "correlation_id", "reply_to"]);
  assert.match(
    (await fetch(`${broker.url}/console`)).headers.get("content-security-policy") ?? "",
    /default-src 'none'; script-src 'self';/,
  );
});

scenario("a fast stream and many streams put only a bounded part on the page", async (page) => {
  for (let batch = 0; batch < 15; batch++)
    await Promise.all(
      Array.from({ length: 20 }, (_, index) => broker.call("PUT", `streams/many-${20 * batch + index}`)),
    );
  await open(page, "streams?search=many-");
  await page.getByRole("button", { name: "Next page" }).waitFor();
  assert.equal(await page.locator("tbody tr").count(), 100);
  await open(page, "streams/many-299/tail");
  await see(page, "Waiting for records.");
  for (let batch = 0; batch < 10; batch++)
    await broker.call("POST", "streams/many-299/records/batch", {
      records: Array.from({ length: 10_000 }, () => ({ payload: `batch ${batch}` })),
    });
  await see(page, "100,000 arrived");
  await see(page, "batch 9");
  assert.ok((await page.locator("tbody tr").count()) <= 100);
});

scenario("a lost connection is shown until the broker is back", async (page) => {
  await broker.stop();
  await see(page, "The broker does not answer.");
  await broker.serve();
  await page.locator(".banner").waitFor({ state: "detached" });
});

test("the demo has a poison message to trace, and every page shows it without a fault", async (context) => {
  const [demo, page] = await Promise.all([new Broker().run(["demo"]), browser.newPage()]);
  context.after(() => demo.remove());
  const faults = watch(page, demo);
  await page.goto(demo.url);
  await page.getByRole("link", { name: "subscription:shop.eu/warehouse" }).click();
  await page.getByRole("row", { name: "teapot" }).first().getByRole("link").click();
  await see(page, "waits to be redriven");
  for (const view of [
    "map",
    "consumers",
    "cluster",
    "streams/shop.orders/segments",
    ...["supervision", "probes", "replication", "transactions", "tenants", "principals"].map((tab) => `control/${tab}`),
  ]) {
    await page.goto(`${demo.url}/console#/${view}`);
    await page.locator("main .contents").first().waitFor({ state: "attached" });
    assert.deepEqual(await page.getByRole("alert").allTextContents(), [], view);
  }
  assert.deepEqual(faults, []);
});
