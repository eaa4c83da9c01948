// The transcript pane: the messages of the open branch, what is in progress at its end, and the chat box.

import { fetchJson, ignoreNotFound } from "./api.js";
import { CompactionSteps } from "./compactions.js";
import { Composer } from "./composer.js";
import { useAction } from "./hooks.js";
import { Message, PREVIEW_CHARACTERS, VISIBILITIES, VisibilityTag, formatMessageNumber, getVisibility } from "./message.js";
import { getOutbox } from "./outbox.js";
import { buildIndexChanges, buildLinkProps, navigate, recordPosition } from "./route.js";
import { ActiveRun, StreamingReply, describeRunFailure, hasRunFailed, isRunActive } from "./runs.js";
import { buildTermPattern } from "./text.js";
import { Failure, Tag, formatNumber, html, useEffect, useMemo, useState } from "./ui.js";
import { VersionsDialog } from "./versions.js";
import { WindowedList, useWindow } from "./windowed-list.js";

const MAX_MINIMAP_SPANS = 500;
const NO_SPANS = [];

/** Load a window. If the URL names a message or branch that is gone, load what remains, with a `notice`. */
async function loadMessages(threadPath, { around, ...range }, branchId, signal) {
  const fetchWindow = (query) =>
    fetchJson(`${threadPath}/parts`, { query: { ...range, ...query, max_characters: PREVIEW_CHARACTERS }, signal });
  if (around == null && branchId == null) return fetchWindow({});
  const requested = await fetchWindow({ around, branch_id: branchId }).catch(ignoreNotFound);
  if (requested) return requested;
  const ownBranch = around != null && (await fetchWindow({ around, branch_id: around }).catch(ignoreNotFound));
  if (ownBranch) return { ...ownBranch, redirectBranchId: around };
  return { ...(await fetchWindow({})), notice: `Message ${around ?? branchId} is not in this thread. It may have been removed.` };
}

/** Return the window that `route` selects. Its `runs` arrive with it, so that a reply never renders twice. */
export function useTranscript(threadPath, route, version) {
  const target = useMemo(() => {
    const index = /^[1-9]\d{0,14}$/.test(route.at) ? Number(route.at) - 1 : null;
    return { id: route.message, index, jumpCount: route.jumpCount };
  }, [route.jumpCount]);
  async function loadWindow(query, signal) {
    const [messages, { runs }] = await Promise.all([
      loadMessages(threadPath, query, route.branch, signal),
      fetchJson(`${threadPath}/runs`, { query: { limit: 20 }, signal }),
    ]);
    return { ...messages, runs };
  }
  const list = useWindow(loadWindow, target, route.branch, version);
  const redirectBranchId = list.data?.redirectBranchId;
  useEffect(() => {
    if (redirectBranchId) navigate({ branch: redirectBranchId }, { replace: true });
  }, [redirectBranchId]);
  return list;
}

function Minimap({ spans, count }) {
  const totals = Object.entries(Object.groupBy(spans, (span) => span.visibility));
  function jumpToClick({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    navigate(buildIndexChanges(Math.max(Math.floor(((clientX - left) / width) * count), 0)));
  }
  const drawnSpans = spans.toSorted((a, b) => b.stop - b.start - (a.stop - a.start)).slice(0, MAX_MINIMAP_SPANS);
  return html`
    <div id="minimap" class="bar" aria-hidden="true" onClick=${jumpToClick}>
      ${drawnSpans.map(({ start, stop, visibility }) => html`
        <i class=${VISIBILITIES[visibility].tone}
          style=${{ left: `${(start / count) * 100}%`, width: `${((stop - start) / count) * 100}%` }} />`)}
    </div>
    <div id="legend">
      ${totals.map(([visibility, group]) => html`
        <a class="tag ${VISIBILITIES[visibility].tone}" ...${buildLinkProps(buildIndexChanges(group[0].start))}>
          ${formatNumber(group.reduce((sum, { start, stop }) => sum + stop - start, 0))} ${VISIBILITIES[visibility].label}
        </a>`)}
    </div>`;
}

function JumpForm() {
  function jumpToNumber(event) {
    event.preventDefault();
    navigate(buildIndexChanges(event.target.elements.number.valueAsNumber - 1));
  }
  return html`
    <form id="jump" onSubmit=${jumpToNumber}>
      <label>Go to # <input name="number" type="number" min="1" max="999999999" required /></label>
    </form>
    <a ...${buildLinkProps({ message: null, at: null })}>End</a>`;
}

/** "‹ 2/3 ›". It only changes the URL, so looking at a branch writes nothing. */
function BranchPager({ message: { id, sibling_ids: siblingIds } }) {
  const position = siblingIds.indexOf(id);
  const renderButton = (siblingId, label, symbol) => html`
    <button class="icon" aria-label=${label} disabled=${siblingId === undefined}
      onClick=${() => navigate({ branch: siblingId, message: siblingId, at: null })}>${symbol}</button>`;
  return siblingIds.length > 1 && html`
    <span class="pager">
      ${renderButton(siblingIds[position - 1], "Previous branch", "‹")}${position + 1}/${siblingIds.length}
      ${renderButton(siblingIds[position + 1], "Next branch", "›")}
    </span>`;
}

function InactiveBranchNotice({ thread }) {
  const activation = useAction(async () => {
    await fetchJson(`${thread.path}/switch`, { body: { to: thread.branchId } });
    document.getElementById("transcript")?.focus();
    thread.refresh();
  });
  return html`
    <div class="notice amber">
      <p>This branch is inactive.</p>
      <a ...${buildLinkProps({ branch: null, message: null, at: null })}>Show the transcript</a>
      <button onClick=${() => activation.start()}>Activate</button>
    </div>
    <${Failure} error=${activation.error} action="Could not activate the branch." onRetry=${activation.retry} />`;
}

/** What follows the last message: a compaction and a reply in progress, or the failure of the last run. */
function TranscriptEnd({ thread, data, canChat, settings }) {
  const outbox = getOutbox(thread.id);
  const { isSending, steps, failure } = outbox.useValue();
  const lastId = data.messages.at(-1)?.id ?? null;
  const [latestRun] = data.runs;
  const streamingRuns = data.runs.filter((run) => run.status === "running" && run.leaf_id === lastId);
  const hasFailed = latestRun && hasRunFailed(latestRun) && latestRun.leaf_id === lastId && !isSending;
  const error = hasFailed && (failure?.runId === latestRun.id ? failure.error : { message: describeRunFailure(latestRun) });
  // Only the chat endpoint's runs have an `input_hash`, and another program's handler cannot be run from here.
  const canRetry = canChat && !thread.branchId && latestRun?.fields.input_hash;
  async function retryRun() {
    document.getElementById("text").focus();
    await outbox.retryRun(settings, latestRun);
    thread.refresh();
  }
  return html`
    ${!data.count && html`<p class="empty">This thread has no messages.</p>`}
    ${steps.length > 0 && (isSending || streamingRuns.length > 0) && html`
      <div id="live-compaction" class="card"><${CompactionSteps} steps=${steps} /></div>`}
    ${streamingRuns.map((run) => html`<${StreamingReply} key=${run.id} thread=${thread} run=${run} />`)}
    <${Failure} error=${error} action="The reply failed." onRetry=${canRetry && retryRun} />`;
}

export function TranscriptPane({ thread, route, list, view, config, settings }) {
  const { data } = list;
  const [inspected, setInspected] = useState(null);
  const pattern = useMemo(() => buildTermPattern(route.q), [route.q]);
  const spans = view.list.isCurrent ? view.spans : NO_SPANS;

  async function loadCompleteRow(id, signal) {
    return fetchJson(`${thread.path}/parts`, { query: { around: id, limit: 1, branch_id: thread.branchId }, signal });
  }
  const renderDrafts = (parentId, nearestId) =>
    data.drafts.filter((draft) => draft.parent_id === parentId).map((draft) => html`
      <${Message} key=${draft.id} message=${draft} tone="red" tags=${html`<${Tag} tone="red">unfinished<//>`}
        loadComplete=${async (signal) => (await loadCompleteRow(nearestId, signal)).drafts.find(({ id }) => id === draft.id)} />`);
  function renderRow(message, isTarget) {
    const visibility = getVisibility(spans, message);
    const number = formatMessageNumber(message.index);
    const tags = html`
      <${BranchPager} message=${message} /><${VisibilityTag} visibility=${visibility} />
      ${message.pinned && html`<${Tag} tone="amber">pinned<//>`}
      ${message.is_edited && html`<${Tag} tone="blue">edited<//>`}
      ${message.fields.interrupted === true && html`<${Tag} tone="red">interrupted<//>`}`;
    return html`
      <${Message} message=${message} tone=${visibility?.tone} isTarget=${isTarget} tags=${tags}
        pattern=${isTarget && data.target.id != null ? pattern : null}
        label=${html`<span class="number">${number}</span>`}
        loadComplete=${async (signal) => (await loadCompleteRow(message.id, signal)).messages[0]}
        actions=${html`<button class="link action" aria-label="Versions of ${number}" onClick=${() => setInspected(message)}>Versions</button>`} />
      ${renderDrafts(message.id, message.id)}`;
  }
  const canChat = Boolean(config.data?.chat);
  return html`
    <section id="transcript-pane" aria-labelledby="transcript-title">
      <div class="pane-header"><h2 id="transcript-title">Transcript</h2><${JumpForm} /></div>
      <${Minimap} spans=${spans} count=${view.list.data?.transcript_messages ?? data?.count ?? 0} />
      ${thread.branchId && html`<${InactiveBranchNotice} thread=${thread} />`}
      ${data?.notice && html`<div class="notice amber" role="status"><p title=${data.notice}>${data.notice}</p></div>`}
      <${WindowedList} list=${list} id="transcript" label="Stored messages" noun="messages" canFollow
        renderRow=${renderRow} rowDependencies=${[spans, pattern]}
        getKey=${(message) => message.id} onScrolled=${(index) => recordPosition(thread.id, index)}>
        ${data && html`
          ${renderDrafts(null)}
          <${TranscriptEnd} thread=${thread} data=${data} canChat=${canChat} settings=${settings} />`}
      <//>
      ${data?.runs.filter(isRunActive).toReversed().slice(0, 3).map((run) => html`
        <${ActiveRun} key=${run.id} thread=${thread} run=${run} />`)}
      <${Failure} error=${config.data === undefined && config.error} action="Could not load the chat settings." onRetry=${config.reload} />
      ${config.data && html`<${Composer} thread=${thread} canChat=${canChat} settings=${settings} latestRunId=${data?.runs[0]?.id} />`}
      ${inspected && html`<${VersionsDialog} thread=${thread} message=${inspected} onClose=${() => setInspected(null)} />`}
    </section>`;
}
