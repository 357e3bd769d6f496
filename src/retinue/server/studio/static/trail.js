// Where a run has been and is now, by agents' names. The drawing of the system lights it up.

export class Trail {
  constructor() {
    this.active = new Map(); // key: {name, parent, latest: the children that finished last}
    this.seen = new Map(); // name: how it last ended
    this.calls = new Map(); // name: those that it ran
    this.follows = new Map(); // name: those that began next under the same parent
    this.firsts = new Map(); // name: the children that it began with
    this.lasts = new Map(); // name: the children that it ended on
  }

  add(event) {
    if (event.kind === "agent_start") this.start(event);
    if (event.kind === "agent_end") this.end(event);
  }

  start({ key, agent, path }) {
    let above = key;
    while (
      above &&
      !this.active.has((above = above.slice(0, Math.max(above.lastIndexOf("."), 0))))
    );
    const parent = this.active.get(above);
    this.active.set(key, { name: agent, parent, latest: new Set() });
    this.seen.set(agent, "ok");
    if (path.length > 1) note(this.calls, path.at(-2), agent);
    if (!parent || parent.name !== path.at(-2)) return;
    if (!parent.latest.size) note(this.firsts, parent.name, agent);
    for (const before of parent.latest) note(this.follows, before, agent);
    parent.newRound = true;
  }

  end({ key, agent, status }) {
    const { parent, latest = [] } = this.active.get(key) ?? {};
    this.active.delete(key);
    this.seen.set(agent, status);
    for (const child of status === "ok" ? latest : []) note(this.lasts, agent, child);
    if (!parent) return;
    if (parent.newRound) parent.latest.clear();
    parent.newRound = false;
    parent.latest.add(agent);
  }

  /** The names of the active agents that wait for no other. */
  working() {
    const all = [...this.active.values()];
    const waiting = new Set(all.map((agent) => agent.parent));
    return [...new Set(all.filter((agent) => !waiting.has(agent)).map((agent) => agent.name))];
  }
}

function note(map, name, other) {
  if (!map.has(name)) map.set(name, new Set());
  map.get(name).add(other);
}
