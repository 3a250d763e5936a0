// What the broker says needs attention.

import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { time, words } from "../format";
import type { Attention, Concern } from "../types";
import { Badge, Card, Table, Target } from "./parts";

export function Concerns({ of, empty }: { of: Concern[]; empty?: JSX.Element }): JSX.Element {
  return (
    <Table
      rows={of}
      id={(it) => `${it.kind} ${it.target} ${of.indexOf(it)}`}
      empty={empty}
      columns={[
        ["Severity", (it) => <Badge state={it.severity} />],
        ["What", (it) => words(it.kind)],
        ["Where", (it) => <Target of={it.target} />],
        ["Why", (it) => it.message, "fill wrap"],
        ["Time (UTC)", (it) => time(it.since).slice(0, 19), "mono"],
      ]}
    />
  );
}

/** Those of one stream or consumer, if it has any. */
export function OwnConcerns({ target }: { target: string }): JSX.Element | null {
  const concerns = useLoad<Attention>(v1(["attention"], { target })).data?.concerns;
  return concerns?.length ? (
    <Card title="Needs attention">
      <Concerns of={concerns} />
    </Card>
  ) : null;
}
