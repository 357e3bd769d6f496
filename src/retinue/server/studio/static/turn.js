// One run in the chat: the user's message, then all that the agents say and do.

import { agentName, badge, button, fill, h, hue, icon, perFrame, problem } from "./dom.js";
import { cut, facts, json, signature, spent } from "./format.js";
import { markdown } from "./markdown.js";
import { PendingCard } from "./pending.js";
import { Trail } from "./trail.js";

const parentOf = (key) => key.slice(0, Math.max(key.lastIndexOf("."), 0));

const STOPPED = {
  crashed: "The process that ran this has ended. What was finished is kept.",
  interrupted: "This run was interrupted. What was finished is kept.",
};

/** A column of things said and done: a turn's own, a parallel branch's or a delegation's. */
class Flow {
  constructor(outer) {
    this.element = h(".flow");
    this.said = outer?.said ?? new Set(); // A branch speaks in the conversation that it left.
    this.speaker = null;
  }

  /** Add `element` under the name of `agent`. With no agent, the next one is named again. */
  put(agent, element) {
    if (agent && agent !== this.speaker) this.append(h(".speaker", agentName(agent)));
    this.speaker = agent;
    return this.append(element);
  }

  /** In pages, which the browser skips while they are out of sight. */
  append(element) {
    if (!this.page || this.page.children.length >= 16)
      this.element.append((this.page = h(".page")));
    this.page.append(element);
    return element;
  }
}

export class Turn {
  constructor({ run_id, message, agent }, number, actions) {
    Object.assign(this, { id: run_id, message, agent, number, actions });
    this.trail = new Trail();
    this.flows = new Map([["", new Flow()]]); // By the key of the place that each begins at.
    this.agents = new Map(); // By key.
    this.speeches = new Map(); // By the key of the model call.
    this.tools = new Map(); // By call id.
    this.cards = new Map(); // By pending id.
    this.unwritten = new Set();
    this.redraw = perFrame(() => this.draw());
    this.totals = h("span.spent");
    this.foot = h("footer");
    this.element = h("article.turn", h("p.user", message), this.flows.get("").element, this.foot);
  }

  add(event) {
    this.trail.add(event);
    if (event.kind !== "progress") this.progress = null;
    this[`on_${event.kind}`]?.(event);
    this.redraw();
  }

  flowAt(key) {
    while (!this.flows.has(key)) key = parentOf(key);
    return this.flows.get(key);
  }

  /** What is known of the agent within which `key` lies. */
  ownerOf(key) {
    do key = parentOf(key);
    while (key && !this.agents.has(key));
    return this.agents.get(key) ?? {};
  }

  on_run_start() {
    this.run = null;
    this.element.dataset.status = "running";
    for (const card of this.cards.values()) card.update("busy");
    for (const key of this.speeches.keys()) this.on_model_retry({ key }); // They are asked again.
    this.speeches.clear();
  }

  on_run_end({ status, text, error }) {
    if (status === "ok" && !text) {
      this.flowAt("").put(null, h("p.muted", "There is no reply. Inspect shows what the run did."));
    }
    if (status === "blocked") write(this.flowAt("").put(this.agent, h(".prose")), text);
    this.update({ status, error });
  }

  on_agent_start({ key, agent, message, parallel }) {
    if (!this.agents.has(key)) {
      const lane = parallel ? this.lane(parentOf(key)) : null;
      const outer = this.flowAt(key);
      if (message != null) {
        const flow = this.flows.set(key, new Flow()).get(key);
        const head = h(
          "summary",
          icon("chevron"),
          "Delegated to",
          agentName(agent),
          h("span.gist", cut(message, 200)),
        );
        outer.put(null, h(`details.delegation.${hue(agent)}`, { open: true }, head, flow.element));
        flow.speaker = agent;
      } else if (lane && !lane.flow.page) {
        lane.flow.put(agent, "");
      }
      this.ownerOf(key).delegates = true;
      this.agents.set(key, { lane });
    }
    const { lane } = this.agents.get(key);
    if (lane) lane.group.open.add(key);
  }

  /** The lane of the branch at `key`, beside those that are under way. */
  lane(key) {
    if (this.flows.has(key)) return this.flows.get(key).lane;
    const outer = this.flowAt(key);
    if (!outer.group?.open.size) {
      outer.group = { open: new Set(), element: h(".lanes") };
      outer.put(null, h(".parallel", h(".label", "In parallel"), outer.group.element));
    }
    const flow = new Flow(outer);
    flow.lane = { flow, group: outer.group, element: h(".lane", flow.element) };
    outer.group.element.append(flow.lane.element);
    this.flows.set(key, flow);
    return flow.lane;
  }

  on_agent_end({ key, agent, text, gathered }) {
    const { lane, said, delegates, handedOff } = this.agents.get(key) ?? {};
    lane?.group.open.delete(key);
    const flow = this.flowAt(key);
    const shown = text === said || (delegates && flow.said.has(text));
    if (text && !shown && !gathered && !handedOff) write(flow.put(agent, h(".prose")), text);
    flow.said.add(text);
  }

  on_model_start({ key }) {
    this.on_model_retry({ key });
    this.speeches.set(key, { text: "", reasoning: "" });
  }

  on_text_delta({ key, agent, text }) {
    // If the page came in the middle, the start arrives only with the end.
    if (!this.speeches.has(key)) this.speeches.set(key, { text: "… ", reasoning: "" });
    const speech = this.speeches.get(key);
    speech.element ??= this.flowAt(key).put(agent, h(".prose"));
    speech.text += text;
    this.unwritten.add(speech);
  }

  on_reasoning_delta({ key, agent, text }) {
    const speech = this.speeches.get(key);
    if (!speech) return;
    if (!speech.thought) {
      speech.thought = h("p.muted.plain");
      this.flowAt(key).put(
        agent,
        h("details.thought", h("summary", icon("chevron"), "Reasoning"), speech.thought),
      );
    }
    speech.reasoning += text;
    this.unwritten.add(speech);
  }

  on_model_retry({ key, reason, delay }) {
    const speech = this.speeches.get(key);
    speech?.element?.remove();
    speech?.thought?.parentNode.remove();
    if (speech) this.speeches.set(key, { text: "", reasoning: "" });
    if (reason)
      this.note(key, `${reason.replace(/\.$/, "")}. Trying again in ${delay.toFixed(1)} s.`);
  }

  on_model_end({ key, agent, text }) {
    const speech = this.speeches.get(key) ?? {};
    this.speeches.delete(key);
    speech.text = text;
    if (text.trim()) write((speech.element ??= this.flowAt(key).put(agent, h(".prose"))), text);
    else speech.element?.remove();
    this.ownerOf(key).said = text;
  }

  on_tool_call({ key, agent, tool, arguments: args, call_id }) {
    if (tool.startsWith("transfer_to_")) return; // It is shown as the transfer that it leads to.
    if (this.tools.has(call_id)) return; // A resume starts the call again.
    const call = { args, gist: h("span.gist", cut(signature(args), 200)), body: h(".body") };
    const head = h("summary", icon("tool"), h("code", tool), call.gist, h("span.dot"));
    call.element = h(
      "details.tool",
      { "data-status": "open", ontoggle: () => drawCall(call) },
      head,
      call.body,
    );
    this.tools.set(call_id, call);
    this.flowAt(key).put(agent, call.element);
  }

  on_tool_executed({ key, text, is_error, call_id }) {
    const call = this.tools.get(call_id);
    if (!call) return is_error && this.note(key, text);
    call.result = text;
    call.element.dataset.status = is_error ? "failed" : "ok";
    call.element.firstChild.lastChild.replaceWith(icon(is_error ? "warning" : "check"));
    drawCall(call);
  }

  on_transfer({ key, agent, target }) {
    if (!this.agents.has(key)) this.ownerOf(key).handedOff = true; // Its reply only says so.
    this.flowAt(key).put(
      null,
      h(
        ".handoff",
        agentName(agent),
        icon("arrow"),
        h("span.unseen", "hands off to"),
        agentName(target),
      ),
    );
  }

  on_pending({ key = "", pending }) {
    if (this.cards.has(pending.id)) return;
    const card = new PendingCard(pending, this.actions.decide);
    card.update("busy");
    this.cards.set(pending.id, card);
    this.flowAt(key).put(pending.agent, card.element);
  }

  on_warning({ key, text }) {
    this.note(key, text);
  }

  on_progress({ text, done, total }) {
    this.progress = facts(text, total && `${Math.floor((100 * done) / total)}%`);
  }

  note(key, text) {
    this.flowAt(key).append(h("p.note", icon("warning"), text));
  }

  /** Take in how the run stopped. `pending` is known only once the session has been read. */
  update(run, pending) {
    if (run.status === "running") return;
    this.run = run;
    this.element.dataset.status = run.status;
    this.trail.active.clear();
    for (const item of pending ?? []) this.on_pending({ pending: item });
    for (const [id, card] of pending ? this.cards : []) {
      card.update(pending.some((item) => item.id === id) ? "open" : "closed", run.decisions[id]);
    }
    this.redraw();
  }

  /** While the run is live, only its decisions are certain. */
  takeDecisions({ decisions }) {
    for (const [id, decision] of Object.entries(decisions))
      this.cards.get(id)?.update("closed", decision);
  }

  /** A later run has begun, so this one can no longer be resumed. */
  supersede() {
    this.superseded = true;
    this.redraw();
  }

  draw() {
    for (const { element, text, thought, reasoning } of this.unwritten) {
      if (element) write(element, text);
      if (thought) thought.textContent = reasoning;
    }
    this.unwritten.clear();
    const working = this.run ? "" : this.progress || cut(this.trail.working().join(", "), 80);
    const { status, error, ms, usage } = this.run ?? {};
    fill(this.totals, usage && spent(ms, usage));
    const trouble = status === "failed" ? error : STOPPED[status];
    // The buttons are made again only if they change, since a new one has lost the focus.
    const state = JSON.stringify([working, status, trouble, trouble && this.superseded]);
    if (state === this.drawn) return;
    this.drawn = state;
    fill(
      this.foot,
      this.run
        ? this.ending(status, trouble)
        : h(".working", h("span.dot", { "data-status": "running" }), working),
    );
  }

  ending(status, trouble) {
    const act = (name, label, action) =>
      button(".bare", name, label, () => this.actions[action](this));
    return [
      trouble &&
        problem(trouble, !this.superseded && button("", null, "Resume", this.actions.resume)),
      h(
        ".actions",
        ["cancelled", "blocked"].includes(status) && badge(status),
        this.totals,
        h(
          "div",
          act("timeline", "Inspect", "inspect"),
          ["ok", "cancelled", "blocked"].includes(status) && act("fork", "Fork", "fork"),
          act("compare", "Compare", "compare"),
          status === "ok" && act("test", "Save as test", "save"),
        ),
      ),
    ];
  }
}

/** A reply that is JSON, as a typed one is, is shown as code. */
function write(element, text) {
  if (/^\s*[{[]/.test(text) && /[}\]]\s*$/.test(text) && isJson(text))
    text = `~~~~\n${text.trim()}`;
  markdown(element, text);
}

function isJson(text) {
  try {
    return Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}

function drawCall({ element, body, args, result }) {
  if (!element.open) return;
  const part = (label, text) => [h(".label", label), h("pre", text)];
  fill(body, part("Arguments", json(args)), result !== undefined && part("Result", result));
}
