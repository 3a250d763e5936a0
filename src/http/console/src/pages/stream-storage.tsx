import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { count, size, time } from "../format";
import { parsePlace } from "../input";
import { route } from "../route";
import type { Page, Quarantined, Segment, Stream } from "../types";
import { Action, ask, askTwice, REASON } from "../ui/dialog";
import { Badge, Card, Empty, Load, MessageLink, Pager, Table, Target } from "../ui/parts";

export function Holders({ stream }: { stream: Stream }): JSX.Element {
  return (
    <Card title="Who has records kept against the limits">
      <Table
        rows={stream.holders}
        id={(it) => it.component}
        empty={<Empty>No consumer has unfinished records.</Empty>}
        columns={[
          ["Holder", (it) => <Target of={it.component} />, "fill"],
          ["Size", (it) => size(it.bytes), "number"],
          ["Of the size limit", (it) => `${Math.floor(it.share * 100)}%`, "number"],
        ]}
      />
    </Card>
  );
}

export function Segments({ stream: { name } }: { stream: Stream }): JSX.Element {
  return (
    <Card>
      <Load
        from={useLoad<Page<"segments", Segment>>(
          v1(["streams", name, "catalog"], { page: route.use().query.page }),
          5000,
        )}
      >
        {({ segments, next_page }) => (
          <>
            <Table
              rows={segments}
              id={(it) => `${it.partition}:${it.first_offset}`}
              empty={<Empty command={`mq cli publish ${name} hello`}>The first record makes the first segment.</Empty>}
              columns={[
                ["Partition", (it) => it.partition],
                ["Offsets", (it) => `${it.first_offset} – ${it.end_offset - 1}`, "mono fill"],
                ["Records", (it) => count(it.records), "number"],
                ["Size", (it) => size(it.bytes), "number"],
                ["Newest (UTC)", (it) => time(it.last_time), "mono"],
                ["Checksum", (it) => it.checksum, "mono"],
                ["Where", (it) => <Badge state={it.location} />],
              ]}
            />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}

export function Quarantine({ stream: { name } }: { stream: Stream }): JSX.Element {
  const path = ["streams", name, "quarantine"];
  const add = (): void =>
    ask({
      title: "Quarantine a record",
      verb: "Quarantine",
      text: "Consumers skip it until it is released.",
      fields: [{ name: "offset", label: "Offset", hint: "As in 0:17, or 17 for partition 0" }, REASON],
      run: async ({ offset = "", reason }) => {
        await change("POST", v1(path), { ...parsePlace(offset, "0"), reason: reason || undefined });
        return "It is in quarantine.";
      },
    });
  const release = (id: string): void =>
    ask({
      title: `Release ${id}`,
      verb: "Release",
      fields: [REASON],
      run: ({ reason }) => change("DELETE", v1([...path, id]), undefined, { reason }).then(() => `Released ${id}.`),
    });
  const discard = (id: string): void =>
    askTwice(`Discard ${id}`, "It is removed for good, with its dead letters.", id, (reason) =>
      change("POST", v1([...path, id, "discard"]), undefined, { reason }).then(() => `Discarded ${id}.`),
    );
  return (
    <Card title="Damaged or set aside" actions={<Action onClick={add}>Quarantine a record</Action>}>
      <Load from={useLoad<Page<"quarantined", Quarantined>>(v1(path, { page: route.use().query.page }), 5000)}>
        {({ quarantined, next_page }) => (
          <>
            <Table
              rows={quarantined}
              id={(it) => it.kind + it.id}
              empty={<Empty command={`mq cli quarantine add ${name} 0:17`}>Nothing is in quarantine.</Empty>}
              columns={[
                ["Offset", (it) => it.id, "mono"],
                ["Records", (it) => count(it.end_offset - it.offset), "number"],
                ["Message id", (it) => <MessageLink id={it.message_id} />, "clip"],
                ["By", (it) => it.component, "clip"],
                ["Reason", (it) => it.reason, "fill wrap"],
                [
                  "Actions",
                  (it) => (
                    <>
                      <Action onClick={() => release(it.id)}>Release</Action>
                      <Action kind="quiet-danger" onClick={() => discard(it.id)}>
                        Discard
                      </Action>
                    </>
                  ),
                  "buttons",
                ],
              ]}
            />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
