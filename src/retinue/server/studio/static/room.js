// A pool's room: what its members and the user have said, under each speaker's name.

import { paced, post, studio } from "./api.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { agentName, badge, fill, h, problem } from "./dom.js";

export class Room {
  constructor(app, { id }) {
    this.app = app;
    this.id = id;
    this.lines = 0;
    this.chat = new Chat({});
    this.reload = paced(() => this.load());
    this.members = h("ul.tasks", { "aria-label": "Members" });
    this.status = h("span");
    this.relay = h(
      "select",
      { "aria-label": "Replies that members pass on" },
      [0, 2, 5, 20].map((n) => h("option", { value: n }, n ? `Pass on ${n} times` : "One round")),
    );
    this.composer = new Composer(`room:${id}`, { send: ({ text }) => this.say(text) });
    this.composer.setAgents([]);
    this.composer.input.placeholder = "Write to all, or to @name";
    this.composer.input.after(this.relay);
    this.element = h(
      ".view",
      h("header.bar", app.menu(), h("h1", { dir: "auto" }, `Room ${id}`), this.status),
      h(
        "section.talk",
        { "aria-label": "Room" },
        this.chat.element,
        this.members,
        this.composer.element,
      ),
    );
  }

  open() {
    this.reload();
    this.composer.focus();
  }

  close() {
    this.closed = true;
  }

  polled() {
    this.reload();
  }

  async say(text) {
    const body = { text, relay: Number(this.relay.value), wait: false };
    const response = await post(`api/rooms/${encodeURIComponent(this.id)}/messages`, body);
    const { unknown } = await response.json();
    if (unknown.length) fill(this.composer.refusal, problem(`No member is ${unknown.join(", ")}.`));
    this.chat.pin();
    this.reload();
    return this.composer.draft;
  }

  async load() {
    try {
      const room = await studio("room", { id: this.id, after: this.lines });
      this.lines = room.lines;
      for (const row of room.rows) this.chat.set(row);
      fill(this.chat.notice);
      fill(this.status, room.busy && badge("running"));
      if (room.busy && !this.closed) this.reload();
      if (JSON.stringify(room.members) === this.drawnMembers) return;
      this.drawnMembers = JSON.stringify(room.members);
      const link = ([name, id]) =>
        h("li", h("a", { href: this.app.link("chat", { id }) }, agentName(name)));
      fill(this.members, room.members.map(link));
    } catch (error) {
      if (error.status) fill(this.chat.notice, problem(error.message));
    }
  }
}
