// All that waits for a person, across sessions.

import { get, post, sessionUrl } from "./api.js";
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
      const { sessions } = await get("api/pending?limit=1000");
      if (stamp === this.stamp) this.draw(sessions);
    } catch (error) {
      this.stamp = null;
      fill(this.notice, problem(error.message));
    }
  }

  draw(sessions) {
    const waiting = new Set();
    for (const session of sessions) {
      for (const pending of session.pending) {
        const key = `${session.id} ${pending.id}`;
        waiting.add(key);
        if (!this.items.has(key)) this.items.set(key, this.item(session, pending));
        const { card } = this.items.get(key);
        if (card.element.dataset.state !== "closed")
          card.update(session.status === "running" ? "busy" : "open");
      }
    }
    // What was decided here stays, so that the next item's button does not slide under the pointer.
    for (const [key, { element, card }] of this.items) {
      if (waiting.has(key) || card.decidedHere) continue;
      element.remove();
      this.items.delete(key);
    }
    const hint = "Approvals and questions from all your sessions gather here.";
    fill(this.notice, !this.items.size && empty("inbox", "Nothing waits for you", hint));
  }

  item(session, pending) {
    const card = new PendingCard(pending, async (id, decision) => {
      await post(sessionUrl(session.id, "/resume"), { decisions: { [id]: decision }, wait: false });
      card.decidedHere = true;
      this.app.poll();
    });
    const title =
      this.app.listing.sessions.find(({ id }) => id === session.id)?.title || session.id;
    const link = h("a.gist", { href: this.app.link("chat", { id: session.id }) }, title);
    const element = h(
      "article",
      h(".row", agentName(pending.agent), h("span.muted", "in"), link),
      card.element,
    );
    this.list.append(element);
    return { element, card };
  }
}
