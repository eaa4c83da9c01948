// The compactions panel: the stored records, the one in progress, and "Compact now".

import { fetchJson } from "./api.js";
import { useAction } from "./hooks.js";
import { buildIndexChanges, buildLinkProps, navigate } from "./route.js";
import { Text } from "./text.js";
import { Failure, Tag, formatCount, formatNumber, formatTime, html } from "./ui.js";

const TRIGGER_LABELS = { threshold: "Over the budget", overflow: "The provider rejected the view", manual: "Requested" };
const MAX_VISIBLE_RANGES = 6;

const formatSize = (tokenCount, messageCount) =>
  `${formatCount(tokenCount, "token")} in ${formatCount(messageCount, "message")}`;

function Ranges({ action, ranges }) {
  const messageCount = ranges.reduce((sum, [start, stop]) => sum + stop - start, 0);
  const renderLink = ([start, stop]) => html`
    <a ...${buildLinkProps({ ...buildIndexChanges(start), branch: null })}>
      #${formatNumber(start + 1)}${stop - start > 1 && `–${formatNumber(stop)}`}
    </a>`;
  return messageCount > 0 && html`
    <p class="ranges">
      ${action} ${formatCount(messageCount, "message")}: ${ranges.slice(0, MAX_VISIBLE_RANGES).map(renderLink)}
      ${ranges.length > MAX_VISIBLE_RANGES && "…"}
    </p>`;
}

const STEP_RENDERERS = {
  "compaction:started": (record) => html`
    ${TRIGGER_LABELS[record.trigger]}: ${formatSize(record.tokens_before, record.messages_before)}${
      record.budget ? `, with a budget of ${formatNumber(record.budget)}.` : "."}`,
  "compaction:state": (record) => html`
    Now ${formatSize(record.tokens_after, record.messages_after)}.
    <${Ranges} action="Cleared or cut" ranges=${record.shortened} />
    <${Ranges} action="Removed" ranges=${record.removed} />
    ${record.used_fallback_eviction && html`<p>The strategy did not free enough, so eviction took over.</p>`}`,
  "compaction:ended": (record) => html`
    ${record.strategy} took ${formatNumber(Math.ceil(record.seconds * 1000))} ms.
    ${record.error && html`<p class="red colored">The summarizer failed: ${record.error}</p>`}`,
};

/** `steps` has `[eventType, record]` pairs. */
export const CompactionSteps = ({ steps }) => html`
  <ol class="steps">${steps.map(([type, record]) => html`<li><code>${type}</code>${STEP_RENDERERS[type]?.(record)}</li>`)}</ol>`;

const CompactionRecord = ({ record, isLatest }) => html`
  <details class="card" open=${isLatest}>
    <summary>
      <b>${formatNumber(record.tokens_before)} → ${formatCount(record.tokens_after, "token")}</b>
      <small title=${formatTime(record.started_at)}>at message ${formatNumber(record.transcript_messages)}</small>
      <${Tag} tone=${record.error ? "red" : "violet"}>${record.trigger}<//>
    </summary>
    <${CompactionSteps} steps=${Object.keys(STEP_RENDERERS).map((type) => [type, record])} />
    ${record.summary && html`<blockquote><b>Summary</b><${Text} text=${record.summary} /></blockquote>`}
  </details>`;

export function CompactionsPanel({ thread, settings, records }) {
  const compaction = useAction(async () => {
    if (settings.budgetError) throw new Error(settings.budgetError);
    const headers = { ...settings.headers, ...(settings.model && { "X-Model": encodeURIComponent(settings.model) }) };
    const { compaction: record } = await fetchJson(`${thread.path}/compactions`, { headers, body: {} }).finally(thread.refresh);
    if (record?.error) throw new Error(`The summarizer failed: ${record.error}`);
    return record ? "Compacted." : "The strategy found nothing to compact.";
  });
  function compactNow() {
    navigate({ view: "current" }, { replace: true });
    compaction.start();
  }
  return html`
    <div class="toolbar">
      <p role="status">${compaction.isPending ? "Compacting…" : compaction.result ?? "The last 20, newest first."}</p>
      <button disabled=${!thread.info?.message_count} onClick=${compactNow}>Compact now</button>
    </div>
    <${Failure} error=${compaction.error} action="Could not compact." onRetry=${compaction.retry} onDismiss=${compaction.dismiss} />
    <${Failure} error=${records.error} action="Could not load the compactions." onRetry=${records.reload} />
    <div id="compactions" class="scroll cards">
      ${records.data?.toReversed().map((record, index) => html`
        <${CompactionRecord} key=${record.started_at} record=${record} isLatest=${index === 0} />`)}
      ${records.data?.length === 0 && html`<p class="empty">None yet. A view is compacted when it exceeds the budget.</p>`}
    </div>`;
}
