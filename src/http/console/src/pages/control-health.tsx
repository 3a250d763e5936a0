import type { JSX } from "preact";
import { change, useLoad, v1 } from "../api";
import { attempt, control, Switch, steer } from "../commands";
import { count, duration, time } from "../format";
import { parseAmount, parseWhole } from "../input";
import { route } from "../route";
import type { Component, Page, Probe, Replication } from "../types";
import { Chart } from "../ui/chart";
import { Action, ask, askTwice, REASON } from "../ui/dialog";
import {
  Badge,
  Card,
  Empty,
  Filter,
  Filters,
  Load,
  MessageLink,
  Name,
  Pager,
  Problem,
  Table,
  Target,
} from "../ui/parts";

const BRANCHES: [string, RegExp][] = [
  ["root", /^[^:]*$/],
  ["streams", /^stream:/],
  ["consumers", /^(group|subscription):/],
  ["flows", /:/],
];

function throttle({ target, rate }: Component): void {
  ask({
    title: `Throttle ${target}`,
    verb: "Throttle",
    fields: [
      { name: "records", label: "Records", value: String(rate?.records ?? ""), hint: "0 lifts the throttle" },
      { name: "period", label: "Per", value: `${(rate?.period_ms ?? 1000) / 1000} s`, hint: "Such as 1 s or 10 min" },
      REASON,
    ],
    run: async ({ records = "", period = "", reason }) => {
      const next = {
        records: parseWhole(records, "The number of records"),
        period_ms: parseAmount(period, "duration"),
      };
      return `${target} is ${(await control("throttle", target, { rate: next, reason: reason || undefined })).state}.`;
    },
  });
}

function Commands({ it }: { it: Component }): JSX.Element {
  return (
    <>
      {/^(?!detour|probe|schedule|bridge).*:/.test(it.target) && <Action onClick={() => throttle(it)}>Throttle</Action>}
      {it.target.includes(":") && <Switch target={it.target} isOff={/paused|disabled/.test(it.state)} />}
      <Action onClick={() => steer("Restart", it.target)}>Restart</Action>
    </>
  );
}

export function Supervision(): JSX.Element {
  const { search, page } = route.use().query;
  return (
    <Card>
      <Filters>
        <Filter name="search" label="Part of a target" />
      </Filters>
      <Load from={useLoad<Page<"components", Component>>(v1(["control", "components"], { search, page }))}>
        {({ components, next_page }) => {
          const rows = BRANCHES.flatMap((branch): (string | Component)[] => {
            const children = components.filter(
              (it) => BRANCHES.find(([, pattern]) => pattern.test(it.target)) === branch,
            );
            return children.length ? [branch[0], ...children] : [];
          });
          const leaf = (show: (it: Component) => JSX.Element | string) => (row: string | Component) =>
            typeof row !== "string" && show(row);
          const name = (row: string | Component): JSX.Element =>
            typeof row === "string" ? (
              <strong>{row}</strong>
            ) : (
              <span class="leaf">{row.target.includes(":") ? <Target of={row.target} /> : row.target}</span>
            );
          return (
            <>
              <Table
                rows={rows}
                id={(row) => (typeof row === "string" ? `/${row}` : row.target)}
                empty={<Empty>No component matches.</Empty>}
                columns={[
                  ["Component", name, "fill"],
                  ["State", leaf((it) => <Badge state={it.state} />)],
                  ["Restarts", leaf((it) => count(it.restarts)), "number"],
                  ["Mailbox", leaf((it) => count(it.mailbox_depth)), "number"],
                  ["Depth", leaf((it) => count(it.state === "unavailable" ? undefined : it.depth)), "number"],
                  ["Actions", leaf((it) => <Commands it={it} />), "buttons"],
                ]}
              />
              <Pager next={next_page} />
            </>
          );
        }}
      </Load>
    </Card>
  );
}

function ProbeCard({ probe: { name, stream, expect_stream, state, status, results } }: { probe: Probe }): JSX.Element {
  const last = results.at(-1);
  return (
    <Card
      title={name}
      actions={
        <>
          <Badge state={state === "paused" ? state : status} />
          <Switch target={`probe:${name}`} isOff={state === "paused"} />
        </>
      }
    >
      <p class="line note">
        {stream} → {expect_stream}. Last sent: <MessageLink id={last?.message_id} />
      </p>
      {last?.last_step && <Problem>{last.last_step}</Problem>}
      <Chart
        label={`Latency of ${name}`}
        times={results.map((it) => Date.parse(it.at) / 1000)}
        values={results.map((it) => it.latency_ms)}
        show={duration}
      />
    </Card>
  );
}

export function Probes(): JSX.Element {
  const empty = (
    <Card>
      <Empty command="mq cli probe create NAME --stream STREAM">No probe sends test messages yet.</Empty>
    </Card>
  );
  return (
    <Load from={useLoad<Page<"probes", Probe>>(v1(["probes"], { max_records: 12, page: route.use().query.page }))}>
      {({ probes, next_page }) =>
        probes.length ? (
          <>
            <div class="grid">
              {probes.map((it) => (
                <ProbeCard key={it.name} probe={it} />
              ))}
            </div>
            <Pager next={next_page} />
          </>
        ) : (
          empty
        )
      }
    </Load>
  );
}

function promote(stream: string): void {
  askTwice(
    `Promote ${stream}`,
    "It becomes writable, and refuses its source for good. What the source has not shipped stays there.",
    stream,
    (reason) => change("POST", v1(["replication", "promote"]), { stream, reason }).then(() => `${stream} is writable.`),
  );
}

export function ReplicationStatus(): JSX.Element {
  const poll = (): void =>
    attempt(
      change<Pick<Replication, "workers">>("POST", v1(["replication", "workers", "poll"])).then(({ workers }) => {
        const ran = workers.filter((it) => it.state !== "paused");
        const failed = ran.filter((it) => it.last_error && it.last_error.at > (it.last_success_at ?? ""));
        return `Workers that ran: ${ran.length}. Failed: ${failed.length}. Paused: ${workers.length - ran.length}.`;
      }),
    );
  const none = (
    <Empty command="mq cli replication bind NAME --stream STREAM --target-site SITE --target-url URL">
      Nothing is replicated from here.
    </Empty>
  );
  return (
    <Load from={useLoad<Replication>(v1(["replication", "status"]))}>
      {({ workers, targets }) => (
        <>
          <Card title="From this site" actions={workers.length > 0 && <Action onClick={poll}>Poll now</Action>}>
            <Table
              rows={workers}
              id={(it) => it.name}
              empty={none}
              columns={[
                ["Binding", (it) => <Name of={it.name} />],
                ["Route", (it) => <Name of={`${it.stream} → ${it.target_site}`} />],
                ["State", (it) => <Badge state={it.state} />],
                [
                  "Lag",
                  (it) =>
                    it.lag_seconds === null
                      ? "unknown"
                      : `${count(it.lag_records)}, ${duration(1000 * it.lag_seconds)}`,
                  "number",
                ],
                ["Last success (UTC)", (it) => time(it.last_success_at), "mono"],
                [
                  "Last error",
                  (it) => (it.last_error ? `${time(it.last_error.at)}: ${it.last_error.message}` : "–"),
                  "fill wrap",
                ],
                [
                  "Actions",
                  (it) => <Switch target={`replication:${it.name}`} isOff={it.state === "paused"} />,
                  "buttons",
                ],
              ]}
            />
          </Card>
          <Card title="Replicas here">
            <Table
              rows={targets}
              id={(it) => it.stream}
              empty={<Empty>A binding at another site creates its replica here.</Empty>}
              columns={[
                ["Stream", (it) => <Target of={`stream:${it.stream}`} />],
                ["From", (it) => it.source_site, "fill"],
                ["Promoted (UTC)", (it) => time(it.promoted_at), "mono"],
                [
                  "Actions",
                  (it) =>
                    !it.promoted_at && (
                      <Action kind="quiet-danger" onClick={() => promote(it.stream)}>
                        Promote
                      </Action>
                    ),
                  "buttons",
                ],
              ]}
            />
          </Card>
        </>
      )}
    </Load>
  );
}
