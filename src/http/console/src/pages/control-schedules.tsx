import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { attempt } from "../commands";
import { duration, time } from "../format";
import { route } from "../route";
import type { Page, Schedule } from "../types";
import { Action } from "../ui/dialog";
import { Badge, Card, Empty, Load, Pager, Table } from "../ui/parts";

function toggle({ name, state }: Schedule): void {
  const [command, done] = state === "paused" ? ["resume", "Resumed"] : ["pause", "Paused"];
  const sent = change("POST", v1(["control", "commands"]), { command, target: `schedule:${name}` });
  attempt(sent.then(() => `${done} ${name}.`));
}

export function Schedules(): JSX.Element {
  const path = v1(["schedules"], { page: route.use().query.page });
  const none = <Empty command="mq cli schedule create NAME --stream STREAM --every 10m">Nothing is scheduled.</Empty>;
  return (
    <Card title="Schedules">
      <Load from={useLoad<Page<"schedules", Schedule>>(path)}>
        {({ schedules, next_page }) => (
          <>
            <Table
              rows={schedules}
              id={(it) => it.name}
              empty={none}
              columns={[
                ["Schedule", (it) => it.name, "wrap"],
                ["Stream", (it) => it.stream, "wrap"],
                [
                  "When",
                  (it) => (it.every_ms ? `every ${duration(it.every_ms)}` : `${it.cron} (${it.timezone})`),
                  "mono",
                ],
                ["Last (UTC)", (it) => (it.last_time ? time(it.last_time) : "–"), "mono"],
                ["Next (UTC)", (it) => (it.next_times[0] ? time(it.next_times[0]) : "–"), "mono"],
                ["State", (it) => <Badge state={it.state} />],
                ["Held by", (it) => it.obstacle ?? "–", "fill wrap"],
                ["", (it) => <Action onClick={() => toggle(it)}>{it.state === "paused" ? "Resume" : "Pause"}</Action>],
              ]}
            />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
