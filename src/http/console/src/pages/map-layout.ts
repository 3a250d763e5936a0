// Lays the flows out from left to right.

import { graphlib, layout } from "@dagrejs/dagre";
import type { ExchangeRoute, Link } from "../types";

export const BOX = { width: 168, height: 54 };

interface Point {
  x: number;
  y: number;
}
export interface Layout {
  width: number;
  height: number;
  /** By target. */
  boxes: Map<string, Point>;
  /** Each belongs to a link or an exchange. */
  edges: { id: string; target: string; path: string }[];
}

/** A detour stands before its stream, and all else after. */
function ends({ target, stream, to }: Link): [string, string][] {
  const own: [string, string] = target.startsWith("detour:")
    ? [target, `stream:${stream}`]
    : [`stream:${stream}`, target];
  return [own, ...to.map((next): [string, string] => [target, next])];
}

export function arrange(streams: string[], links: Link[], routes: ExchangeRoute[]): Layout {
  const graph = new graphlib.Graph().setGraph({ rankdir: "LR", nodesep: 18, ranksep: 38, marginx: 18, marginy: 18 });
  const edges = links.flatMap((link) => ends(link).map(([from, to]) => ({ from, to, target: link.target })));
  edges.push(...routes.map((it) => ({ ...it, target: it.from.startsWith("exchange:") ? it.from : it.to })));
  for (const id of [...edges.flatMap((it) => [it.from, it.to]), ...streams.map((name) => `stream:${name}`)])
    graph.setNode(id, { ...BOX });
  for (const { from, to } of edges) graph.setEdge(from, to, {});
  layout(graph);
  const boxes = new Map<string, Point>(
    graph.nodes().map((id) => [id, { x: graph.node(id).x - BOX.width / 2, y: graph.node(id).y - BOX.height / 2 }]),
  );
  const draw = (from: string, to: string): string => {
    const [start, end]: Point[] = [graph.node(from), graph.node(to)];
    if (!start || !end) return "";
    const half = (Math.sign(end.x - start.x) * BOX.width) / 2;
    const between: Point[] = graph.edge(from, to).points.slice(2, -2);
    const points = [{ x: start.x + half, y: start.y }, ...between, { x: end.x - half, y: end.y }];
    return points
      .map(({ x, y }, index) => {
        const last = points[index - 1];
        return last ? `C${(last.x + x) / 2},${last.y} ${(last.x + x) / 2},${y} ${x},${y}` : `M${x},${y}`;
      })
      .join("");
  };
  const { width = 0, height = 0 } = graph.graph();
  return {
    width,
    height,
    boxes,
    edges: edges.map(({ from, to, target }) => ({ id: `${from} ${to}`, target, path: draw(from, to) })),
  };
}
