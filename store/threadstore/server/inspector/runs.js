// Runs: the reply that is streaming, the Stop button, and the panel that lists runs and token usage.

import { encodePathSegment, fetchJson } from "./api.js";
import { useAction, useEventStream, useResource } from "./hooks.js";
import { Message } from "./message.js";
import { buildLinkProps } from "./route.js";
import { Failure, Tag, formatNumber, formatTime, html, useState } from "./ui.js";

const RUNS_PER_PAGE = 30;
const MAX_RUNS = 1000;
const STATUS_TONES = { queued: "amber", running: "blue", completed: "accent", failed: "red", abandoned: "red" };

export const isRunActive = ({ status }) => status === "queued" || status === "running";
export const hasRunFailed = ({ status }) => status === "failed" || status === "abandoned";
export const describeRunFailure = (run) =>
  run.status === "abandoned" ? "Its process stopped." : [run.error_type, run.error_message].filter(Boolean).join(": ");

const buildRunPath = (thread, run) => `${thread.path}/runs/${encodePathSegment(run.id)}`;
const StatusTag = ({ run }) => html`<${Tag} tone=${STATUS_TONES[run.status]}>${run.status}<//>`;

/** The reply of a running run, whichever client started it. */
export function StreamingReply({ thread, run }) {
  const [parts, setParts] = useState([]);
  const stream = useEventStream(`${buildRunPath(thread, run)}/parts`, (name, data) => {
    if (name === "end") thread.refresh();
    else if (data.parts) setParts(data.parts);
  });
  return html`
    <div id="streaming">
      <${Message} message=${{ role: "assistant", parts }} tone="blue" tags=${html`<${Tag} tone="blue">streaming<//>`}>
        ${!parts.length && html`<p class="part-label">No output yet.</p>`}
        <${Failure} error=${stream.error} action="The reply's stream was interrupted." onRetry=${stream.reconnect} />
      <//>
    </div>`;
}

/** The status of an active run, with Stop. It is apart from Send, so that a double click cannot hit both. */
export function ActiveRun({ thread, run }) {
  const cancellation = useAction(async () => {
    // This button is about to disappear.
    (document.querySelector("#text:enabled") ?? document.getElementById("transcript")).focus();
    await fetchJson(`${buildRunPath(thread, run)}/cancel`, { body: {} });
    thread.refresh();
  });
  return html`
    <div class="notice" role="status">
      <${StatusTag} run=${run} /><p title=${run.id}>Run ${run.id}</p>
      <button onClick=${() => cancellation.start()}>${cancellation.isPending ? "Stopping…" : "Stop"}</button>
    </div>
    <${Failure} error=${cancellation.error} action="Could not stop the run." onRetry=${cancellation.retry} />`;
}

const UsageTable = ({ rows }) => html`
  <table id="usage" class="card">
    <thead><tr>${["Model", "Calls", "Input", "Cached", "Output"].map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
    <tbody>
      ${rows.map((row) => html`
        <tr>
          <td>${row.model ?? "Unknown"} <small>${row.purpose}</small></td>
          ${[row.call_count, row.input_tokens, row.cached_input_tokens, row.output_tokens].map((count) => html`
            <td>${formatNumber(count)}</td>`)}
        </tr>`)}
    </tbody>
  </table>`;

function RunCard({ run }) {
  const seconds = run.finished_at && (new Date(run.finished_at) - new Date(run.created_at)) / 1000;
  return html`
    <div class="card run">
      <div>
        <${StatusTag} run=${run} />
        <small>${formatTime(run.created_at)}${run.finished_at && ` · ${seconds.toFixed(1)} s`}</small>
        ${run.leaf_id && html`<a ...${buildLinkProps({ branch: run.leaf_id, message: run.leaf_id, at: null })}>Show</a>`}
      </div>
      <code>${run.id}</code>
      ${hasRunFailed(run) && html`<p class="red colored">${describeRunFailure(run)}</p>`}
    </div>`;
}

export function RunsPanel({ thread }) {
  const [limit, setLimit] = useState(RUNS_PER_PAGE);
  const runs = useResource((signal) => fetchJson(`${thread.path}/runs`, { query: { limit }, signal }), limit, thread.version);
  const usageQuery = { thread: thread.id, group_by: "model,purpose" };
  const usage = useResource((signal) => fetchJson("usage", { query: usageQuery, signal }), null, thread.version);
  const usageRows = usage.data?.usage;
  const mayHaveMore = runs.data && (runs.data.runs.length === limit || !runs.isCurrent) && limit < MAX_RUNS;
  return html`
    <div id="runs" class="scroll cards">
      <h3>Token usage</h3>
      <${Failure} error=${usage.error} action="Could not load the usage." onRetry=${usage.reload} />
      ${usageRows && (usageRows.length ? html`<${UsageTable} rows=${usageRows} />` : html`<p class="empty">None was recorded.</p>`)}
      <h3>Runs</h3>
      <${Failure} error=${runs.error} action="Could not load the runs." onRetry=${runs.reload} />
      ${runs.data?.runs.map((run) => html`<${RunCard} key=${run.id} run=${run} />`)}
      ${runs.data?.runs.length === 0 && html`<p class="empty">None yet.</p>`}
      ${mayHaveMore && html`
        <button class="load-more" onClick=${() => setLimit(Math.min(limit * 2, MAX_RUNS))}>More runs</button>`}
    </div>`;
}
