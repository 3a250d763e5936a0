import type { JSX } from "preact";
import { useLoad, v1 } from "../api";
import { compact, count, duration, rate, size } from "../format";
import { type Sample, usePulse } from "../pulse";
import { href, route } from "../route";
import type { Attention, Health, Page, Probe } from "../types";
import { Concerns } from "../ui/attention";
import { Chart } from "../ui/chart";
import { Badge, Card, Empty, Filter, Filters, Header, Load, Pager, Stats, Table, Target } from "../ui/parts";

const PAGE_CONCERNS = 12;

/** It has a request of its own, which does not wait for the consumers' counts. */
function NeedsAttention({ hasStreams }: { hasStreams: boolean }): JSX.Element {
  const { page, search } = route.use().query;
  const loaded = useLoad<Attention>(v1(["attention"], { page, search, max_records: PAGE_CONCERNS }));
  const calm = (total: number): JSX.Element => {
    if (total) return <Empty>The list has become shorter. Go to its first page.</Empty>;
    if (search) return <Empty>Nothing with that in its name needs attention.</Empty>;
    if (hasStreams) return <Empty>Nothing needs attention.</Empty>;
    return <Empty command="mq cli stream create orders">There are no streams yet.</Empty>;
  };
  const filter = (search || (loaded.data?.total ?? 0) > PAGE_CONCERNS) && (
    <Filters submit="Filter">
      <Filter name="search" label="Part of a name" />
    </Filters>
  );
  return (
    <Card title="Needs attention" actions={filter}>
      <Load from={loaded}>
        {({ concerns, total, next_page }) => (
          <>
            <Concerns of={concerns} empty={calm(total)} />
            <Pager next={next_page}>{`${count(concerns.length)} of ${count(total)}, the gravest first`}</Pager>
          </>
        )}
      </Load>
    </Card>
  );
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
  const loaded = useLoad<Page<"probes", Probe>>(v1(["probes"]), 5000);
  const empty = <Empty command="mq cli probe create NAME --stream STREAM">No probe sends test messages yet.</Empty>;
  return (
    <Card title="Probes" actions={loaded.data?.next_page && <a href={href(["control", "probes"])}>There are more</a>}>
      <Load from={loaded}>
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
        note={health && `${health.node_id} in site ${health.site}, version ${health.release.version}`}
      />
      <NeedsAttention hasStreams={loaded.data?.stream_count !== 0} />
      <Load from={loaded}>
        {(pulse) => {
          const some = pulse.unlisted_links ? ` (of ${count(pulse.links.length)} consumers and flows)` : "";
          return (
            <>
              <Stats
                of={[
                  ["Streams", count(pulse.stream_count)],
                  ["Consumers and flows", count(pulse.links.length + pulse.unlisted_links)],
                  ["Stored", `${pulse.unavailable_streams ? "at least " : ""}${size(pulse.stored_bytes)}`],
                  ["Disk free", health && size(health.storage.free_bytes)],
                  ["Actor restarts", count(health?.actors.restarts)],
                  ["Self-test", health && <Badge key="test" state={health.probes.built_in} />],
                ]}
              />
              <div class="grid">
                <Trend title="Published" samples={pulse.samples} field="published" show={rate} />
                <Trend title={`Consumed${some}`} samples={pulse.samples} field="consumed" show={rate} />
                <Trend title={`Lag${some}`} samples={pulse.samples} field="lag" show={compact} />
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
