// Places a graph in columns from left to right, with few crossings.

const HEIGHT = 40;
const ROW_GAP = 12;
const COLUMN_GAP = 40;
const PASS = 6; // The room that an edge takes in a column that it crosses.
const MARGIN = 16;

/**
 * Gives each node `x`, `y` (its left and middle) and `height`, and each edge `points`.
 * A node comes with a `width`, and an edge with the nodes `from` and `to`. Returns the whole size.
 */
export function layout(nodes, edges) {
  for (const node of nodes)
    Object.assign(node, { height: HEIGHT, column: 0, out: [], before: [], after: [] });
  for (const edge of edges) edge.from.out.push(edge);
  assignColumns(nodes);
  const columns = [];
  const place = (item) => (columns[item.column] ??= []).push(item);
  nodes.forEach(place);
  for (const edge of edges.filter(({ from, to }) => from !== to)) {
    const [left, right] = edge.back ? [edge.to, edge.from] : [edge.from, edge.to];
    edge.stops = [left];
    for (let column = left.column + 1; column <= right.column; column++) {
      const stop =
        column === right.column ? right : { column, width: 0, height: PASS, before: [], after: [] };
      if (stop !== right) place(stop);
      stop.before.push(edge.stops.at(-1));
      edge.stops.at(-1).after.push(stop);
      edge.stops.push(stop);
    }
  }
  const size = position(columns);
  for (const edge of edges) edge.points = edge.stops && points(edge);
  return size;
}

/** Each node stands right of all that lead to it, but for the edges that close a loop. */
function assignColumns(nodes) {
  const finished = new Set();
  const next = new Map([[nodes[0], 0]]);
  for (const stack = [nodes[0]]; stack.length;) {
    const node = stack.at(-1);
    const edge = node.out[next.get(node)];
    next.set(node, next.get(node) + 1);
    if (!edge) finished.add(stack.pop());
    else if (next.has(edge.to)) edge.back = !finished.has(edge.to);
    else next.set(stack[stack.push(edge.to) - 1], 0);
  }
  for (const node of [...finished].reverse()) {
    for (const { to, back } of node.out)
      if (!back) to.column = Math.max(to.column, node.column + 1);
  }
}

function position(columns) {
  const span = (column) => column.reduce((sum, item) => sum + item.height + ROW_GAP, -ROW_GAP);
  const height = Math.max(...columns.map(span));
  const stack = (column) => {
    let y = MARGIN + (height - span(column)) / 2;
    for (const item of column) {
      item.y = y + item.height / 2;
      y += item.height + ROW_GAP;
    }
  };
  columns.forEach(stack);
  for (const side of ["before", "after", "before"]) {
    for (const column of side === "before" ? columns : columns.toReversed()) {
      for (const item of column)
        item.pull = item[side].reduce((sum, { y }) => sum + y, 0) / item[side].length || item.y;
      stack(column.sort((a, b) => a.pull - b.pull));
    }
  }
  let x = MARGIN;
  for (const column of columns) {
    const width = Math.max(...column.map((item) => item.width));
    for (const item of column) Object.assign(item, { x, width });
    x += width + COLUMN_GAP;
  }
  return { width: x - COLUMN_GAP + MARGIN, height: height + 2 * MARGIN };
}

/** Pairs of points, each a curve across the gap between two columns. */
function points({ stops, back }) {
  const y = (stop) => stop.y + (back && stop.height === HEIGHT ? 11 : 0); // Below the way there.
  const found = stops.slice(1).flatMap((stop, n) => [
    [stops[n].x + stops[n].width, y(stops[n])],
    [stop.x, y(stop)],
  ]);
  return back ? found.reverse() : found;
}
