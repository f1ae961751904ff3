import { convertFileListToFileUIParts, generateId } from "ai";
import { useRef, useState } from "react";
import { call, wording } from "./api.js";
import { Prompt, Reply, textOf } from "./Messages.jsx";
import { isOpen, turnOf, useStoredChat } from "./useStoredChat.js";

const BROWSER_TOOLS = { browser_time_zone: () => Intl.DateTimeFormat().resolvedOptions().timeZone };
const MOST_MESSAGES = 1000;

export function Chat({ id, onReply }) {
  const [limit, setLimit] = useState(100);
  const [notice, setNotice] = useState("");
  const [draft, setDraft] = useState("");
  const answers = useRef({});
  const report = (error) => setNotice(wording(error));
  const chat = useStoredChat(id, {
    limit,
    onError: report,
    onData: ({ type, data }) => type === "data-refusal" && setNotice(data.message),
    onToolCall({ toolCall: { toolName: tool, toolCallId } }) {
      const outcome = Object.hasOwn(BROWSER_TOOLS, tool)
        ? { output: BROWSER_TOOLS[tool]() }
        : { state: "output-error", errorText: "This page has no such tool." };
      chat.addToolOutput({ tool, toolCallId, ...outcome });
    },
    onFinish({ isError, messages }) {
      // The post failed before a reply began, so the words go back into the box.
      if (isError && messages.at(-1)?.role === "user")
        setDraft((now) => now || textOf(messages.at(-1)));
      if (!isError) onReply();
    },
  });
  const { messages, queued } = chat;
  const last = messages.at(-1);
  const isBusy = chat.status !== "ready" || chat.isLoading || isOpen(last) || queued.length > 0;
  const seen = { body: { revision: chat.revision } };

  const attempt =
    (action) =>
    async (...values) => {
      setNotice("");
      await Promise.resolve(action(...values)).catch(report);
    };
  const post = (route, message) =>
    call(`/sessions/${encodeURIComponent(id)}/${route}`, { turn_id: turnOf(message).id });
  const stop = attempt((message) => post("interrupt", message));
  const retry = attempt(() => post("retry", last));
  const regenerate = attempt(() => chat.regenerate(seen));
  const edit = attempt((message, text) => {
    const files = message.parts.filter((part) => part.type === "file");
    return chat.sendMessage({ messageId: message.id, text, files }, seen);
  });
  const answer = attempt((gateId, approved, reason, more) => {
    // Approvals that were asked together are posted together, with the last one's options.
    answers.current[gateId] = more;
    const options = { body: { answers: answers.current } };
    return chat.addToolApprovalResponse({ id: gateId, approved, reason, options });
  });
  const send = attempt(async (event) => {
    event.preventDefault();
    const [form, text] = [event.currentTarget, draft];
    const files = await convertFileListToFileUIParts(form.elements.files.files);
    if (isBusy) {
      // The server queues it. Its reply is followed once its turn has come.
      const message = { id: generateId(), role: "user", parts: [...files, { type: "text", text }] };
      await (await call("/chat", { id, message })).body.cancel();
      chat.reload();
    } else {
      chat.sendMessage({ text, files }, seen);
    }
    form.elements.files.value = "";
    setDraft((now) => (now === text ? "" : now));
  });

  function showEarlier() {
    setLimit(Math.min(2 * limit, MOST_MESSAGES));
    chat.reload();
  }

  if (chat.refusal)
    return (
      <main aria-busy="false">
        <p role="alert">{wording(chat.refusal)}</p>
      </main>
    );
  return (
    <main aria-busy={chat.status !== "ready" || chat.isLoading}>
      <div className="scroller">
        <div role="log">
          {chat.hasEarlier && limit < MOST_MESSAGES && (
            <button onClick={showEarlier}>Show earlier messages</button>
          )}
          {messages.map((message) =>
            message.role === "user" ? (
              <Prompt key={message.id} message={message} onEdit={isBusy ? null : edit} />
            ) : (
              <Reply key={message.id} message={message} onAnswer={answer} />
            ),
          )}
          {queued.map((message, at) =>
            message.role === "user" ? (
              <Prompt key={message.id} message={message} onWithdraw={() => stop(queued[at + 1])} />
            ) : null,
          )}
        </div>
      </div>
      <div className="actions">
        {isOpen(last) && <button onClick={() => stop(last)}>Stop</button>}
        {!isBusy && ["failed", "interrupted"].includes(turnOf(last)?.status) && (
          <button onClick={retry}>Retry</button>
        )}
        {!isBusy && last && <button onClick={regenerate}>Regenerate</button>}
        {notice && <p role="alert">{notice}</p>}
      </div>
      <form className="composer" onSubmit={send}>
        <input
          aria-label="Message"
          placeholder="Refund order 7"
          required
          value={draft}
          onChange={(e) => setDraft(e.target.value)}
        />
        <input aria-label="Attachments" name="files" type="file" multiple />
        <button className="primary">{isOpen(last) ? "Queue" : "Send"}</button>
      </form>
    </main>
  );
}
