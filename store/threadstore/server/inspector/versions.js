// The dialog that shows a message's stored JSON, now and before each edit.

import { encodePathSegment, fetchLosslessJson } from "./api.js";
import { useResource } from "./hooks.js";
import { formatMessageNumber } from "./message.js";
import { Text } from "./text.js";
import { Failure, formatTime, html, useLayoutEffect, useRef } from "./ui.js";

const formatJson = (value) => JSON.stringify(value, null, 2);

export function VersionsDialog({ thread, message, onClose }) {
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const versions = useResource(async (signal) => {
    const path = `${thread.path}/messages/${encodePathSegment(message.id)}/versions`;
    const { messages } = await fetchLosslessJson(path, { signal });
    return messages.reverse().map(({ data, fields, ...rest }) => ({
      ...rest,
      dataJson: formatJson(data),
      fieldsJson: Object.keys(fields).length > 0 && formatJson({ fields }),
    }));
  }, message.id, thread.version);
  return html`
    <dialog ref=${dialog} aria-labelledby="versions-title" onClose=${onClose}>
      <div class="pane-header">
        <h2 id="versions-title">Message ${formatMessageNumber(message.index)}</h2>
        <button onClick=${() => dialog.current.close()}>Close</button>
      </div>
      <div id="versions">
        <small>Id ${message.id}, stored ${formatTime(message.created_at)}</small>
        <${Failure} error=${versions.error} action="Could not load the versions." onRetry=${versions.reload} />
        ${!versions.error && versions.data?.map(({ version, pinned, dataJson, fieldsJson }, index, { length }) => html`
          <div>
            <h3>${index ? `Earlier version ${length - index}` : "Current"}${pinned && ", pinned"}</h3>
            <small>Hash ${version}</small>
            <${Text} className="code" text=${dataJson} />
            ${fieldsJson && html`<${Text} className="code" text=${fieldsJson} />`}
          </div>`)}
      </div>
    </dialog>`;
}
