// The class behind `useChat`, driven by JSON lines: `node client.mjs PACKAGE API CHAT`.
import { createInterface } from "node:readline";

const [name, api, id] = process.argv.slice(2);
const ai = await import(name);

class Chat extends ai.AbstractChat {}

let chat;
let posts = 0;
let resuming = false;

function open(messages) {
  const state = {
    status: "ready",
    messages,
    snapshot: (value) => structuredClone(value),
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
  };
  const counted = (url, options) => ((posts += options.method === "POST"), fetch(url, options));
  chat = new Chat({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api, fetch: counted }),
    sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
  });
}

// These return at once. The test watches the state, as a page would.
const commands = {
  state() {},
  send: (message) => void chat.sendMessage(message),
  resume() {
    resuming = true;
    chat.resumeStream().finally(() => (resuming = false));
  },
  regenerate: () => void chat.regenerate(),
  respond: (response) => chat.addToolApprovalResponse(response),
  stop: () => chat.stop(),
  async reload() {
    await chat.stop();
    const messages = await (await fetch(`${api}/${encodeURIComponent(id)}/messages`)).json();
    open(messages.length ? await ai.validateUIMessages({ messages }) : []);
  },
};

open([]);
for await (const line of createInterface({ input: process.stdin })) {
  const [command, argument] = JSON.parse(line);
  await commands[command](argument);
  await new Promise(setImmediate);
  const { messages, error } = chat;
  const status = resuming && chat.status === "ready" ? "resuming" : chat.status;
  console.log(JSON.stringify({ status, messages, error: error?.message ?? null, posts }));
}
process.exit();
