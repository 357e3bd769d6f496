// Two runs side by side, and the first step at which they part.

import { studio } from "./api.js";
import { agentName, badge, button, empty, fill, h, icon, problem, prose, svg } from "./dom.js";
import { count, cut, facts, moment, spent } from "./format.js";
import { openStep } from "./step.js";

const PAGE = 200; // Rows of the two trees that are drawn at a time.

export class Compare {
  constructor(app, query) {
    this.app = app;
    this.query = query;
    this.page = h(".column.broad");
    this.element = h(
      ".view",
      h("header.bar", app.menu(), h("h1", "Compare two runs")),
      h(".scroll", this.page),
    );
  }

  close() {
    this.closed = true;
  }

  async open(focus) {
    try {
      const { query } = this;
      const found = await studio("compare", query);
      if (this.closed || query !== this.query) return;
      if (!found.sides.length)
        return fill(
          this.page,
          empty(
            "compare",
            "Nothing to compare yet",
            "It takes two runs. Fork a turn and send it another message, or send the same one again after an edit.",
          ),
        );
      const [a, b] = found.sides;
      this.query = { a: a.id, run_a: a.run.id, b: b.id, run_b: b.run.id };
      history.replaceState(null, "", this.app.link("compare", this.query));
      fill(
        this.page,
        h(".pair", this.card("a", a, found.sessions), this.card("b", b, found.sessions)),
        parting(found.parting),
        steps(found.sides, found.steps),
      );
      if (focus) this.page.querySelector(`[name=${focus}]`).focus();
    } catch (error) {
      fill(this.page, problem(error.message));
    }
  }

  card(side, { id, runs, run }, listed) {
    const letter = side.toUpperCase();
    const picker = (name, label, chosen, options) => {
      const onchange = ({ target }) => {
        this.query = { ...this.query, [`run_${side}`]: "", [name]: target.value };
        this.open(name);
      };
      const all = options.map(([value, text]) =>
        h("option", { value, selected: value === chosen }, text),
      );
      return h("select", { name, "aria-label": `${label} ${letter}`, onchange }, all);
    };
    const sessions = new Map([[id, id]]);
    for (const { id, title, fork, updated } of listed)
      sessions.set(id, facts(fork && "fork", cut(title, 40), moment(updated)));
    return h(
      `section.card.side-${side}`,
      { "aria-label": `Run ${letter}` },
      h(
        ".row",
        h("span.letter", letter),
        picker(side, "Session", id, [...sessions]),
        picker(
          `run_${side}`,
          "Turn",
          run.id,
          runs.map((other, n) => [other, `Turn ${n + 1}`]),
        ),
      ),
      h("p.user", { dir: "auto" }, run.message),
      run.error ? problem(run.error) : prose(h(".prose"), run.blocks),
      h(
        ".row.muted",
        badge(run.status),
        spent(run.ms, run.usage),
        h("span.gap"),
        h("a", { href: this.app.link("chat", { id }) }, "Open"),
      ),
    );
  }
}

function parting({ title, where = [], places = [], more }) {
  return h(
    "section.parting",
    h("h2", title),
    h(
      ".pair",
      where.map((text) => h("p.muted", text)),
    ),
    places.map(({ name, sides }) => [h("code", name), h(".pair", sides.map(marked))]),
    more > 0 && h("p.muted", `They differ in ${count(more, "more place")}.`),
  );
}

/** The text of side number `n`, with the words marked that the other side lacks. */
export const marked = ([before, own, after], n) =>
  h(`pre.side-${"ab"[n]}`, before, own && h("mark", own), after);

function steps(sides, pairs) {
  const cell = (row, n) =>
    row
      ? h(
          `button.side-${"ab"[n]}`,
          { type: "button", onclick: () => openStep(sides[n].id, sides[n].run.id, row.key) },
          svg("svg", { width: 12 * Math.min(row.depth, 12), height: 1 }),
          row.kind === "agent" ? agentName(row.name) : [icon(row.kind), h("span.title", row.name)],
          h("span.gist", row.text),
        )
      : h("span");
  const list = h(".steps");
  const showMore = () => {
    for (const { sides, same } of pairs.splice(0, PAGE))
      list.append(h(same ? ".pair" : ".pair.differs", sides.map(cell)));
    more.hidden = !pairs.length;
  };
  const more = button("", null, "Show more steps", showMore);
  showMore();
  return h(
    "section",
    h("h2", "Step by step"),
    h("p.muted", "Coloured steps had different outcomes. Open one for its request."),
    list,
    more,
  );
}
