// The frame of the page. The address after # picks the view, and the sidebar polls for news.

import { sleep, studio } from "./api.js";
import { Compare } from "./compare.js";
import { fill, h, iconButton } from "./dom.js";
import { Inbox } from "./inbox.js";
import { Reports } from "./reports.js";
import { Room } from "./room.js";
import { Session } from "./session.js";
import { Sidebar } from "./sidebar.js";

const VIEWS = { inbox: Inbox, compare: Compare, reports: Reports, room: Room };
const POLL = 1500;
const RECENT = 600; // Seconds. A session as fresh as this opens first, as that of --demo should.

const main = h("main", { tabindex: -1 });
const offline = h(".offline", { role: "status" });
let view = null;

// What the views share. `listing` is the server's latest answer about the sessions.
const app = {
  listing: { agents: [], sessions: [], more: false, waiting: 0 },
  limit: 50,
  search: {},
  poll,
  link: (name, query) => `#${name}?${new URLSearchParams(query)}`,
  linkTo: ({ id, room }) => (room ? app.link("room", { id: room }) : app.link("chat", { id })),
  menu: () => iconButton("menu", "Sessions", () => sidebar.open(), ".menu"),
};
const sidebar = new Sidebar(app);

function route() {
  const [name, search] = location.hash.slice(1).split("?");
  const query = Object.fromEntries(new URLSearchParams(search));
  view?.close();
  for (const box of document.querySelectorAll("dialog:not(.insistent)")) box.close();
  view = new (VIEWS[name] ?? Session)(app, query);
  fill(main, view.element);
  sidebar.close();
  sidebar.draw();
  main.focus(); // Past the list of sessions, for the keyboard.
  view.open();
}

let polls = 0;

async function poll() {
  const mine = ++polls;
  try {
    const asking = view;
    const id = view?.exists ? view.id : "";
    const listing = await studio("sessions", { ...app.search, limit: app.limit, id });
    if (mine !== polls) return;
    app.listing = listing;
    offline.textContent = "";
    sidebar.draw();
    if (view === asking) view?.polled?.();
  } catch (error) {
    offline.textContent = `${error.message} Trying again…`;
  }
}

document.body.append(sidebar.element, main, offline);
for (await poll(); !app.listing.boot; await poll()) await sleep(POLL);

const [latest] = app.listing.sessions;
const fresh =
  latest && (latest.status === "running" || Date.now() / 1000 - latest.updated < RECENT);
if (!location.hash)
  history.replaceState(null, "", fresh ? app.linkTo(latest) : "#new");
addEventListener("hashchange", route);
route();
for (;;) {
  await sleep(POLL);
  if (!document.hidden) await poll();
}
