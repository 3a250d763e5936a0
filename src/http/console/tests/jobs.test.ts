import assert from "node:assert/strict";
import { answer, broker, NOBODY, open, press, publish, scenario, see } from "./scenario";

scenario("a delayed job is listed, rescheduled and cancelled", async (page) => {
  await publish("mail", [{ payload: 1, message_id: "reminder", key: "<b>ada</b>", delay_ms: 3_600_000 }]);
  await broker.call("PUT", "streams/mail/subscriptions/send", { fair_by_key: true, max_in_flight_per_key: 3 });
  await open(page, "consumers/mail/subscription/send");
  await see(page, "take turns, each with at most 3 in flight");
  await see(page, "<b>ada</b>");
  await press(page, "Reschedule");
  await answer(page, "Reschedule", { Due: "2100-01-31 12:00:00" });
  await see(page, "2100-01-31 12:00:00");
  await press(page, "Cancel job");
  await answer(page, "Cancel the job");
  await see(page, "There is no such job.");
  assert.equal((await broker.call("GET", "streams/mail/jobs/reminder")).state, "cancelled");
});

scenario("a throttle takes any period", async (page) => {
  await broker.call("PUT", "streams/slow", {});
  await open(page, "control/supervision?search=stream:slow");
  await press(page, "Throttle");
  await answer(page, "Throttle", { Records: "30", Per: "1 min" });
  await see(page, "stream:slow is throttled.");
  assert.match(
    JSON.stringify(await broker.call("GET", "control/components?search=stream:slow")),
    /"records":30,"period_ms":60000/,
  );
});

scenario("a push and a bridge that can't connect say why", async (page) => {
  await publish("devices", [{ payload: 1 }]);
  await broker.call("PUT", "streams/devices/subscriptions/post", { push: { url: `http://${NOBODY}/hook` } });
  await broker.call("PUT", "bridges/sensors", { url: `mqtt://${NOBODY}`, topics: ["s/#"], to_stream: "devices" });
  await open(page, "consumers/devices/subscription/post");
  await see(page, `http://${NOBODY}/hook`);
  await page.getByRole("alert").waitFor();
  await open(page, "control/bridges");
  await see(page, "s/# → devices");
  await see(page, /refused/i);
  await press(page, "Pause");
  await answer(page, "Pause");
  await see(page, "bridge:sensors is paused.");
});
