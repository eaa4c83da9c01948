// The state of one thread. A response updates the `Chat` that requested it, whichever chat is open by then.

import { Loader, generateId, notifyChange, requestJson, subscribe } from "./api.js";
import { loadImageUrls, saveImageUrls } from "./unsent-images.js";

const PAGE_SIZE = 50;
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_IMAGE_MEBIBYTES = 10;

function getParts({ data: { content } }) {
  return Array.isArray(content) ? content : [{ type: "text", text: content ?? "" }];
}

export function getText(message) {
  return getParts(message)
    .flatMap((part) => part.text ?? [])
    .join("\n");
}

export function getImageUrls(message) {
  return getParts(message).flatMap((part) => part.image_url?.url ?? []);
}

function buildQuestion(text, imageUrls) {
  if (!imageUrls.length) return { role: "user", content: text };
  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text.trim() ? [{ type: "text", text }, ...images] : images };
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export class Chat {
  /** The last messages of the transcript, oldest first. */
  messages = [];
  /** The id of the message before `messages`, or null if they start at the root. */
  precedingId = null;
  branchPoints = {};
  latestRun = null;
  view = null;
  title = null;
  /** Whether the last message has a reply on another branch, as after a regeneration that stored nothing. */
  hasHiddenReply = false;
  streamedText = "";
  /** The id of a search hit, which is loaded and highlighted. */
  targetId = null;
  isLoaded = false;
  isSending = false;
  /** The last failed action, as `{message, retry}`. */
  failure = null;
  /** The unsent input. `edits` maps a message's id to its edited text. */
  draft = { text: "", edits: {} };
  draftImageUrls = [];
  loader = new Loader(() => this.#load());

  #user;
  #minMessageCount = PAGE_SIZE;
  #subscription = null;
  #isOpen = false;
  #unconfirmedRequest = null;

  /** Without `id`, the chat is new, and the server creates its thread with the first message. */
  constructor(user, id) {
    this.#user = user;
    this.id = id ?? generateId();
    this.isNew = this.isLoaded = !id;
    this.path = `v1/threads/${encodeURIComponent(this.id)}`;
    this.draft = JSON.parse(localStorage.getItem(this.#draftKey)) ?? this.draft;
    loadImageUrls(this.#draftKey).then((urls) => {
      this.draftImageUrls = [...new Set([...urls, ...this.draftImageUrls])];
      if (urls.length) notifyChange();
    }, console.warn);
  }

  get #draftKey() {
    return `draft/${this.#user}/${this.isNew ? "" : this.id}`;
  }

  get isRunning() {
    return this.latestRun?.finished_at === null;
  }

  /** Whether the latest run answered, or is answering, on the branch that is shown. */
  get isRunAtEnd() {
    return this.messages.length > 0 && this.latestRun?.leaf_id === this.messages.at(-1).id;
  }

  setOpen(isOpen) {
    this.#isOpen = isOpen;
    this.#followRun();
    if (isOpen) this.loader.refresh();
  }

  async #load() {
    if (this.isNew) return;
    // The run is read first: if it ends meanwhile, the messages contain its reply, and a change follows.
    const { runs } = await requestJson("GET", `${this.path}/runs`, { query: { limit: 1 } });
    const [{ messages, precedingId }, { branch_points }, view, info] = await Promise.all([
      this.#fetchMessages(),
      requestJson("GET", `${this.path}/branch-points`),
      requestJson("GET", `${this.path}/view`, { query: { stop: 0 } }),
      requestJson("GET", this.path).catch((error) => (error.status === 404 ? {} : Promise.reject(error))),
    ]);
    const isUnanswered = messages.at(-1)?.data.role === "user" && Boolean(runs[0]?.finished_at);
    this.hasHiddenReply = isUnanswered && (await this.#hasStoredReply(messages.at(-1)));
    // Unchanged messages keep their identity, so that they are not rendered again.
    const knownMessages = new Map(this.messages.map((message) => [message.id + message.version, message]));
    this.messages = messages.map((message) => knownMessages.get(message.id + message.version) ?? message);
    Object.assign(this, { precedingId, view, branchPoints: branch_points, title: info.title });
    this.latestRun = runs[0];
    this.isLoaded = true;
    this.#followRun();
  }

  async #hasStoredReply({ id }) {
    const { runs } = await requestJson("GET", `${this.path}/runs`);
    return runs.some((run) => (run.input_ids.at(-1) ?? run.parent_id) === id && run.leaf_id !== id);
  }

  async #fetchMessages() {
    const messages = [];
    const query = { limit: PAGE_SIZE + 1, newest_first: true, include_media: false };
    const hasTarget = () => !this.targetId || messages.slice(0, -1).some(({ id }) => id === this.targetId);
    do {
      const page = await requestJson("GET", `${this.path}/messages`, { query });
      messages.push(...page.messages);
      query.after = page.next;
    } while (query.after && (messages.length <= this.#minMessageCount || !hasTarget()));
    // The oldest message is not shown. It is the parent for an edit of the first one that is.
    const precedingId = query.after ? messages.pop().id : null;
    return { messages: messages.reverse(), precedingId };
  }

  /** Streams the active run from its first event, whichever page or device started it. */
  #followRun() {
    const runId = this.#isOpen && this.isRunning ? this.latestRun.id : null;
    if (runId === (this.#subscription?.runId ?? null)) return;
    this.#subscription?.close();
    this.#subscription = null;
    this.streamedText = "";
    if (!runId) return;
    let lastSequence = -1;
    const close = subscribe(`${this.path}/runs/${encodeURIComponent(runId)}/events`, {
      message: (event) => {
        if (Number(event.lastEventId) <= lastSequence) return; // A new connection replays the events.
        lastSequence = Number(event.lastEventId);
        this.streamedText += JSON.parse(event.data).choices?.[0]?.delta?.content ?? "";
        notifyChange();
      },
      end: () => {
        close();
        this.loader.refresh();
      },
    });
    this.#subscription = { runId, close };
  }

  loadEarlierMessages() {
    this.#minMessageCount = this.messages.length + PAGE_SIZE;
    return this.loader.refresh();
  }

  updateDraft(changes) {
    this.draft = { ...this.draft, ...changes };
    if (this.draft.text || Object.keys(this.draft.edits).length) {
      localStorage.setItem(this.#draftKey, JSON.stringify(this.draft));
    } else {
      localStorage.removeItem(this.#draftKey);
    }
    notifyChange();
  }

  /** Sets the edited text of `message`. With null, the editor closes. */
  updateEdit(message, text) {
    const edits = { ...this.draft.edits, [message.id]: text };
    if (text === null) delete edits[message.id];
    this.updateDraft({ edits });
  }

  async attachImages(files) {
    this.failure = null;
    for (const file of files) {
      try {
        if (!IMAGE_TYPES.includes(file.type)) throw new Error("It is not a PNG, JPEG, GIF or WebP image.");
        if (file.size > MAX_IMAGE_MEBIBYTES * 2 ** 20)
          throw new Error(`It exceeds ${MAX_IMAGE_MEBIBYTES} MiB.`);
        const url = await readDataUrl(file);
        this.draftImageUrls = [...new Set([...this.draftImageUrls, url])];
      } catch (error) {
        this.failure = { message: `${file.name} was not attached. ${error.message}` };
      }
    }
    await this.#saveImages();
  }

  removeImages(urls) {
    this.draftImageUrls = this.draftImageUrls.filter((url) => !urls.includes(url));
    return this.#saveImages();
  }

  async #saveImages() {
    await saveImageUrls(this.#draftKey, this.draftImageUrls).catch(() => {
      if (!this.draftImageUrls.length) return;
      this.failure = { message: "The browser did not store the images, so a reload would lose them." };
    });
    notifyChange();
  }

  /** Runs `action`. If it fails, the page shows `description`, the cause and a button that calls `retry`. */
  async #runAction(description, action, retry = () => this.#runAction(description, action)) {
    this.failure = null;
    notifyChange();
    try {
      await action();
    } catch (error) {
      this.failure = { message: `${description} ${error.message}`, retry };
      notifyChange();
    }
    await this.loader.refresh();
  }

  async #runTurnAction(description, action) {
    if (this.isSending || !this.isLoaded) return;
    this.isSending = true;
    this.targetId = null;
    let hasFailed = false;
    const releaseAndRethrow = (error) => {
      hasFailed = true;
      this.isSending = false; // Retry is shown before the chat has reloaded, and must work at once.
      throw error;
    };
    const retry = () => this.#runTurnAction(description, action);
    await this.#runAction(description, () => action().catch(releaseAndRethrow), retry);
    if (!hasFailed) this.isSending = false;
    notifyChange();
  }

  /** A repeat of a request whose response was lost has the same id, so the model is called only once. */
  async #startRun(actionKey, parentId, messages) {
    const signature = JSON.stringify([actionKey, messages]);
    if (this.#unconfirmedRequest?.signature !== signature) {
      this.#unconfirmedRequest = { signature, id: generateId() };
    }
    await requestJson("POST", `${this.path}/runs`, {
      headers: { "Idempotency-Key": this.#unconfirmedRequest.id },
      body: { messages: messages.map((data) => ({ data })), parent_id: parentId },
    });
    this.#unconfirmedRequest = null;
  }

  #getParentId(message) {
    const index = this.messages.findIndex(({ id }) => id === message.id);
    if (index < 0) throw new Error("The message is no longer on this branch.");
    return this.messages[index - 1]?.id ?? this.precedingId;
  }

  /** The draft is cleared only after the server has stored it. */
  sendDraft() {
    return this.#runTurnAction("The message was not sent.", async () => {
      const [sentText, imageUrls] = [this.draft.text, this.draftImageUrls];
      if (!sentText.trim() && !imageUrls.length) return;
      await this.#startRun("send", this.messages.at(-1)?.id, [buildQuestion(sentText, imageUrls)]);
      // The first message of a new chat changes the key.
      localStorage.removeItem(this.#draftKey);
      saveImageUrls(this.#draftKey, []).catch(console.warn);
      this.isNew = false;
      this.removeImages(imageUrls);
      const { text } = this.draft; // The user may have typed more meanwhile.
      this.updateDraft({ text: text.startsWith(sentText) ? text.slice(sentText.length) : text });
    });
  }

  sendEdit(message) {
    return this.#runTurnAction("The edit was not sent.", async () => {
      const text = this.draft.edits[message.id];
      if (text === undefined) return;
      // The loaded message has only references to its images, which a write refuses.
      const stored = await requestJson("GET", `${this.path}/messages/${encodeURIComponent(message.id)}`);
      const imageUrls = getImageUrls(stored.message);
      if (!text.trim() && !imageUrls.length) throw new Error("It is empty.");
      await this.#startRun(message.id, this.#getParentId(message), [buildQuestion(text, imageUrls)]);
      if (this.draft.edits[message.id] === text) this.updateEdit(message, null);
    });
  }

  /** Requests another reply in place of `message`, or a reply to `message` if that is a question. */
  regenerateReply(message) {
    const parentId = message.data.role === "user" ? message.id : this.#getParentId(message);
    return this.#runTurnAction("No reply was requested.", () => this.#startRun(parentId, parentId, []));
  }

  stopRun() {
    const path = `${this.path}/runs/${encodeURIComponent(this.latestRun.id)}/cancel`;
    return this.#runAction("The reply was not stopped.", () => requestJson("POST", path));
  }

  switchBranch(messageId) {
    this.targetId = null;
    return this.#runAction("The version was not changed.", () =>
      requestJson("POST", `${this.path}/switch`, { body: { to: messageId } }),
    );
  }

  deleteThread(onDeleted) {
    return this.#runAction("The chat was not deleted.", async () => {
      await requestJson("DELETE", this.path);
      this.updateDraft({ text: "", edits: {} });
      this.removeImages(this.draftImageUrls);
      onDeleted();
    });
  }
}
