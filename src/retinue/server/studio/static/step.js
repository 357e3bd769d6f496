// One step, opened: exactly what it was given, what it gave back and what it changed.

import { post, sessionUrl, studio } from "./api.js";
import { agentName, badge, button, dialog, fill, h, icon, problem, reporting } from "./dom.js";
import { about, cost, count, duration, json, number, signature } from "./format.js";

const LATEST = 20; // Messages of a request that are shown at first.

/** Copy a session as at the end of a run, or as before the step "RUN/KEY", and open the copy. */
export async function fork(session, at) {
  const { id } = await (await post(sessionUrl(session, "/fork"), { at })).json();
  location.hash = `#chat?${new URLSearchParams({ id })}`;
}

/** With an empty `key`, the state of the whole run. */
export async function openStep(id, run, key, whole = "") {
  const body = h(".step", h("p.hint", "Reading the journal…"));
  const box = dialog(".drawer", key ? "Step" : "State", body);
  try {
    const step = await studio("step", { id, run, key, whole });
    const showAll = () => (box.close(), openStep(id, run, key, "yes"));
    if (key)
      fill(box.querySelector("h2"), icon(step.row.kind), step.row.name, badge(step.row.status));
    const copy = reporting("The session was not forked", () => fork(id, `${run}/${key}`));
    if (key) box.querySelector("h2").after(button("", "fork", "Fork before this step", copy));
    if (step.withheld) fill(body, step.error && problem(step.error), h("p.muted", step.withheld));
    else fill(body, key ? drawStep(step, showAll) : drawState(step));
  } catch (error) {
    fill(body, problem(error.message));
  }
}

const part = (title, ...content) => h("section", h("h3", title), content);
const value = (data) => h("pre", typeof data === "string" ? data : json(data));

/** A part that is drawn only once it is opened. */
function folded(title, draw) {
  const ontoggle = () => box.children.length < 2 && box.append(h("div", draw()));
  const box = h("details", { ontoggle }, h("summary", icon("chevron"), title));
  return box;
}

const drawState = ({ state, writes }) => [
  changes(writes, "This run"),
  part(
    "State after the run",
    Object.keys(state).length ? value(state) : h("p.muted", "It is empty."),
  ),
];

function drawStep(step, showAll) {
  const { row, path, requests, asked, writes } = step;
  return [
    h(
      ".path",
      path.map((name, n) => [n > 0 && icon("chevron"), agentName(name)]),
    ),
    figures(row),
    step.error && problem(step.error),
    step.message != null && part("Delegated message", value(step.message)),
    step.arguments != null && part("Arguments", value(step.arguments)),
    requests.map((request, n) =>
      part(requests.length > 1 ? `Request ${n + 1}` : "Request", drawRequest(request, showAll)),
    ),
    step.earlier.map(({ error, ms }) => part(`An earlier try, of ${duration(ms)}`, problem(error))),
    step.warnings.map((text) => part("Warning", problem(text))),
    asked.map(({ prompt, outcome }) =>
      part("Asked of a person", value(prompt), h("p.plain", outcome)),
    ),
    step.response && part(row.kind === "tool" ? "Result" : "Response", message(step.response)),
    step.reply && part("Reply", value(step.reply)),
    "result" in step && part("Result", value(step.result)),
    changes(writes, "This step"),
    folded("All of it as JSON", () => value(step)),
  ];
}

function figures({ began, ended, usage = {} }) {
  const all = {
    Time: began != null && duration(ended - began),
    "Tokens in": usage.input_tokens && about(usage) + number(usage.input_tokens),
    Cached: usage.cached_tokens && number(usage.cached_tokens),
    "Tokens out": usage.output_tokens && about(usage) + number(usage.output_tokens),
    Cost: usage.requests && (cost(usage) || "unknown"),
  };
  return h(
    "dl.figures",
    Object.entries(all).map(([name, text]) => text && h("div", h("dt", name), h("dd", text))),
  );
}

function drawRequest({ instruction, messages, tools = [], output_schema, cut }, showAll) {
  const earlier = messages.slice(0, -LATEST);
  const tool = ({ name, description, parameters }) =>
    h(".message", h(".label", name), h("p.plain", description), value(parameters));
  return [
    instruction && message({ role: "instruction", text: instruction }),
    cut && button("", null, "Show the start of the conversation", showAll),
    earlier.length > 0 &&
      folded(count(earlier.length, "earlier message"), () => earlier.map(message)),
    messages.slice(-LATEST).map(message),
    tools.length > 0 &&
      folded(`Tools: ${tools.map(({ name }) => name).join(", ")}`, () => tools.map(tool)),
    output_schema && folded("Output schema", () => value(output_schema)),
  ];
}

function message({ role, text, tool_calls = [], media = [], is_error }) {
  return h(
    ".message",
    { "data-role": role },
    h(".label", is_error ? `${role} error` : role),
    text && h("p.plain", text),
    tool_calls.map((call) => h("pre", `${call.name}(${call.raw ?? signature(call.arguments)})`)),
    media.map((label) => h("p.muted", `Attached: ${label}`)),
  );
}

function changes(writes, subject) {
  const change = ([key, data, how]) =>
    h(".message", h(".label", h("code", key), ` ${how}`), how !== "delete" && value(json(data)));
  return part(
    "State changes",
    writes.length ? writes.map(change) : h("p.muted", `${subject} changed nothing.`),
  );
}
