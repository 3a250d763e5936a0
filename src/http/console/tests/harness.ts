// The real binary, and Chromium.

import assert from "node:assert/strict";
import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { type Browser, chromium, type Page } from "playwright-core";

export const ADMIN_KEY = "the-key-of-the-first-administrator";
const MQ = process.env.MQ_BIN ?? new URL("../../../../target/debug/mq", import.meta.url).pathname;

export function launchBrowser(): Promise<Browser> {
  const executablePath =
    process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

/** A loopback address that nothing else uses. */
export const privateHost = (): string => `127.${randomInt(1, 255)}.${randomInt(255)}.${randomInt(1, 255)}`;

export class Broker {
  url = "";
  private process?: ChildProcess;
  private readonly home = mkdtempSync(join(tmpdir(), "mq-console-"));

  /** Waits until it prints the console's link. */
  async run(args: string[]): Promise<this> {
    const child = spawn(MQ, [...args, "--listen", this.url.split("//")[1] ?? "127.0.0.1:0"], {
      stdio: ["ignore", "pipe", "ignore"],
    });
    this.process = child;
    for await (const line of createInterface(child.stdout)) {
      const url = line.match(/(https?:\S+)\/console/)?.[1];
      if (url) return Object.assign(this, { url });
    }
    throw new Error("the broker did not start");
  }

  serve(more: string[] = []): Promise<this> {
    writeFileSync(join(this.home, "key"), ADMIN_KEY);
    return this.run([
      "serve",
      "--data-dir",
      join(this.home, "data"),
      "--auth-mode",
      "api-key",
      "--admin-key-file",
      join(this.home, "key"),
      ...more,
    ]);
  }

  /** With a certificate that signs itself. */
  serveTls(): Promise<this> {
    const [cert, key] = [join(this.home, "cert.pem"), join(this.home, "key.pem")];
    const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost".split(" ");
    execFileSync("openssl", [...request, "-out", cert, "-keyout", key], { stdio: "ignore" });
    return this.serve(["--tls-cert", cert, "--tls-key", key]);
  }

  signal(name: "SIGSTOP" | "SIGCONT"): void {
    this.process?.kill(name);
  }

  /** Three nodes. */
  static cluster(): Promise<Broker[]> {
    const host = privateHost();
    const peers = [9111, 9112, 9113].map((port) => `${host}:${port}`);
    return Promise.all(
      peers.map((own, number) => {
        const node = new Broker();
        return node.run([
          "serve",
          "--data-dir",
          node.home,
          "--node-id",
          `n${number}`,
          "--cluster-listen",
          own,
          "--peers",
          peers.join(),
        ]);
      }),
    );
  }

  async stop(): Promise<void> {
    if (this.process?.exitCode === null && this.process.kill()) await once(this.process, "exit");
  }

  async remove(): Promise<void> {
    await this.stop();
    rmSync(this.home, { recursive: true });
  }

  /** `path` is beneath `/v1/`. */
  async call<T = Record<string, unknown>>(method: string, path: string, body?: object, headers = {}): Promise<T> {
    const response = await fetch(`${this.url}/v1/${path}`, {
      method,
      headers: { "x-api-key": ADMIN_KEY, ...headers },
      body: body && JSON.stringify(body),
    });
    const text = await response.text();
    assert.ok(response.ok, text);
    return JSON.parse(text || "{}");
  }
}

/** What must never happen on any page: an error, a breach of the policy, a request elsewhere, or a key in an address. */
export function watch(page: Page, broker: Broker): string[] {
  const faults: string[] = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(`a script opened: ${dialog.message()}`));
  page.on(
    "console",
    (message) => /Content Security Policy|Trusted/.test(message.text()) && faults.push(message.text()),
  );
  page.on(
    "request",
    (request) =>
      (!request.url().startsWith(broker.url) || /mq_|administrator/.test(request.url() + page.url())) &&
      faults.push(request.url()),
  );
  return faults;
}
