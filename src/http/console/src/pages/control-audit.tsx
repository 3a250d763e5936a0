import type { JSX } from "preact";
import { get, send, useLoad, v1 } from "../api";
import { attempt } from "../commands";
import { time } from "../format";
import { route } from "../route";
import type { AuditEvent, AuditPage } from "../types";
import { Action } from "../ui/dialog";
import { Badge, Card, Empty, Filter, Filters, Load, Pager, Table } from "../ui/parts";

const PAGE_EVENTS = 100;
const WINDOW = 2000;
const WINDOWS_A_PAGE = 25;

/** The API reads forwards, so this goes back a window at a time until a page is full. */
async function newestFirst(
  log: string | undefined,
  before: number | undefined,
  matches: (event: AuditEvent) => boolean,
): Promise<{ events: AuditEvent[]; next: number }> {
  const read = (start_offset: number, max_records: number): Promise<AuditPage> =>
    get(v1(["audit", "events"], { log, start_offset, max_records }));
  let [end, events]: [number, AuditEvent[]] = [before ?? (await read(0, 1)).end_offset, []];
  for (let turn = 0; turn < WINDOWS_A_PAGE && end > 0 && events.length <= PAGE_EVENTS; turn++) {
    const start = Math.max(0, end - WINDOW);
    const found = (await read(start, end - start)).events.filter((it) => it.offset < end && matches(it));
    [end, events] = [start, [...events, ...found.reverse()]];
  }
  return { events: events.slice(0, PAGE_EVENTS), next: (events[PAGE_EVENTS]?.offset ?? end - 1) + 1 };
}

async function download(log: string | undefined): Promise<string> {
  const response = await send(v1(["audit", "export"], { log }), { signal: new AbortController().signal });
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(await response.blob()),
    download: "audit.ndjson",
  });
  link.click();
  URL.revokeObjectURL(link.href);
  return "Exported the whole log. Check it with: mq cli audit verify";
}

export function Audit(): JSX.Element {
  const { log = "changes", principal, action, target, outcome, page } = route.use().query;
  const has = (text: string | null, part?: string): boolean => !part || (text ?? "").includes(part);
  const matches = (it: AuditEvent): boolean =>
    has(it.principal, principal) && has(it.action, action) && has(it.target, target) && has(it.outcome, outcome);
  const loaded = useLoad(location.hash, 0, () => newestFirst(log, page ? Number(page) : undefined, matches));
  return (
    <Card title="Audit log" actions={<Action onClick={() => attempt(download(log))}>Export</Action>}>
      <Filters submit="Filter">
        <Filter name="log" label="Log" options={["changes", "refusals", "traffic"]} />
        <Filter name="principal" label="Principal" />
        <Filter name="action" label="Action" />
        <Filter name="target" label="Target" />
        <Filter name="outcome" label="Outcome" options={["", "ok", "denied", "quota_exceeded", "failed"]} />
      </Filters>
      <Load from={loaded}>
        {({ events, next }) => (
          <>
            <Table
              rows={events}
              id={(it) => it.offset}
              empty={<Empty>No event matches{next > 0 && " among these; older ones are on the next page"}.</Empty>}
              columns={[
                ["Time (UTC)", (it) => time(it.at), "mono"],
                ["Principal", (it) => it.principal ?? "–", "clip"],
                ["Tenant", (it) => it.tenant ?? "–", "clip"],
                ["Action", (it) => it.action],
                ["Target", (it) => it.target, "clip"],
                ["Outcome", (it) => <Badge state={it.outcome} />],
                [
                  "Note",
                  (it) => [it.reason, it.code, it.requests && `${it.requests} ×`].filter(Boolean).join(" · "),
                  "fill wrap",
                ],
              ]}
            />
            <Pager next={next > 0 ? String(next) : null} />
          </>
        )}
      </Load>
    </Card>
  );
}
