import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { useLoad, v1 } from "../api";
import { addDetour, addTap, remove, Switch } from "../commands";
import { compact, count, rate, shorten, time } from "../format";
import { type Pulse, usePulse } from "../pulse";
import { href, hrefOf, parseTarget, route } from "../route";
import type { Link, Tap } from "../types";
import { Action } from "../ui/dialog";
import { Badge, Card, Empty, Filters, Header, Load, Problem, StreamFilter, toneOf } from "../ui/parts";
import { Bindings } from "./control-amqp";
import { arrange, BOX } from "./map-layout";

const DRAWN_LINKS = 120;
const NAME_CHARS = 21;
const PLURALS: Record<string, string> = { tap: "taps", detour: "detours" };

interface Node {
  target: string;
  kind: string;
  name: string;
  stream: string;
  state: string;
  lag?: number | null;
  link?: Link;
}

function describe(target: string, pulse: Pulse): Node {
  const [{ kind, name }, link] = [parseTarget(target), pulse.links.find((it) => it.target === target)];
  if (link) return { target, kind, name, stream: link.stream, state: link.state, lag: link.lag, link };
  const stream = kind === "stream" ? pulse.streams.find((it) => it.name === name) : undefined;
  const state = stream?.unavailable ? "unavailable" : stream?.paused ? "paused" : "running";
  return { target, kind, name, stream: name, state: stream ? state : "" };
}

const select = (target: string): string => href(["map"], { ...route.value.query, select: target });

function Box({
  node,
  name,
  x,
  y,
  perSecond,
}: {
  node: Node;
  name?: string;
  x: number;
  y: number;
  perSecond?: number;
}): JSX.Element {
  const { target, kind, state, lag, link } = node;
  const notes = [
    perSecond !== undefined && rate(perSecond),
    lag && `lag ${compact(lag)}`,
    link?.dead_letters && `${compact(link.dead_letters)} dead`,
  ];
  const isSelected = target === route.value.query.select;
  return (
    <a
      href={select(target)}
      aria-label={`${target} ${state}`}
      class={`box ${kind} ${toneOf(state)} ${isSelected ? "selected" : ""}`}
    >
      <g transform={`translate(${x} ${y})`}>
        <title>{target}</title>
        <rect {...BOX} rx={kind === "stream" ? 4 : 12} />
        <text x="11" y="15" class="kind">
          {kind}
        </text>
        <text x={BOX.width - 11} y="15" class="state">
          {/running|enabled/.test(state) ? "" : state}
        </text>
        <text x="11" y="31" class="name">
          {name}
        </text>
        <text x="11" y="45" class="figures">
          {notes.filter(Boolean).join(" · ")}
        </text>
      </g>
    </a>
  );
}

function Graph({ pulse, links }: { pulse: Pulse; links: Link[] }): JSX.Element {
  const linked = new Set(pulse.links.flatMap((it) => [`stream:${it.stream}`, ...it.to]));
  const routes = pulse.exchange_routes.slice(0, DRAWN_LINKS);
  const alone = pulse.streams.map((it) => it.name).filter((name) => !linked.has(`stream:${name}`));
  const { width, height, boxes, edges } = useMemo(
    () => arrange(alone, links, routes),
    [JSON.stringify([alone, routes, links.map((it) => [it.target, it.stream, it.to])])],
  );
  const names = shorten(
    [...boxes.keys()].map((it) => parseTarget(it).name),
    NAME_CHARS,
  );
  return (
    <div class="map">
      <svg viewBox={`0 0 ${width} ${height}`} style={{ minWidth: `${0.75 * width}px`, maxWidth: `${1.15 * width}px` }}>
        <title>The flow of records, from left to right</title>
        {edges.map(({ id, target, path }) => (
          <a
            key={id}
            href={select(target)}
            tabindex={-1}
            aria-label={`Edge of ${target}`}
            class={`edge ${toneOf(describe(target, pulse).state)} ${pulse.rates.get(target) ? "moving" : ""}`}
          >
            <path d={path} class="reach" />
            <path d={path} />
          </a>
        ))}
        {[...boxes].map(([target, at]) => (
          <Box
            key={target}
            node={describe(target, pulse)}
            name={names.get(parseTarget(target).name)}
            {...at}
            perSecond={pulse.rates.get(target)}
          />
        ))}
      </svg>
    </div>
  );
}

/** What a tap copies, or which records a detour checks. */
function Settings({ path }: { path: string[] }): JSX.Element | null {
  const it = useLoad<Partial<Tap>>(v1(path), 5000).data;
  if (!it) return null;
  const parts = [
    Object.keys(it.filter ?? {}).length ? `Only records that match ${JSON.stringify(it.filter)}` : "All records",
    it.to_stream && `are copied to ${it.to_stream}`,
    (it.sample ?? 1) < 1 && `with a chance of ${it.sample}`,
    it.include_payload === false && "without their payloads",
    it.expires_at && `until ${time(it.expires_at)} UTC`,
    !it.to_stream && "are checked while it is enabled",
  ];
  return <p class="line">{parts.filter(Boolean).join(" ")}.</p>;
}

function Selection({ node, pulse }: { node: Node; pulse: Pulse }): JSX.Element {
  const [perSecond, targets] = [pulse.rates.get(node.target), pulse.links.map((it) => it.target)];
  const { target, kind, name, stream, state, lag, link } = node;
  const plural = PLURALS[kind];
  if (kind === "exchange")
    return (
      <div class="pinned">
        <Bindings exchange={name} />
      </div>
    );
  const actions = state && (
    <>
      <Switch target={target} isOff={/paused|disabled/.test(state)} />
      <Action onClick={() => addTap(stream, targets)}>Tap {stream}</Action>
      <Action onClick={() => addDetour(stream, targets)}>Detour {stream}</Action>
      <a class="button" href={hrefOf(/group|subscription|replication/.test(kind) ? target : `stream:${stream}`)}>
        Open
      </a>
      {plural && (
        <Action kind="quiet-danger" onClick={() => remove(target, "The records that it stored stay.", [plural, name])}>
          Delete
        </Action>
      )}
    </>
  );
  return (
    <div class="pinned">
      <Card title={target} actions={actions}>
        <p class="line">
          {state ? (
            <>
              <Badge state={state} /> {rate(perSecond)}
              {link && `, with ${count(lag)} waiting`}
            </>
          ) : (
            "It is not in this part of the map, does not exist, or is not yours to see."
          )}
        </p>
        {link && plural && <Settings path={[plural, name]} />}
        {link?.obstacle && <Problem>{link.obstacle}</Problem>}
      </Card>
    </div>
  );
}

export function MapPage(): JSX.Element {
  const { stream, select: selected } = route.use().query;
  return (
    <>
      <Header title="Flow map" note="Choose a box or an edge to pause, resume, tap or detour it.">
        <Filters submit="Focus">
          <StreamFilter name="stream" label="Part of a name" />
        </Filters>
      </Header>
      <Load from={usePulse(stream)}>
        {(pulse) => {
          const links = pulse.links.filter((it) => !/done|cancelled/.test(it.state));
          const hidden = Math.max(0, links.length - DRAWN_LINKS) + pulse.unlisted_links;
          return (
            <>
              {selected && <Selection node={describe(selected, pulse)} pulse={pulse} />}
              <Card>
                {pulse.streams.length || links.length || pulse.exchange_routes.length ? (
                  <Graph pulse={pulse} links={links.slice(0, DRAWN_LINKS)} />
                ) : stream ? (
                  <Empty>Nothing has that in its name.</Empty>
                ) : (
                  <Empty command="mq demo">There is nothing to draw yet. For an example, run:</Empty>
                )}
                {(hidden > 0 || (!stream && pulse.stream_count > pulse.streams.length)) && (
                  <p class="line note">
                    This is a part of {count(pulse.stream_count)} streams, with what needs attention first. Focus on a
                    name to see what it is connected to.
                  </p>
                )}
              </Card>
            </>
          );
        }}
      </Load>
    </>
  );
}
