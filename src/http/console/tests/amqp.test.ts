// Exchanges, bindings and queues, whose names are any text.

import { broker, open, scenario, see } from "./scenario";

scenario("an exchange is on the flow map and in the lists, with its bindings", async (page) => {
  const [exchange, queue] = ["<b>shop</b>/events", "mail: eu"];
  await broker.call("PUT", `exchanges/${encodeURIComponent(exchange)}`, { type: "topic" });
  await broker.call("PUT", `queues/${encodeURIComponent(queue)}`, { arguments: { "x-message-ttl": 5000 } });
  await broker.call("POST", `exchanges/${encodeURIComponent(exchange)}/bind`, { queue, routing_key: "order.#" });
  await open(page, "map?stream=mail__eu");
  await page.locator("a.box.exchange").click();
  await see(page, `Bindings of ${exchange}`);
  await see(page, `queue ${queue}`);
  await open(page, "control/exchanges");
  await page.getByRole("link", { name: exchange }).click();
  await see(page, "order.#");
  await open(page, "control/queues");
  await see(page, "x-message-ttl=5000");
});
