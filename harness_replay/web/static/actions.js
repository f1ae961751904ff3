// Forking a session, and downloading it as a test.

import { call, request, sessionPath } from "./api.js";
import { openDialog, textBox } from "./boxes.js";
import { button, div, el } from "./dom.js";
import { saveFile } from "./media.js";
import { problemLine, showProblem } from "./notices.js";
import { jump, NOWHERE } from "./place.js";

const TEST_CODE = `import pytest


@pytest.mark.asyncio
@pytest.mark.recordings("sessions")
async def test_the_agent_runs_as_recorded(harness_replay_rerun):
    await harness_replay_rerun(agent)`;

function actionDialog(title, content, label, act) {
  const problem = problemLine();
  const confirm = button(label, null, "primary");
  const dialog = openDialog(title, "form", [content, div("actions", confirm), problem]);
  confirm.onclick = async () => {
    confirm.disabled = true;
    await act().then(
      () => dialog.close(),
      (error) => showProblem(problem, error),
    );
    confirm.disabled = false;
  };
  return confirm;
}

export function offerFork(id, at) {
  const name = el("input", { value: `${id.slice(0, 200)}-fork-${at}`, spellcheck: false });
  const words = `The fork is a new session with the records up to seq ${at}. This one stays as it is. A turn that was open then is paused until your code resumes it.`;
  const content = [el("p", {}, words), el("label", { className: "editor" }, "The fork's id", name)];
  const confirm = actionDialog("Fork from here", content, "Fork", async () => {
    const made = await call(sessionPath(id, "fork"), { body: { new_id: name.value, at_seq: at } });
    jump({ ...NOWHERE, session: made.session_id });
    dispatchEvent(new Event("acted"));
  });
  name.onkeydown = ({ key }) => key === "Enter" && confirm.click();
  name.select();
}

export function offerDownload(id) {
  const content = [
    el(
      "p",
      {},
      "Put the file in a folder named sessions, beside a test like this one. The test runs your agent against the recording, with no model and no tools, and fails where the agent now does otherwise.",
    ),
    textBox("test_sessions.py", TEST_CODE),
    el("p", {}, "The file holds the session's private data, so read it before you commit it."),
  ];
  actionDialog("Download as a test", content, "Download", async () =>
    saveFile(await request(sessionPath(id, "export")), `${id}.jsonl`),
  );
}
