// The conversation, a turn for each run. It stays at its end until the reader scrolls up.

import { fill, h } from "./dom.js";
import { ROWS } from "./rows.js";

const PAGE = 16; // Rows that the browser skips together while they are out of sight.

export class Chat {
  constructor(actions) {
    this.actions = actions;
    this.turns = [];
    this.rows = new Map(); // By key.
    this.queued = h(".queued");
    this.content = h(".turns");
    this.notice = h(".notice");
    this.spoken = h(".unseen", { role: "status" }); // A screen reader gets outcomes, not each word.
    this.element = h(
      ".chat.scroll",
      { tabindex: 0, onscroll: () => this.scrolled() },
      this.content,
      this.queued,
      this.notice,
      this.spoken,
    );
    this.pinned = true;
    const observer = new ResizeObserver(() => this.pinned && this.pin());
    observer.observe(this.content);
    observer.observe(this.queued);
    observer.observe(this.element);
  }

  pin() {
    this.pinned = true;
    this.element.scrollTop = this.element.scrollHeight;
    this.top = this.element.scrollTop;
  }

  scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    if (scrollHeight - scrollTop - clientHeight < 4) this.pinned = true;
    else if (scrollTop < this.top) this.pinned = false;
    this.top = scrollTop;
  }

  showInstead(element) {
    this.turns = [];
    this.rows.clear();
    fill(this.content, element);
  }

  /** Draw a row, or bring it up to date. */
  set(row) {
    let drawn = this.rows.get(row.key);
    if (!drawn) {
      const parent = this.rows.get(row.parent);
      drawn = { ...row, ...ROWS[row.kind](row, this.actions, parent) };
      this.rows.set(row.key, drawn);
      this.place(drawn, parent);
    }
    const source = JSON.stringify(row);
    if (source !== drawn.source) drawn.update?.(row);
    drawn.source = source;
  }

  place(row, parent) {
    const next = this.rows.get(row.before);
    if (!parent) {
      if (!this.turns.length) fill(this.content);
      this.turns.push(row);
      this.content.append(row.element);
    } else if (row.kind === "footer") parent.element.append(row.element);
    else if (parent.lanes) parent.lanes.append(row.element);
    else if (next?.parent === row.parent) next.element.before(row.element);
    else {
      if (!(parent.page?.children.length < PAGE)) parent.inside.append((parent.page = h(".page")));
      parent.page.append(row.element);
    }
  }

  /** Messages that no run has read yet. */
  setQueued(texts) {
    const draw = (text) => h("p.user", { dir: "auto" }, h("span.label", "Queued"), text);
    fill(this.queued, texts.map(draw));
  }

  /** Tell a screen reader how the latest turn stopped. */
  announce(status) {
    const reply = [...(this.turns.at(-1)?.element.querySelectorAll(".prose") ?? [])].at(-1);
    this.spoken.textContent = (status === "ok" && reply?.textContent) || `The run is ${status}.`;
  }
}
