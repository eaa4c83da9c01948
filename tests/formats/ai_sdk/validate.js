// Read a JSON list of views from standard input, and print the prompt that the model receives for each.
// Usage: node validate.js model|ui. A view that the SDK rejects gives {"error": message}.
import { json } from "node:stream/consumers";
import { convertToModelMessages, generateText, modelMessageSchema, validateUIMessages } from "ai";
import { MockLanguageModelV4 } from "ai/test";

globalThis.AI_SDK_LOG_WARNINGS = false;

async function getPrompt(view) {
  const messages =
    process.argv[2] === "ui"
      ? await convertToModelMessages(await validateUIMessages({ messages: view }))
      : view.map((message) => modelMessageSchema.parse(message));
  const model = new MockLanguageModelV4({
    // The SDK downloads every URL that the model does not support.
    supportedUrls: { "*/*": [/.*/] },
    doGenerate: {
      content: [{ type: "text", text: "Done." }],
      finishReason: { unified: "stop" },
      usage: { inputTokens: {}, outputTokens: {} },
      warnings: [],
    },
  });
  await generateText({ model, messages });
  return model.doGenerateCalls[0].prompt;
}

const results = [];
for (const view of await json(process.stdin)) {
  results.push(await getPrompt(view).catch((error) => ({ error: String(error) })));
}
console.log(JSON.stringify(results));
