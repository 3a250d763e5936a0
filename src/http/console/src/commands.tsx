// The commands that several pages offer.

import type { JSX } from "preact";
import { change, toApiError, v1 } from "./api";
import { parseWhole, plural } from "./format";
import { parseTarget } from "./route";
import { Action, ask, askTwice, REASON, tell } from "./ui/dialog";

export function control(
  command: string,
  target: string,
  more: object = {},
): Promise<{ state: string; records?: number; sites?: { site: string; purged: boolean; reason?: string }[] }> {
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
    const { records = 0 } = await control("purge", target, { dry_run: true });
    askTwice(
      `Purge ${target}`,
      `This removes ${plural(records, "record")} for good.`,
      parseTarget(target).name,
      async (reason) => {
        const { records = 0, sites = [] } = await control("purge", target, { confirm: target, reason });
        const kept = sites.filter((it) => !it.purged).map((it) => ` Site ${it.site} still has them: ${it.reason}.`);
        return `Purged ${plural(records, "record")}.${kept.join("")}`;
      },
    );
  } catch (error) {
    ask({ title: `${target} can't be purged`, text: toApiError(error).message });
  }
}

/** `path` is beneath `/v1`. */
export function remove(target: string, text: string, path: string[], then?: () => void): void {
  askTwice(`Delete ${target}`, text, parseTarget(target).name, async (reason) => {
    await change("DELETE", v1(path), undefined, reason);
    then?.();
    return `Deleted ${target}.`;
  });
}

export function seek(target: string, path: string[]): void {
  ask({
    title: `Seek ${target}`,
    verb: "Seek",
    text: "Records from there on are delivered afresh, and those before are skipped.",
    fields: [
      { name: "to", label: "To", hint: "start, end, an offset, or a time such as 2030-01-31T12:00:00Z" },
      { name: "partition", label: "Partition", hint: "All, if left empty", isOptional: true },
      REASON,
    ],
    run: async ({ to = "", partition, reason }) => {
      const place = /^(start|end)$/i.test(to) ? { to } : /^\d+$/.test(to) ? { offset: Number(to) } : { time: to };
      await change(
        "POST",
        v1([...path, "seek"]),
        { ...place, partition: partition ? parseWhole(partition, "Partition") : undefined },
        reason,
      );
      return `Moved ${target}.`;
    },
  });
}

const typeFilter = (type?: string): object | undefined => (type ? { type } : undefined);
const TYPE = { name: "type", label: "Only this type", hint: "Such as order.*", isOptional: true };

export function addTap(stream: string): void {
  ask({
    title: `Tap ${stream}`,
    verb: "Tap",
    text: "New records are copied to another stream for an hour. The stream itself is not affected.",
    fields: [
      { name: "name", label: "Name", value: `${stream}.tap` },
      { name: "to", label: "Copy to", value: `${stream}.tapped`, hint: "It is created if need be" },
      TYPE,
    ],
    run: async ({ name = "", to = "", type }) => {
      await change("PUT", v1(["streams", to]), {});
      await change("PUT", v1(["taps", name]), {
        stream,
        to_stream: to,
        filter: typeFilter(type),
        expires_in_ms: 3_600_000,
      });
      return `Tapping ${stream} into ${to}.`;
    },
  });
}

export function addDetour(stream: string): void {
  ask({
    title: `Detour ${stream}`,
    verb: "Detour",
    text: "Each record is checked before it is stored.",
    fields: [
      { name: "name", label: "Name", value: `${stream}.check` },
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
      await change("PUT", v1(["detours", name]), { stream, steps, on_failure, filter: typeFilter(type) });
      return `detour:${name} is ${(await control("enable", `detour:${name}`)).state}.`;
    },
  });
}

export function attempt(work: Promise<string>): void {
  work.then(tell, (error) => ask({ title: "That did not work", text: toApiError(error).message }));
}
