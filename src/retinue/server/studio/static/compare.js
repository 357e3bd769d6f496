// Two runs side by side, and the first step at which they part.

import { studio } from "./api.js";
import { agentName, badge, button, empty, fill, h, icon, problem, svg } from "./dom.js";
import { count, cut, facts, spent } from "./format.js";
import { markdown } from "./markdown.js";
import { openStep } from "./step.js";

const PAGE = 200; // Rows of the two trees that are drawn at a time.
const AROUND = 300; // Characters that are shown on each side of a difference.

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
      const sides = await this.sides();
      if (this.closed) return;
      if (!sides)
        return fill(
          this.page,
          empty(
            "compare",
            "Nothing to compare yet",
            "It takes two runs. Fork a turn and send it another message, or send the same one again after an edit.",
          ),
        );
      const [a, b] = sides;
      const query = (this.query = { a: a.id, run_a: a.run.id, b: b.id, run_b: b.run.id });
      history.replaceState(null, "", this.app.link("compare", query));
      const trees = sides.map(({ id, run }) => studio("tree", { id, run: run.id }));
      const [{ difference }, ...both] = await Promise.all([studio("compare", query), ...trees]);
      if (query !== this.query) return;
      fill(
        this.page,
        h(".pair", this.card("a", a), this.card("b", b)),
        parting(difference),
        steps(sides, both),
      );
      if (focus) this.page.querySelector(`[name=${focus}]`).focus();
    } catch (error) {
      fill(this.page, problem(error.message));
    }
  }

  /** The two runs. Where the address leaves B open, it is the likeliest: a fork, or the turn before. */
  async sides() {
    const listed = this.app.listing.sessions.filter((session) => session.origin);
    const read = async (id, run) => {
      const { runs } = await studio("session", { id });
      return { id, runs, run: runs.find((other) => other.id === run) ?? runs.at(-1) };
    };
    const { a: first = listed[0]?.id, b: second, run_a, run_b } = this.query;
    const a = first && (await read(first, run_a));
    if (!a?.run) return null;
    const others = listed.filter(({ id }) => id !== a.id);
    const relative = others.find(
      ({ origin }) => origin === listed.find(({ id }) => id === a.id)?.origin,
    );
    const id = second ?? relative?.id ?? (a.runs.length > 1 ? a.id : others[0]?.id);
    const b = id && (await read(id, run_b));
    if (!b?.run) return null;
    const at = a.runs.indexOf(a.run);
    if (!run_b) b.run = id === a.id ? (b.runs[at ? at - 1 : 1] ?? b.run) : (b.runs[at] ?? b.run);
    return [a, b];
  }

  card(side, { id, runs, run }) {
    const letter = side.toUpperCase();
    const picker = (name, label, chosen, options) => {
      const onchange = ({ target }) => {
        this.query = { ...this.query, [`run_${side}`]: undefined, [name]: target.value };
        this.open(name);
      };
      const all = options.map(([value, text]) =>
        h("option", { value, selected: value === chosen }, cut(text, 70)),
      );
      return h("select", { name, "aria-label": `${label} ${letter}`, onchange }, all);
    };
    const sessions = new Map([[id, id]]);
    for (const { id, title, fork, origin } of this.app.listing.sessions)
      if (origin) sessions.set(id, facts(fork && "fork", title));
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
          runs.map((other, n) => [other.id, `Turn ${n + 1}`]),
        ),
      ),
      h("p.user", run.message),
      run.error ? problem(run.error) : markdown(h(".prose"), run.reply),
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

function parting(difference) {
  if (!difference)
    return h("section.parting", h("h2", "They took the same steps, with the same results"));
  const { shared, a, b } = difference;
  const place = (step) => (step ? facts(step.path.join(" › "), step.what) : "There is no more.");
  const alike = a && b && a.key === b.key && a.what === b.what;
  const found = [...contrast(a?.facts ?? {}, b?.facts ?? {}, "")];
  return h(
    "section.parting",
    h("h2", shared ? `They part after ${count(shared, "equal step")}` : "They part at the start"),
    alike
      ? shared > 0 && h("p.muted", place(a))
      : h(".pair", h("p.muted", place(a)), h("p.muted", place(b))),
    found
      .slice(0, 8)
      .map(([name, one, other]) => [
        h("code", name),
        h(".pair", marked("a", one, other), marked("b", other, one)),
      ]),
    found.length > 8 && h("p.muted", `They differ in ${count(found.length - 8, "more place")}.`),
  );
}

/** Each place inside two values at which they differ, with both sides as text. */
function* contrast(a, b, place) {
  if (
    a &&
    b &&
    typeof a === "object" &&
    typeof b === "object" &&
    Array.isArray(a) === Array.isArray(b)
  ) {
    for (const key of new Set([...Object.keys(a), ...Object.keys(b)])) {
      const own = (data) => (Object.hasOwn(data, key) ? data[key] : undefined);
      yield* contrast(
        own(a),
        own(b),
        Array.isArray(a) ? `${place}[${key}]` : place ? `${place}.${key}` : key,
      );
    }
  } else if (a !== b) {
    const texts = typeof a === "string" && typeof b === "string";
    yield [place, ...[a, b].map((data) => (texts ? data : (JSON.stringify(data) ?? "(none)")))];
  }
}

/** `text`, with the words marked that lie between what it starts and ends with in common. */
function marked(side, text, other) {
  const [mine, theirs] = [text, other].map((all) => all.split(/\b/));
  const most = Math.min(mine.length, theirs.length);
  let [start, end] = [0, 0];
  while (start < most && mine[start] === theirs[start]) start++;
  while (end < most - start && mine.at(-1 - end) === theirs.at(-1 - end)) end++;
  const [before, own, after] = [[0, start], [start, mine.length - end], [mine.length - end]].map(
    (range) => mine.slice(...range).join(""),
  );
  const lead = before.length > AROUND ? `…${before.slice(-AROUND)}` : before;
  return h(`pre.side-${side}`, lead, own && h("mark", cut(own, 10 * AROUND)), cut(after, AROUND));
}

/** The two call trees, matched by place. */
function steps(sides, trees) {
  const pairs = new Map();
  for (const [n, { rows }] of trees.entries()) {
    for (const row of rows)
      (pairs.get(row.key) ?? pairs.set(row.key, [null, null]).get(row.key))[n] = row;
  }
  const sortable = (key) => key.replace(/\d+/g, (digits) => digits.padStart(8, "0"));
  const keys = [...pairs.keys()]
    .map((key) => [sortable(key), key])
    .sort(([a], [b]) => (a < b ? -1 : 1));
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
    for (const [, key] of keys.splice(0, PAGE)) {
      const [a, b] = pairs.get(key);
      list.append(h(a?.mark === b?.mark ? ".pair" : ".pair.differs", cell(a, 0), cell(b, 1)));
    }
    more.hidden = !keys.length;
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
