// The view is in the address's fragment, so each can be linked to. A key never is.

import { Store } from "./store";

export type Query = Record<string, string | number | undefined | null>;
export interface Route {
  parts: string[];
  query: Record<string, string | undefined>;
}

function decode(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function current(): Route {
  const [path = "", ...rest] = location.hash.slice(1).split("?");
  return {
    parts: path.split("/").filter(Boolean).map(decode),
    query: Object.fromEntries(new URLSearchParams(rest.join("?"))),
  };
}

export const route = new Store(current());
addEventListener("hashchange", () => route.set(current()));

/** A path of escaped parts, and the parameters that have a value. */
export function address(parts: string[], query: Query = {}): string {
  const pairs = Object.entries(query)
    .filter(([, value]) => (value ?? "") !== "")
    .map(([name, value]) => [name, String(value)]);
  return `/${parts.map(encodeURIComponent).join("/")}${pairs.length ? `?${new URLSearchParams(pairs)}` : ""}`;
}

export function href(parts: string[], query: Query = {}): string {
  return `#${address(parts, { tenant: route.value.query.tenant, ...query })}`;
}

export function go(parts: string[], query: Query = {}): void {
  location.hash = href(parts, query);
}

/** Changes some of this view's parameters. */
export function refine(query: Query): void {
  go(route.value.parts, { ...route.value.query, ...query });
}

/** Splits a target such as `subscription:orders/mail`. */
export function parseTarget(target: string): { kind: string; stream: string; name: string } {
  const [kind = "", rest = ""] = target.split(/:(.*)/s);
  if (kind === "exchange") return { kind, stream: "", name: rest };
  const [stream = "", name = stream] = rest.split(/\/(.*)/s);
  return { kind, stream, name };
}

export function hrefOf(target: string): string {
  const { kind, stream, name } = parseTarget(target);
  if (kind === "stream") return href(["streams", name]);
  if (kind === "quarantine") return href(["streams", name, "quarantine"]);
  if (kind === "group" || kind === "subscription") return href(["consumers", stream, kind, name]);
  if (kind === "bridge") return href(["control", "bridges"]);
  if (kind === "schedule") return href(["control", "schedules"]);
  if (kind === "probe" || kind === "probes") return href(["control", "probes"]);
  if (kind === "cluster") return href(["cluster"]);
  if (kind === "node") return href(["control", "supervision"]);
  if (kind === "replication" || kind === "site") return href(["control", "replication"]);
  return kind === "principal" ? href(["control", "principals"]) : href(["map"], { select: target });
}
