// One session: its chat beside the system and the timeline of one of its runs.

import { ApiError, events, post, request, sessionUrl, sleep, studio } from "./api.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { badge, button, dialog, empty, fill, h, iconButton, problem, reporting } from "./dom.js";
import { saveAsTest } from "./save.js";
import { System } from "./system.js";
import { Timeline } from "./timeline.js";

// As the server's own ids, it sorts by age.
const newId = () =>
  Date.now().toString(16) +
  [...crypto.getRandomValues(new Uint8Array(8))]
    .map((n) => n.toString(16).padStart(2, "0"))
    .join("");

export class Session {
  constructor(app, { id }) {
    this.app = app;
    this.id = id ?? newId();
    this.exists = Boolean(id);
    this.last = 0; // The number of the latest stored event that was shown.
    this.reading = null; // Aborts the stream that is being read.
    this.chat = new Chat({
      decide: (id, decision) => this.start("/resume", { decisions: { [id]: decision } }),
      resume: reporting("The run was not resumed", () => this.start("/resume", {})),
      inspect: (turn) => this.inspect(turn, true),
      fork: reporting("The session was not forked", (turn) => this.fork(turn)),
      compare: (turn) => (location.hash = app.link("compare", { a: this.id, run_a: turn.id })),
      save: reporting("This run cannot be saved as a test", (turn) => saveAsTest(this.id, turn.id)),
    });
    this.composer = new Composer(app.agents, {
      send: (message, agent) => this.start("/runs", { message, agent }),
      cancel: reporting("The run was not stopped", () => this.cancel()),
      choose: (agent) => this.chat.turns.length || this.welcome(agent),
    });
    this.system = new System();
    this.timeline = new Timeline(this.id);
    this.title = h("h1", this.exists ? "" : "New chat");
    this.status = h("span");
    this.erase = iconButton("trash", "Delete this session", () => this.confirmDelete());
    this.erase.hidden = true;
    this.tabs = ["Chat", "Inspect"].map((name, n) => button("", null, name, () => this.show(n)));
    this.element = h(
      ".session-view",
      h(
        "header.bar",
        app.menu(),
        this.title,
        this.status,
        h("span.gap"),
        h(".tabs", this.tabs),
        this.erase,
      ),
      h("section.talk", { "aria-label": "Chat" }, this.chat.element, this.composer.element),
      h("aside", { "aria-label": "Inspector" }, this.system.element, this.timeline.element),
    );
    this.show(0);
  }

  open() {
    if (this.exists) this.follow();
    else this.welcome(this.composer.agent);
    this.composer.focus();
  }

  close() {
    this.closed = true;
    this.reading?.abort();
    this.timeline.close();
  }

  /** Another client or process may have changed the session. */
  polled() {
    const listed = this.app.listing.sessions.find((session) => session.id === this.id);
    const stamp = listed && `${listed.status} ${listed.updated}`;
    if (this.reading || !stamp || stamp === this.stamp) return;
    this.stamp = stamp;
    this.follow();
  }

  /** In a narrow window, only one of the two sides is shown. */
  show(side) {
    this.element.dataset.side = side ? "inspect" : "chat";
    this.tabs.forEach((tab, n) => (tab.ariaPressed = n === side));
  }

  welcome(name) {
    const about = this.app.agents.find((agent) => agent.name === name)?.description;
    const hint =
      "Send a message, and watch who takes it, what they call and what each of them sees.";
    this.chat.showInstead(empty("agent", `Chat with ${name}`, about && [about, h("br")], hint));
    this.system.show(name);
  }

  /** Start or resume a run. Its own stream is read, so that not even its first word is missed. */
  async start(action, body) {
    const response = await post(sessionUrl(this.id, action), { ...body, stream: true });
    if (this.closed) return response.body.cancel();
    if (!this.exists) history.replaceState(null, "", this.app.link("chat", { id: this.id }));
    this.exists = true;
    this.chat.pin();
    this.follow(response);
    this.app.poll();
  }

  /** Read events until no run is live. If the connection breaks, go on from the last of them. */
  async follow(response) {
    this.reading?.abort();
    const { signal } = (this.reading = new AbortController());
    while (!signal.aborted) {
      try {
        const headers = { "Last-Event-ID": this.last };
        response ??= await request(sessionUrl(this.id, "/events"), { headers, signal });
        fill(this.chat.notice);
        const whole = await this.read(response, signal);
        if (whole && (await this.refresh(signal)) !== "running") break;
        if (whole) await sleep(200);
      } catch (error) {
        if (signal.aborted) return;
        if (error.status >= 400 && error.status < 500 && error.status !== 429) {
          this.fail(error);
          break;
        }
        if (!(error instanceof ApiError)) throw error;
        if (error.status) fill(this.chat.notice, problem(`${error.message} Trying again…`));
        await sleep(1000);
      }
      response = null;
    }
    if (!signal.aborted) this.reading = null;
  }

  /** Returns false if the stream skips stored events, as that of a single run may. */
  async read(response, signal) {
    for await (const event of events(response, signal)) {
      // Within a run, a gap in the numbers is an event that this user may not see.
      if (signal.aborted || (event.kind === "run_start" && event.seq > this.last + 1)) return false;
      if (event.seq && event.seq <= this.last) continue;
      this.last = event.seq || this.last;
      this.add(event);
    }
    return !signal.aborted;
  }

  add(event) {
    this.chat.add(event);
    const turn = this.chat.turns.at(-1);
    if (event.kind === "run_end") this.setStatus(event.status);
    if (event.kind === "run_start") {
      this.title.textContent = this.chat.turns[0].message;
      this.composer.agent = event.agent;
      this.setStatus("running");
      this.inspect(turn);
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.glance(), 300);
    } else if (event.seq && turn === this.inspected) {
      this.system.light();
      this.timeline.reload();
    }
  }

  /** Earlier turns need not wait for the end of a live run to get their totals and decisions. */
  async glance() {
    const session =
      this.reading && !this.closed && (await studio("session", { id: this.id }).catch(() => null));
    if (!session || !this.reading) return;
    this.chat.update(session, true);
    this.system.reload();
  }

  /** Take from the journal what events do not tell: decisions, totals, and a crash. */
  async refresh(signal) {
    const session = await studio("session", { id: this.id }, signal);
    if (!session.runs.length) {
      this.title.textContent = this.id;
      this.welcome(this.composer.agent);
    }
    this.chat.update(session);
    this.setStatus(session.status);
    this.system.reload();
    this.timeline.reload();
    this.app.poll();
    return session.status;
  }

  setStatus(status) {
    fill(this.status, !["ok", "new"].includes(status) && badge(status));
    this.composer.setStatus(status);
    this.erase.hidden = status === "running";
  }

  inspect(turn, reveal) {
    this.inspected?.element.classList.remove("inspected");
    this.inspected = turn;
    turn.element.classList.add("inspected");
    this.system.show(turn.agent, turn.trail);
    this.timeline.show(turn.id, turn.number);
    if (!reveal) return;
    this.show(1);
    this.timeline.focus();
  }

  fail(error) {
    this.title.textContent = "No session";
    this.element.classList.add("missing");
    const again = h("a", { href: "#new" }, "Start a new chat.");
    this.chat.showInstead(
      empty("warning", "This session cannot be shown", error.message, h("br"), again),
    );
  }

  async cancel() {
    await post(sessionUrl(this.id, "/cancel"));
    if (!this.reading && !this.closed) this.follow();
  }

  async fork(turn) {
    const { id } = await (await post(sessionUrl(this.id, "/fork"), { at: turn.id })).json();
    location.hash = this.app.link("chat", { id });
  }

  confirmDelete() {
    const erase = async () => {
      try {
        await request(sessionUrl(this.id), { method: "DELETE" });
      } catch (error) {
        return fill(refusal, problem(error.message));
      }
      box.close();
      location.hash = "#new";
      this.app.poll();
    };
    const refusal = h("div");
    const box = dialog(
      ".small",
      "Delete this session?",
      h("p.muted", "Its conversation, state and runs are erased for good. Its forks are kept."),
      refusal,
      h(
        ".row.end",
        button("", null, "Keep it", () => box.close()),
        button(".danger", null, "Delete", erase),
      ),
    );
  }
}
