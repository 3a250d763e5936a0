import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { time } from "../format";
import { parseDue } from "../input";
import { route } from "../route";
import type { Job, Page } from "../types";
import { Action, ask, REASON } from "../ui/dialog";
import { Badge, Card, Empty, Filter, Filters, Load, MessageLink, Pager, Table } from "../ui/parts";
import type { ConsumerName } from "./consumers";

async function changeJob(stream: string, id: string, verb: string, body?: object, reason?: string): Promise<string> {
  const path = v1(["streams", stream, "jobs", id, verb]);
  const { too_late_for } = await change<{ too_late_for: string[] }>("POST", path, body, { reason });
  return too_late_for.length ? ` It was too late for ${too_late_for.join(", ")}.` : "";
}

function cancel(stream: string, { message_id: id }: Job): void {
  ask({
    title: `Cancel job ${id}`,
    verb: "Cancel the job",
    text: `No subscription of ${stream} ever delivers it afterwards.`,
    isDangerous: true,
    fields: [REASON],
    run: async ({ reason }) => `Cancelled ${id}.${await changeJob(stream, id, "cancel", undefined, reason)}`,
  });
}

function reschedule(stream: string, { message_id: id }: Job): void {
  ask({
    title: `Reschedule job ${id}`,
    verb: "Reschedule",
    text: `The new time holds for every subscription of ${stream}.`,
    fields: [
      { name: "due", label: "Due", hint: "A delay such as 10 min, or a time in UTC such as 2030-01-31 12:00:00" },
      REASON,
    ],
    run: async ({ due = "", reason }) =>
      `Rescheduled ${id}.${await changeJob(stream, id, "reschedule", parseDue(due), reason)}`,
  });
}

export function Jobs({ of: { stream, name } }: { of: ConsumerName }): JSX.Element {
  const { jobs: page, state } = route.use().query;
  const path = v1(["streams", stream, "jobs"], { subscription: name, state, page, max_records: 25 });
  const actions = (it: Job): JSX.Element | false =>
    it.state !== "in_flight" && (
      <>
        <Action onClick={() => reschedule(stream, it)}>Reschedule</Action>
        <Action kind="quiet-danger" onClick={() => cancel(stream, it)}>
          Cancel job
        </Action>
      </>
    );
  return (
    <Card title="Jobs">
      <Filters>
        <Filter name="state" label="State" options={["", "waiting", "delayed", "retrying", "in_flight"]} />
        {/* Another state starts at the first page. */}
        <input type="hidden" name="jobs" value="" />
      </Filters>
      <Load from={useLoad<Page<"jobs", Job>>(path, 5000)}>
        {({ jobs, next_page }) => (
          <>
            <Table
              rows={jobs}
              id={(it) => `${it.partition}:${it.offset}`}
              empty={<Empty>{page || next_page ? "None is on this page." : "There is no such job."}</Empty>}
              columns={[
                ["State", (it) => <Badge state={it.state} />],
                ["Message id", (it) => <MessageLink id={it.message_id} />, "clip"],
                ["Key", (it) => it.key ?? "–", "clip"],
                ["Type", (it) => it.type ?? "–", "fill wrap"],
                ["Due (UTC)", (it) => (it.deliver_at ? time(it.deliver_at) : "–"), "mono"],
                ["Actions", actions, "buttons"],
              ]}
            />
            <Pager next={next_page} name="jobs" />
          </>
        )}
      </Load>
    </Card>
  );
}
