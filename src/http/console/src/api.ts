// Calls to the public API, under the viewer's own credential.

import { useEffect, useState } from "preact/hooks";
import { parseAnswer } from "./json";
import { address, type Query, route } from "./route";
import { Store } from "./store";
import type { Identity } from "./types";

const KEY = "mq-key";
const TIMEOUT_MS = 30_000;

export const isOffline = new Store(false);
/** `null` once the broker has asked for a credential. */
export const identity = new Store<Identity | null | undefined>(undefined);
/** Why the broker stopped taking the viewer's credential. */
export const sessionEnd = new Store("");
/** It rises with each change, so that every view loads again. */
const changes = new Store(0);

export const reload = (): void => changes.set(changes.value + 1);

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
  headers?: Record<string, string | undefined>;
  timeoutMs?: number;
}

export async function send(
  path: string,
  { reason, timeoutMs = TIMEOUT_MS, ...options }: Options = {},
): Promise<Response> {
  const [key, tenant] = [sessionStorage.getItem(KEY), path === v1(["whoami"]) ? undefined : route.value.query.tenant];
  const given = Object.entries({
    authorization: key && `Bearer ${key}`,
    "x-tenant": tenant,
    "x-reason": reason,
    ...options.headers,
  });
  const headers = given.flatMap(([name, value]): [string, string][] => (value ? [[name, asHeader(value)]] : []));
  const response = await fetch(path, {
    signal: AbortSignal.timeout(timeoutMs),
    ...options,
    headers,
    cache: "no-store",
  }).catch(() => {
    if (!options.signal?.aborted) isOffline.set(true);
    const doubt = options.method ? " The change may or may not have been made." : "";
    throw new ApiError("unreachable", `The broker does not answer.${doubt}`);
  });
  isOffline.set(false);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 401) {
    if (identity.value !== null && (key || identity.value)) sessionEnd.set(error?.message ?? "it is not accepted");
    sessionStorage.removeItem(KEY);
    identity.set(null);
  }
  throw new ApiError(error?.code ?? "unknown", error?.message ?? `The answer had status ${response.status}.`);
}

export async function get<T>(path: string, options?: Options): Promise<T> {
  return parseAnswer<T>(await (await send(path, options)).text());
}

export interface Conditions {
  reason?: string;
  /** The definition must still be as it was shown. */
  etag?: string;
  /** The definition must not exist. */
  isNew?: boolean;
  tenant?: string;
}

/** A string is sent as it is. */
export async function change<T>(method: string, path: string, body?: unknown, given: Conditions = {}): Promise<T> {
  const { reason, etag, isNew, tenant } = given;
  const headers = { "if-match": etag, "if-none-match": isNew ? "*" : undefined, ...(tenant && { "x-tenant": tenant }) };
  try {
    const response = await send(path, {
      method,
      reason,
      headers,
      body: typeof body === "string" ? body : JSON.stringify(body),
    });
    return JSON.parse((await response.text()) || "{}");
  } finally {
    // A refusal often means that the page is out of date.
    reload();
  }
}

export async function signIn(key?: string): Promise<void> {
  if (key !== undefined) sessionStorage.setItem(KEY, key.trim());
  try {
    identity.set(await get<Identity>(v1(["whoami"])));
    sessionEnd.set("");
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
  cue?: string | number,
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
