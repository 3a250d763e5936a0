import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { count } from "../format";
import { href, route } from "../route";
import type { AmqpQueue, Exchange, ExchangeBinding, Page } from "../types";
import { Card, Empty, Load, Pager, Table } from "../ui/parts";

const listed = (all: Record<string, unknown>): string =>
  Object.entries(all)
    .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
    .join(" ") || "–";

export function Bindings({ exchange }: { exchange: string }): JSX.Element {
  const path = v1(["exchanges", exchange, "bindings"]);
  return (
    <Card title={`Bindings of ${exchange}`}>
      <Load from={useLoad<Page<"bindings", ExchangeBinding>>(path)}>
        {({ bindings, next_page }) => (
          <>
            <Table
              rows={bindings}
              id={(it) => JSON.stringify(it)}
              empty={<Empty command="mq cli exchange bind EXCHANGE --queue NAME">Nothing is bound to it.</Empty>}
              columns={[
                ["Routing key", (it) => it.routing_key || "–", "mono wrap"],
                ["Arguments", (it) => listed(it.arguments), "mono wrap"],
                ["Goes to", (it) => (it.queue === null ? `exchange ${it.exchange}` : `queue ${it.queue}`), "fill wrap"],
              ]}
            />
            {next_page && <p class="line note">There are more. mq cli exchange show lists all.</p>}
          </>
        )}
      </Load>
    </Card>
  );
}

export function Exchanges(): JSX.Element {
  const { page, select } = route.use().query;
  return (
    <>
      {select && <Bindings exchange={select} />}
      <Card title="AMQP exchanges">
        <Load from={useLoad<Page<"exchanges", Exchange>>(v1(["exchanges"], { page }))}>
          {({ exchanges, next_page }) => (
            <>
              <Table
                rows={exchanges}
                id={(it) => it.name}
                empty={<Empty command="mq cli exchange create NAME">There is none that you may see.</Empty>}
                columns={[
                  [
                    "Exchange",
                    (it) => <a href={href(["control", "exchanges"], { page, select: it.name })}>{it.name}</a>,
                    "wrap",
                  ],
                  ["Type", (it) => it.type],
                  ["Arguments", (it) => listed(it.arguments), "fill mono wrap"],
                  ["Bindings", (it) => count(it.bindings), "number"],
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

export function Queues(): JSX.Element {
  const path = v1(["queues"], { page: route.use().query.page });
  return (
    <Card title="AMQP queues">
      <Load from={useLoad<Page<"queues", AmqpQueue>>(path)}>
        {({ queues, next_page }) => (
          <>
            <Table
              rows={queues}
              id={(it) => it.name}
              empty={<Empty command="mq cli queue create NAME">No client has declared a queue.</Empty>}
              columns={[
                ["Queue", (it) => <a href={href(["streams", it.stream])}>{it.name}</a>, "wrap"],
                ["Type", (it) => it.type],
                ["Arguments", (it) => listed(it.arguments), "fill mono wrap"],
                ["Ready", (it) => count(it.ready), "number"],
                ["Unacked", (it) => count(it.in_flight), "number"],
                ["Consumers", (it) => count(it.consumers), "number"],
              ]}
            />
            <Pager next={next_page} />
          </>
        )}
      </Load>
    </Card>
  );
}
