import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { Switch } from "../commands";
import { count } from "../format";
import { route } from "../route";
import type { Bridge, Page } from "../types";
import { Badge, Card, Empty, Load, Pager, Table } from "../ui/parts";

function direction({ topics, to_stream, from_stream }: Bridge): string {
  return to_stream ? `${topics.join(", ")} → ${to_stream}` : `${from_stream} → ${topics.join(", ")}`;
}

export function Bridges(): JSX.Element {
  const path = v1(["bridges"], { page: route.use().query.page });
  const none = (
    <Empty command="mq cli bridge create NAME --mqtt URL --topic FILTER --to STREAM">No MQTT broker is bridged.</Empty>
  );
  return (
    <Card title="Bridges">
      <Load from={useLoad<Page<"bridges", Bridge>>(path)}>
        {({ bridges, next_page }) => (
          <>
            <Table
              rows={bridges}
              id={(it) => it.name}
              empty={none}
              columns={[
                ["Bridge", (it) => it.name, "wrap"],
                ["MQTT broker", (it) => it.url, "wrap"],
                ["Route", direction, "wrap"],
                ["State", (it) => <Badge state={it.state} />],
                ["Connected", (it) => (it.connected ? "yes" : "no")],
                ["Messages", (it) => count(it.messages), "number"],
                ["To send", (it) => (it.from_stream ? count(it.lag) : "–"), "number"],
                ["Held by", (it) => it.obstacle ?? "–", "fill wrap"],
                ["Actions", (it) => <Switch target={`bridge:${it.name}`} isOff={it.state === "paused"} />, "buttons"],
              ]}
            />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
