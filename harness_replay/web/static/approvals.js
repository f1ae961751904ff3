// Every open gate of the store, in one place.

import { call, inWords } from "./api.js";
import { $, div, el, reconcile, setText, span, spelledOut } from "./dom.js";
import { ago, joined } from "./format.js";
import { gateNode } from "./gates.js";
import { here, linkTo } from "./place.js";

const APPROVALS_PAGE = 50;
const approvals = { limit: APPROVALS_PAGE, asked: 0 };

function approvalGroup(node, { info, gates, can_answer }) {
  const facts = {
    key: "head",
    title: info.title ?? info.id,
    rest: joined(info.title && info.id, info.owner, ago(info.last_activity)),
  };
  reconcile(node.firstChild, [facts], ({ title, rest }) =>
    linkTo({ session: info.id }, {}, el("h2", {}, spelledOut(title)), span("dim", spelledOut(rest))),
  );
  reconcile(
    node.lastChild,
    gates.map((gate) => ({ ...gate, answerable: can_answer })),
    gateNode,
  );
  return node;
}

export async function refreshApprovals() {
  approvals.asked += 1;
  const asked = approvals.asked;
  const query = { owner: here().owner, limit: approvals.limit };
  const found = await call("approvals", { query }).catch((problem) => ({ problem }));
  if (asked !== approvals.asked) return;
  if (found.problem)
    return setText($("approvals-note"), found.problem.passing ? "Reconnecting…" : inWords(found.problem));
  const groups = found.sessions.map((group) => ({ ...group, key: group.info.id }));
  const build = (group) => approvalGroup(div("approval", div("approval-head"), div("items")), group);
  reconcile($("approval-list"), groups, build, approvalGroup);
  const atMost = approvals.limit >= found.max_sessions;
  setText(
    $("approvals-note"),
    groups.length
      ? found.more && atMost
        ? "More are waiting. Answer these, or name an owner."
        : ""
      : "Nothing waits for an answer.",
  );
  $("more-approvals").hidden = !found.more || atMost;
}

export function moreApprovals() {
  approvals.limit += APPROVALS_PAGE;
  refreshApprovals();
}

// A gate has one form, which its session's page takes over.
export function leaveApprovals() {
  approvals.asked += 1;
  $("approval-list").replaceChildren();
}
