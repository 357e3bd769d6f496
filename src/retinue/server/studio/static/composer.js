// Where a message is written, and a run is stopped.

import { button, fill, h, icon, problem } from "./dom.js";

export class Composer {
  constructor(agents, { send, cancel, choose }) {
    this.send = send;
    this.input = h("textarea", {
      rows: 1,
      "aria-label": "Message",
      onkeydown: (event) => this.key(event),
    });
    const onchange = () => {
      this.setStatus(this.status);
      choose(this.agent);
    };
    const options = agents.map(({ name }) => h("option", { value: name }, name));
    this.picker = h(
      "select",
      { "aria-label": "Agent", hidden: agents.length < 2, onchange },
      options,
    );
    this.submit = h(
      "button.primary.round",
      { "aria-label": "Send", title: "Send (Enter)" },
      icon("send"),
    );
    this.stop = button("", "stop", "Stop", cancel);
    this.refusal = h("div");
    const onsubmit = (event) => {
      event.preventDefault();
      this.post();
    };
    const box = h(".box", this.input, this.picker, this.stop, this.submit);
    this.element = h("form.composer", { onsubmit }, this.refusal, box);
    this.setStatus("new");
  }

  get agent() {
    return this.picker.value;
  }

  set agent(name) {
    if ([...this.picker.options].some((option) => option.value === name)) this.picker.value = name;
  }

  focus() {
    if (matchMedia("(pointer: fine)").matches) this.input.focus(); // Not a phone's keyboard.
  }

  setStatus(status) {
    this.status = status;
    const busy = status === "running" || status === "paused";
    const lost = !busy && document.activeElement === this.stop;
    this.submit.hidden = busy;
    this.stop.hidden = !busy;
    this.input.placeholder =
      status === "paused" ? "Decide above, or stop the run" : `Message ${this.agent}`;
    if (lost) this.focus();
  }

  key(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    this.post();
  }

  /** The text stays in the box until the server has taken it. */
  async post() {
    const text = this.input.value;
    if (!text.trim() || this.submit.hidden || this.submit.disabled) return;
    this.submit.disabled = true;
    fill(this.refusal);
    try {
      await this.send(text, this.agent);
      if (this.input.value.startsWith(text)) this.input.value = this.input.value.slice(text.length);
    } catch (error) {
      fill(this.refusal, problem(error.message));
    }
    this.submit.disabled = false;
  }
}
