import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { attempt, purge } from "../commands";
import { count, duration, parseWhole, plural, time } from "../format";
import { route } from "../route";
import type { DeadLetter, Delivery, Page, Subscription } from "../types";
import { Action, ask, REASON } from "../ui/dialog";
import { Badge, Card, Empty, Load, MessageLink, Pager, Stats, Table } from "../ui/parts";
import { Payload } from "../ui/records";
import { ConsumerHeader, type ConsumerName, pathOf } from "./consumers";

function DeadLetters({ of, total }: { of: ConsumerName; total: number }): JSX.Element {
  const path = [...pathOf(of), "dead-letters"];
  const redrive = async (request: object, reason?: string): Promise<string> =>
    `Redrove ${plural((await change<{ redriven: number }>("POST", v1([...path, "redrive"]), request, reason)).redriven, "dead letter")}.`;
  const redriveAll = (): void =>
    ask({
      title: `Redrive ${plural(total, "dead letter")}`,
      verb: "Redrive",
      text: "They are delivered again, to this subscription only.",
      fields: [
        { name: "rate", label: "Records a second", hint: "All at once, if left empty", isOptional: true },
        REASON,
      ],
      run: ({ rate, reason }) =>
        redrive({ records_per_second: rate ? parseWhole(rate, "The rate") : undefined }, reason),
    });
  const actions = total > 0 && (
    <>
      <Action kind="primary" onClick={redriveAll}>
        Redrive all
      </Action>
      <Action kind="quiet-danger" onClick={() => purge(`dead-letters:${of.stream}/${of.name}`)}>
        Purge dead letters
      </Action>
    </>
  );
  // It holds payloads, so it is read again only when the count has changed.
  const loaded = useLoad<Page<"dead_letters", DeadLetter>>(
    v1(path, { page: route.use().query.page, max_records: 25 }),
    0,
    undefined,
    total,
  );
  return (
    <Card title="Dead letters" actions={actions}>
      <Load from={loaded}>
        {({ dead_letters, next_page }) => (
          <>
            <Table
              rows={dead_letters}
              id={(it) => it.id}
              empty={<Empty>No record has been given up on.</Empty>}
              columns={[
                ["Given up (UTC)", (it) => time(it.dead_lettered_at), "mono"],
                ["Message id", (it) => <MessageLink id={it.record.message_id} />, "clip"],
                ["Attempts", (it) => it.attempts, "number"],
                ["Reason", (it) => it.reason, "wrap"],
                ["Payload", (it) => <Payload record={it.record} />, "fill"],
                [
                  "Actions",
                  (it) => <Action onClick={() => attempt(redrive({ ids: [it.id] }))}>Redrive</Action>,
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

function Deliveries({ of }: { of: ConsumerName }): JSX.Element {
  return (
    <Card title="In flight or waiting to retry">
      <Load from={useLoad<Page<"deliveries", Delivery>>(v1([...pathOf(of), "deliveries"], { max_records: 50 }))}>
        {({ deliveries }) => (
          <Table
            rows={deliveries}
            id={(it) => `${it.partition}:${it.offset}`}
            empty={<Empty>No delivery is open.</Empty>}
            columns={[
              ["State", (it) => <Badge state={it.state} />],
              ["Message id", (it) => <MessageLink id={it.message_id} />, "clip"],
              ["Consumer", (it) => it.consumer_id ?? "–", "clip"],
              ["Attempt", (it) => it.attempt, "number"],
              ["Age", (it) => duration(it.age_ms), "number"],
              ["Last failure", (it) => it.reason ?? "–", "fill wrap"],
            ]}
          />
        )}
      </Load>
    </Card>
  );
}

export function SubscriptionPage(of: ConsumerName): JSX.Element {
  return (
    <Load from={useLoad<Subscription>(v1(pathOf(of)))}>
      {(it) => (
        <>
          <ConsumerHeader of={of} isPaused={it.paused}>
            <Action kind="quiet-danger" onClick={() => purge(`subscription:${of.stream}/${of.name}`)}>
              Purge backlog
            </Action>
          </ConsumerHeader>
          <Stats
            of={[
              ["Ready", count(it.ready)],
              ["In flight", count(it.in_flight)],
              ["Delayed", count(it.delayed)],
              ["Dead letters", count(it.dead_letters)],
              ["Oldest", it.oldest_age_ms === null ? "–" : duration(it.oldest_age_ms)],
              ["Acked", count(it.acked)],
              ["Lost", count(it.lost)],
              ["Holds records", it.holds_records ? "yes" : "no"],
            ]}
          />
          <DeadLetters of={of} total={it.dead_letters} />
          <Deliveries of={of} />
          <Card title="Workers">
            <Table
              rows={it.consumers}
              id={(worker) => worker.consumer_id}
              empty={
                <Empty command={`mq cli work ${of.stream} ${of.name} -- cat`}>
                  Nobody has asked for records in the last minute.
                </Empty>
              }
              columns={[
                ["Consumer", (worker) => worker.consumer_id, "fill"],
                ["In flight", (worker) => count(worker.in_flight), "number"],
              ]}
            />
          </Card>
        </>
      )}
    </Load>
  );
}
