// The conversation, a turn for each run. It stays at its end until the reader scrolls up.

import { fill, h } from "./dom.js";
import { Turn } from "./turn.js";

export class Chat {
  constructor(actions) {
    this.actions = actions;
    this.turns = [];
    this.content = h(".turns");
    this.notice = h(".notice");
    this.spoken = h(".unseen", { role: "status" }); // A screen reader gets outcomes, not each word.
    this.element = h(
      ".chat.scroll",
      { tabindex: 0, onscroll: () => this.scrolled() },
      this.content,
      this.notice,
      this.spoken,
    );
    this.pinned = true;
    const observer = new ResizeObserver(() => this.pinned && this.pin());
    observer.observe(this.content);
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
    fill(this.content, element);
  }

  add(event) {
    if (event.kind === "run_start" && this.turns.at(-1)?.id !== event.run_id) {
      if (!this.turns.length) fill(this.content);
      this.turns.at(-1)?.supersede();
      this.turns.push(new Turn(event, this.turns.length + 1, this.actions));
      this.content.append(this.turns.at(-1).element);
    }
    this.turns.at(-1)?.add(event);
    if (event.kind === "run_end")
      this.spoken.textContent = event.text || `The run is ${event.status}.`;
  }

  /** If events are still `coming`, the last turn may be ahead of `runs` or behind. */
  update({ runs, pending }, coming) {
    for (const [n, turn] of this.turns.slice(0, runs.length).entries()) {
      if (coming && turn === this.turns.at(-1)) turn.takeDecisions(runs[n]);
      else turn.update(runs[n], n === runs.length - 1 ? pending : []);
    }
  }
}
