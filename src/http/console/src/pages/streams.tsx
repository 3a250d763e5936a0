import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { count, duration, size } from "../format";
import { parseWhole } from "../input";
import { go, href, route } from "../route";
import type { Page, Stream } from "../types";
import { Action, ask } from "../ui/dialog";
import { Badge, Card, Empty, Filter, Filters, Header, Load, Name, Pager, Table } from "../ui/parts";

function create(): void {
  ask({
    title: "New stream",
    verb: "Create",
    fields: [
      { name: "name", label: "Name" },
      { name: "partitions", label: "Partitions", value: "1" },
      { name: "cleanup", label: "Cleanup", options: ["delete", "acked", "compact"] },
    ],
    run: async ({ name = "", partitions = "", cleanup }) => {
      await change(
        "PUT",
        v1(["streams", name]),
        { partitions: parseWhole(partitions, "Partitions"), cleanup },
        { isNew: true },
      );
      go(["streams", name]);
      return `Created ${name}.`;
    },
  });
}

export function StreamState({ of }: { of: Stream }): JSX.Element {
  return (
    <>
      <Badge state={of.paused ? "paused" : of.replica_of ? "replica" : "running"} />{" "}
      {of.protected && <Badge state="protected" />}
    </>
  );
}

export function StreamsPage(): JSX.Element {
  const { search, page } = route.use().query;
  const empty = search ? (
    <Empty>No stream has that in its name.</Empty>
  ) : (
    <Empty command="mq cli stream create orders">There are no streams that you may see.</Empty>
  );
  return (
    <>
      <Header title="Streams">
        <Filters>
          <Filter name="search" label="Part of a name" />
        </Filters>
        <Action kind="primary" onClick={create}>
          New stream
        </Action>
      </Header>
      <Card>
        <Load from={useLoad<Page<"streams", Stream>>(v1(["streams"], { search, page }))}>
          {({ streams, next_page }) => (
            <>
              <Table
                rows={streams}
                id={(it) => it.name}
                empty={empty}
                columns={[
                  [
                    "Stream",
                    (it) => (
                      <a href={href(["streams", it.name])} aria-label={it.name}>
                        <Name of={it.name} />
                      </a>
                    ),
                    "fill",
                  ],
                  ["Partitions", (it) => it.partitions, "number"],
                  ["Records", (it) => count(it.records), "number"],
                  ["Size", (it) => size(it.stored_bytes), "number"],
                  ["Retention", (it) => `${duration(it.retention.max_age_ms)} or ${size(it.retention.max_bytes)}`],
                  ["Cleanup", (it) => it.cleanup],
                  ["State", (it) => <StreamState of={it} />],
                ]}
              />
              <Pager next={next_page} />
            </>
          )}
        </Load>
      </Card>
    </>
  );
}
