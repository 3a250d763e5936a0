// What people type. Each takes what the console shows, and what the command line takes.

import { UNITS } from "./format";
import type { Grant } from "./types";

const ALL_TENANTS = "*/*";
const MORE_UNITS: Record<keyof typeof UNITS, [string, number][]> = {
  size: [["", 1], ...["KB", "MB", "GB", "TB"].map((unit, power): [string, number] => [unit, 1000 ** (power + 1)])],
  duration: [
    ["sec", 1000],
    ["second", 1000],
    ["min", 60_000],
    ["minute", 60_000],
    ["hour", 3_600_000],
    ["day", 86_400_000],
    ["week", 604_800_000],
  ],
};

const withoutSeparators = (text: string): string => text.trim().replace(/(?<=\d)[,_](?=\d{3}(?!\d))/g, "");

export function parseWhole(text: string, what: string): number {
  const digits = withoutSeparators(text);
  if (!/^\d+$/.test(digits) || !Number.isSafeInteger(Number(digits)))
    throw new Error(`${what} must be a whole number, not “${text}”`);
  return Number(digits);
}

function amountOf(text: string, kind: keyof typeof UNITS): number {
  const units = new Map([...UNITS[kind], ...MORE_UNITS[kind]].map(([name, value]) => [name.toLowerCase(), value]));
  const [plain, part] = [withoutSeparators(text).toLowerCase(), /(\d+(?:\.\d+)?)\s*([a-z]*)\s*/g];
  const parts = [...plain.matchAll(part)].map(
    ([, number, unit = ""]) =>
      Number(number) * (units.get(unit) ?? units.get(unit.replace(/(?<=...)s$/, "")) ?? Number.NaN),
  );
  const isWhole = !plain.replace(part, "") && (parts.length === 1 || (kind === "duration" && parts.length > 1));
  return isWhole ? Math.round(parts.reduce((sum, it) => sum + it)) : Number.NaN;
}

export function parseAmount(text: string, kind: keyof typeof UNITS): number {
  const value = amountOf(text, kind);
  if (Number.isSafeInteger(value)) return value;
  throw new Error(
    `“${text}” is not a ${kind}; give one such as ${kind === "size" ? "64 KiB or 10 GiB" : "30 s or 7 d"}`,
  );
}

/** A time, which is in UTC unless it says otherwise, a date, or how long ago. */
export function parseTime(text: string): string {
  const [, date, clock = "00:00", zone = "Z"] =
    text
      .trim()
      .match(/^(\d{4}-\d\d-\d\d)(?:[T\s]\s*(\d\d:\d\d(?::\d\d(?:\.\d+)?)?))?\s*(?:UTC|(Z|[+-]\d\d:\d\d))?$/i) ?? [];
  // A day that the month does not have would be taken for one of the next.
  const isDay = date && new Date(date).toJSON()?.startsWith(date);
  const at = new Date(
    isDay ? `${date}T${clock}${zone.toUpperCase()}` : Date.now() - amountOf(text.replace(/ago\s*$/, ""), "duration"),
  );
  if (!Number.isNaN(at.getTime())) return at.toISOString();
  throw new Error(`“${text}” is not a time; give one such as 2030-01-31 12:00:00, in UTC, or how long ago, as in 15m`);
}

/** When a job is to be due: after a delay, or at a time. */
export function parseDue(text: string): { delay_ms: number } | { deliver_at: string } {
  if (/^\s*\d{4}-/.test(text)) return { deliver_at: parseTime(text) };
  return { delay_ms: parseAmount(text, "duration") };
}

/** An offset, perhaps after its partition, as in `0:5`. */
export function parsePlace(text: string, partition?: string): { partition?: number; offset: number } {
  const [, own = partition, offset = ""] = text.match(/^(?:([^:]*):)?(.*)$/) ?? [];
  return { partition: own ? parseWhole(own, "The partition") : undefined, offset: parseWhole(offset, "The offset") };
}

export const showGrant = (it: Grant): string => `${it.action}:${it.all_tenants ? ALL_TENANTS : it.streams}`;

/** As in `publish,consume:orders.* admin`. The broker judges the words. */
export function parseGrants(text: string): Partial<Grant>[] {
  const plain = text
    .replace(/--grant[\s=]+|['"]/g, " ")
    .replace(/\s*:\s*/g, ":")
    .replace(/\s*,\s*/g, ",");
  const each = plain.split(/\s+/).flatMap((word) => word.match(/[^:]+(?::[^,]*)?,?|:.*/g) ?? []);
  return each.flatMap((word) => {
    const [actions = "", streams] = word.replace(/,$/, "").split(/:(.*)/);
    const scope = streams === ALL_TENANTS ? { streams: "*", all_tenants: true } : { streams };
    return actions.split(",").map((action) => ({ action, ...scope }));
  });
}

/** One `name=value` to a line. */
export function parseHeaders(text: string): Record<string, string> {
  const pairs = text
    .split("\n")
    .filter((line) => line.trim())
    .map((line) => line.split(/=(.*)/s, 2).map((it) => it.trim()));
  if (pairs.some((it) => it.length < 2)) throw new Error("Give each header as name=value, on a line of its own.");
  if (new Set(pairs.map(([name]) => name)).size < pairs.length) throw new Error("Give each header only once.");
  return Object.fromEntries(pairs);
}
