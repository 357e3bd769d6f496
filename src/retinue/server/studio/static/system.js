// The drawing of a system, with a run's trail lit up.

import { studio } from "./api.js";
import { dialog, fill, h, hue, iconButton, perFrame, svg } from "./dom.js";
import { count, cut, facts } from "./format.js";
import { layout } from "./layout.js";
import { Trail } from "./trail.js";

const FIXED = ["step", "branch", "edge", "calls"]; // The others are chosen by a model or a router.
const SMALLEST = 0.7; // A drawing shrinks this far to fit, and then scrolls.

const ruler = document.createElement("canvas").getContext("2d");

export class System {
  constructor() {
    this.canvas = h(".canvas.scroll");
    this.light = perFrame(() => this.draw());
    const head = h(
      "header",
      h("h2.label", "System"),
      iconButton("enlarge", "Enlarge the drawing", () => this.enlarge()),
    );
    this.element = h("section.system", head, this.canvas);
    new ResizeObserver(() => this.fit()).observe(this.canvas);
  }

  show(agent, trail = new Trail()) {
    this.trail = trail;
    if (agent === this.agent) return this.light();
    this.agent = agent;
    this.reload();
  }

  /** The server may have started again, with edited agents. */
  async reload() {
    const { agent } = this;
    const diagram = await studio("system", { agent }).catch((error) => error);
    const source = diagram.message ?? JSON.stringify(diagram);
    if (agent !== this.agent || source === this.source) return this.light();
    this.source = source;
    this.drawing = null;
    if (diagram instanceof Error) fill(this.canvas, h("p.hint", diagram.message));
    else this.build(diagram);
  }

  build({ nodes, edges }) {
    ruler.font = `600 12px ${getComputedStyle(document.body).fontFamily}`;
    const byId = new Map(nodes.map((node) => [node.id, node]));
    for (const node of nodes) {
      const tools = node.tools.length;
      node.caption = facts(cut(node.kind, 20), tools && count(tools, "tool"));
      const text = Math.max(
        ruler.measureText(cut(node.name, 22)).width,
        0.8 * ruler.measureText(node.caption).width,
      );
      node.width = node.kind === "end" ? 44 : text + 22;
    }
    const steps = new Map(); // How many steps each agent has so far. They come in order.
    for (const edge of edges) {
      const { source, target, kind } = edge;
      if (kind === "step") steps.set(source, (edge.number = (steps.get(source) ?? 0) + 1));
      Object.assign(edge, { from: byId.get(source), to: byId.get(target) });
    }
    Object.assign(this, {
      nodes,
      edges,
      size: layout(nodes, edges),
      extras: svg("g"),
      wires: svg("g"),
    });
    const { width, height } = this.size;
    const head = (id) =>
      svg(
        "marker",
        {
          id,
          viewBox: "0 0 6 6",
          refX: 5.5,
          refY: 3,
          markerWidth: 7,
          markerHeight: 7,
          markerUnits: "userSpaceOnUse",
          orient: "auto",
        },
        svg("path", { d: "M0 0L6 3L0 6z" }),
      );
    this.drawing = svg(
      "svg.drawing",
      {
        viewBox: `0 0 ${width} ${height}`,
        role: "group",
        "aria-label": `The agents of ${this.agent}`,
      },
      svg("defs", head("head"), head("lit-head")),
      fill(
        this.wires,
        edges.map((edge) => (edge.element = drawEdge(edge))),
      ),
      this.extras,
      nodes.map((node) => (node.element = drawNode(node))),
    );
    fill(this.canvas, this.drawing);
    this.fit();
    this.draw();
  }

  fit() {
    if (!this.drawing) return;
    const { width, height } = this.size;
    const most = this.canvas.closest("dialog") ? 1.4 : 1.1;
    const scale = Math.min(Math.max((this.canvas.offsetWidth - 16) / width, SMALLEST), most);
    // Set later, since to resize what is observed from within the observer is an error.
    requestAnimationFrame(() => {
      this.drawing?.setAttribute("width", Math.floor(width * scale));
      this.drawing?.setAttribute("height", Math.floor(height * scale));
      const { scrollWidth, clientWidth, scrollHeight, clientHeight } = this.canvas;
      this.scrolls = scrollWidth > clientWidth || scrollHeight > clientHeight;
    });
  }

  enlarge() {
    dialog(".wide", "System", this.canvas).addEventListener("close", () =>
      this.element.append(this.canvas),
    );
  }

  draw() {
    if (!this.drawing) return;
    const { trail } = this;
    const working = new Set(trail.working());
    const entered = new Set();
    for (const edge of this.edges) {
      const lit = this.taken(edge);
      if (lit) entered.add(edge.to);
      if (lit && !edge.element.classList.contains("lit")) this.wires.append(edge.element); // On top.
      edge.element.classList.toggle("lit", lit);
    }
    for (const node of this.nodes) {
      const ended = node.kind === "end" ? entered.has(node) && "ok" : trail.seen.get(node.name);
      const state = working.has(node.name)
        ? "active"
        : ended || (trail.seen.size ? "unused" : "idle");
      if (node.element.dataset.state === state) continue;
      node.element.dataset.state = state;
      if (state === "active" && this.scrolls)
        node.element.scrollIntoView({ block: "nearest", inline: "nearest" });
    }
    // A way that the drawing lacks, as when a later turn starts where the last one ended.
    const named = (name) => this.nodes.find((node) => node.name === name && node.kind !== "end");
    const others = [...trail.calls].flatMap(([from, names]) =>
      [...names].map((to) => ({ from: named(from), to: named(to) })),
    );
    const missing = others.filter(({ from, to }) => from && to && !entered.has(to));
    fill(
      this.extras,
      missing.map((edge) => svg("g.edge.lit.chosen", svg("path", { d: arch(edge) }))),
    );
  }

  taken({ from, to, kind }) {
    const { calls, follows, firsts, lasts, seen } = this.trail;
    const has = (map, one, other) => Boolean(map.get(one.name)?.has(other.name));
    if (to.kind === "end")
      return has(
        lasts,
        this.nodes.find(({ id }) => `${id}_end` === to.id),
        from,
      );
    if (kind === "edge") return seen.has(from.name) && seen.has(to.name);
    return kind === "route"
      ? has(follows, from, to) || has(firsts, from, to)
      : has(calls, from, to);
  }
}

function drawNode({ name, kind, caption, details, x, y, width, height }) {
  if (kind === "end") {
    return svg(
      "g.node.end",
      svg("rect", { x, y: y - 12, width: 44, height: 24, rx: 12 }),
      svg("text.kind", { x: x + 22, y: y + 3.5 }, "end"),
    );
  }
  return svg(
    `g.node.${hue(name)}`,
    { "data-name": name, role: "img" },
    svg("title", [`${name} (${kind})`, ...details].join("\n")),
    svg("rect", { x, y: y - height / 2, width, height, rx: 9 }),
    svg("text.title", { x: x + 11, y: y - 2 }, cut(name, 22)),
    svg("text.kind", { x: x + 11, y: y + 12 }, caption),
  );
}

function drawEdge(edge) {
  const { from, to, kind, label, points } = edge;
  const d = points?.map(([x, y], n) => {
    if (n % 2 === 0) return `${n ? "L" : "M"}${x} ${y}`;
    const [x0, y0] = points[n - 1];
    const tip = n === points.length - 1 ? Math.sign(x - x0) * 6 : 0; // Straight, under the arrow's head.
    return `C${(x0 + x) / 2} ${y0} ${(x0 + x) / 2 - tip} ${y} ${x - tip} ${y}L${x} ${y}`;
  });
  const step = kind === "step" && points?.at(-1);
  return svg(
    `g.edge${FIXED.includes(kind) ? "" : ".chosen"}`,
    { "data-from": from.name, "data-to": to.name },
    svg("title", `${from.name} → ${to.name}: ${label || kind}`),
    svg("path", { d: d?.join("") ?? arch(edge) }),
    step && svg("text", { x: step[0] - 7, y: step[1] - 6 }, edge.number),
  );
}

/** An edge over the top of what lies between, or from a node to itself. */
function arch({ from, to }) {
  const [x0, x1] = [from.x + from.width / 2 - 10, to.x + to.width / 2 + (from === to ? 10 : -10)];
  const [y0, y1] = [from.y - from.height / 2, to.y - to.height / 2];
  const top = Math.min(y0, y1) - (from === to ? 15 : 26);
  return `M${x0} ${y0}C${x0} ${top} ${x1} ${top} ${x1} ${y1}`;
}
