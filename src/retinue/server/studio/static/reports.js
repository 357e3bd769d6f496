// Stored backtests and evaluations. A row opens its two versions side by side.

import { studio } from "./api.js";
import { marked } from "./compare.js";
import { badge, empty, fill, h, icon, problem } from "./dom.js";
import { facts, moment } from "./format.js";

export class Reports {
  constructor(app, query) {
    this.app = app;
    this.query = query;
    this.page = h(".column.broad");
    const bar = h("header.bar", app.menu(), h("h1", "Reports"));
    this.element = h(".view", bar, h(".scroll", this.page));
  }

  close() {}

  async open() {
    try {
      fill(this.page, this.draw(await studio("report", this.query)));
    } catch (error) {
      fill(this.page, problem(error.message));
    }
  }

  draw({ reports, id, baseline, summary, heads, rows }) {
    const hint = "Run retinue backtest or retinue eval with this server's database as --db.";
    if (!reports.length) return empty("test", "No reports yet", hint);
    const picker = (label, chosen, among, query) =>
      h(
        "label.field",
        label,
        h(
          "select",
          { onchange: (e) => (location.hash = this.app.link("reports", query(e.target.value))) },
          !chosen && h("option", { value: "" }, "None"),
          among.map(({ id, agent, time, scored }) =>
            h(
              "option",
              { value: id, selected: id === chosen },
              facts(scored ? "Evaluation" : "Backtest", agent, moment(time)),
            ),
          ),
        ),
      );
    const baselines = reports.filter((other) => other.scored && other.id !== id);
    const side = (row, n) =>
      h(
        "section",
        { "aria-label": heads[n] },
        h(
          ".row",
          h("span.label", heads[n]),
          row.sessions[n] &&
            h("a", { href: this.app.link("chat", { id: row.sessions[n] }) }, "Open the session"),
        ),
        marked(row.sides[n], n),
      );
    return [
      h(
        ".pair",
        picker("Report", id, reports, (id) => ({ id })),
        baseline != null &&
          picker("Baseline", baseline, baselines, (baseline) => ({ id, baseline })),
      ),
      h(
        "section",
        { "aria-label": "Summary" },
        summary.map((line) => h("p", line)),
      ),
      h(
        "section.report",
        rows.map((row) =>
          h(
            "details",
            h("summary", icon("chevron"), h("span.gist", row.title), badge(row.status)),
            h("p.muted.plain", row.about),
            row.sides && h(".pair", side(row, 0), side(row, 1)),
          ),
        ),
      ),
    ];
  }
}
