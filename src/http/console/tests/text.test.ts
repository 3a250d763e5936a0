// The console's own parsers, without a browser.

import assert from "node:assert/strict";
import { test } from "node:test";
import { exactly, shorten, time } from "../src/format";
import { parseAmount, parseGrants, parseHeaders, parsePlace, parseTime } from "../src/input";
import { indent, parseAnswer } from "../src/json";

/** Seeded, so that a failure repeats. */
function generator(seed: number): (below: number) => number {
  let state = seed + 1;
  return (below) => {
    state = (state * 48_271) % 2_147_483_647;
    return state % below;
  };
}

function json(next: (below: number) => number, depth = 0): string {
  const atoms = ["1.10", "1e400", "true", '"payload"', '"\\"payload\\":"', '"a\\\\"', '"},]"', '"é"', "null"];
  const key = (): string => ['"payload"', '"2"', '"a"'][next(3)] ?? "";
  const some = (item: () => string): string => Array.from({ length: next(4) }, item).join(next(2) ? "," : " ,\n");
  if (depth > 0 && (depth > 3 || next(2))) return atoms[next(atoms.length)] ?? "";
  return next(2) ? `[${some(() => json(next, depth + 1))}]` : `{${some(() => `${key()}:${json(next, depth + 1)}`)}}`;
}

test("any JSON payload comes out of an answer byte for byte, and indenting changes only its spaces", () => {
  for (let seed = 0; seed < 3000; seed++) {
    const payload = json(generator(seed));
    const answer = `{"records":[{"headers":{"payload":"x"},"payload":${payload},"key":"k"},{"payload":${payload}}]}`;
    const { records } = parseAnswer<{ records: { payload_json: string }[] }>(answer);
    assert.deepEqual(
      records.map((it) => it.payload_json),
      [payload, payload],
    );
    assert.equal(indent(payload, 1e6).text.replace(/\s/g, ""), payload.replace(/\s/g, ""));
  }
});

test("what is shown can be typed", () => {
  for (let seed = 0; seed < 3000; seed++) {
    const next = generator(seed);
    const amount = next(5000) * ([1, 1000, 1024, 60_000, 2 ** 30, 86_400_000][next(6)] ?? 1);
    for (const kind of ["size", "duration"] as const) assert.equal(parseAmount(exactly(amount, kind), kind), amount);
    const at = new Date(next(2e9) * 1000 + next(1000)).toISOString();
    assert.equal(parseTime(` ${time(at)} `), at);
  }
  assert.deepEqual(parsePlace("0:1,005"), { partition: 0, offset: 1005 });
  assert.deepEqual(parseHeaders("list = a,b=c\r\n\nx=\n"), { list: "a,b=c", x: "" });
  assert.deepEqual(parseGrants("--grant 'publish, consume:orders.*' observe:*/* publish:orders:eu"), [
    { action: "publish", streams: "orders.*" },
    { action: "consume", streams: "orders.*" },
    { action: "observe", streams: "*", all_tenants: true },
    { action: "publish", streams: "orders:eu" },
  ]);
});

test("a slip is refused with its text", () => {
  assert.throws(() => parseTime("2030-02-30"), /2030-02-30/);
  assert.throws(() => parseAmount("10 GiBs 3", "size"), /10 GiBs 3/);
  assert.throws(() => parseAmount("30", "duration"), /such as 30 s/);
  assert.throws(() => parsePlace("0:-1"), /-1/);
});

test("names that are cut still differ", () => {
  const names = ["01", "02", "12"].map((it) => `warehouse-eu-west-${it}-picking-and-packing-line`);
  assert.equal(new Set(shorten(names, 21).values()).size, 3);
});
