import type { JSX } from "preact";
import { ApiError, get, useLoad, v1 } from "../api";
import { duration, time, words } from "../format";
import { href, route } from "../route";
import type { History, Message, Page, Place, Step } from "../types";
import { Badge, Card, Empty, Filter, Filters, Header, Load, Target, toneOf } from "../ui/parts";

const SHOWN_MESSAGES = 20;
const WHY: Record<string, string> = {
  delayed: "It is not due yet.",
  paused: "An operator has paused this.",
  throttled: "This is throttled, and has not got to it.",
  filtered_out: "Its filter does not match, so it will never get it.",
  behind_key: "An earlier record of the same key is not settled.",
  no_consumer: "Nobody is asking for records here.",
  backlog: "Earlier records come first.",
  in_flight: "A worker has it, and has not answered.",
  retrying: "Its last attempt failed, and it waits for the next.",
  held: "This can't go on; the flow map says why.",
  quarantined: "It is in quarantine until someone releases it.",
  awaiting_reply: "The service has not replied.",
  dead_lettered: "It was given up on, and waits to be redriven or discarded.",
};

/** An id that finds nothing, or a search that the viewer may not make, leaves the other to answer. */
function nothing(error: unknown): undefined {
  if (error instanceof ApiError && error.code === "message_not_found") return undefined;
  throw error;
}

async function find(id: string): Promise<History[]> {
  const history = (of: string): Promise<History | undefined> =>
    get<History>(v1(["messages", of, "history"])).catch(nothing);
  const related = get<Page<"records", Message>>(v1(["messages"], { correlation_id: id })).then(
    (page) => page.records.map((it) => it.message_id),
    () => [],
  );
  const ids = [...new Set([id, ...(await related)])].slice(0, SHOWN_MESSAGES + 1);
  return (await Promise.all(ids.map(history))).filter((it) => it !== undefined);
}

function At({ place: { stream, partition, offset } }: { place: Place }): JSX.Element {
  return (
    <a class="mono" href={href(["streams", stream, "records"], { partition, offset })}>
      {stream} {partition}:{offset}
    </a>
  );
}

/** A dead letter is settled as far as the broker goes, but it does wait for a person. */
function deadLetters(steps: Step[]): History["waiting"] {
  const last = new Map(steps.map((it) => [`${it.component} ${it.partition}:${it.offset}`, it]));
  return [...last.values()].filter((it) => it.step === "dead_lettered").map((it) => ({ ...it, reason: it.step }));
}

function Journey({ history: { message_id, steps, waiting } }: { history: History }): JSX.Element {
  const [start, pending] = [Date.parse(steps[0]?.at ?? ""), [...deadLetters(steps), ...waiting]];
  return (
    <div class="journey">
      <Card title={message_id} actions={<span class="note">{time(steps[0]?.at)} UTC</span>}>
        <ol class="timeline">
          {steps.map((it, index) => (
            <li key={index} class={toneOf(it.step)}>
              <time class="mono note" dateTime={it.at} title={time(it.at)}>
                +{duration(Date.parse(it.at) - start)}
              </time>
              <div>
                <strong>{words(it.step)}</strong> <Target of={it.component} />
                <span class="note">
                  {[
                    it.principal && `by ${it.principal}`,
                    it.consumer_id && `to ${it.consumer_id}`,
                    it.attempt && `attempt ${it.attempt}`,
                  ]
                    .filter(Boolean)
                    .map((text) => ` · ${text}`)}
                </span>
                {it.reason && <p class="reason">{it.reason}</p>}
              </div>
              <At place={it} />
            </li>
          ))}
        </ol>
      </Card>
      <Card title="Where it is now">
        {pending.length ? (
          <ul class="waiting">
            {pending.map((it, index) => (
              <li key={index}>
                <Badge state={it.reason} />
                <Target of={it.component} />
                <p>
                  {WHY[it.reason]}
                  {it.until && ` Until ${time(it.until)} UTC.`}
                </p>
              </li>
            ))}
          </ul>
        ) : (
          <Empty>Nobody is waiting for it.</Empty>
        )}
      </Card>
    </div>
  );
}

function Journeys({ id }: { id: string }): JSX.Element {
  const none = (
    <Card>
      <Empty>No record that you may see has this message id or correlation id. Retention may have removed it.</Empty>
    </Card>
  );
  return (
    <Load from={useLoad(id, 3000, find)}>
      {(all) => (all.length ? all.map((it) => <Journey key={it.message_id} history={it} />) : none)}
    </Load>
  );
}

export function TracePage(): JSX.Element {
  const id = route.use().query.id?.trim();
  return (
    <>
      <Header title="Trace" note="Where is my message?" />
      <div class="prominent">
        <Filters submit="Trace">
          <Filter name="id" label="Message id or correlation id" />
        </Filters>
      </div>
      {id ? (
        <Journeys id={id} />
      ) : (
        <Card>
          <Empty command="mq cli publish STREAM hello --json">
            Paste an id to see each step that the message took, and who has not got it yet. Every publish answers with
            one.
          </Empty>
        </Card>
      )}
    </>
  );
}
