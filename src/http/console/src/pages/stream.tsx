import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { purge, remove, Switch } from "../commands";
import { count, duration, size } from "../format";
import { go, href } from "../route";
import type { Stream } from "../types";
import { OwnConcerns } from "../ui/attention";
import { Action } from "../ui/dialog";
import { Header, Load, Stats, Tabs } from "../ui/parts";
import { Erasures } from "./stream-erasures";
import { editSettings, publish } from "./stream-forms";
import { Browse, Search } from "./stream-records";
import { Holders, Quarantine, Segments } from "./stream-storage";
import { Tail } from "./stream-tail";
import { StreamState } from "./streams";

const TABS: Record<string, (props: { stream: Stream }) => JSX.Element> = {
  records: Browse,
  search: Search,
  tail: Tail,
  segments: Segments,
  holders: Holders,
  quarantine: Quarantine,
  erasures: Erasures,
};

export function StreamPage({ name, tab = "records" }: { name: string; tab?: string }): JSX.Element {
  const [target, Tab] = [`stream:${name}`, (Object.hasOwn(TABS, tab) && TABS[tab]) || Browse];
  const links = (
    <>
      <a href={href(["map"], { stream: name })}>Flow map</a>{" "}
      <a href={href(["consumers"], { stream: name })}>Consumers</a>
    </>
  );
  return (
    <Load from={useLoad<Stream>(v1(["streams", name]))}>
      {(stream) => (
        <>
          <Header
            title={name}
            note={
              <>
                <StreamState of={stream} /> {links}
              </>
            }
          >
            <Action kind="primary" onClick={() => publish(name)}>
              Publish
            </Action>
            <Action onClick={() => editSettings(stream)}>Settings</Action>
            <Switch target={target} isOff={stream.paused} />
            <Action kind="quiet-danger" onClick={() => purge(target)}>
              Purge
            </Action>
            <Action
              kind="quiet-danger"
              onClick={() =>
                remove(target, "Its records, groups and subscriptions go with it.", ["streams", name], {
                  etag: stream.etag,
                  after: () => go(["streams"]),
                })
              }
            >
              Delete
            </Action>
          </Header>
          <OwnConcerns target={target} />
          <Stats
            of={[
              ["Records", count(stream.records)],
              ["Size", size(stream.stored_bytes)],
              ["Partitions", stream.partitions],
              ["Age limit", duration(stream.retention.max_age_ms)],
              ["Size limit", size(stream.retention.max_bytes)],
              ["Cleanup", stream.cleanup],
            ]}
          />
          <Tabs base={["streams", name]} tabs={Object.keys(TABS)} current={tab} />
          <Tab stream={stream} />
        </>
      )}
    </Load>
  );
}
