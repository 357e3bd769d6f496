// What a run waits for: a person's decision, a signal or a time. Used by chat and inbox.

import { parse } from "./api.js";
import { button, fill, h, icon, problem } from "./dom.js";
import { facts, json, moment } from "./format.js";

const TITLES = {
  approval: "Approval needed",
  question: "Question",
  in_doubt: "Did this take effect?",
};

// Milliseconds. A card may open where the last one was, under the second half of a double click.
const ARMING = 500;

export class PendingCard {
  /** `decide(id, decision)` sends a decision, and throws if the server refuses it. */
  constructor(pending, decide) {
    this.pending = pending;
    this.decide = decide;
    this.title = h("strong", { dir: "auto" });
    this.refusal = h("div");
    this.about = h("p.muted");
    this.values = h("dl");
    const label = "Arguments, as JSON";
    this.editor = h("textarea", { "aria-label": label, hidden: true, spellcheck: "false" });
    this.controls = h("fieldset", { disabled: true }, this.editor, this.form());
    const { kind, tool, prompt, warning } = pending;
    this.element = h(
      "section.pending",
      { "aria-label": TITLES[kind], tabindex: -1 },
      h(
        "header",
        icon(kind === "question" ? "question" : "warning"),
        this.title,
        tool && h("code", tool),
      ),
      kind !== "approval" || !tool ? h("p.plain.prompt", prompt) : warning && h("p.note", warning),
      this.values,
      this.about,
      this.refusal,
      this.controls,
    );
  }

  form() {
    const { kind, arguments: args } = this.pending;
    const label = {
      approval: "Note, if you deny",
      question: "Your answer",
      in_doubt: "Its result, or a note",
    }[kind];
    const input = h("input", {
      "aria-label": label,
      placeholder: label,
      required: kind === "question",
      dir: "auto",
    });
    const deny = (text) =>
      button("", null, text, () => this.send({ type: "deny", note: input.value }));
    const answer = () => this.send({ type: "answer", value: input.value || "Done." });
    // Enter in the field never approves or repeats anything.
    const onsubmit = (event) => {
      event.preventDefault();
      if (kind === "question") answer();
    };
    const edit = ({ currentTarget }) => {
      Object.assign(this.editor, { hidden: false, value: json(args) });
      currentTarget.hidden = true;
      this.editor.focus();
    };
    const choices = {
      approval: () => [
        button(".primary", "check", "Approve", () => this.approve()),
        args && button("", null, "Edit", edit),
        deny("Deny"),
        input,
      ],
      question: () => [input, h("button.primary", "Answer"), deny("Decline")],
      in_doubt: () => [
        button("", null, "Yes, it did", answer),
        button("", null, "No, run it again", () => this.send({ type: "retry" })),
        deny("Give up"),
        input,
      ],
    };
    return h("form.row", { onsubmit }, choices[kind]());
  }

  approve() {
    const { hidden, value } = this.editor;
    if (hidden || value === json(this.pending.arguments)) return this.send({ type: "allow" });
    try {
      const edited = parse(value);
      if (edited?.constructor !== Object) throw new Error("Put them between { and }.");
      this.send({ type: "allow", arguments: edited });
    } catch (error) {
      fill(this.refusal, problem(`The arguments are not a JSON object. ${error.message}`));
    }
  }

  async send(decision) {
    this.element.focus(); // Its buttons are about to go, and the keyboard must keep its place.
    this.controls.disabled = true;
    this.sent = decision;
    fill(this.refusal);
    try {
      await this.decide(this.pending.id, decision);
    } catch (error) {
      fill(this.refusal, problem(error.message));
      this.update(this.row);
    }
  }

  /** `state` is "open", "busy" while a run is live, or "closed" with an `outcome`. */
  update(row) {
    const { state, decides, outcome, decision, by, time } = (this.row = row);
    const { kind, arguments: args, idempotency_key: key, expires_at } = this.pending;
    const closed = state === "closed";
    if (state !== "open" || this.element.dataset.state !== "open") {
      clearTimeout(this.arming);
      this.controls.disabled = true;
      this.arming = state === "open" && setTimeout(() => (this.controls.disabled = false), ARMING);
    } else if (this.sent) this.controls.disabled = false;
    this.element.dataset.state = state;
    this.element.classList.toggle("edited", Boolean(decision?.arguments));
    this.controls.hidden = closed || decides === false;
    this.title.textContent = closed ? outcome : TITLES[kind];
    const named = Object.entries(decision?.arguments ?? args ?? {});
    fill(
      this.values,
      named.map(([name, value]) => [h("dt", name), h("dd", json(value))]),
      key && [h("dt", "idempotency key"), h("dd", key)],
    );
    this.about.textContent = closed
      ? facts(by && `By ${by}`, time && moment(time))
      : facts(expires_at && `Denied if not decided by ${moment(expires_at)}`);
    if (!closed) return;
    const mark = !decision || decision.type === "deny" ? "close" : "check";
    this.title.previousSibling.replaceWith(icon(mark));
    const gist = ({ type, value, arguments: edited }) => JSON.stringify([type, value, edited]);
    const late = this.sent && decision && gist(decision) !== gist(this.sent);
    fill(this.refusal, late && problem("This was already decided elsewhere. Yours came too late."));
  }
}

/** A sleep, or a wait for a signal, which `signal(name, payload)` sends. */
export function waitCard({ name, until }, signal) {
  const title = name ? "Waiting for a signal" : "Sleeping";
  const input = h("input", { "aria-label": "Payload", placeholder: "Payload: JSON, or text" });
  const [refusal, send] = [h("div"), h("button.primary", "Send the signal")];
  const onsubmit = async (event) => {
    event.preventDefault();
    let payload = input.value || null;
    try {
      payload = parse(input.value);
    } catch {
      // What is not JSON is sent as text.
    }
    send.disabled = true; // A second signal would be kept for the next wait.
    await signal(name, payload).catch((error) => {
      fill(refusal, problem(error.message));
      send.disabled = false;
    });
  };
  return h(
    "section.pending",
    { "aria-label": title },
    h("header", icon("clock"), h("strong", title), name && h("code", name)),
    h("p.muted", until == null ? "It has no deadline." : `Until ${moment(until)}`),
    refusal,
    name && h("form.row", { onsubmit }, input, send),
  );
}
