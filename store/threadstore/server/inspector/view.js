// The panel that shows the view: the messages that the model receives.

import { fetchJson } from "./api.js";
import { Message, PREVIEW_CHARACTERS, VisibilityTag, classifySpans, formatMessageNumber, getVisibility } from "./message.js";
import { buildIndexChanges, buildLinkProps, navigate } from "./route.js";
import { formatCount, formatNumber, html, useMemo } from "./ui.js";
import { WindowedList, useWindow } from "./windowed-list.js";

const START = { index: 0 };
const NOTE = { label: "added by compaction", tone: "violet" };

/** Return the window of the view that `route` selects, with the `spans` of the transcript. */
export function useView(thread, route, settings, isEnabled) {
  const isLast = route.view !== "current";
  const query = { last: isLast, branch_id: thread.branchId, model: (!isLast && settings.model) || null };
  const headers = isLast ? {} : settings.headers;
  const fetchRange = (range, signal) =>
    fetchJson(`${thread.path}/view/parts`, { query: { ...query, ...range }, headers, signal });
  const loadWindow = (range, signal) => fetchRange({ ...range, max_characters: PREVIEW_CHARACTERS }, signal);
  const list = useWindow(isEnabled && loadWindow, START, [query, headers], thread.version);
  const spans = useMemo(() => (list.data ? classifySpans(list.data) : []), [list.data]);
  return { list, spans, isLast, fetchRange };
}

function describeSize({ tokens, budget, count, is_over_budget: isOverBudget, is_last: isLast }, settings) {
  const size = budget ? `${formatNumber(tokens)} of ${formatCount(budget, "token")}` : formatCount(tokens, "token");
  // The last compactor's budget says nothing about the next request's.
  const forecast = isLast ? "Over the budget of the last compaction." : "The next turn will compact.";
  const maxTokens = Number(settings.headers["X-Max-Tokens"]);
  const calibration = !isLast && budget < maxTokens && `This model's reported usage lowers the budget from ${formatNumber(maxTokens)}.`;
  return [`${size} in ${formatCount(count, "message")}.`, calibration, isOverBudget && forecast].filter(Boolean).join(" ");
}

export function ViewPanel({ view: { list, spans, isLast, fetchRange }, settings }) {
  const { data } = list;
  function renderRow(message, _, position) {
    const visibility = message.index === null ? NOTE : getVisibility(spans, message);
    const number = message.index !== null && formatMessageNumber(message.index);
    const label = number && html`
      <a aria-label="Find ${number} in the transcript" ...${buildLinkProps(buildIndexChanges(message.index))}>${number}</a>`;
    const loadComplete = async (signal) => (await fetchRange({ start: position, limit: 1 }, signal)).messages[0];
    return html`
      <${Message} message=${message} label=${label} tone=${visibility?.tone} loadComplete=${loadComplete}
        tags=${html`<${VisibilityTag} visibility=${visibility} />`} />`;
  }
  return html`
    <div class="toolbar">
      <p id="view-size">${data && list.isCurrent && describeSize(data, settings)}</p>
      <select aria-label="Which view" value=${isLast ? "" : "current"} onChange=${(event) => navigate({ view: event.target.value })}>
        <option value="">As last compacted</option>
        <option value="current">With these settings</option>
      </select>
    </div>
    ${data?.budget && html`
      <div class="bar" aria-hidden="true">
        <i class=${data.is_over_budget ? "red" : "accent"} style=${{ width: `${(data.tokens / data.budget) * 100}%` }} />
      </div>`}
    <${WindowedList} list=${list} id="view" label="Messages in the view" noun="view" renderRow=${renderRow}
      getKey=${(message, position) => message.index ?? `note-${position}`}>
      ${data?.count === 0 && html`<p class="empty">The view is empty.</p>`}
    <//>`;
}
