// TanStack AI's message and metadata stores, over threadstore's HTTP API. Copy this file into your server.
import type { MetadataStore, ModelMessage } from "@tanstack/ai";

const segment = (id: string) => (id === "." || id === ".." ? `@${id}` : encodeURIComponent(id));

/** `url` is where the API is mounted, such as `http://127.0.0.1:8000/v1`. */
export function threadstore(url: string, token: string) {
  async function request(method: string, path: string[], body?: unknown) {
    const response = await fetch(`${url}/${path.map(segment).join("/")}`, {
      method,
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
    });
    const text = await response.text();
    if (response.ok) return text && JSON.parse(text);
    // A wrong URL is a 404 too, but has no code.
    if (response.status === 404 && text.includes('"code":"NotFound"')) return null;
    throw new Error(`threadstore answered ${response.status}: ${text}`);
  }

  const messages = {
    async loadThread(threadId: string): Promise<ModelMessage[]> {
      const transcript = await request("GET", ["threads", threadId, "transcript"]);
      // JSON holds a Date as text.
      return transcript.messages.map(({ data }: { data: ModelMessage }) =>
        data.createdAt ? { ...data, createdAt: new Date(data.createdAt) } : data,
      );
    },
    async saveThread(threadId: string, list: ModelMessage[]): Promise<void> {
      // TanStack splits a reply around its tool calls, and gives every piece the same id.
      const seen = new Map<string | undefined, number>();
      const envelopes = list.map((data) => {
        const earlier = seen.get(data.id) ?? 0;
        seen.set(data.id, earlier + 1);
        return data.id && earlier ? { data, id: `${data.id}#${earlier}` } : { data };
      });
      await request("PUT", ["threads", threadId, "transcript"], { messages: envelopes });
    },
  };

  const metadata: MetadataStore = {
    get: async (namespace, key) => (await request("GET", ["metadata", namespace, key]))?.value ?? null,
    set: async (namespace, key, value = null) => void (await request("PUT", ["metadata", namespace, key], { value })),
    delete: async (namespace, key) => void (await request("DELETE", ["metadata", namespace, key])),
  };

  return { messages, metadata };
}
