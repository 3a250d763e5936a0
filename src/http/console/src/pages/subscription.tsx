import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { attempt, purge } from "../commands";
import { count, duration, plural, time } from "../format";
import { parseWhole } from "../input";
import { route } from "../route";
import type { DeadLetter, Delivery, Page, Subscription } from "../types";
import { Action, ask, askTwice, REASON } from "../ui/dialog";
import { Badge, Card, Empty, Facts, Load, MessageLink, Pager, Problem, Stats, Table } from "../ui/parts";
import { Payload } from "../ui/records";
import { ConsumerHeader, type ConsumerName, pathOf } from "./consumers";
import { Jobs } from "./subscription-jobs";

const GONE = "Nothing was done: that is no dead letter any more.";

function DeadLetters({ of, info }: { of: ConsumerName; info: Subscription }): JSX.Element {
  const [path, page] = [[...pathOf(of), "dead-letters"], route.use().query.page];
  const { dead_letters: total, dead_letter_end_offsets: end_offsets } = info;
  const redrive = async (request: object, reason?: string): Promise<string> => {
    const { redriven, remaining } = await change<{ redriven: number; remaining: number }>(
      "POST",
      v1([...path, "redrive"]),
      request,
      { reason },
    );
    const left = remaining ? ` The queue has no room for ${count(remaining)} more; redrive them later.` : "";
    return redriven || remaining ? `Redrove ${plural(redriven, "dead letter")}.${left}` : GONE;
  };
  const discard = ({ id, record }: DeadLetter): void =>
    askTwice(
      `Discard dead letter ${id}`,
      `Message ${record.message_id} is never delivered to this subscription again.`,
      id,
      async (reason) => {
        const { discarded } = await change<{ discarded: number }>(
          "POST",
          v1([...path, "discard"]),
          { ids: [id] },
          { reason },
        );
        return discarded ? `Discarded dead letter ${id}.` : GONE;
      },
    );
  const redriveAll = (): void =>
    ask({
      title: `Redrive ${plural(total, "dead letter")}`,
      verb: "Redrive",
      text: "They are delivered again, to this subscription only. Those that arrive from now on stay.",
      fields: [
        { name: "rate", label: "Records a second", hint: "All at once, if left empty", isOptional: true },
        REASON,
      ],
      run: ({ rate, reason }) =>
        redrive({ end_offsets, records_per_second: rate ? parseWhole(rate, "The rate") : undefined }, reason),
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
  // It holds payloads, so it is read again at once only when some have come or gone.
  const loaded = useLoad<Page<"dead_letters", DeadLetter> & { total: number }>(
    v1(path, { page, max_records: 25 }),
    15_000,
    undefined,
    `${total} ${end_offsets}`,
  );
  const none = (all: number): string => {
    if (!all) return "There are no dead letters.";
    return page ? "None are left on this page." : `${plural(all, "dead letter")} hidden while in quarantine.`;
  };
  return (
    <Card title="Dead letters" actions={actions}>
      <Load from={loaded}>
        {({ dead_letters, next_page, total }) => (
          <>
            <Table
              rows={dead_letters}
              id={(it) => it.id}
              empty={<Empty>{none(total)}</Empty>}
              columns={[
                ["Given up (UTC)", (it) => time(it.dead_lettered_at), "mono"],
                ["Message id", (it) => <MessageLink id={it.record.message_id} />, "clip"],
                ["Attempts", (it) => it.attempts, "number"],
                ["Reason", (it) => it.reason, "wrap"],
                ["Payload", (it) => <Payload record={it.record} />, "fill"],
                [
                  "Actions",
                  (it) => (
                    <>
                      <Action onClick={() => attempt(redrive({ ids: [it.id] }))}>Redrive</Action>
                      <Action kind="quiet-danger" onClick={() => discard(it)}>
                        Discard
                      </Action>
                    </>
                  ),
                  "buttons",
                ],
              ]}
            />
            <Pager next={next_page}>{`${count(dead_letters.length)} of ${count(total)}`}</Pager>
          </>
        )}
      </Load>
    </Card>
  );
}

function Deliveries({ of }: { of: ConsumerName }): JSX.Element {
  const path = v1([...pathOf(of), "deliveries"], { page: route.use().query.deliveries, max_records: 50 });
  return (
    <Card title="In flight or waiting to retry">
      <Load from={useLoad<Page<"deliveries", Delivery>>(path)}>
        {({ deliveries, next_page }) => (
          <>
            <Table
              rows={deliveries}
              id={(it) => `${it.partition}:${it.offset}`}
              empty={<Empty>No delivery is open{route.value.query.deliveries && " on this page"}.</Empty>}
              columns={[
                ["State", (it) => <Badge state={it.state} />],
                ["Message id", (it) => <MessageLink id={it.message_id} />, "clip"],
                ["Consumer", (it) => it.consumer_id ?? "–", "clip"],
                ["Attempt", (it) => it.attempt, "number"],
                ["Age", (it) => duration(it.age_ms), "number"],
                ["Last failure", (it) => it.reason ?? "–", "fill wrap"],
              ]}
            />
            <Pager
              next={next_page}
              name="deliveries"
            >{`${count(deliveries.length)} on this page${next_page ? ", and there are more" : ""}`}</Pager>
          </>
        )}
      </Load>
    </Card>
  );
}

function Dealing({ info: { push, fair_by_key, max_in_flight_per_key: cap } }: { info: Subscription }): JSX.Element {
  const turns = cap ? `take turns, each with at most ${count(cap)} in flight` : "take turns";
  return (
    <Card title="Delivery">
      {push?.obstacle && <Problem>{push.obstacle}</Problem>}
      <Facts
        of={[
          ["Keys", fair_by_key ? turns : undefined],
          ["Pushed to", push?.url],
          ["Posts at a time", push && count(push.concurrency)],
          ["Timeout", push && duration(push.timeout_ms)],
        ]}
      />
    </Card>
  );
}

export function SubscriptionPage(of: ConsumerName): JSX.Element {
  return (
    <Load from={useLoad<Subscription>(v1(pathOf(of)))}>
      {(it) => (
        <>
          <ConsumerHeader of={of} state={it.state}>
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
              ["Cancelled", count(it.cancelled)],
              ["Lost", count(it.lost)],
              ["Holds records", it.holds_records ? "yes" : "no"],
            ]}
          />
          {(it.push || it.fair_by_key) && <Dealing info={it} />}
          <DeadLetters of={of} info={it} />
          <Deliveries of={of} />
          <Jobs of={of} />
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
