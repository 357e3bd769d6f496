// Building elements. Every string becomes a text node or an attribute's value, never markup.

const SVG = "http://www.w3.org/2000/svg";

/** h("button.primary", {onclick, disabled: true}, "Send"). The attributes are optional. */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElement(tag || "div"), classes, rest);
}

export function svg(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  return build(document.createElementNS(SVG, tag), classes, rest);
}

function build(element, classes, rest) {
  if (classes.length) element.classList.add(...classes);
  if (rest[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(rest.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value != null && value !== false)
        element.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(element, rest);
}

/** Replace an element's children. Lists are flattened, and what is false or empty is left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** Give an element these children, without touching those that are in their place already. */
export function arrange(element, children) {
  const wanted = new Set(children);
  for (const child of [...element.children]) if (!wanted.has(child)) child.remove();
  for (const [n, child] of children.entries()) {
    if (element.children[n] !== child) element.insertBefore(child, element.children[n] ?? null);
  }
}

const drawNode = (node) =>
  typeof node === "string" ? node : h(node[0], node[1], node.slice(2).map(drawNode));

/** Show the server's tree of Markdown. Called again as the text grows, it keeps equal blocks. */
export function prose(element, blocks) {
  const [before, now] = [element.blocks ?? [], blocks.map((block) => JSON.stringify(block))];
  let same = 0;
  while (same < before.length && before[same] === now[same]) same++;
  for (let n = before.length; n > same; n--) element.lastChild.remove();
  for (const block of blocks.slice(same)) element.append(drawNode(block));
  element.blocks = now;
  return element;
}

const ICONS = {
  plus: "M8 3v10M3 8h10",
  inbox: "M2 9l1.8-5.5h8.4L14 9v3.5H2zM2 9h3.5l1 1.5h3l1-1.5H14",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  close: "M4 4l8 8M12 4l-8 8",
  send: "M8 13V3M3.5 7.5L8 3l4.5 4.5",
  stop: "M4.5 4.5h7v7h-7z",
  fork: "M4 2.5v11M12 2.5v2c0 3.5-8 2.5-8 6.5",
  compare: "M2.5 3h4v10h-4zM9.5 3h4v10h-4z",
  test: "M6 2.5h4M6.5 2.5v4L3 13.5h10L9.5 6.5v-4M4.5 10.5h7",
  timeline: "M2.5 4h6M5 8h8.5M7.5 12H12",
  agent: "M8 8a2.5 2.5 0 100-5 2.5 2.5 0 000 5zM3 13.5c.6-4 9.4-4 10 0",
  model: "M8 2l1.5 4.5L14 8l-4.5 1.5L8 14 6.5 9.5 2 8l4.5-1.5z",
  tool: "M5.5 4.5L2 8l3.5 3.5M10.5 4.5L14 8l-3.5 3.5",
  step: "M8 3l5 5-5 5-5-5z",
  question: "M5.5 5.5a2.5 2.5 0 114 2C8.5 8.2 8 8.7 8 10M8 13v.1",
  arrow: "M2.5 8h11M9.5 4l4 4-4 4",
  chevron: "M6 4l4 4-4 4",
  check: "M3 8.5l3.5 3.5L13 4.5",
  warning: "M8 2.5l6 11H2zM8 7v2.5M8 11.5v.1",
  theme: "M13.5 9.5a5.7 5.7 0 01-7-7 5.7 5.7 0 107 7z",
  trash: "M3 4.5h10M6.5 4.5v-2h3v2M4.5 4.5l.5 9h6l.5-9",
  clock: "M8 14A6 6 0 108 2a6 6 0 000 12zM8 5v3l2 1.5",
  download: "M8 2.5v8M4.5 7L8 10.5 11.5 7M3 13.5h10",
  enlarge: "M9.5 2.5h4v4M6.5 13.5h-4v-4M13.5 2.5L9 7M2.5 13.5L7 9",
};

export const icon = (name) =>
  svg(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": "true" },
    svg("path", { d: ICONS[name] ?? ICONS.clock }),
  );

export const button = (spec, name, label, onclick) =>
  h(`button${spec}`, { type: "button", onclick }, name && icon(name), label);

export const iconButton = (name, label, onclick, spec = "") =>
  h(
    `button.bare${spec}`,
    { type: "button", "aria-label": label, title: label, onclick },
    icon(name),
  );

const hues = new Map();

/** The class of an agent's colour, which is the same in every view. */
export function hue(agent) {
  if (!hues.has(agent)) hues.set(agent, `hue${hues.size % 8}`);
  return hues.get(agent);
}

export const agentName = (agent) => h(`span.name.${hue(agent)}`, agent);

const STATUSES = { ok: "done", paused: "needs a decision" };

export const badge = (status) =>
  h("span.badge", { "data-status": status }, STATUSES[status] ?? status);

export const empty = (name, title, ...text) =>
  h(".empty", icon(name), h("h2", title), h("p", text));

export const problem = (message, ...actions) =>
  h(".problem", { role: "alert" }, icon("warning"), h("p", message), actions);

/** Show a modal dialog, which is removed once it closes. */
export function dialog(spec, title, ...content) {
  const head = h(
    "header",
    h("h2", title),
    iconButton("close", "Close", () => box.close()),
  );
  const box = h(`dialog${spec}`, { onclose: () => box.remove() }, head, h(".body", content));
  box.setAttribute("aria-label", head.firstChild.textContent);
  box.addEventListener("pointerdown", (event) => event.target === box && box.close());
  document.body.append(box);
  box.showModal();
  return box;
}

/** Make an action tell the person if it fails. */
export const reporting =
  (title, action) =>
  (...args) =>
    action(...args).catch((error) => dialog(".small", title, problem(error.message)));

/** A function that has `draw` called once before the next frame, however often it is called. */
export function perFrame(draw) {
  let due = false;
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(() => {
      due = false;
      draw();
    });
  };
}
