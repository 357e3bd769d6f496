// Where a message is written, and a run is stopped.

import { button, fill, h, icon, problem } from "./dom.js";

const UNFINISHED = ["running", "paused", "waiting"];

export class Composer {
  constructor(draft, { send, cancel, choose }) {
    this.send = send;
    this.draft = draft;
    this.input = h("textarea", {
      rows: 1,
      dir: "auto",
      "aria-label": "Message",
      onkeydown: (event) => this.key(event),
      oninput: () => this.keep(),
    });
    this.input.value = sessionStorage.getItem(this.draftKey) ?? "";
    this.picker = h("select", { "aria-label": "Agent", onchange: choose });
    this.submit = h(
      "button.primary.round",
      { "aria-label": "Send", title: "Send (Enter)" },
      icon("send"),
    );
    // Stop never takes the place of Send, where the second half of a double click would hit it.
    this.stop = button("", "stop", h("span", "Stop"), async () => {
      this.stop.lastChild.textContent = "Stopping…";
      await cancel();
      this.stop.lastChild.textContent = "Stop";
    });
    this.refusal = h("div");
    const onsubmit = (event) => {
      event.preventDefault();
      this.post();
    };
    const box = h(".box", this.input, this.picker, this.stop, this.submit);
    this.element = h("form.composer", { onsubmit }, this.refusal, box);
    this.setStatus("new");
  }

  get draftKey() {
    return `retinue-draft ${location.pathname} ${this.draft}`;
  }

  keep() {
    sessionStorage.removeItem(this.draftKey);
    if (this.input.value) sessionStorage.setItem(this.draftKey, this.input.value);
  }

  get agent() {
    return this.picker.value;
  }

  set agent(name) {
    if ([...this.picker.options].some((option) => option.value === name)) this.picker.value = name;
  }

  setAgents(agents) {
    const { agent } = this;
    fill(
      this.picker,
      agents.map(({ name }) => h("option", { value: name }, name)),
    );
    this.picker.hidden = agents.length < 2;
    this.agent = agent;
  }

  focus() {
    if (matchMedia("(pointer: fine)").matches) this.input.focus(); // Not a phone's keyboard.
  }

  setStatus(status) {
    this.busy = UNFINISHED.includes(status);
    const lost = !this.busy && document.activeElement === this.stop;
    this.stop.hidden = !this.busy;
    this.input.placeholder = this.busy ? "Add a message" : "Write a message";
    if (lost) this.focus();
  }

  key(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    this.post();
  }

  /** The server answers again, so a send that got no answer is tried once more. */
  online() {
    if (this.unanswered && this.input.value === this.unanswered.text) this.post();
    else if (this.unanswered) fill(this.refusal);
  }

  /** The text stays in the box until the server has taken it. */
  async post() {
    const text = this.input.value;
    if (!text.trim() || this.submit.disabled) return;
    this.submit.disabled = true;
    // With the same key, the server takes a message once, however often it is sent.
    const sending =
      this.unanswered?.text === text
        ? this.unanswered
        : { text, agent: this.agent, steer: this.busy, key: `${Date.now()} ${Math.random()}` };
    this.unanswered = null;
    fill(this.refusal);
    try {
      const draft = await this.send(sending);
      if (this.input.value.startsWith(text)) this.input.value = this.input.value.slice(text.length);
      sessionStorage.removeItem(this.draftKey);
      this.draft = draft;
      this.keep();
    } catch (error) {
      if (error.status === 0) this.unanswered = sending;
      fill(this.refusal, problem(error.message));
    }
    this.submit.disabled = false;
  }
}
