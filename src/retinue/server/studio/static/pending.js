// Something that waits for a person, with the decisions that it takes. Used by chat and inbox.

import { button, fill, h, icon, problem } from "./dom.js";
import { json } from "./format.js";

const TITLES = {
  approval: "Approval needed",
  question: "Question",
  in_doubt: "Did this take effect?",
};

const OUTCOMES = { allow: "Approved", retry: "Run again", undisclosed: "Decided" };

export class PendingCard {
  /** `decide(id, decision)` sends a decision, and throws if the server refuses it. */
  constructor(pending, decide) {
    this.pending = pending;
    this.decide = decide;
    this.title = h("strong");
    this.refusal = h("div");
    this.controls = h("fieldset", this.form());
    const { kind, tool, prompt, arguments: args, idempotency_key: key } = pending;
    const named = Object.entries(args ?? {}).map(([name, value]) => [
      h("dt", name),
      h("dd", json(value)),
    ]);
    this.element = h(
      "section.pending",
      { "aria-label": TITLES[kind], tabindex: -1 },
      h(
        "header",
        icon(kind === "question" ? "question" : "warning"),
        this.title,
        tool && h("code", tool),
      ),
      (kind !== "approval" || !tool) && h("p.plain", prompt),
      (named.length > 0 || key) &&
        h("dl", named, key && [h("dt", "idempotency key"), h("dd", key)]),
      this.refusal,
      this.controls,
    );
    this.update("open");
  }

  form() {
    const { kind } = this.pending;
    const label = {
      approval: "Note, if you deny",
      question: "Your answer",
      in_doubt: "Its result, or a note",
    }[kind];
    const input = h("input", {
      "aria-label": label,
      placeholder: label,
      required: kind === "question",
    });
    const deny = (text) =>
      button("", null, text, () => this.send({ type: "deny", note: input.value }));
    const answer = () => this.send({ type: "answer", value: input.value || "Done." });
    // Enter in the field never approves or repeats anything.
    const onsubmit = (event) => {
      event.preventDefault();
      if (kind === "question") answer();
    };
    const choices = {
      approval: () => [
        button(".primary", "check", "Approve", () => this.send({ type: "allow" })),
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

  async send(decision) {
    this.element.focus(); // Its buttons are about to go, and the keyboard must keep its place.
    this.update("busy");
    fill(this.refusal);
    try {
      await this.decide(this.pending.id, decision);
      this.update("closed", decision);
    } catch (error) {
      fill(this.refusal, problem(error.message));
      this.update("open");
    }
  }

  /** `state` is "open", "busy" while a run is live, or "closed", with the `decision` if any. */
  update(state, decision) {
    if (state === "busy" && this.element.dataset.state === "closed") return;
    this.element.dataset.state = state;
    this.controls.disabled = state !== "open";
    this.controls.hidden = state === "closed";
    this.title.textContent = state === "closed" ? outcome(decision) : TITLES[this.pending.kind];
    if (state === "closed")
      this.title.previousSibling.replaceWith(
        icon(!decision || decision.type === "deny" ? "close" : "check"),
      );
  }
}

export function outcome(decision) {
  const { type, note, value } = decision ?? {};
  if (type === "answer")
    return `Answered: ${typeof value === "string" ? value : JSON.stringify(value)}`;
  if (type === "deny") return note ? `Denied: ${note}` : "Denied";
  return OUTCOMES[type] ?? "Never decided";
}
