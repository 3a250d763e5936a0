import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { count, duration, time, words } from "../format";
import { href, route } from "../route";
import type { Fate, History, Page, Place } from "../types";
import { Badge, Card, Empty, Filter, Filters, Header, Load, Pager, Target, toneOf } from "../ui/parts";

function At({ place: { stream, partition, offset } }: { place: Place }): JSX.Element {
  return (
    <a class="mono" href={href(["streams", stream, "records"], { partition, offset })}>
      {stream} {partition}:{offset}
    </a>
  );
}

function Fates({ of }: { of: Fate[] }): JSX.Element {
  return (
    <ul class="waiting">
      {of.map((it, index) => (
        <li key={index}>
          <div class="actions start">
            <Badge state={it.fate} />
            {it.waiting_for && it.waiting_for !== it.fate && <Badge state={it.waiting_for} />}
            <span class="mono note">{`${it.partition}:${it.offset}`}</span>
          </div>
          <Target of={it.component} />
          <p>
            {it.reason}
            {it.until && ` Until ${time(it.until)} UTC.`}
          </p>
          {it.at && <span class="mono note">{time(it.at)} UTC</span>}
        </li>
      ))}
    </ul>
  );
}

function Journey({ history: { message_id, steps, records, fates } }: { history: History }): JSX.Element {
  const start = Date.parse(steps[0]?.at ?? "");
  return (
    <div class="journey">
      <Card title={message_id} actions={steps[0] && <span class="note">{time(steps[0].at)} UTC</span>}>
        {!steps.length && <Empty>None of its steps is stored any more.</Empty>}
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
        <Fates of={[...fates, ...records]} />
      </Card>
    </div>
  );
}

function Journeys({ id }: { id: string }): JSX.Element {
  const loaded = useLoad<Page<"messages", History> & { total: number }>(
    v1(["trace"], { id, page: route.use().query.page }),
    3000,
  );
  return (
    <Load from={loaded}>
      {({ messages, total, next_page }) =>
        total ? (
          <>
            {total > 1 && <p class="note">{`Showing ${count(messages.length)} of ${count(total)} messages.`}</p>}
            {messages.map((it) => (
              <Journey key={it.message_id} history={it} />
            ))}
            <Pager next={next_page} />
          </>
        ) : (
          <Card>
            <Empty>
              In the streams that you may see, no message has this message id or correlation id. One that has been
              removed is found for as long as its history is kept, and an erased one only by its message id.
            </Empty>
          </Card>
        )
      }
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
            Paste an id to see each step that the message took, and its fate with each consumer. Every publish answers
            with one.
          </Empty>
        </Card>
      )}
    </>
  );
}
