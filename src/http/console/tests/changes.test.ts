// A change overwrites nothing unseen, and does no more than was confirmed.

import assert from "node:assert/strict";
import type { Route } from "playwright-core";
import { ADMIN_KEY } from "./harness";
import { answer, broker, deadLetter, keyOf, numbered, open, press, publish, scenario, see, signIn } from "./scenario";

scenario("a name that is in use is refused, and a refused tap leaves no stream", async (page) => {
  await broker.call("PUT", "streams/in");
  await broker.call("PUT", "detours/check", { stream: "in", steps: [{ validate: { schema: { type: "object" } } }] });
  await broker.call("PUT", "taps/watch", { stream: "in", to_stream: "elsewhere" });
  await broker.call("PUT", "tenants/shop");
  await keyOf("till", []);
  for (const [view, button, verb, values] of [
    ["map?select=stream:in", "Detour in", "Detour", { Name: "check" }],
    ["map?select=stream:in", "Tap in", "Tap", { Name: "watch" }],
    ["streams", "New stream", "Create", { Name: "in" }],
    ["control/tenants", "New tenant", "Create", { Name: "shop" }],
    ["control/principals", "New principal", "Create", { Name: "till", Tenant: "default", Grants: "consume:*" }],
  ] as const) {
    await open(page, view);
    await press(page, button);
    await answer(page, verb, values);
    await page.getByRole("dialog").getByText("exists").waitFor();
    await press(page, "Cancel");
  }
  assert.match(JSON.stringify(await broker.call("GET", "detours/check")), /validate/);
  assert.deepEqual((await broker.call("GET", "principals/till")).grants, []);
  await assert.rejects(broker.call("GET", "streams/in.tapped"), /stream_not_found/);
});

scenario("settings that someone else has changed meanwhile are not undone", async (page) => {
  await broker.call("PUT", "streams/shared");
  await open(page, "streams/shared");
  await press(page, "Settings");
  await broker.call("PATCH", "streams/shared", { protected: true });
  await answer(page, "Review", { "Size limit": " 20 GiB" });
  await see(page, "These limits remove no record now.");
  await answer(page, "Save");
  await page.getByRole("dialog").getByText("changed").last().waitFor();
  await page.getByRole("dialog").getByRole("alert").waitFor();
  await press(page, "Cancel");
  await page.getByText("protected", { exact: true }).waitFor();
  await press(page, "Settings");
  await answer(page, "Review", { "Size limit": "20 GiB" });
  await answer(page, "Save");
  await see(page, "Saved the settings");
  const stream = await broker.call<{ protected: boolean; retention: { max_bytes: number } }>("GET", "streams/shared");
  assert.deepEqual([stream.protected, stream.retention.max_bytes], [true, 20 * 2 ** 30]);
});

scenario("a principal is made in the tenant that was named, and a deleted one stays deleted", async (page) => {
  await broker.call("PUT", "tenants/depot");
  await open(page, "control/principals?search=boss");
  await press(page, "New principal");
  await answer(page, "Create", { Name: "boss", Tenant: "depot", Grants: "publish:orders:eu" });
  await page.getByRole("dialog").getByRole("alert").waitFor();
  await answer(page, "Create", { Grants: "admin" });
  await see(page, "Created boss in depot.");
  await press(page, "Grants");
  await broker.call("DELETE", "principals/boss", undefined, { "x-tenant": "depot" });
  await answer(page, "Save", { Grants: "publish,consume:orders.*" });
  await page.getByRole("dialog").getByRole("alert").waitFor();
  assert.deepEqual((await broker.call("GET", "principals?search=boss")).principals, []);
  await open(page, "control/tenants?search=depot");
  await press(page, "Delete");
  await answer(page, "Delete", { "Type depot to confirm": "depot", Reason: "closed" });
  await see(page, "Deleted tenant:depot.");
});

scenario("a purge leaves what arrived while it was being confirmed", async (page) => {
  await publish("flood", numbered(5));
  await open(page, "streams/flood");
  await press(page, "Purge");
  await see(page, "This removes 5 records");
  await publish("flood", numbered(40));
  await answer(page, "Purge", { "Type flood to confirm": "flood", Reason: "spam" });
  await see(page, "Purged 5 records.");
  assert.equal((await broker.call("GET", "streams/flood")).records, 40);
});

scenario("a double click redrives one dead letter, and one can be discarded", async (page) => {
  await publish("letters", numbered(3));
  for (const reason of ["first", "second", "third"]) await deadLetter("letters", reason);
  await open(page, "consumers/letters/subscription/q");
  await page.getByRole("button", { name: "Redrive", exact: true }).first().dblclick({ delay: 150 });
  await page.getByRole("row", { name: "first" }).waitFor({ state: "detached" });
  await page.getByRole("row", { name: "third" }).getByRole("button", { name: "Discard" }).click();
  await answer(page, "Discard", { "Type 0:2 to confirm": "0:2", Reason: "spam" });
  await page.getByRole("row", { name: "third" }).waitFor({ state: "detached" });
  await page.getByRole("row", { name: "second" }).waitFor();
  assert.equal((await broker.call("GET", "streams/letters/subscriptions/q")).dead_letters, 1);
});

scenario("a publish whose answer was lost is stored once, and called a duplicate", async (page) => {
  await broker.call("PUT", "streams/once");
  await open(page, "streams/once");
  await page.route("**/records/batch", (route) => route.fetch().then(() => route.abort()), { times: 1 });
  await press(page, "Publish");
  await answer(page, "Publish", { Payload: "hello" });
  await page.getByRole("dialog").getByRole("alert").waitFor();
  await answer(page, "Publish");
  await see(page, "Nothing new was stored");
  assert.equal((await broker.call("GET", "streams/once")).records, 1);
});

scenario("a delete that is under way can't be cancelled", async (page) => {
  await broker.call("PUT", "streams/doomed");
  await open(page, "streams/doomed");
  const held: Route[] = [];
  await page.route("**/v1/streams/doomed", (route) =>
    route.request().method() === "DELETE" ? held.push(route) : route.continue(),
  );
  const sent = page.waitForRequest((it) => it.method() === "DELETE");
  await press(page, "Delete");
  await answer(page, "Delete", { "Type doomed to confirm": "doomed", Reason: "done" });
  await see(page, "Waiting for the broker");
  await page.keyboard.press("Escape");
  await page.getByRole("button", { name: "Cancel", disabled: true }).waitFor();
  await sent;
  await held[0]?.continue();
  await see(page, "Deleted stream:doomed.");
});

scenario("a new key survives a second Enter, is not left for the next person, and is revoked by name", async (page) => {
  await broker.call("PUT", "principals/robot", { grants: [] });
  await open(page, "control/principals?search=robot");
  await press(page, "New key");
  await page.getByLabel("Expires after").press("Enter");
  await page.getByLabel("New key", { exact: true }).press("Enter");
  assert.match(await page.getByLabel("New key", { exact: true }).inputValue(), /^mq_/);
  await page.getByRole("button", { name: "Sign out", includeHidden: true }).dispatchEvent("click");
  await signIn(page, ADMIN_KEY);
  await page.getByRole("button", { name: "Sign out" }).waitFor();
  assert.equal(await page.getByRole("dialog").count(), 0);
  await open(page, "control/principals?search=robot");
  const { keys } = await broker.call<{ keys: [{ key_id: string }] }>("GET", "principals/robot");
  await press(page, `Revoke key ${keys[0].key_id}`);
  await answer(page, "Revoke", { [`Type ${keys[0].key_id} to confirm`]: keys[0].key_id, Reason: "lost" });
  await see(page, `Revoked key ${keys[0].key_id}.`);
});
