// One session: its chat beside the system and the timeline of one of its runs.

import { ApiError, events, post, request, sessionUrl, sleep, studio } from "./api.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { badge, button, dialog, empty, fill, h, iconButton, problem, reporting } from "./dom.js";
import { saveAsTest } from "./save.js";
import { fork } from "./step.js";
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
    this.pooled = null; // The pooled agent whose session this is.
    this.uid = ""; // Tells the session that is shown from a later one with the same id.
    this.reading = null; // Aborts the stream that is being read.
    const resume = (body) => this.start("/resume", body);
    this.chat = new Chat({
      inspects: app.listing.inspects,
      decide: (id, decision) => resume({ decisions: { [id]: decision } }),
      resume: reporting("The run was not resumed", () => resume({})),
      signal: (name, payload) => this.start("/signals", { name, payload, wait: undefined }),
      inspect: (turn) => this.inspect(turn, true),
      fork: reporting("The session was not forked", (turn) => fork(this.id, turn.id)),
      compare: (turn) => (location.hash = app.link("compare", { a: this.id, run_a: turn.id })),
      save: reporting("This run cannot be saved as a test", (turn) => saveAsTest(this.id, turn.id)),
      download: reporting("The file was not downloaded", (...file) => this.download(...file)),
    });
    this.composer = new Composer(id ?? "", {
      send: async ({ text, agent, steer, key }) => {
        const body = { message: text, agent: agent || undefined, steer };
        await this.start("/runs", body, { "Idempotency-Key": key });
        return this.id;
      },
      cancel: reporting("The run was not stopped", () => this.cancel()),
      choose: () => this.chat.turns.length || this.welcome(),
    });
    this.system = new System();
    this.timeline = new Timeline(this.id);
    this.title = h("h1", { dir: "auto" }, this.exists ? "" : "New chat");
    this.tasks = h("ul.tasks", { "aria-label": "Background tasks" });
    this.status = h("span");
    this.erase = iconButton("trash", "Delete this session", () => this.confirmDelete());
    this.erase.hidden = true;
    this.tabs = ["Chat", "Inspect"].map((name, n) => button("", null, name, () => this.show(n)));
    this.element = h(
      app.listing.inspects ? ".session-view" : ".session-view.alone",
      h(
        "header.bar",
        app.menu(),
        this.title,
        this.status,
        h("span.gap"),
        h(".tabs", this.tabs),
        this.erase,
      ),
      h(
        "section.talk",
        { "aria-label": "Chat" },
        this.chat.element,
        this.tasks,
        this.composer.element,
      ),
      h("aside", { "aria-label": "Inspector" }, this.system.element, this.timeline.element),
    );
    this.show(0);
  }

  open() {
    this.takeAgents();
    this.composer.focus();
    if (!this.exists) return;
    this.follow();
    this.app.poll();
  }

  close() {
    this.closed = true;
    this.reading?.abort();
    this.timeline.close();
  }

  get agents() {
    return this.pooled ? [this.pooled] : this.app.listing.agents;
  }

  /** The server may have started again, with edited agents. */
  takeAgents() {
    this.boot = this.app.listing.boot;
    this.composer.setAgents(this.agents);
    if (this.chat.turns.length) this.system.reload();
    else if (!this.exists || this.uid) this.welcome();
  }

  /** Another client or process may have changed the session, or deleted it. */
  polled() {
    const { boot, pooled } = this.app.listing;
    const isNews = this.boot !== boot || (pooled && !this.pooled);
    this.pooled ??= pooled;
    if (isNews) this.takeAgents();
    this.composer.online();
    this.drawTasks(this.app.listing.tasks ?? []);
    const stamp = JSON.stringify(this.app.listing.open);
    if (this.reading || !stamp || stamp === this.stamp) return;
    this.stamp = stamp;
    if (this.exists) this.follow();
  }

  drawTasks(tasks) {
    if (JSON.stringify(tasks) === this.drawnTasks) return;
    this.drawnTasks = JSON.stringify(tasks);
    const draw = ({ id, title, status }) =>
      h("li", h("a", { href: this.app.link("chat", { id }) }, title || "Task"), badge(status));
    fill(this.tasks, tasks.map(draw));
  }

  /** In a narrow window, only one of the two sides is shown. */
  show(side) {
    this.element.dataset.side = side ? "inspect" : "chat";
    this.tabs.forEach((tab, n) => (tab.ariaPressed = n === side));
  }

  welcome() {
    const name = this.composer.agent;
    if (!name) {
      const hint = "Each pooled agent and each room has its place in the list of sessions.";
      return this.chat.showInstead(empty("agent", "Choose an agent or a room", hint));
    }
    const about = this.agents.find((agent) => agent.name === name)?.description;
    const hint =
      "Send a message, and watch who takes it, what they call and what each of them sees.";
    this.chat.showInstead(empty("agent", `Chat with ${name}`, about && [about, h("br")], hint));
    if (this.app.listing.inspects) this.system.show({ agent: name });
  }

  /** Start, resume or signal a run. Its rows are followed first, to miss not even its first word. */
  async start(action, body, headers) {
    const rows = this.live ? null : await this.connect(true);
    if (rows) this.follow(rows);
    try {
      await post(sessionUrl(this.id, action), { wait: false, ...body }, headers);
    } catch (error) {
      if (!this.exists) this.reading?.abort();
      throw error;
    }
    if (this.closed) return;
    this.noteStored();
    this.chat.pin();
    this.app.poll();
  }

  /** Put a new chat's id in the address, so that a reload finds it. */
  noteStored() {
    if (!this.exists) history.replaceState(null, "", this.app.link("chat", { id: this.id }));
    this.exists = true;
  }

  /** The rows from the latest turn on. Only that turn can still change. */
  async connect(expects, signal) {
    const first = Math.max(this.chat.turns.length - 1, 0);
    const query = { id: this.id, uid: this.uid, first, expects: expects ? "1" : "" };
    return request(`api/studio/chat?${new URLSearchParams(query)}`, { signal }).catch((error) => {
      if (error.status === 404) this.fail(error);
      throw error;
    });
  }

  /** Read rows until no run is live. If the connection breaks, ask again. */
  async follow(response) {
    if (this.closed) return response?.body.cancel();
    this.reading?.abort();
    const reading = (this.reading = new AbortController());
    const { signal } = reading;
    while (!signal.aborted) {
      try {
        response ??= await this.connect(false, signal);
        fill(this.chat.notice);
        for await (const batch of events(response, signal)) if (!signal.aborted) this.take(batch);
        break;
      } catch (error) {
        if (signal.aborted || error.status === 404) break;
        if (!(error instanceof ApiError)) throw error;
        if (error.status) fill(this.chat.notice, problem(`${error.message} Trying again…`));
        await sleep(1000);
      }
      response = null;
    }
    if (this.reading !== reading) return;
    this.reading = null;
    this.live = false;
    if (!signal.aborted) this.app.poll();
  }

  take({ rows = [], session, error }) {
    if (error) throw new ApiError(error.message, 500);
    if (rows.length) this.noteStored(); // They may come before the answer to the message.
    const before = this.chat.turns.at(-1);
    for (const row of rows) this.chat.set(row);
    const turn = this.chat.turns.at(-1);
    if (turn !== before) {
      this.composer.agent = turn.agent;
      this.inspect(turn);
    } else if (turn && turn === this.inspected) {
      this.system.reload();
      this.timeline.reload();
    }
    if (!session) return;
    const { uid, title, status, queued } = session;
    if (this.live && status !== "running") this.chat.announce(status);
    Object.assign(this, { uid, live: status === "running" });
    this.title.textContent = title || this.id;
    if (status === "new") this.welcome();
    fill(this.status, !["ok", "new"].includes(status) && badge(status));
    this.chat.setQueued(queued);
    this.composer.setStatus(status);
    this.erase.hidden = this.live;
  }

  inspect(turn, reveal) {
    if (!this.app.listing.inspects) return;
    this.inspected?.element.classList.remove("inspected");
    this.inspected = turn;
    turn.element.classList.add("inspected");
    this.system.show({ agent: turn.agent, id: this.id, run: turn.id });
    this.timeline.show(turn.id, turn.number);
    if (!reveal) return;
    this.show(1);
    this.timeline.focus();
  }

  fail(error) {
    this.title.textContent = "No session";
    this.element.classList.add("missing");
    this.erase.hidden = true;
    fill(this.status);
    const again = h("a", { href: "#new" }, "Start a new chat.");
    this.chat.showInstead(
      empty("warning", "This session cannot be shown", error.message, h("br"), again),
    );
  }

  async cancel() {
    await post(sessionUrl(this.id, "/cancel"));
    if (!this.reading && !this.closed) this.follow();
  }

  /** Fetched, since a plain link would carry no token. */
  async download(turn, number, name) {
    const path = `/runs/${encodeURIComponent(turn.id)}/media/${number}`;
    const href = URL.createObjectURL(await (await request(sessionUrl(this.id, path), {})).blob());
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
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
