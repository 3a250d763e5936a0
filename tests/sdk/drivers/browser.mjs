// Usage: browser.mjs PAGE_URL BROKER_URL. Bundles the SDK, and in Chromium publishes two records and prints the first three.

import { buildSync } from "esbuild";
import { chromium } from "playwright-core";

const stdin = { contents: 'export * from "mq-client"', resolveDir: "." };
const [bundle] = buildSync({ stdin, bundle: true, globalName: "sdk", write: false }).outputFiles;
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
try {
  const page = await browser.newPage();
  await page.exposeFunction("say", (value) => console.log(JSON.stringify(value)));
  await page.goto(`${process.argv[2]}/health`);
  await page.evaluate(`${bundle.text}; globalThis.sdk = sdk; undefined`);
  await page.evaluate(async ([url, apiKey]) => {
    const mq = new globalThis.sdk.Client(url, { apiKey });
    const producer = mq.producer("s");
    producer.send({ from: "a page é" });
    producer.send(new Uint8Array([0, 255]));
    await producer.close();
    for await (const { payload, offset } of mq.tail("s", { startOffset: 0 })) {
      await globalThis.say(payload instanceof Uint8Array ? [...payload] : payload);
      if (offset === 2) break;
    }
  }, [process.argv[3], process.env.KEY]);
} finally {
  await browser.close();
}
