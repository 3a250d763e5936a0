import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { time, words } from "../format";
import { route } from "../route";
import type { Page, Transaction } from "../types";
import { Action, ask, twice } from "../ui/dialog";
import { Badge, Card, Empty, Load, Pager, Table } from "../ui/parts";

function abort({ id }: Transaction): void {
  const text = "Nobody gets its records, and its producer has to start again.";
  ask(
    twice(`Abort ${id}`, text, id, async (reason) => {
      await change("POST", v1(["transactions", id, "abort"]), undefined, { reason });
      return `Aborted ${id}.`;
    }),
  );
}

export function Transactions(): JSX.Element {
  const path = v1(["transactions"], { page: route.use().query.page });
  return (
    <Card title="Transactions">
      <Load from={useLoad<Page<"transactions", Transaction>>(path)}>
        {({ transactions, next_page }) => (
          <>
            <Table
              rows={transactions}
              id={(it) => it.id}
              empty={<Empty command="mq cli transaction list">No producer has a transactional id.</Empty>}
              columns={[
                ["Transactional id", (it) => it.id, "wrap"],
                ["Principal", (it) => it.principal],
                ["Started (UTC)", (it) => (it.started_at ? time(it.started_at) : "–"), "mono"],
                ["Streams", (it) => it.streams.map(({ stream }) => stream).join(", ") || "–", "fill wrap"],
                ["Aborted by", (it) => (it.aborted_by ? words(it.aborted_by) : "–")],
                ["State", (it) => <Badge state={it.state} />],
                [
                  "",
                  (it) =>
                    it.state === "open" && (
                      <Action kind="quiet-danger" onClick={() => abort(it)}>
                        Abort
                      </Action>
                    ),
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
