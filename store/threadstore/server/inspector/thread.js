// The page of one thread: its header, its transcript, and the chart and panels beside it.

import { buildThreadPath, fetchJson, ignoreNotFound } from "./api.js";
import { Chart } from "./chart.js";
import { CompactionsPanel } from "./compactions.js";
import { useResource } from "./hooks.js";
import { buildLinkProps } from "./route.js";
import { RunsPanel } from "./runs.js";
import { TranscriptPane, useTranscript } from "./transcript.js";
import { Failure, formatNumber, formatTime, html, useEffect, useState } from "./ui.js";
import { ViewPanel, useView } from "./view.js";

const PANEL_LABELS = { view: "What the model sees", compactions: "Compactions", runs: "Runs and usage" };
const NARROW_TABS = [["threads", "Threads"], [null, "Transcript"], ["view", "View"], ["compactions", "Compactions"], ["runs", "Runs"]];

const Tabs = ({ id, tabs, current }) => html`
  <div id=${id} class="tabs">
    ${tabs.map(([panel, label]) => html`
      <a aria-current=${panel === current ? "true" : undefined} ...${buildLinkProps({ panel })}>${label}</a>`)}
  </div>`;

function ThreadHeader({ thread: { id, info }, viewTokens, onRefresh }) {
  const title = info?.title ?? id;
  useEffect(() => void (document.title = `${title} · threadstore`), [title]);
  const details = info
    ? [info.title && id, `revision ${info.revision}`, formatTime(info.updated_at), info.forked_from && `fork of ${info.forked_from}`]
    : [info === null && "Nothing is stored under this id. The first message creates the thread."];
  const subtitle = details.filter(Boolean).join(" · ");
  const statistics = { Messages: info?.message_count, Tokens: info?.tokens, "View tokens": viewTokens };
  return html`
    <header>
      <div class="thread-heading"><h1 dir="auto" title=${title}>${title}</h1><p title=${subtitle}>${subtitle}</p></div>
      <dl>
        ${Object.entries(statistics).map(([name, value]) => html`
          <div><dt>${name}</dt><dd>${value == null ? "–" : formatNumber(value)}</dd></div>`)}
      </dl>
      <button onClick=${onRefresh}>Refresh</button>
    </header>`;
}

/** `changeCount` increases when any client changes the thread. Every resource reloads with `thread.version`. */
export function ThreadPage({ route, changeCount, config, settings, children }) {
  const path = buildThreadPath(route.thread);
  const [refreshCount, setRefreshCount] = useState(0);
  const version = changeCount + refreshCount;
  const transcript = useTranscript(path, route, version);
  // The other reads wait until the transcript is painted, because an effect runs after the paint.
  const [isPainted, setIsPainted] = useState(false);
  const isSettled = Boolean(transcript.data || transcript.error);
  useEffect(() => void (isSettled && setIsPainted(true)), [isSettled]);
  const info = useResource(isPainted && ((signal) => fetchJson(path, { signal }).catch(ignoreNotFound)), null, version);
  const thread = {
    id: route.thread,
    path,
    version,
    info: info.data,
    /** The leaf of the displayed branch, or null if that is the transcript. */
    branchId: transcript.data?.leaf_id ?? null,
    refresh: () => setRefreshCount((count) => count + 1),
  };
  const hasTranscript = isPainted && Boolean(transcript.data);
  const view = useView(thread, route, settings, hasTranscript);
  const loadField = (resource, field) => hasTranscript && (async (signal) => (await fetchJson(`${path}/${resource}`, { signal }))[field]);
  const totals = useResource(loadField("token-totals", "totals"), null, `${transcript.data?.revision} ${refreshCount}`);
  const records = useResource(loadField("compactions", "compactions"), null, version);
  const viewData = view.list.isCurrent ? view.list.data : null;
  const panel = Object.hasOwn(PANEL_LABELS, route.panel) ? route.panel : "view";
  return html`
    <${Tabs} id="narrow-tabs" tabs=${NARROW_TABS} current=${route.panel ?? null} />
    <main>
      <${ThreadHeader} thread=${thread} viewTokens=${viewData?.tokens} onRefresh=${thread.refresh} />
      <div id="page-failures">
        ${children}<${Failure} error=${info.error} action="Could not load the thread's details." onRetry=${info.reload} />
      </div>
      <${TranscriptPane} thread=${thread} route=${route} list=${transcript} view=${view} config=${config} settings=${settings} />
      <section id="side-pane" aria-label=${PANEL_LABELS[panel]}>
        <${Chart} totals=${totals.data} records=${records.data ?? []} view=${thread.branchId ? null : viewData} />
        <${Failure} error=${totals.error} action="Could not load the chart." onRetry=${totals.reload} />
        <${Tabs} id="panel-tabs" tabs=${Object.entries(PANEL_LABELS)} current=${panel} />
        ${panel === "view" && html`<${ViewPanel} view=${view} settings=${settings} />`}
        ${panel === "compactions" && html`<${CompactionsPanel} thread=${thread} settings=${settings} records=${records} />`}
        ${panel === "runs" && html`<${RunsPanel} thread=${thread} />`}
      </section>
    </main>`;
}
