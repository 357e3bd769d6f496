// The list of sessions, newest first. In a narrow window it is a drawer.

import { arrange, button, fill, h, icon, iconButton } from "./dom.js";
import { ago, facts } from "./format.js";

const THEME = "retinue-theme";
const NOTED = ["running", "paused", "waiting", "blocked", "failed", "crashed"];

export class Sidebar {
  constructor(app) {
    this.app = app;
    this.links = new Map();
    this.waiting = h("span.count");
    this.list = h(".sessions", { onkeydown: (event) => this.key(event) });
    this.more = button(".bare.more", null, "Show older sessions", () => {
      this.firstOlder = this.links.size; // The poll that brings that link gives it the focus.
      app.limit += 100;
      app.poll();
    });
    this.listed = h(".scroll", { hidden: true }, this.list, this.more); // Until it is known.
    this.fixed = [
      h("a.link", { href: "#new" }, icon("plus"), "New chat"),
      h("a.link", { href: "#inbox" }, icon("inbox"), "Inbox", this.waiting),
      h("a.link", { href: "#compare" }, icon("compare"), "Compare"),
      h("a.link", { href: "#reports" }, icon("test"), "Reports"),
    ];
    this.element = h(
      "nav",
      {
        "aria-label": "Sessions",
        onkeydown: (event) => event.key === "Escape" && this.close(),
        onclick: (event) => event.target.closest("a") && this.close(),
      },
      h(
        ".brand",
        h("img", { src: "studio/icon.svg", alt: "" }),
        h("span", "Retinue ", h("span.muted", "Studio")),
        iconButton("theme", "Switch between light and dark", switchTheme),
        iconButton("close", "Close the list", () => this.close(), ".menu"),
      ),
      this.fixed,
      h("h2.label", "Sessions"),
      searchForm(app),
      this.listed,
    );
    addEventListener("pointerdown", ({ target }) => this.element.contains(target) || this.close());
    if (localStorage.getItem(THEME))
      document.documentElement.dataset.theme = localStorage.getItem(THEME);
  }

  open() {
    this.element.classList.add("open");
    this.fixed[0].focus();
  }

  close() {
    if (this.element.classList.contains("open")) document.querySelector("main .menu")?.focus();
    this.element.classList.remove("open");
  }

  /** The list is one stop for Tab, and the arrow keys move within it. */
  key(event) {
    const way = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
    if (!way) return;
    event.preventDefault();
    event.target[way]?.focus();
  }

  draw() {
    const { sessions, more, waiting, inspects, reports } = this.app.listing;
    this.fixed[2].hidden = !inspects;
    this.fixed[3].hidden = !reports;
    this.waiting.textContent = waiting > 99 ? "99+" : waiting || "";
    this.list.classList.toggle("searched", Object.values(this.app.search).some(Boolean));
    this.listed.hidden = false;
    this.more.hidden = !more;
    // Links are kept from one poll to the next, so that focus and a click under way survive it.
    this.links = new Map(sessions.map((session) => [session.id, this.link(session)]));
    const links = [...this.links.values()];
    arrange(this.list, links);
    if (links[this.firstOlder]) {
      links[this.firstOlder].focus();
      this.firstOlder = undefined;
    }
    for (const link of [...this.fixed, ...links]) {
      const here = [location.hash, location.hash.split("?")[0]].includes(link.hash);
      link.ariaCurrent = here ? "page" : null;
    }
    const stop =
      links.find((link) => link === document.activeElement) ??
      links.find((link) => link.ariaCurrent) ??
      links[0];
    for (const link of links) link.tabIndex = link === stop ? 0 : -1;
  }

  link(session) {
    const { id, title, agent, status, updated, fork } = session;
    const link = this.links.get(id) ?? h("a.session", { href: this.app.linkTo(session) });
    const about = facts(fork && "fork", agent, ago(updated));
    const drawn = JSON.stringify([title, about, status]);
    if (link.drawn === drawn) return link;
    link.drawn = drawn;
    const dot =
      NOTED.includes(status) &&
      h("span.dot", { "data-status": status, role: "img", "aria-label": status });
    return fill(link, h("span.title", { dir: "auto" }, title || id), dot, h("span.about", about));
  }
}

function searchForm(app) {
  const select = (name, label, options) =>
    h(
      "select",
      { name, "aria-label": label },
      options.map(([value, text]) => h("option", { value }, text ?? value)),
    );
  const oninput = () => {
    Object.assign(app, { search: Object.fromEntries(new FormData(form)), limit: 50 });
    clearTimeout(form.timer);
    form.timer = setTimeout(app.poll, 150);
  };
  const label = "Search sessions";
  const form = h(
    "form.search",
    { role: "search", oninput, onsubmit: (event) => event.preventDefault() },
    h("input", {
      type: "search",
      name: "query",
      dir: "auto",
      maxlength: 500,
      "aria-label": label,
      placeholder: label,
    }),
    select("status", "Status", [
      ["", "Any status"],
      ["ok", "done"],
      ...[...NOTED, "interrupted", "cancelled"].map((status) => [status]),
    ]),
    select("days", "Updated", [
      ["", "Any time"],
      [1, "Past day"],
      [7, "Past week"],
      [30, "Past month"],
    ]),
  );
  return form;
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  if (root.dataset.theme !== system) return localStorage.setItem(THEME, root.dataset.theme);
  delete root.dataset.theme; // Back to following the system.
  localStorage.removeItem(THEME);
}
