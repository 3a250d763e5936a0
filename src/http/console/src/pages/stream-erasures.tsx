import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { count, plural, time, words } from "../format";
import { route } from "../route";
import type { Erasure, Page, Stream } from "../types";
import { Action, ask, twice } from "../ui/dialog";
import { Badge, Card, Empty, Load, Pager, Problem, Table } from "../ui/parts";

const amount = (it: Erasure): string => `${plural(it.records, "record")} and ${plural(it.dead_letters, "dead letter")}`;
const explain = (targets: Erasure["pending"]): string => targets.map((it) => `${it.target}: ${it.reason}`).join("; ");

function erase(stream: string): void {
  const path = v1(["streams", stream, "erasures"]);
  ask({
    title: `Erase from ${stream}`,
    verb: "Review",
    text: "The records go for good, with their copies and dead letters.",
    fields: [
      { name: "by", label: "Find them by", options: ["Key", "Message id"] },
      { name: "value", label: "Key or message id", isExact: true },
    ],
    run: async ({ by, value }) => {
      const request = by === "Key" ? { key: value } : { message_id: value };
      const plan = await change<Erasure>("POST", path, { ...request, dry_run: true });
      const places = plan.streams.map((it) => it.stream).join(", ") || stream;
      const text = (
        <>
          <p>{`This removes ${amount(plan)} from ${places}, and any more of “${value}” that arrive before you confirm.`}</p>
          {plan.unreached.length > 0 && <Problem>Out of reach is {explain(plan.unreached)}</Problem>}
        </>
      );
      return twice("Erase these records", text, stream, async (reason) => {
        const started = await change<Erasure>("POST", path, { ...request, reason });
        return `Erasing ${amount(started)}.`;
      });
    },
  });
}

export function Erasures({ stream: { name } }: { stream: Stream }): JSX.Element {
  const path = v1(["streams", name, "erasures"], { page: route.use().query.page });
  const action = (
    <Action kind="quiet-danger" onClick={() => erase(name)}>
      Erase records
    </Action>
  );
  return (
    <Card title="Erasures" actions={action}>
      <Load from={useLoad<Page<"erasures", Erasure>>(path)}>
        {({ erasures, next_page }) => (
          <>
            <Table
              rows={erasures}
              id={(it) => String(it.id)}
              empty={<Empty command={`mq cli erase ${name} --key KEY --dry-run`}>Nothing has been erased.</Empty>}
              columns={[
                ["Started (UTC)", (it) => time(it.started_at), "mono"],
                ["By", (it) => words(it.kind)],
                ["Records", (it) => count(it.records), "number"],
                ["Dead letters", (it) => count(it.dead_letters), "number"],
                ["Waits for", (it) => explain(it.pending) || "–", "wrap"],
                ["Out of reach", (it) => explain(it.unreached) || "–", "fill wrap"],
                ["State", (it) => <Badge state={it.state} />],
              ]}
            />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
