// How each kind of row in a chat is drawn. The server decides which rows there are, and where.

import { agentName, badge, button, fill, h, hue, icon, problem, prose } from "./dom.js";
import { cut, json, signature, spent } from "./format.js";
import { PendingCard, waitCard } from "./pending.js";

const ENDED = ["ok", "cancelled", "blocked"];

/** Each makes a row's `element`, the `inside` that holds its children, and its `update`. */
export const ROWS = {
  turn({ message, number, task }) {
    const inside = h(".flow");
    const opening = task
      ? h(".message", h(".label", "A background task has ended"), h("p.plain", message))
      : said(message);
    const element = h("article.turn", { "aria-label": `Turn ${number}` }, opening, inside);
    return { element, inside, update: ({ status }) => (element.dataset.status = status) };
  },
  said: ({ text }) => ({ element: said(text) }),
  speaker: ({ agent }) => ({ element: h(".speaker", agentName(agent)) }),
  speech() {
    const element = h(".prose");
    return { element, update: ({ blocks }) => prose(element, blocks) };
  },
  thought() {
    const body = h("p.muted.plain");
    const element = h("details.thought", h("summary", icon("chevron"), "Reasoning"), body);
    return { element, update: ({ text }) => (element.hidden = !(body.textContent = text)) };
  },
  note: () => changing(h("p.note"), ({ text }) => [icon("warning"), text]),
  remark: () => changing(h("p.muted"), ({ text }) => text),
  handoff: ({ names: [from, to] }) => ({
    element: h(
      ".handoff",
      agentName(from),
      icon("arrow"),
      h("span.unseen", "hands off to"),
      agentName(to),
    ),
  }),
  parallel() {
    const lanes = h(".lanes");
    return { element: h(".parallel", h(".label", "In parallel"), lanes), lanes };
  },
  lane() {
    const inside = h(".flow");
    return { element: h(".lane", inside), inside };
  },
  delegation({ agent, text }) {
    const inside = h(".flow");
    const head = h(
      "summary",
      icon("chevron"),
      "Delegated to",
      agentName(agent),
      h("span.gist", text),
    );
    return { element: h(`details.delegation.${hue(agent)}`, { open: true }, head, inside), inside };
  },
  tool(row) {
    const [head, body] = [h("summary"), h(".body")];
    const part = (label, text) => [h(".label", label), h("pre", text)];
    const update = (next = row) => {
      const { tool, arguments: args, status, result } = (row = next);
      element.dataset.status = status;
      const mark = { ok: "check", failed: "warning" }[status];
      const gist = h("span.gist", cut(signature(args), 200));
      fill(head, icon("tool"), h("code", tool), gist, mark ? icon(mark) : h("span.dot"));
      if (element.open)
        fill(body, part("Arguments", json(args)), result != null && part("Result", result));
    };
    const element = h("details.tool", { ontoggle: () => update() }, head, body);
    return { element, update };
  },
  pending({ pending }, { decide }) {
    const card = new PendingCard(pending, decide);
    return { element: card.element, update: (row) => card.update(row) };
  },
  footer,
};

const said = (text) => h("p.user", { dir: "auto" }, text);
const changing = (element, draw) => ({ element, update: (row) => fill(element, draw(row)) });

function footer(_, actions, turn) {
  const [element, totals] = [h("footer"), h("span.spent")];
  const [extras, bar] = [h(".extras"), h("div")];
  const drawn = new Map();
  // A part is made again only if it changes, since a new button has lost the focus.
  const draw = (part, state, make) => {
    if (drawn.get(part) !== JSON.stringify(state)) fill(part, make());
    drawn.set(part, JSON.stringify(state));
  };
  const act = (name, label, action) => button(".bare", name, label, () => actions[action](turn));
  const update = ({ status, trouble, latest, working, progress, ms, usage, files, waits }) => {
    const live = status === "running";
    fill(totals, usage && spent(ms, usage));
    draw(extras, [live, trouble, trouble && latest, files, waits], () =>
      live
        ? []
        : [
            trouble && problem(trouble, latest && button("", null, "Resume", actions.resume)),
            waits?.map((wait) => waitCard(wait, actions.signal)),
            files?.map((name, n) =>
              button(".file", "download", name, () => actions.download(turn, n, name)),
            ),
          ],
    );
    draw(bar, [status, live && (progress || working)], () =>
      live
        ? h(".working", h("span.dot", { "data-status": status }), progress || working)
        : h(
            ".actions",
            ["cancelled", "blocked"].includes(status) && badge(status),
            totals,
            h(
              "div",
              actions.inspects && act("timeline", "Inspect", "inspect"),
              ENDED.includes(status) && act("fork", "Fork", "fork"),
              actions.inspects && act("compare", "Compare", "compare"),
              actions.inspects && status === "ok" && act("test", "Save as test", "save"),
            ),
          ),
    );
  };
  return { element: fill(element, extras, bar), update };
}
