import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { remove, Switch, seek } from "../commands";
import { count, duration, rate } from "../format";
import { isConsumer, stateOf, usePulse } from "../pulse";
import { go, hrefOf, parseTarget, route } from "../route";
import type { Group } from "../types";
import { Action } from "../ui/dialog";
import { Badge, Card, Empty, Filter, Filters, Header, Load, Stats, Table, Target } from "../ui/parts";

const SHOWN_CONSUMERS = 200;

export function ConsumersPage(): JSX.Element {
  const { stream } = route.use().query;
  const empty = (
    <Empty command={`mq cli subscription create ${stream ?? "STREAM"} NAME`}>
      There is no group or subscription that you may see.
    </Empty>
  );
  return (
    <>
      <Header title="Consumers" note="The furthest behind come first.">
        <Filters submit="Filter">
          <Filter name="stream" label="Of one stream" />
        </Filters>
      </Header>
      <Card>
        <Load from={usePulse(stream)}>
          {(pulse) => {
            const all = pulse.links
              .filter((it) => isConsumer(it) && (!stream || it.stream === stream))
              .sort((first, second) => (second.lag ?? 0) - (first.lag ?? 0));
            return (
              <>
                <Table
                  rows={all.slice(0, SHOWN_CONSUMERS)}
                  id={(it) => it.target}
                  empty={empty}
                  columns={[
                    ["Consumer", (it) => <a href={hrefOf(it.target)}>{parseTarget(it.target).name}</a>],
                    ["Kind", (it) => parseTarget(it.target).kind],
                    ["Stream", (it) => <a href={hrefOf(`stream:${it.stream}`)}>{it.stream}</a>, "fill"],
                    ["Rate", (it) => rate(pulse.rates.get(it.target)), "number"],
                    ["Lag", (it) => count(it.lag), "number"],
                    ["Dead letters", (it) => count(it.dead_letters), "number"],
                    ["State", (it) => <Badge state={stateOf(it, pulse)} />],
                  ]}
                />
                {(all.length > SHOWN_CONSUMERS || pulse.unlisted_links > 0) && (
                  <p class="line note">There are more. Name a stream to see its own.</p>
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
  isPaused,
  children,
}: {
  of: ConsumerName;
  isPaused: boolean;
  children?: JSX.Element;
}): JSX.Element {
  const target = `${of.kind}:${of.stream}/${of.name}`;
  return (
    <Header
      title={of.name}
      note={
        <>
          <Badge state={isPaused ? "paused" : "running"} /> A {of.kind} of <Target of={`stream:${of.stream}`} />
        </>
      }
    >
      <Switch target={target} isOff={isPaused} />
      <Action onClick={() => seek(target, pathOf(of))}>Seek</Action>
      {children}
      <Action
        kind="quiet-danger"
        onClick={() =>
          remove(target, "Its progress goes with it. The stream's records stay.", pathOf(of), () => go(["consumers"]))
        }
      >
        Delete
      </Action>
    </Header>
  );
}

export function GroupPage(of: ConsumerName): JSX.Element {
  return (
    <Load from={useLoad<Group>(v1(pathOf(of)))}>
      {(group) => (
        <>
          <ConsumerHeader of={of} isPaused={group.paused} />
          <Stats
            of={[
              ["Lag", count(group.lag)],
              ["Members", count(group.members.length)],
              ["Lost to retention", count(group.lost)],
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
