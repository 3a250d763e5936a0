// The commands that several pages offer.

import type { JSX } from "preact";
import { type Conditions, change, get, toApiError, v1 } from "./api";
import { plural } from "./format";
import { parsePlace, parseTime, parseWhole } from "./input";
import { parseTarget } from "./route";
import { Action, ask, askTwice, REASON, tell } from "./ui/dialog";

interface Outcome {
  state: string;
  records?: number;
  end_offsets?: number[];
  sites?: { site: string; purged: boolean; reason?: string }[];
}

export function control(command: string, target: string, more: object = {}): Promise<Outcome> {
  return change("POST", v1(["control", "commands"]), { command, target, ...more });
}

export function steer(verb: string, target: string): void {
  ask({
    title: `${verb} ${target}`,
    verb,
    fields: [REASON],
    run: async ({ reason }) =>
      `${target} is ${(await control(verb.toLowerCase(), target, { reason: reason || undefined })).state}.`,
  });
}

export function Switch({ target, isOff }: { target: string; isOff: boolean }): JSX.Element {
  const [on, off] = parseTarget(target).kind === "detour" ? ["Enable", "Disable"] : ["Resume", "Pause"];
  return <Action onClick={() => steer(isOff ? on : off, target)}>{isOff ? on : off}</Action>;
}

export async function purge(target: string): Promise<void> {
  try {
    const { records: max_records = 0, end_offsets, sites = [] } = await control("purge", target, { dry_run: true });
    const noun = target.startsWith("dead-letters:") ? "dead letter" : "record";
    const what = target.startsWith("subscription:")
      ? `The subscription gives up ${plural(max_records, noun)} for good.`
      : `This removes ${plural(max_records, noun)} for good${sites.map((it) => `, also at site ${it.site}`).join("")}.`;
    askTwice(`Purge ${target}`, `${what} What arrives from now on stays.`, parseTarget(target).name, async (reason) => {
      const { records = 0, sites = [] } = await control("purge", target, {
        confirm: target,
        reason,
        end_offsets,
        max_records,
      });
      const kept = sites.filter((it) => !it.purged).map((it) => ` Site ${it.site} still has them: ${it.reason}.`);
      return `Purged ${plural(records, noun)}.${kept.join("")}`;
    });
  } catch (error) {
    ask({ title: `${target} can't be purged`, text: toApiError(error).message });
  }
}

/** `path` is beneath `/v1`. */
export function remove(
  target: string,
  text: string,
  path: string[],
  more: Conditions & { after?: () => void } = {},
): void {
  askTwice(`Delete ${target}`, text, parseTarget(target).name, async (reason) => {
    await change("DELETE", v1(path), undefined, { ...more, reason });
    more.after?.();
    return `Deleted ${target}.`;
  });
}

export function seek(target: string, path: string[]): void {
  ask({
    title: `Seek ${target}`,
    verb: "Seek",
    text: "Records from there on are delivered afresh, and those before are skipped.",
    fields: [
      {
        name: "to",
        label: "To",
        hint: "start, end, an offset such as 5 or 0:5, or a time in UTC such as 2030-01-31 12:00:00",
      },
      { name: "partition", label: "Partition", hint: "All, if left empty", isOptional: true },
      REASON,
    ],
    run: async ({ to = "", partition, reason }) => {
      const only = partition ? parseWhole(partition, "The partition") : undefined;
      const place = /^(start|end)$/i.test(to)
        ? { to }
        : /^[\d,_:\s]+$/.test(to)
          ? parsePlace(to, partition)
          : { time: parseTime(to) };
      if ("offset" in place && only !== undefined && place.partition !== only)
        throw new Error(`${to} is not in partition ${only}; leave the partition empty.`);
      await change("POST", v1([...path, "seek"]), { partition: only, ...place }, { reason });
      return `Moved ${target}.`;
    },
  });
}

const typeFilter = (type?: string): object | undefined => (type ? { type } : undefined);
const TYPE = { name: "type", label: "Only this type", hint: "Such as order.*", isOptional: true };

/** `name`, or that with the first number that makes it free. */
function unused(name: string, isTaken: (name: string) => boolean): string {
  let number = 1;
  while (isTaken(number > 1 ? `${name}-${number}` : name)) number++;
  return number > 1 ? `${name}-${number}` : name;
}

/** The tap comes first, so that one that is refused leaves no stream behind. */
async function createTap(name: string, to: string, settings: object): Promise<void> {
  const { etag } = await change<{ etag: string }>("PUT", v1(["taps", name]), settings, { isNew: true });
  try {
    await get(v1(["streams", to])).catch(() => change("PUT", v1(["streams", to]), {}));
  } catch (error) {
    await change("DELETE", v1(["taps", name]), undefined, { etag });
    throw error;
  }
}

/** `targets` are the flows that are known to exist. */
export function addTap(stream: string, targets: string[]): void {
  ask({
    title: `Tap ${stream}`,
    verb: "Tap",
    text: "New records are copied to another stream for an hour. The stream itself is not affected.",
    fields: [
      { name: "name", label: "Name", value: unused(`${stream}.tap`, (it) => targets.includes(`tap:${it}`)) },
      { name: "to", label: "Copy to", value: `${stream}.tapped`, hint: "It is created if need be" },
      TYPE,
    ],
    run: async ({ name = "", to = "", type }) => {
      await createTap(name, to, {
        stream,
        to_stream: to,
        filter: typeFilter(type),
        expires_in_ms: 3_600_000,
      });
      return `Tapping ${stream} into ${to}.`;
    },
  });
}

export function addDetour(stream: string, targets: string[]): void {
  ask({
    title: `Detour ${stream}`,
    verb: "Detour",
    text: "Each record is checked before it is stored.",
    fields: [
      { name: "name", label: "Name", value: unused(`${stream}.check`, (it) => targets.includes(`detour:${it}`)) },
      TYPE,
      {
        name: "schema",
        label: "JSON Schema",
        hint: "If left empty, records are only logged",
        isLong: true,
        isOptional: true,
      },
      { name: "on_failure", label: "On failure", options: ["quarantine", "reject", "pass"] },
    ],
    run: async ({ name = "", type, schema, on_failure }) => {
      const steps = [schema?.trim() ? { validate: { schema: JSON.parse(schema) } } : { log: {} }];
      await change(
        "PUT",
        v1(["detours", name]),
        { stream, steps, on_failure, filter: typeFilter(type) },
        { isNew: true },
      );
      return `detour:${name} is ${(await control("enable", `detour:${name}`)).state}.`;
    },
  });
}

export function attempt(work: Promise<string>): void {
  work.then(tell, (error) => ask({ title: "That did not work", text: toApiError(error).message }));
}
