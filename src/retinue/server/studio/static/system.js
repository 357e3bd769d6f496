// The drawing of a system. The server places its boxes and arrows, and says which are lit.

import { paced, studio } from "./api.js";
import { button, dialog, fill, h, hue, iconButton, svg } from "./dom.js";

const SMALLEST = 0.7; // Beside the chat, a drawing shrinks this far to fit, and then scrolls.
const LEGEND = {
  fixed: "runs",
  handoff: "may hand off to",
  delegation: "may delegate to",
  peer: "peers, which hand off to each other",
};

export class System {
  constructor() {
    this.canvas = h(".canvas.scroll", { tabindex: 0 });
    this.legend = h("ul.legend", { "aria-label": "Kinds of arrow" });
    this.reload = paced(() => this.load());
    const head = h(
      "header",
      h("h2.label", "System"),
      iconButton("enlarge", "Enlarge the drawing", () => this.enlarge()),
    );
    this.element = h("section.system", { "aria-label": "System" }, head, this.canvas, this.legend);
    new ResizeObserver(() => requestAnimationFrame(() => this.fit())).observe(this.canvas);
  }

  /** `query` names the `agent`, and perhaps a session's `id` and the `run` to light up. */
  show(query) {
    this.query = query;
    this.reload();
  }

  async load() {
    const { query } = this;
    const found = query && (await studio("system", query).catch(({ message: hint }) => ({ hint })));
    if (!found || query !== this.query || JSON.stringify(found) === this.source) return;
    this.source = JSON.stringify(found);
    const { nodes, edges = [], width, height, tree, hint } = found;
    const styles = new Set(edges.map(({ style }) => style));
    fill(this.legend, [...styles].map(drawKey));
    this.size = { width, height };
    this.drawing =
      nodes &&
      svg(
        "svg.drawing",
        {
          viewBox: `0 0 ${width} ${height}`,
          role: "group",
          "aria-label": `The agents of ${query.agent}`,
        },
        svg("defs", ["head", "lit-head"].map(drawHead)),
        edges.toSorted((a, b) => a.lit - b.lit).map(drawEdge),
        nodes.map(drawNode),
      );
    const { scrollLeft, scrollTop } = this.canvas;
    fill(this.canvas, this.drawing ?? [tree && h("pre.outline", tree), h("p.hint", hint)]);
    this.fit();
    this.canvas.scrollTo(scrollLeft, scrollTop);
    if (!this.drawing || this.canvas.closest("dialog")) return;
    const focus = this.drawing.querySelector('[data-state="active"]');
    const unplaced = !scrollLeft && !scrollTop && this.drawing.querySelector(".node");
    (focus || unplaced || null)?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  fit() {
    if (!this.drawing) return;
    const { width, height } = this.size;
    const across = (this.canvas.offsetWidth - 16) / width;
    const scale = this.canvas.closest("dialog")
      ? this.zoom * Math.min(across, (this.canvas.offsetHeight - 16) / height, 1.4)
      : Math.min(Math.max(across, SMALLEST), 1.1);
    this.drawing.setAttribute("width", Math.max(Math.floor(width * scale), 1));
    this.drawing.setAttribute("height", Math.max(Math.floor(height * scale), 1));
  }

  enlarge() {
    const zoom = (label, next) =>
      button("", null, label, () => {
        this.zoom = Math.min(Math.max(next(this.zoom), 1), 12);
        this.fit();
      });
    this.zoom = 1;
    const bar = h(
      ".row",
      zoom("Zoom in", (now) => now * 1.4),
      zoom("Zoom out", (now) => now / 1.4),
      zoom("Fit", () => 1),
      this.legend,
    );
    dialog(".wide", "System", bar, this.canvas).addEventListener("close", () =>
      this.element.append(this.canvas, this.legend),
    );
  }
}

const drawKey = (style) =>
  h(
    "li",
    svg(`svg.edge.by-${style}`, { width: 22, height: 8 }, svg("path", { d: "M0 4H22" })),
    LEGEND[style],
  );

const drawHead = (id) =>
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

function drawNode({ name, caption, details, state, at: [x, y], width, height }) {
  return svg(
    `g.node.${hue(name)}`,
    { role: "img", "aria-label": `${name}: ${state}`, "data-state": state },
    svg("title", [name, ...details].join("\n")),
    svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 8 }),
    svg("text.title", { x, y: caption ? y - 1 : y + 4 }, name),
    svg("text.kind", { x, y: y + 11 }, caption),
  );
}

function drawEdge({ names: [from, to], style, label, lit, path, at }) {
  return svg(
    `g.edge.by-${style}${lit ? ".lit" : ""}`,
    { role: "img", "aria-label": `${from} to ${to}${lit ? ", taken" : ""}` },
    svg("title", `${from} → ${to}`),
    svg("path", { d: path }),
    at && svg("text", { x: at[0], y: at[1] + 3 }, label),
  );
}
