// The chart of transcript tokens, view tokens and the budget, by message count. Both axes are linear.

import { formatCount, formatNumber, html, useLayoutEffect, useRef, useState } from "./ui.js";

const HEIGHT = 116;
const MARGIN = { left: 40, right: 20, top: 8, bottom: 20 };
const formatCompactNumber = (value) => value.toLocaleString("en", { notation: "compact" });

function computeTicks(max, maxIntervals) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(max / maxIntervals, 1)));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((size) => max / size <= maxIntervals);
  return Array.from({ length: Math.floor(max / step) + 1 }, (_, index) => index * step);
}

function useWidth(ref) {
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setWidth(entry.contentRect.width));
    observer.observe(ref.current);
    return () => observer.disconnect();
  }, []);
  return width;
}

/**
 * `totals` has measured `[messageCount, tokens]` pairs. The view's size is stored only in each compaction record, so it
 * is drawn as a drop at each of those and a point at the end, and not as a line.
 */
export function Chart({ totals, records, view }) {
  const figure = useRef();
  const width = useWidth(figure);
  const [hovered, setHovered] = useState(null);
  const points = [[0, 0], ...(totals ?? [])];
  const [messageCount, transcriptTokens] = points.at(-1);
  // After a rewind, a record may describe a longer transcript.
  const drops = records.filter((record) => record.transcript_messages <= messageCount);
  const budget = view?.budget <= Math.max(transcriptTokens, 1) * 4 ? view.budget : null;
  const maxTokens = Math.max(10, transcriptTokens, budget, view?.tokens ?? 0, ...drops.map((record) => record.tokens_before)) * 1.05;
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const toX = (count) => left + (count / Math.max(messageCount, 1)) * (right - left);
  const toY = (tokens) => bottom - (tokens / maxTokens) * (bottom - MARGIN.top);
  const line = `M${points.map(([count, tokens]) => `${toX(count)},${toY(tokens)}`).join("L")}`;
  const [readoutCount, readoutTokens] = hovered ?? points.at(-1);
  function selectNearestPoint(event) {
    const x = event.clientX - event.currentTarget.getBoundingClientRect().left;
    setHovered(points.reduce((best, point) => (Math.abs(toX(point[0]) - x) < Math.abs(toX(best[0]) - x) ? point : best)));
  }
  const readout = `${formatCount(readoutTokens, "token")} at message ${formatNumber(readoutCount)}`;
  return html`
    <figure ref=${figure}>
      <figcaption>
        <span class="legend-item blue">Transcript</span><span class="legend-item accent">View</span>
        <span class="legend-item violet">Compaction</span>${budget && html`<span class="legend-item red">Budget</span>`}
        <output id="chart-readout" aria-live="off">${totals && readout}</output>
      </figcaption>
      ${width > 0 && totals && html`
        <svg id="chart" width=${width} height=${HEIGHT} role="img" aria-label="Transcript size: ${readout}"
          onPointerMove=${selectNearestPoint} onPointerLeave=${() => setHovered(null)}>
          ${computeTicks(maxTokens, 4).map((tokens) => html`
            <path class="grid" d="M${left},${toY(tokens)}H${right}" />
            <text class="y-tick" x=${left - 6} y=${toY(tokens)} dy="4" text-anchor="end">${formatCompactNumber(tokens)}</text>`)}
          ${computeTicks(messageCount, Math.max(width / 80, 2)).map((count) => html`
            <text x=${toX(count)} y=${HEIGHT - 5} text-anchor="middle">${formatCompactNumber(count)}</text>`)}
          <path class="area" d="${line}V${bottom}Z" />
          ${budget && html`<path class="budget" d="M${left},${toY(budget)}H${right}" />`}
          <path class="transcript" d=${line} />
          ${drops.map(({ transcript_messages: count, tokens_before: before, tokens_after: after }) => html`
            <g class="compaction">
              <title>${formatNumber(before)} to ${formatCount(after, "token")}, at message ${formatNumber(count)}</title>
              <path d="M${toX(count)},${toY(before)}V${toY(after)}" /><circle cx=${toX(count)} cy=${toY(after)} r="3.5" />
            </g>`)}
          ${view && html`<circle class="view" cx=${toX(messageCount)} cy=${toY(view.tokens)} r="4" />`}
          ${hovered && html`<circle class="cursor" cx=${toX(readoutCount)} cy=${toY(readoutTokens)} r="4" />`}
        </svg>`}
    </figure>`;
}
