import { StrictMode, useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { json, wording } from "./api.js";
import { Chat } from "./Chat.jsx";
import "./style.css";

const chatInAddress = () => decodeURIComponent(location.hash.slice(1));

function App() {
  const [account, setAccount] = useState(null);
  const [problem, setProblem] = useState("");
  const [id, setId] = useState(chatInAddress);
  const report = (error) => setProblem(wording(error));
  const refresh = () =>
    json("/account")
      .then(setAccount)
      .then(() => setProblem(""), report);

  useEffect(() => {
    refresh();
    onhashchange = () => setId(chatInAddress());
  }, []);

  async function signIn(name) {
    await json("/account", { name });
    await refresh();
  }

  async function newChat() {
    location.hash = encodeURIComponent((await json("/chats", {})).id);
    await refresh();
  }

  if (!account?.name) {
    return (
      <form className="sign-in" action={(form) => signIn(form.get("name")).catch(report)}>
        <h1>Shop chat</h1>
        <label>
          Your name <input name="name" required pattern="[a-z]{1,30}" title="Lower-case letters" />
        </label>
        <button className="primary">Sign in</button>
        {problem && <p role="alert">{problem}</p>}
      </form>
    );
  }
  const isOwn = account.chats.some((chat) => chat.id === id);
  return (
    <div className="app">
      <nav>
        <button className="primary" onClick={() => newChat().catch(report)}>
          New chat
        </button>
        {account.chats.map((chat) => (
          <a key={chat.id} href={`#${encodeURIComponent(chat.id)}`} aria-current={chat.id === id}>
            {chat.title ?? "Untitled"}
          </a>
        ))}
        {problem && <p role="alert">{problem}</p>}
        <button className="sign-out" onClick={() => signIn(null).catch(report)}>
          Sign out {account.name}
        </button>
      </nav>
      {isOwn ? (
        <Chat key={id} id={id} onReply={refresh} />
      ) : (
        <p className="hint">Choose a chat, or start one.</p>
      )}
    </div>
  );
}

createRoot(document.getElementById("root")).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
