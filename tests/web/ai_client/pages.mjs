// Pages as the manual has them, on stock clients: `node pages.mjs`, driven by JSON lines.
// Each line is [page, command, ...arguments]. The answer comes once that page is at rest.
import { createInterface } from "node:readline";

class SdkPage {
  async open(name, api, id) {
    const ai = await import(name);
    Object.assign(this, { ai, api, id, refusals: [], mended: 0, ran: [] });
    const state = {
      status: "ready",
      messages: [],
      snapshot: (value) => structuredClone(value),
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) =>
        (state.messages = state.messages.with(at, structuredClone(message))),
    };
    this.chat = new (class extends ai.AbstractChat {})({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: `${api}/chat?replay=last&sdk=${name.at(-1)}` }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      onData: ({ type, data }) => {
        if (type === "data-stale") this.stale = true;
        if (type === "data-refusal") this.refusals.push(data.error);
      },
      onToolCall: ({ toolCall: { toolName: tool, toolCallId, input } }) => {
        if (this.ignoresTools) return;
        this.ran.push(tool);
        const outcome = input.fails
          ? { state: "output-error", errorText: "No signal." }
          : { output: { city: "Oslo" } };
        this.chat.addToolOutput({ tool, toolCallId, ...outcome });
      },
    });
  }

  async load() {
    const messages = await (
      await fetch(`${this.api}/chat/${encodeURIComponent(this.id)}/messages`)
    ).json();
    if (messages.length) await this.ai.validateUIMessages({ messages });
    this.chat.messages = messages;
    this.chat.clearError();
    if (["queued", "running", "waiting"].includes(messages.at(-1)?.metadata?.turn?.status))
      await this.rejoin();
  }

  get body() {
    return {
      revision: Math.max(0, ...this.chat.messages.map((m) => m.metadata?.turn?.revision ?? 0)),
    };
  }

  send(text, files) {
    return this.chat.sendMessage({ text, files }, { body: this.body });
  }

  edit(messageId, text) {
    return this.chat.sendMessage({ text, messageId }, { body: this.body });
  }

  regenerate() {
    return this.chat.regenerate({ body: this.body });
  }

  rejoin() {
    return this.chat.resumeStream();
  }

  async answer(answers) {
    for (const [id, { approved, text }] of Object.entries(answers)) {
      await this.chat.addToolApprovalResponse({
        id,
        approved,
        reason: text,
        options: { body: { answers } },
      });
    }
  }

  async rest() {
    for (
      let calm = 0;
      calm < 3;
      calm = ["ready", "error"].includes(this.chat.status) ? calm + 1 : 0
    ) {
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
    const error = this.chat.error?.message ?? null;
    const live = this.chat.messages;
    if (this.stale) {
      [this.stale, this.mended] = [false, this.mended + 1];
      await this.load();
      return { ...(await this.rest()), error, unmended: live };
    }
    return { messages: live, error, unmended: null };
  }
}

class AgUiPage {
  async open(name, api, threadId) {
    const { HttpAgent } = await import("@ag-ui/client");
    Object.assign(this, { refusals: [], mended: 0, ran: [] });
    this.agent = new HttpAgent({ url: `${api}/ag-ui`, threadId });
  }

  async run(parameters = {}) {
    let pending = [];
    this.error = null;
    const cancelled = this.agent.pendingInterrupts.map(({ id }) => ({
      interruptId: id,
      status: "cancelled",
    }));
    await this.agent
      .runAgent(
        { resume: cancelled, ...parameters },
        {
          onRunErrorEvent: ({ event }) => void (this.error = event.code),
          onCustomEvent: ({ event }) =>
            void (event.name === "refusal" && this.refusals.push(event.value.error)),
          onRunFinishedEvent: ({ event }) =>
            void (pending = event.outcome?.pendingToolCallIds ?? []),
        },
      )
      .catch((error) => (this.error = error.message));
    if (!pending.length || this.ignoresTools) return;
    for (const call of this.agent.messages
      .flatMap((m) => m.toolCalls ?? [])
      .filter(({ id }) => pending.includes(id))) {
      this.ran.push(call.function.name);
      const outcome = JSON.parse(call.function.arguments).fails
        ? { content: "", error: "No signal." }
        : { content: '{"city":"Oslo"}' };
      this.agent.addMessage({
        id: crypto.randomUUID(),
        role: "tool",
        toolCallId: call.id,
        ...outcome,
      });
    }
    await this.run();
  }

  load() {
    return this.rejoin();
  }

  rejoin() {
    this.agent.pendingInterrupts = [];
    return this.run();
  }

  send(text, files) {
    const media = files?.map(({ mediaType, url }) => ({
      type: "image",
      source: { type: "data", mimeType: mediaType, value: url.split(",")[1] },
    }));
    this.agent.addMessage({
      id: crypto.randomUUID(),
      role: "user",
      content: media ? [...media, { type: "text", text }] : text,
    });
    return this.run();
  }

  edit(id, content) {
    const { messages } = this.agent;
    const revision = Math.max(...messages.map((m) => m.content?.revision ?? 0));
    const at = messages.findIndex((message) => message.id === id);
    this.agent.setMessages([
      ...messages.slice(0, at),
      { ...messages[at], content: content ?? messages[at].content },
    ]);
    this.agent.pendingInterrupts = [];
    return this.run({ forwardedProps: { replace: true, revision } });
  }

  regenerate() {
    return this.edit(this.agent.messages.findLast(({ role }) => role === "user").id);
  }

  answer(answers) {
    const resume = this.agent.pendingInterrupts.map(({ id, expiresAt }) =>
      new Date(expiresAt) <= new Date()
        ? { interruptId: id, status: "cancelled" }
        : { interruptId: id, status: "resolved", payload: answers[id] },
    );
    return this.run({ resume });
  }

  rest() {
    return {
      messages: this.agent.messages,
      error: this.error ?? null,
      interrupts: this.agent.pendingInterrupts,
    };
  }
}

const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

const pages = new Map();
for await (const line of createInterface({ input: process.stdin })) {
  const [number, command, ...rest] = JSON.parse(line);
  if (command === "open") pages.set(number, rest[0] === "ag-ui" ? new AgUiPage() : new SdkPage());
  const page = pages.get(number);
  if (command === "ignoreTools") page.ignoresTools = true;
  else await page[command](...rest);
  const state = await page.rest();
  const { refusals, mended, ran } = page;
  console.log(JSON.stringify({ ...state, refusals, mended, ran, warnings }));
}
process.exit();
