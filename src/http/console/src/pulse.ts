// The overview's counters, turned into rates.

import { get, type Loaded, useLoad, v1 } from "./api";
import { route } from "./route";
import type { Link, Overview } from "./types";

const KEPT_SAMPLES = 150;

export interface Sample {
  at: number;
  published: number;
  consumed: number;
  lag: number;
  hoursLeft: number | null;
}
export interface Pulse extends Overview {
  /** Records a second, by target. */
  rates: Map<string, number>;
  samples: Sample[];
}

let last: { subject: string; pulse: Pulse } | undefined;

export const isConsumer = (link: Link): boolean => /^(group|subscription):/.test(link.target);

const counters = (it: Overview): Map<string, number> =>
  new Map([
    ...it.streams
      .filter((stream) => !stream.unavailable)
      .map((stream): [string, number] => [`stream:${stream.name}`, stream.published]),
    ...it.links
      .filter((link) => link.state !== "unavailable")
      .map((link): [string, number] => [link.target, link.passed]),
  ]);

function advance(before: Pulse | undefined, now: Overview): Pulse {
  const at = Date.parse(now.at);
  const seconds = before ? (at - Date.parse(before.at)) / 1000 : 0;
  if (!before) return { ...now, rates: new Map(), samples: [] };
  // Too short a time gives a rate that is mostly noise.
  if (seconds < 0.5) return { ...before, ...now };
  const earlier = counters(before);
  const rates = new Map(
    [...counters(now)].map(([target, value]) => [
      target,
      Math.max(0, value - (earlier.get(target) ?? value)) / seconds,
    ]),
  );
  // Totals that leave out some streams would show as a dip, and then as a peak.
  if (before.unavailable_streams || now.unavailable_streams) return { ...now, rates, samples: before.samples };
  const sample = {
    at: at / 1000,
    published: Math.max(0, now.published - before.published) / seconds,
    consumed: now.links.filter(isConsumer).reduce((sum, link) => sum + (rates.get(link.target) ?? 0), 0),
    lag: now.links.reduce((sum, link) => sum + (link.lag ?? 0), 0),
    hoursLeft: now.seconds_until_full === null ? null : now.seconds_until_full / 3600,
  };
  return { ...now, rates, samples: [...before.samples.slice(1 - KEPT_SAMPLES), sample] };
}

/** With `search`, only what is connected to a stream, consumer or flow that has it in its name. */
export function usePulse(search?: string): Loaded<Pulse> {
  return useLoad(v1(["overview"], { search }), 2000, async (path) => {
    const [subject, overview] = [`${route.value.query.tenant} ${path}`, await get<Overview>(path)];
    last = { subject, pulse: advance(last?.subject === subject ? last.pulse : undefined, overview) };
    return last.pulse;
  });
}
