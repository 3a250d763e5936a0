// One broker and one browser for a file of tests, and what a person does on a page.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import type { Browser, Page } from "playwright-core";
import { ADMIN_KEY, Broker, launchBrowser, privateHost, watch } from "./harness";

export const KAFKA_HOST = privateHost();
/** Nothing listens here. */
export const NOBODY = `${KAFKA_HOST}:9093`;
export const broker = new Broker();
export let browser: Browser;

before(async () => {
  const flags = ["--kafka-listen", `${KAFKA_HOST}:9092`, "--webhook-allow", NOBODY, "--mqtt-allow", NOBODY];
  [browser] = await Promise.all([launchBrowser(), broker.serve(flags)]);
});
after(() => Promise.all([browser.close(), broker.remove()]));

export const see = (page: Page, text: string | RegExp): Promise<void> => page.getByText(text).first().waitFor();
export const press = (page: Page, name: string): Promise<void> =>
  page.getByRole("button", { name, exact: true }).last().click();
export const open = (page: Page, view: string): Promise<unknown> => page.goto(`${broker.url}/console#/${view}`);

export async function signIn(page: Page, key: string): Promise<void> {
  await page.getByLabel("API key").fill(key);
  await page.keyboard.press("Enter");
}

/** Fills in the open dialog, by its labels, and submits it. */
export async function answer(page: Page, verb: string, values: Record<string, string> = {}): Promise<void> {
  const dialog = page.getByRole("dialog");
  for (const [label, value] of Object.entries(values)) await dialog.getByLabel(label, { exact: true }).fill(value);
  await dialog.getByRole("button", { name: verb, exact: true }).click();
}

export function scenario(name: string, steps: (page: Page) => Promise<void>, key = async () => ADMIN_KEY): void {
  test(name, async () => {
    const page = await browser.newPage();
    const faults = watch(page, broker);
    await page.goto(broker.url);
    await signIn(page, await key());
    await page.getByRole("heading", { name: "Overview" }).waitFor();
    await steps(page);
    await page.close();
    assert.deepEqual(faults, []);
  });
}

export async function deadLetter(stream: string, reason: string, consumer_id = "worker"): Promise<void> {
  const queue = `streams/${stream}/subscriptions/q`;
  await broker.call("PUT", queue, {});
  const { deliveries } = await broker.call<{ deliveries: { delivery_id: string }[] }>("POST", `${queue}/receive`, {
    consumer_id,
    max_records: 1,
  });
  await broker.call("POST", `${queue}/reject`, { delivery_ids: deliveries.map((it) => it.delivery_id), reason });
}

/** Creates the stream if need be. */
export async function publish(stream: string, records: object[], settings: object = {}): Promise<void> {
  await broker.call("PUT", `streams/${stream}`, settings);
  await broker.call("POST", `streams/${stream}/records/batch`, { records });
}

export const numbered = (length: number, labels: object = {}): object[] =>
  Array.from({ length }, (_, payload) => ({ payload, ...labels }));

export async function keyOf(name: string, grants: object[]): Promise<string> {
  await broker.call("PUT", `principals/${name}`, { grants });
  return (await broker.call<{ key: string }>("POST", `principals/${name}/keys`)).key;
}
