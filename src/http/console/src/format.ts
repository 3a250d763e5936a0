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

export function parseAmount(text: string, kind: keyof typeof UNITS): number {
  const [, number, unit = ""] = text.trim().match(/^([\d.]+)\s*([a-z]+)$/i) ?? [];
  const value = Math.round(
    Number(number) * (UNITS[kind].find(([name]) => name.toLowerCase() === unit.toLowerCase())?.[1] ?? Number.NaN),
  );
  if (!Number.isFinite(value))
    throw new Error(
      `“${text}” is not a ${kind}; give one such as ${kind === "size" ? "64 KiB or 10 GiB" : "30 s or 7 d"}`,
    );
  return value;
}

export function parseWhole(text: string, what: string): number {
  if (!/^\d+$/.test(text.trim())) throw new Error(`${what} must be a whole number`);
  return Number(text);
}
