import { Chat, useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses as hasApprovals,
  lastAssistantMessageIsCompleteWithToolCalls as hasToolOutputs,
} from "ai";
import { useEffect, useRef, useState } from "react";

const transport = new DefaultChatTransport({
  api: "/api/chat?replay=last",
  // The server has the history, and photos would soon make it too large to post.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId, body }) => ({
    body: { id, message: messages.at(-1), trigger, messageId, ...body },
  }),
});

export const turnOf = (message) => message?.metadata?.turn;
export const isOpen = (message) =>
  ["queued", "running", "waiting"].includes(turnOf(message)?.status);
const isQueued = (reply) =>
  turnOf(reply)?.status === "queued" && reply.id === `${turnOf(reply).id}:reply`;
const revisionOf = (messages) => Math.max(0, ...messages.map((m) => turnOf(m)?.revision ?? 0));
const CHANGES = ["TurnQueued", "TurnStarted", "GateResolved"];
const REFUSALS = [400, 401, 403, 404, 410];

// `useChat`, kept equal to what the server has stored. Use it under `key={id}`.
export function useStoredChat(id, { limit = 100, ...callbacks } = {}) {
  const [loaded, setLoaded] = useState(null);
  const [isStale, setStale] = useState(true);
  const [changedAt, setChangedAt] = useState(0);
  const [failures, setFailures] = useState(0);
  const [refusal, setRefusal] = useState(null);
  const latest = useRef();
  latest.current = callbacks;
  // `useChat({ transport })` hides that a resumed stream is a replay, and would show it twice.
  const [instance] = useState(
    () =>
      new Chat({
        id,
        transport,
        sendAutomaticallyWhen: (state) => hasApprovals(state) || hasToolOutputs(state),
        onData: (part) =>
          part.type === "data-stale" ? setStale(true) : latest.current.onData?.(part),
        onError: (error) => latest.current.onError?.(error),
        onFinish: (result) => latest.current.onFinish?.(result),
        onToolCall: (call) => latest.current.onToolCall?.(call),
      }),
  );
  const chat = useChat({ chat: instance });
  const queued = loaded?.queued ?? [];
  const revision = Math.max(loaded?.revision ?? 0, revisionOf(chat.messages));
  const isBehind = chat.status === "ready" && changedAt > revision;
  const mustLoad = !refusal && (isStale || isBehind || chat.status === "error");

  useEffect(() => {
    if (!mustLoad) return;
    let isCurrent = true;
    async function load() {
      const response = await fetch(`/api/chat/${encodeURIComponent(id)}/messages?limit=${limit}`);
      const error = response.ok ? null : new Error(await response.text());
      if (error && !REFUSALS.includes(response.status)) throw error;
      const all = error ? [] : await response.json();
      if (isCurrent) await chat.stop();
      if (!isCurrent) return;
      setRefusal(error); // The chat is deleted, or is not this user's. Asking again is no use.
      // `useChat` posts approvals from its last message only, so queued ones stay outside it.
      const queueAt = all.findIndex(isQueued);
      const messages = queueAt < 0 ? all : all.slice(0, queueAt - 1);
      chat.setMessages(messages);
      chat.clearError();
      const hasEarlier = response.headers.has("link");
      setLoaded({ queued: all.slice(messages.length), revision: revisionOf(all), hasEarlier });
      setStale(false);
      setChangedAt(0);
      setFailures(0);
      if (messages.some(isOpen)) chat.resumeStream();
    }
    const wait = Math.min(failures, 10) * 500;
    const timer = setTimeout(
      () => load().catch(() => isCurrent && setFailures(failures + 1)),
      wait,
    );
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [mustLoad, failures, limit]);

  // The session's events tell of what other tabs do, and of a server that has gone.
  useEffect(() => {
    if (!loaded || refusal) return;
    const events = new EventSource(
      `/api/sessions/${encodeURIComponent(id)}/events?after=${loaded.revision}`,
    );
    events.onmessage = ({ data }) => {
      const { seq, type, body } = JSON.parse(data);
      const isWithdrawn =
        type === "TurnInterrupted" && queued.some((m) => turnOf(m)?.id === body.turn_id);
      if (type === "TurnQueued" || isWithdrawn) setStale(true);
      else if (CHANGES.includes(type) && body.turn_id && !body.parent_turn_id) setChangedAt(seq);
    };
    events.onerror = () => {
      events.close();
      setFailures(1);
      setStale(true);
    };
    return () => events.close();
  }, [loaded]);

  useEffect(() => () => void chat.stop(), []);

  function reload() {
    setRefusal(null);
    setStale(true);
  }

  // Pass `body: { revision }` to `sendMessage` and `regenerate`.
  const hasEarlier = loaded?.hasEarlier;
  return { ...chat, queued, revision, reload, refusal, hasEarlier, isLoading: mustLoad };
}
