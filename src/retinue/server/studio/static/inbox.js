// All that waits for a person, across sessions.

import { post, sessionUrl, studio } from "./api.js";
import { agentName, empty, fill, h, problem } from "./dom.js";
import { PendingCard } from "./pending.js";

export class Inbox {
  constructor(app) {
    this.app = app;
    this.items = new Map(); // By session and pending id. They are kept, with what is typed in them.
    this.notice = h("div");
    this.list = h(".items");
    const page = h(".scroll", h(".column", this.notice, this.list));
    this.element = h(".view", h("header.bar", app.menu(), h("h1", "Inbox")), page);
  }

  open() {
    this.polled();
  }

  close() {}

  async polled() {
    const stamp = JSON.stringify(this.app.listing);
    // A reviewer's items are in other users' sessions, which the listing leaves out.
    if (stamp === this.stamp && !this.app.listing.reviews) return;
    this.stamp = stamp;
    try {
      const { rows } = await studio("inbox");
      if (stamp === this.stamp) this.draw(rows);
    } catch (error) {
      this.stamp = null;
      fill(this.notice, problem(error.message));
    }
  }

  draw(rows) {
    const waiting = new Map(rows.map((row) => [`${row.session} ${row.pending.id}`, row]));
    for (const [key, row] of waiting) {
      if (!this.items.has(key)) this.items.set(key, this.item(row));
      const { card } = this.items.get(key);
      if (JSON.stringify(card.row) !== JSON.stringify(row)) card.update(row);
    }
    // What was decided here stays, so that the next item's button does not slide under the pointer.
    for (const [key, { element, card }] of this.items) {
      if (waiting.has(key) || card.sent) continue;
      element.remove();
      this.items.delete(key);
    }
    const hint = "Approvals and questions from all your sessions gather here.";
    fill(this.notice, !this.items.size && empty("inbox", "Nothing waits for you", hint));
  }

  item({ session, title, pending }) {
    const card = new PendingCard(pending, async (id, decision) => {
      try {
        await post(sessionUrl(session, "/resume"), { decisions: { [id]: decision }, wait: false });
      } finally {
        card.update(await studio("card", { id: session, pending: id }));
        this.app.poll();
      }
    });
    const link = h("a.gist", { href: this.app.link("chat", { id: session }) }, title || session);
    const element = h(
      "article",
      h(".row", agentName(pending.agent), h("span.muted", "in"), link),
      card.element,
    );
    this.list.append(element);
    return { element, card };
  }
}
