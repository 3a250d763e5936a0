import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { compact, count, duration, plural, rate, size, words } from "../format";
import { type Pulse, type Sample, stateOf, usePulse } from "../pulse";
import { href, hrefOf } from "../route";
import type { Health, Page, Probe } from "../types";
import { Chart } from "../ui/chart";
import { Badge, Card, Empty, Header, Load, Stats, Table, Target, toneOf } from "../ui/parts";

const SHOWN_CONCERNS = 12;
const WARNINGS = /records_held|stream_filling|dead_letters_near_limit/;

interface Concern {
  state: string;
  subject: string;
  text: string;
  link?: string;
}

/** The gravest first. */
function concerns(health: Health | undefined, pulse: Pulse): Concern[] {
  const all: Concern[] = [];
  const add = (state: string, subject: string, text: string, link?: string): number =>
    all.push({ state, subject, text, link });
  for (const it of health?.storage.problems ?? [])
    if (!/repaired|unknown_file/.test(it.kind))
      add(WARNINGS.test(it.kind) ? "degraded" : "failed", words(it.kind), it.message);
  const { nodes = 0, nodes_up = 0, leaderless_shards, under_replicated_shards } = health?.cluster ?? {};
  if (nodes_up < nodes)
    add("down", "cluster", `${nodes - nodes_up} of ${nodes} nodes can't be reached.`, href(["cluster"]));
  if (leaderless_shards)
    add("leaderless", "cluster", `${plural(leaderless_shards, "shard")} without a leader.`, href(["cluster"]));
  if (under_replicated_shards)
    add(
      "under_replicated",
      "cluster",
      `${plural(under_replicated_shards, "shard")} short of a replica.`,
      href(["cluster"]),
    );
  for (const it of health?.actors.parked ?? [])
    add("parked", it, "It kept crashing, and has been stopped.", href(["control", "supervision"]));
  for (const it of health?.probes.failing ?? []) add("failed", "probe", it, href(["control", "probes"]));
  if (health?.security.reload_failed)
    add("degraded", "security", "A changed certificate, trust or key file can't be used.");
  if ((pulse.seconds_until_full || Number.POSITIVE_INFINITY) < 4 * 3600)
    add("degraded", "disk", `At this pace it is full in ${duration(1000 * (pulse.seconds_until_full ?? 0))}.`);
  for (const { name } of pulse.streams.filter((it) => it.paused))
    add("paused", `stream:${name}`, "Publishes are refused.", hrefOf(`stream:${name}`));
  for (const link of pulse.links) {
    const state = stateOf(link, pulse);
    if (/bad|warn/.test(toneOf(state)))
      add(state, link.target, link.obstacle ?? `${plural(link.lag ?? 0, "record")} waiting.`, hrefOf(link.target));
    if (link.dead_letters)
      add("dead_lettered", link.target, `${plural(link.dead_letters, "dead letter")} to look at.`, hrefOf(link.target));
  }
  return all.sort((first, second) => toneOf(first.state).localeCompare(toneOf(second.state)));
}

function Trend({
  title,
  samples,
  field,
  show,
}: {
  title: string;
  samples: Sample[];
  field: keyof Sample;
  show: (value: number) => string;
}): JSX.Element {
  const now = samples.at(-1)?.[field];
  return (
    <Card
      title={title}
      actions={<strong class="figure">{now === undefined ? "…" : now === null ? "not filling" : show(now)}</strong>}
    >
      <Chart label={title} times={samples.map((it) => it.at)} values={samples.map((it) => it[field])} show={show} />
    </Card>
  );
}

function Probes(): JSX.Element {
  const empty = <Empty command="mq cli probe create NAME --stream STREAM">No probe sends test messages yet.</Empty>;
  return (
    <Card title="Probes">
      <Load from={useLoad<Page<"probes", Probe>>(v1(["probes"]), 5000)}>
        {({ probes }) => (
          <Table
            rows={probes}
            id={(it) => it.name}
            empty={empty}
            columns={[
              ["Probe", (it) => <Target of={`probe:${it.name}`} />],
              ["Path", (it) => `${it.stream} → ${it.expect_stream}`, "fill"],
              [
                "Latency",
                (it) => {
                  const ms = it.results.at(-1)?.latency_ms;
                  return typeof ms === "number" ? duration(ms) : "–";
                },
                "number",
              ],
              ["Status", (it) => <Badge state={it.state === "paused" ? it.state : it.status} />],
            ]}
          />
        )}
      </Load>
    </Card>
  );
}

export function OverviewPage(): JSX.Element {
  const [{ data: health }, loaded] = [useLoad<Health>("/health"), usePulse()];
  return (
    <>
      <Header
        title="Overview"
        note={
          health && (
            <>
              <Badge state={health.status} /> {health.node_id} in site {health.site}, version {health.release.version}
            </>
          )
        }
      />
      <Load from={loaded}>
        {(pulse) => {
          const all = concerns(health, pulse);
          const calm = pulse.stream_count ? (
            <Empty>Nothing needs attention.</Empty>
          ) : (
            <Empty command="mq cli stream create orders">There are no streams yet.</Empty>
          );
          return (
            <>
              <Card
                title="Needs attention"
                actions={
                  all.length > SHOWN_CONCERNS && (
                    <span class="note">
                      The first {SHOWN_CONCERNS} of {count(all.length)}
                    </span>
                  )
                }
              >
                <Table
                  rows={all.slice(0, SHOWN_CONCERNS)}
                  id={(it) => it.state + it.subject + it.link}
                  empty={calm}
                  columns={[
                    ["State", (it) => <Badge state={it.state} />],
                    ["What", (it) => (it.link ? <a href={it.link}>{it.subject}</a> : it.subject)],
                    ["Why", (it) => it.text, "fill wrap"],
                  ]}
                />
              </Card>
              <Stats
                of={[
                  ["Streams", count(pulse.stream_count)],
                  ["Consumers and flows", count(pulse.links.length + pulse.unlisted_links)],
                  ["Stored", size(pulse.stored_bytes)],
                  ["Disk free", health && size(health.storage.free_bytes)],
                  ["Actor restarts", count(health?.actors.restarts)],
                  ["Self-test", health && <Badge key="test" state={health.probes.built_in} />],
                ]}
              />
              <div class="grid">
                <Trend title="Published" samples={pulse.samples} field="published" show={rate} />
                <Trend title="Consumed" samples={pulse.samples} field="consumed" show={rate} />
                <Trend title="Lag" samples={pulse.samples} field="lag" show={compact} />
                <Trend
                  title="Until the disk is full"
                  samples={pulse.samples}
                  field="hoursLeft"
                  show={(hours) => (hours >= 48 ? `${compact(hours / 24)} d` : `${compact(hours)} h`)}
                />
              </div>
              <Probes />
            </>
          );
        }}
      </Load>
    </>
  );
}
