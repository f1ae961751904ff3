import { getToolName, isToolUIPart } from "ai";
import { memo, useState } from "react";
import Markdown from "react-markdown";
import { turnOf } from "./useStoredChat.js";

const ENDINGS = {
  queued: "Waiting to start.",
  failed: "This reply failed.",
  interrupted: "This reply was stopped.",
};
const OUTCOMES = {
  approved: "Approved",
  denied: "Denied",
  answered: "Answered",
  expired: "Expired before anyone answered",
  interrupted: "Stopped before anyone answered",
};

export const textOf = (message) =>
  message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");

// No pictures: a model can be talked into writing an address that leaks the chat.
const Text = memo(({ text }) => <Markdown disallowedElements={["img"]}>{text}</Markdown>);

export function Prompt({ message, onEdit, onWithdraw }) {
  const [isEditing, setEditing] = useState(false);

  function save(form) {
    setEditing(false);
    onEdit?.(message, form.get("text"));
  }

  return (
    <article className="prompt">
      {message.parts.map((part, at) => part.type === "file" && <File key={at} part={part} />)}
      {isEditing ? (
        <form action={save}>
          <input aria-label="Edited message" name="text" required defaultValue={textOf(message)} />
          <button>Save</button>
          <button type="button" onClick={() => setEditing(false)}>
            Cancel
          </button>
        </form>
      ) : (
        <p>{textOf(message)}</p>
      )}
      {onEdit && !isEditing && <button onClick={() => setEditing(true)}>Edit</button>}
      {onWithdraw && (
        <small>
          Queued <button onClick={onWithdraw}>Withdraw</button>
        </small>
      )}
    </article>
  );
}

export function Reply({ message, onAnswer }) {
  const turn = turnOf(message);
  const gates = Object.entries(turn?.gates ?? {});
  return (
    <article className="reply">
      {message.parts.map((part, at) => {
        if (part.type === "text") return <Text key={at} text={part.text} />;
        if (part.type === "reasoning")
          return (
            <details key={at}>
              <summary>Thinking</summary>
              {part.text}
            </details>
          );
        if (part.type === "file") return <File key={at} part={part} />;
        if (part.type === "source-url")
          return (
            <a key={at} href={part.url} rel="noreferrer">
              {part.title ?? part.url}
            </a>
          );
        if (!isToolUIPart(part)) return null;
        const [gateId, gate] = gates.find(([, gate]) => gate.toolCallId === part.toolCallId) ?? [];
        return (
          <section key={at} className="tool">
            <code>
              {getToolName(part)}({JSON.stringify(part.input)})
            </code>
            {gate && (
              <Gate gate={gate} part={part} onAnswer={(...answer) => onAnswer(gateId, ...answer)} />
            )}
            {part.state === "output-available" && <code>→ {JSON.stringify(part.output)}</code>}
            {part.state === "output-error" && <p className="problem">{part.errorText}</p>}
          </section>
        );
      })}
      {ENDINGS[turn?.status] && <p className="problem">{ENDINGS[turn.status]}</p>}
    </article>
  );
}

function Gate({ gate, part, onAnswer }) {
  if (gate.status !== "open") {
    const { by, text, arguments: approved } = gate.answer;
    const edits = gate.editable.filter(
      (name) => approved && shown(approved[name]) !== shown(gate.arguments[name]),
    );
    const changes = edits.map((name) => `, with ${name} ${shown(approved[name])}`).join("");
    return (
      <p>
        {gate.title}{" "}
        <b>
          {OUTCOMES[gate.status]}
          {by && ` by ${by}`}
        </b>
        {changes}
        {text && `: ${text}`}
      </p>
    );
  }

  function answer(event) {
    event.preventDefault();
    const form = new FormData(event.currentTarget);
    const action = event.nativeEvent.submitter.value;
    const edits = gate.editable.map((name) => [
      name,
      edited(form.get(`edit ${name}`), gate.arguments[name]),
    ]);
    const more =
      action === "approve" && edits.length ? { arguments: Object.fromEntries(edits) } : {};
    onAnswer(action !== "deny", form.get("reason") || undefined, { action, ...more });
  }

  return (
    <form onSubmit={answer}>
      <fieldset disabled={part.state !== "approval-requested"}>
        <legend>{gate.title}</legend>
        {gate.body && <p>{gate.body}</p>}
        {gate.editable.map((name) => (
          <label key={name}>
            {name} <input name={`edit ${name}`} defaultValue={shown(gate.arguments[name])} />
          </label>
        ))}
        <label>
          {gate.actions.includes("answer") ? "Your answer" : "Reason"} <input name="reason" />
        </label>
        {gate.actions.map((action) => (
          <button key={action} value={action} className={action === "approve" ? "primary" : ""}>
            {action[0].toUpperCase() + action.slice(1)}
          </button>
        ))}
      </fieldset>
    </form>
  );
}

const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function edited(text, before) {
  try {
    return typeof before === "string" ? text : JSON.parse(text);
  } catch {
    return text;
  }
}

function File({ part }) {
  const name = part.filename ?? "File";
  if (part.mediaType.startsWith("image/")) return <img src={part.url} alt={name} />;
  return (
    <a href={part.url} download={name}>
      {name}
    </a>
  );
}
