import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { compact } from "../format";

const HEIGHT = 150;
const LEAST_SECONDS = 30;

/** A canvas takes no CSS variable, so each colour is read from the page when it is drawn. */
function colour(variable: string): string {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(${variable})`;
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

/** `times` are in seconds. */
export function Chart({
  label,
  times,
  values,
  show = compact,
}: {
  label: string;
  times: number[];
  values: (number | null)[];
  show?: (value: number) => string;
}): JSX.Element {
  const [element, plot] = [useRef<HTMLDivElement>(null), useRef<uPlot | undefined>(undefined)];
  useEffect(() => {
    const parent = element.current;
    if (!parent) return;
    const axis = {
      stroke: () => colour("--muted"),
      font: "11px system-ui, sans-serif",
      ticks: { show: false },
      gap: 6,
    };
    const chart = new uPlot(
      {
        width: parent.clientWidth,
        height: HEIGHT,
        padding: [10, 24, 0, 0],
        legend: { show: false },
        cursor: { show: false },
        scales: {
          x: { range: (_, first, last) => [Math.min(first, last - LEAST_SECONDS), last] },
          y: { range: (_, __, most) => [0, Math.max(1, (most ?? 0) * 1.15)] },
        },
        axes: [
          {
            ...axis,
            grid: { show: false },
            size: 26,
            space: 90,
            values: (_, all) => all.map((at) => new Date(at * 1000).toISOString().slice(11, 19)),
          },
          { ...axis, grid: { stroke: () => colour("--line"), width: 1 }, size: 58, values: (_, all) => all.map(show) },
        ],
        series: [
          {},
          {
            stroke: () => colour("--accent"),
            fill: () => colour("--accent-wash"),
            width: 1.75,
            points: { show: false },
          },
        ],
      },
      [[], []],
      parent,
    );
    const observer = new ResizeObserver(() => chart.setSize({ width: parent.clientWidth, height: HEIGHT }));
    observer.observe(parent);
    plot.current = chart;
    return () => {
      observer.disconnect();
      chart.destroy();
    };
  }, []);
  useEffect(() => plot.current?.setData([times, values]), [times, values]);
  return <div class="chart" ref={element} role="img" aria-label={label} />;
}
