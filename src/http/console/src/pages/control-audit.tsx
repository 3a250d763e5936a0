import type { JSX } from "preact";
import { get, send, useLoad, v1 } from "../api";
import { attempt } from "../commands";
import { count, time } from "../format";
import { type Query, route } from "../route";
import type { AuditEvent, AuditPage } from "../types";
import { Action, ask } from "../ui/dialog";
import { Badge, Card, Empty, Facts, Filter, Filters, Load, Name, Pager, Table } from "../ui/parts";

/** The broker looks at a bounded number of events for each page, so a rare match may take several. */
const EMPTY_PAGES = 10;

async function newest(query: Query): Promise<AuditPage> {
  for (let [tries, start_offset] = [1, query.start_offset]; ; tries++) {
    const page = await get<AuditPage>(v1(["audit", "events"], { ...query, start_offset, newest_first: "true" }));
    if (page.events.length || page.end_of_log || tries === EMPTY_PAGES) return page;
    start_offset = page.next_offset;
  }
}

async function download(log: string | undefined): Promise<string> {
  const response = await send(v1(["audit", "export"], { log }), { signal: new AbortController().signal });
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(await response.blob()),
    download: "audit.ndjson",
  });
  link.click();
  URL.revokeObjectURL(link.href);
  return `Exported ${log ? `the log of ${log}` : "all logs"}, unfiltered. Check it with: mq cli audit verify`;
}

function open(it: AuditEvent): void {
  const facts = {
    "Time (UTC)": time(it.at),
    Principal: it.principal,
    Tenant: it.tenant,
    From: it.address,
    Route: it.route,
    Target: it.target,
    Outcome: [it.outcome, it.code].filter(Boolean).join(": "),
    Reason: it.reason,
    Requests: it.requests && count(it.requests),
    Records: it.records && count(it.records),
  };
  const text = (
    <>
      <Facts of={Object.entries(facts).filter(([, value]) => value)} />
      {it.detail && <pre>{JSON.stringify(it.detail, null, 2)}</pre>}
    </>
  );
  ask({ title: `Event ${it.offset}: ${it.action}`, text });
}

export function Audit(): JSX.Element {
  const { log, principal, action, target, outcome, page } = route.use().query;
  const loaded = useLoad(location.hash, 4000, () =>
    newest({ log, principal, action, target, outcome, start_offset: page }),
  );
  return (
    <Card title="Audit log" actions={<Action onClick={() => attempt(download(log))}>Export</Action>}>
      <Filters submit="Filter">
        <Filter name="log" label="Log" options={["", "changes", "refusals", "traffic"]} />
        <Filter name="principal" label="Principal" />
        <Filter name="action" label="Action" />
        <Filter name="target" label="Target" />
        <Filter name="outcome" label="Outcome" options={["", "ok", "denied", "quota_exceeded", "failed"]} />
      </Filters>
      <Load from={loaded}>
        {({ events, next_offset, end_of_log }) => (
          <>
            <Table
              rows={events}
              id={(it) => it.offset}
              empty={
                <Empty>No event matches{!end_of_log && " among the newest; the next page looks further back"}.</Empty>
              }
              columns={[
                ["Time (UTC)", (it) => time(it.at), "mono"],
                ["Principal", (it) => <Name of={it.principal ?? "–"} />, "clip"],
                ["Tenant", (it) => it.tenant ?? "–", "clip"],
                [
                  "Action",
                  (it) => (
                    <Action kind="payload" onClick={() => open(it)}>
                      {it.action}
                    </Action>
                  ),
                ],
                ["Target", (it) => <Name of={it.target} />, "clip"],
                ["Outcome", (it) => <Badge state={it.outcome} />],
                [
                  "Note",
                  (it) => [it.reason, it.code, it.requests && `${it.requests} ×`].filter(Boolean).join(" · "),
                  "fill wrap",
                ],
              ]}
            />
            <Pager next={end_of_log ? null : String(next_offset)} />
          </>
        )}
      </Load>
    </Card>
  );
}
