import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { remove, Switch, seek } from "../commands";
import { count, duration, rate } from "../format";
import { isConsumer, usePulse } from "../pulse";
import { go, hrefOf, parseTarget, route } from "../route";
import type { Group, Link } from "../types";
import { OwnConcerns } from "../ui/attention";
import { Action } from "../ui/dialog";
import {
  Badge,
  Card,
  Empty,
  Filters,
  Header,
  Load,
  Name,
  Stats,
  StreamFilter,
  Table,
  Target,
  toneOf,
} from "../ui/parts";

const SHOWN_CONSUMERS = 200;

export function ConsumersPage(): JSX.Element {
  const { stream } = route.use().query;
  const empty = (
    <Empty command="mq cli subscription create STREAM NAME">
      There is no group or subscription that you may see{stream && " with that in its name or its stream's"}.
    </Empty>
  );
  return (
    <>
      <Header title="Consumers" note="Those in trouble come first, and then the furthest behind.">
        <Filters submit="Filter">
          <StreamFilter name="stream" label="Part of a name" />
        </Filters>
      </Header>
      <Card>
        <Load from={usePulse(stream)}>
          {(pulse) => {
            const isExact = pulse.streams.some((it) => it.name === stream);
            const isSought = (it: Link): boolean =>
              isExact
                ? it.stream === stream
                : `${it.stream} ${parseTarget(it.target).name}`.toLowerCase().includes(stream?.toLowerCase() ?? "");
            const trouble = (it: Link): number => Number(toneOf(it.state) === "bad");
            const all = pulse.links
              .filter((it) => isConsumer(it) && isSought(it))
              .sort((first, second) => trouble(second) - trouble(first) || (second.lag ?? 0) - (first.lag ?? 0));
            return (
              <>
                <Table
                  rows={all.slice(0, SHOWN_CONSUMERS)}
                  id={(it) => it.target}
                  empty={empty}
                  columns={[
                    [
                      "Consumer",
                      (it) => (
                        <a href={hrefOf(it.target)}>
                          <Name of={parseTarget(it.target).name} />
                        </a>
                      ),
                    ],
                    ["Kind", (it) => parseTarget(it.target).kind],
                    [
                      "Stream",
                      (it) => (
                        <a href={hrefOf(`stream:${it.stream}`)}>
                          <Name of={it.stream} />
                        </a>
                      ),
                      "fill",
                    ],
                    ["Rate", (it) => rate(pulse.rates.get(it.target)), "number"],
                    ["Lag", (it) => count(it.lag), "number"],
                    ["Dead letters", (it) => count(it.dead_letters), "number"],
                    ["State", (it) => <Badge state={it.state} />],
                  ]}
                />
                {(all.length > SHOWN_CONSUMERS || pulse.unlisted_links > 0) && (
                  <p class="line note">There are more. Give part of a name to see others.</p>
                )}
              </>
            );
          }}
        </Load>
      </Card>
    </>
  );
}

export interface ConsumerName {
  stream: string;
  kind: string;
  name: string;
}

export const pathOf = ({ stream, kind, name }: ConsumerName): string[] => ["streams", stream, `${kind}s`, name];

export function ConsumerHeader({
  of,
  state,
  children,
}: {
  of: ConsumerName;
  state: string;
  children?: JSX.Element;
}): JSX.Element {
  const target = `${of.kind}:${of.stream}/${of.name}`;
  const loss = `Its progress${of.kind === "group" ? " goes" : ", dead letters and journal go"} with it. Records that only it has kept from being removed may then go too.`;
  return (
    <>
      <Header
        title={of.name}
        note={
          <>
            <Badge state={state} /> A {of.kind} of <Target of={`stream:${of.stream}`} />
          </>
        }
      >
        <Switch target={target} isOff={state === "paused"} />
        <Action onClick={() => seek(target, pathOf(of))}>Seek</Action>
        {children}
        <Action
          kind="quiet-danger"
          onClick={() => remove(target, loss, pathOf(of), { after: () => go(["consumers"]) })}
        >
          Delete
        </Action>
      </Header>
      <OwnConcerns target={target} />
    </>
  );
}

export function GroupPage(of: ConsumerName): JSX.Element {
  return (
    <Load from={useLoad<Group>(v1(pathOf(of)))}>
      {(group) => (
        <>
          <ConsumerHeader of={of} state={group.state} />
          <Stats
            of={[
              ["Lag", count(group.lag)],
              ["Members", count(group.members.length)],
              ["Removed before it committed them", count(group.lost)],
            ]}
          />
          <Card title="Members">
            <Table
              rows={group.members}
              id={(it) => it.consumer_id}
              empty={
                <Empty command={`mq cli group consume ${of.stream} ${of.name} --follow`}>Nobody is polling.</Empty>
              }
              columns={[
                ["Consumer", (it) => it.consumer_id, "clip"],
                ["Partitions", (it) => it.partitions.join(", "), "fill wrap"],
                ["Lease left", (it) => duration(it.lease_remaining_ms), "number"],
              ]}
            />
          </Card>
          <Card title="Cursors">
            <Table
              rows={group.partitions}
              id={(it) => it.partition}
              columns={[
                ["Partition", (it) => it.partition, "fill"],
                ["Next offset", (it) => count(it.next_offset), "number"],
                ["End", (it) => count(it.end_offset), "number"],
                ["Lag", (it) => count(it.lag), "number"],
              ]}
            />
          </Card>
        </>
      )}
    </Load>
  );
}
