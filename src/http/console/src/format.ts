const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const SPANS: [string, number][] = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
  ["ms", 1],
];
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (value: number | null | undefined): string => value?.toLocaleString("en") ?? "–";
export const compact = (value: number): string => short.format(value);
export const rate = (value: number | undefined): string => (value === undefined ? "–" : `${compact(value)}/s`);
export const plural = (value: number, noun: string): string => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (code: string): string => code.replaceAll("_", " ");
/** In UTC, as the logs and the API have it. */
export const time = (at: string | null | undefined): string =>
  at ? `${new Date(at).toISOString().replace("T", " ").slice(0, 23)}` : "–";

export function size(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZES.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${SIZES[power]}`;
}

export function duration(ms: number): string {
  const [unit, length] = SPANS.find(([, length]) => ms >= length) ?? ["ms", 1];
  return `${Number((ms / length).toFixed(1))} ${unit}`;
}

/** The units in which a field is typed. */
export const UNITS = {
  size: SIZES.map((unit, power): [string, number] => [unit, 1024 ** power]).reverse(),
  duration: SPANS,
};

/** In the largest unit that loses nothing. */
export function exactly(value: number, kind: keyof typeof UNITS): string {
  const [unit, length] = UNITS[kind].find(([, length]) => value >= length && value % length === 0) ??
    UNITS[kind].at(-1) ?? ["", 1];
  return `${value / length} ${unit}`;
}

/** Cuts each name to `length` characters, and keeps the part where it differs from the most similar. */
export function shorten(names: string[], length: number): Map<string, string> {
  const sorted = [...new Set(names)].sort();
  const shared = (name: string, other = ""): number => [...name, ""].findIndex((it, index) => it !== other[index]);
  return new Map(
    sorted.map((name, index) => {
      const differs = Math.max(shared(name, sorted[index - 1]), shared(name, sorted[index + 1]));
      const [head, room] = [Math.floor(length / 3), length - Math.floor(length / 3) - 1];
      if (name.length <= length) return [name, name];
      if (differs < length - 3) return [name, `${name.slice(0, length - 1)}…`];
      const start = Math.min(differs - 3, name.length - room);
      const rest = name.length - start > room ? `${name.slice(start, start + room - 1)}…` : name.slice(start);
      return [name, `${name.slice(0, head)}…${rest}`];
    }),
  );
}
