// A JSON payload as text. Parsing it would reorder its keys, drop repeated ones and round its numbers.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;

/** Parses an answer, and gives each record's JSON payload as `payload_json`, byte for byte. */
export function parseAnswer<T>(text: string): T {
  if (!text.includes('"payload":')) return JSON.parse(text);
  let [result, copied, depth, start, last] = ["", 0, 0, -1, ""];
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    if (start < 0) {
      // A text payload is left to the parser, as is a header of that name.
      if (token === ":" && last === '"payload"' && text[index + 1] !== '"') [start, depth] = [index + 1, 0];
    } else if (token === "{" || token === "[") depth++;
    else if (depth > 0 && (token === "}" || token === "]")) depth--;
    else if (depth === 0 && (token === "," || token === "}")) {
      const source = text.slice(start, index);
      if (source !== "null") {
        result += `${text.slice(copied, start)}null,"payload_json":${JSON.stringify(source)}`;
        copied = index;
      }
      start = -1;
    }
    last = token;
  }
  return JSON.parse(result + text.slice(copied));
}

/** Lays JSON out, and changes nothing but the space between its tokens. It stops after `length` characters. */
export function indent(json: string, length: number): { text: string; isCut: boolean } {
  let [text, depth, last] = ["", 0, ""];
  for (const { 0: token } of json.matchAll(TOKEN)) {
    if (text.length > length) break;
    const [opens, closes] = [last === "{" || last === "[", token === "}" || token === "]"];
    depth += Number(opens) - Number(closes);
    if (opens !== closes || last === ",") text += `\n${"  ".repeat(depth)}`;
    text += token === ":" ? ": " : token;
    last = token;
  }
  return { text: text.slice(0, length), isCut: text.length > length };
}
