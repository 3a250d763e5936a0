// Calls to the public API, under the viewer's own credential.

import { useEffect, useState } from "preact/hooks";
import { address, type Query, route } from "./route";
import { Store } from "./store";
import type { Identity } from "./types";

const KEY = "mq-key";
const TIMEOUT_MS = 30_000;

export const isOffline = new Store(false);
/** `null` once the broker has asked for a credential. */
export const identity = new Store<Identity | null | undefined>(undefined);
/** It rises with each change, so that every view loads again. */
const changes = new Store(0);

export class ApiError extends Error {
  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

export function toApiError(error: unknown): ApiError {
  return error instanceof ApiError
    ? error
    : new ApiError("invalid_input", error instanceof Error ? error.message : String(error));
}

export const v1 = (parts: string[], query?: Query): string => address(["v1", ...parts], query);
export const hasKey = (): boolean => sessionStorage.getItem(KEY) !== null;

/** A header takes bytes, one to a character. */
const asHeader = (text: string): string => String.fromCharCode(...new TextEncoder().encode(text.replace(/\s/g, " ")));

export interface Options {
  method?: string;
  body?: string;
  reason?: string;
  signal?: AbortSignal;
  headers?: Record<string, string>;
}

export async function send(path: string, { reason, ...options }: Options = {}): Promise<Response> {
  const [key, tenant] = [sessionStorage.getItem(KEY), path === v1(["whoami"]) ? undefined : route.value.query.tenant];
  const given = Object.entries({
    authorization: key && `Bearer ${key}`,
    "x-tenant": tenant,
    "x-reason": reason,
    ...options.headers,
  });
  const headers = given.flatMap(([name, value]): [string, string][] => (value ? [[name, asHeader(value)]] : []));
  const response = await fetch(path, {
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...options,
    headers,
    cache: "no-store",
  }).catch(() => {
    if (!options.signal?.aborted) isOffline.set(true);
    throw new ApiError("unreachable", "The broker does not answer.");
  });
  isOffline.set(false);
  if (response.ok) return response;
  if (response.status === 401) identity.set(null);
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error?.code ?? "unknown", error?.message ?? `The answer had status ${response.status}.`);
}

/** A payload's numbers keep their digits, where the browser can do that. */
export function parse<T>(text: string): T {
  const raw = (JSON as { rawJSON?: (source: string) => unknown }).rawJSON;
  if (!raw || !text.includes('"payload":')) return JSON.parse(text);
  return JSON.parse(text, (_name: string, value: unknown, context?: { source?: string }) =>
    typeof value === "number" && context?.source && context.source !== String(value) ? raw(context.source) : value,
  );
}

export async function get<T>(path: string): Promise<T> {
  return parse<T>(await (await send(path)).text());
}

/** A string is sent as it is. */
export async function change<T>(method: string, path: string, body?: unknown, reason?: string): Promise<T> {
  const response = await send(path, { method, reason, body: typeof body === "string" ? body : JSON.stringify(body) });
  changes.set(changes.value + 1);
  return parse<T>((await response.text()) || "{}");
}

export async function signIn(key?: string): Promise<void> {
  if (key !== undefined) sessionStorage.setItem(KEY, key.trim());
  try {
    identity.set(await get<Identity>(v1(["whoami"])));
  } catch (error) {
    if (key !== undefined) sessionStorage.removeItem(KEY);
    throw error;
  }
}

export function signOut(): void {
  sessionStorage.removeItem(KEY);
  location.reload();
}

export interface Loaded<T> {
  data?: T;
  error?: ApiError;
}

/** Loads `name`, again after each change or new `cue`, and every `everyMs` while the tab is shown. 0 means only once. */
export function useLoad<T>(
  name: string,
  everyMs = 2000,
  load: (name: string) => Promise<T> = get,
  cue?: unknown,
): Loaded<T> {
  const [subject, version] = [`${route.use().query.tenant} ${name}`, changes.use()];
  const [state, setState] = useState<Loaded<T> & { subject?: string }>({});
  useEffect(() => {
    let [isLive, timer] = [true, 0];
    const turn = async (isFirst: boolean): Promise<void> => {
      const next: Loaded<T> | undefined =
        isFirst || !document.hidden
          ? await load(name).then(
              (data) => ({ data }),
              (error) => ({ error: toApiError(error) }),
            )
          : undefined;
      if (!isLive) return;
      const isAway = next?.error?.code === "unreachable";
      // What was last seen stays on the screen, beneath the banner.
      if (next) setState((old) => (isAway && old.subject === subject && old.data ? old : { ...next, subject }));
      if (everyMs || isAway) timer = window.setTimeout(turn, everyMs || 2000, false);
    };
    void turn(true);
    return () => {
      isLive = false;
      clearTimeout(timer);
    };
  }, [subject, version, everyMs, cue]);
  return state.subject === subject ? state : {};
}
