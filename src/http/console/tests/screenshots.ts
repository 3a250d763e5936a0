// Takes a picture of each page of the demo. Usage: npm run screenshots -- DIRECTORY

import { Broker, launchBrowser } from "./harness";

const [demo, browser] = await Promise.all([new Broker().run(["demo"]), launchBrowser()]);
const page = await browser.newPage({ viewport: { width: 1400, height: 760 } });

async function shoot(
  name: string,
  view: string,
  waitMs = 500,
  colorScheme: "light" | "dark" = "light",
  broker = demo,
): Promise<void> {
  await page.emulateMedia({ colorScheme });
  await page.goto(`${broker.url}/console#/${view}`);
  // Rates and charts need some samples.
  await page.waitForTimeout(waitMs);
  await page.screenshot({ path: `${process.argv[2]}/${name}.png`, fullPage: name === "overview" });
}

try {
  await shoot("overview", "", 14_000);
  await demo.call("POST", "control/commands", { command: "pause", target: "group:shop.us/billing" });
  await shoot("flow-map", "map?select=group:shop.us/billing", 4500);
  const letters = await demo.call<{ dead_letters: { record: { message_id: string } }[] }>(
    "GET",
    "streams/shop.eu/subscriptions/warehouse/dead-letters",
  );
  await page.setViewportSize({ width: 1400, height: 560 });
  await shoot("trace", `trace?id=${letters.dead_letters[0]?.record.message_id}`, 800, "dark");
  await page.setViewportSize({ width: 1400, height: 760 });
  const views = [
    "streams",
    "streams/shop.orders",
    "streams/shop.orders/quarantine",
    "consumers",
    "consumers/shop.eu/subscription/warehouse",
    "consumers/shop.us/group/billing",
  ];
  for (const view of [
    ...views,
    ...["supervision", "probes", "replication", "tenants", "principals", "audit"].map((tab) => `control/${tab}`),
  ])
    await shoot(view.replaceAll("/", "-"), view);
  const nodes = await Broker.cluster();
  await nodes[0]?.call("PUT", "streams/s", { partitions: 12 });
  await nodes[2]?.stop();
  await shoot("cluster", "cluster", 5000, "light", nodes[0]);
  await Promise.all(nodes.map((node) => node.remove()));
} finally {
  await Promise.all([browser.close(), demo.remove()]);
}
