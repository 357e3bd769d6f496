// A run's call tree, with time, tokens and cost. Only the rows in sight exist as elements.

import { paced, studio } from "./api.js";
import { arrange, button, fill, h, hue, icon, perFrame, problem, svg } from "./dom.js";
import { about, cost, duration, number, tokens } from "./format.js";
import { openStep } from "./step.js";

const ROW = 28; // Pixels, as in inspect.css.
const SPARE = 8; // Rows drawn beyond each edge.

const keyAt = ({ target }) => target.closest(".call")?.dataset.key;

export class Timeline {
  constructor(session) {
    this.session = session;
    this.all = [];
    this.rows = []; // Those that no folded row hides.
    this.folded = new Set();
    this.drawn = new Map(); // The elements of the rows in sight, by all that decides their look.
    [this.above, this.below] = [0, 1].map(() =>
      svg("svg.room", { width: 1, "aria-hidden": "true" }),
    );
    this.redraw = perFrame(() => this.draw());
    this.reload = paced(() => this.load());
    this.title = h("h2.label", "Timeline");
    this.state = button(".bare", null, "State", () => openStep(session, this.run, ""));
    this.notice = h(
      "div",
      h(
        "p.hint",
        "Each agent, model call and tool call of a run appears here. Open one to see exactly what it was given.",
      ),
    );
    this.tree = h(".tree.scroll", {
      role: "tree",
      "aria-label": "Calls",
      tabindex: 0,
      onscroll: this.redraw,
      onkeydown: (event) => this.key(event),
      // Not on click, since a live run may replace the row between press and release.
      onpointerdown: (event) => (this.pressed = event.button === 0 && keyAt(event)),
      onpointerup: (event) => this.release(event),
    });
    const heads = h(
      ".call.heads",
      { "aria-hidden": "true" },
      ["Step", "", "Time", "Tokens", "Cost"].map((text) => h("span", text)),
    );
    this.element = h(
      "section.timeline.blank",
      h("header", this.title, this.state),
      this.notice,
      heads,
      this.tree,
    );
    new ResizeObserver(this.redraw).observe(this.tree);
  }

  show(run, turn) {
    if (run !== this.run) Object.assign(this, { run, current: null, folded: new Set() });
    this.title.textContent = `Timeline · turn ${turn}`;
    this.reload();
  }

  focus() {
    this.owesFocus = this.element.classList.contains("blank"); // A hidden tree cannot take it.
    this.tree.focus();
  }

  close() {
    this.run = null;
  }

  async load() {
    const { run } = this;
    if (!run) return;
    try {
      const { rows } = await studio("tree", { id: this.session, run });
      if (run === this.run) this.take(rows);
      clearTimeout(this.timer); // The bar of a running step grows, though nothing is stored.
      if (rows[0]?.status === "running") this.timer = setTimeout(this.reload, 1000);
    } catch (error) {
      if (error.status) fill(this.notice, problem(error.message));
    }
  }

  take(all) {
    this.all = all;
    this.span = all.reduce((most, row) => Math.max(most, row.ended ?? 0), 1);
    this.element.classList.remove("blank");
    if (this.owesFocus) this.focus();
    this.element.classList.toggle(
      "priced",
      all.some((row) => cost(row.usage)),
    );
    fill(this.notice);
    this.fold();
  }

  /** Fold or unfold `row`, if one is given, and list the rows that are left. */
  fold(row) {
    if (row && !this.folded.delete(row.key)) this.folded.add(row.key);
    let hidden = Infinity;
    this.rows = this.all.filter(({ key, depth }) => {
      if (depth > hidden) return false;
      hidden = this.folded.has(key) ? depth : Infinity;
      return true;
    });
    this.redraw();
  }

  draw() {
    const { scrollTop, clientHeight } = this.tree;
    const end = Math.min(Math.ceil((scrollTop + clientHeight) / ROW) + SPARE, this.rows.length);
    const start = Math.max(end - Math.ceil(clientHeight / ROW) - 2 * SPARE, 0);
    this.current ??= this.rows[0]?.key;
    const before = this.drawn;
    this.drawn = new Map();
    for (const row of this.rows.slice(start, end)) {
      const look = JSON.stringify([
        row,
        this.span,
        row.key === this.current,
        this.folded.has(row.key),
      ]);
      this.drawn.set(look, before.get(look) ?? this.drawRow(row));
    }
    arrange(this.tree, [this.above, ...this.drawn.values(), this.below]);
    // An attribute gives the height, as the content security policy allows no inline style.
    this.above.setAttribute("height", start * ROW);
    this.below.setAttribute("height", (this.rows.length - end) * ROW);
    this.tree.setAttribute("aria-activedescendant", `call-${this.current}`);
  }

  drawRow(row) {
    const { key, kind, name, status, depth, began, ended, usage } = row;
    const share = (ms) => `${(97 * ms) / this.span}%`;
    const bar =
      began != null &&
      svg("rect", {
        x: share(began),
        width: share(Math.max(ended - began, this.span / 60)),
        height: "100%",
        rx: 2,
      });
    return h(
      `.call.${kind}.${hue(row.agent)}`,
      {
        id: `call-${key}`,
        role: "treeitem",
        "data-key": key,
        "data-status": status,
        "aria-level": depth + 1,
        "aria-selected": String(key === this.current),
        "aria-expanded": row.has_children && String(!this.folded.has(key)),
      },
      h(
        "span.what",
        svg("svg", { width: 12 * Math.min(depth, 12), height: 1 }),
        row.has_children
          ? h("span.twist", icon("chevron"))
          : icon(status === "failed" ? "warning" : kind),
        h("span.title", { title: name }, name),
        status !== "ok" &&
          h("span.dot", { "data-status": status, role: "img", "aria-label": status }),
        h("span.gist", row.has_children ? "" : row.text),
      ),
      svg("svg.span", bar),
      h("span", began != null && duration(ended - began)),
      h("span", tokens(usage) > 0 && about(usage) + number(tokens(usage))),
      h("span", cost(usage)),
    );
  }

  release(event) {
    const row = this.rows.find(({ key }) => key === this.pressed && key === keyAt(event));
    this.pressed = null;
    if (!row) return;
    this.current = row.key;
    if (event.target.closest(".twist")) return this.fold(row);
    this.redraw();
    openStep(this.session, this.run, row.key);
  }

  key(event) {
    const at = this.rows.findIndex(({ key }) => key === this.current);
    const row = this.rows[at];
    const page = Math.floor(this.tree.clientHeight / ROW);
    const moves = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      End: Infinity,
      Home: -Infinity,
    };
    if (!row) return;
    if (event.key in moves) this.select(at + moves[event.key]);
    else if (event.key === "Enter" || event.key === " ") openStep(this.session, this.run, row.key);
    else if (event.key === "ArrowRight")
      this.folded.has(row.key) ? this.fold(row) : this.select(at + Boolean(row.has_children));
    else if (event.key !== "ArrowLeft") return;
    else if (row.has_children && !this.folded.has(row.key)) this.fold(row);
    else this.select(this.rows.findLastIndex(({ depth }, n) => n < at && depth < row.depth));
    event.preventDefault();
  }

  select(at) {
    at = Math.min(Math.max(at, 0), this.rows.length - 1);
    this.current = this.rows[at].key;
    const { scrollTop, clientHeight } = this.tree;
    this.tree.scrollTop = Math.min(Math.max(scrollTop, (at + 1) * ROW - clientHeight), at * ROW);
    this.redraw();
  }
}
