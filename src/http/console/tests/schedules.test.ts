import { broker, open, scenario, see } from "./scenario";

scenario("a schedule shows its times, and can be paused", async (page) => {
  await broker.call("PUT", "streams/reports", {});
  await broker.call("PUT", "schedules/nightly", { stream: "reports", cron: "30 2 * * *", timezone: "Asia/Tokyo" });
  await open(page, "control/schedules");
  await see(page, "30 2 * * * (Asia/Tokyo)");
  await see(page, "17:30:00");
  await page.getByRole("button", { name: "Pause", exact: true }).click();
  await see(page, "Paused nightly.");
});
