// Hover, zoom and search for every flame graph in the document.
// Names are hostile: they reach the page through textContent alone.
"use strict";
for (const svg of document.querySelectorAll("svg.flame")) {
  const WIDTH = 1200, MARGIN = 10, TOP = 60, BOTTOM = Number(svg.dataset.bottom), ROW = 17, CHARACTER = 6.7, NARROWEST = 0.5;
  // Past this many rows, a spire narrower than WIDE would push the rest of the picture off the screen.
  const USUAL_ROWS = 38, WIDE = 24;
  const part = (selector) => svg.querySelector(selector);
  const data = JSON.parse(part('script[type="application/json"]').textContent);
  const nodes = [], open = [];
  for (let at = 0; at < data.nodes.length; at += 6) {
    const [depth, start, weight, baseline, name, color] = data.nodes.slice(at, at + 6);
    const node = { depth, start, weight, baseline, name, color, self: weight, parent: open[depth - 1] };
    if (node.parent) node.parent.self -= weight;
    open[depth] = node;
    nodes.push(node);
  }
  const root = nodes[0], frames = part(".frames"), drawn = new WeakMap();
  const HINT = "Click a box to zoom. Esc resets.";
  let focus = root, matches = null, rows = 1, hint = HINT;

  const add = (parent, tag, attributes, space = svg.namespaceURI) => {
    const element = parent.appendChild(document.createElementNS(space, tag));
    for (const name in attributes) element.setAttribute(name, attributes[name]);
    return element;
  };
  const percent = (some, all) => (all ? (100 * some) / all : 0).toFixed(2) + "%";
  const amount = (value) => {
    const steps = {
      ns: [[1e9, "s"], [1e6, "ms"], [1e3, "us"]],
      bytes: [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]],
    }[data.unit];
    const step = steps?.find(([size]) => value >= size);
    if (step) return `${(value / step[0]).toFixed(2)} ${step[1]}`;
    return `${value.toLocaleString("en-US")} ${data.unit}`.trim();
  };
  const fit = (name, room) => (name.length <= room ? name : name.slice(0, room - 1) + "…");
  const figures = (node) => {
    let text = `${amount(node.weight)}, ${percent(node.weight, root.weight)}`;
    if (!data.pruned) text += `; self ${percent(node.self, root.weight)}`;
    if (data.differential) text += `; before: ${amount(node.baseline)}, ${percent(node.baseline, root.baseline)}`;
    return ` (${text})`;
  };

  const draw = () => {
    const scale = (WIDTH - 2 * MARGIN) / focus.weight, boxes = document.createDocumentFragment();
    const startOf = (node) => Math.max(node.start, focus.start);
    const widthOf = (node) => (Math.min(node.start + node.weight, focus.start + focus.weight) - startOf(node)) * scale;
    const ceiling = nodes.reduce((most, node) => (widthOf(node) < WIDE ? most : Math.max(most, node.depth + 1)), USUAL_ROWS);
    hint = HINT;
    for (const node of nodes) {
      const from = startOf(node), width = widthOf(node);
      if (width < NARROWEST) continue;
      if (node.depth >= ceiling) {
        hint = `${HINT} The narrow stacks that reach the top go on: zoom to see the rest.`;
        continue;
      }
      rows = Math.max(rows, node.depth + 1);
      const x = MARGIN + (from - focus.start) * scale, y = -(node.depth + 1) * ROW;
      const box = add(boxes, "g", node.depth < focus.depth ? { class: "above" } : {});
      const fill = matches?.[node.name] ? "#e06cf0" : "#" + node.color.toString(16).padStart(6, "0");
      add(box, "title").textContent = data.names[node.name] + figures(node);
      add(box, "rect", { x, y, width: width > 3 ? width - 0.5 : width, height: ROW - 1, fill });
      const room = Math.floor((width - 6) / CHARACTER);
      if (room >= 3) add(box, "text", { x: x + 3, y: y + 12 }).textContent = fit(data.names[node.name], room);
      drawn.set(box, node);
    }
    frames.replaceChildren(boxes);
    svg.setAttribute("viewBox", `0 0 ${WIDTH} ${TOP + rows * ROW + BOTTOM}`);
    // With a width of its own, a tall picture scrolls. Without, it would shrink to the window.
    svg.style.cssText = "width:100%;height:auto";
    part(".floor").setAttribute("transform", `translate(0 ${TOP + rows * ROW})`);
    part(".details").textContent = hint;
    part(".reset").textContent = focus === root ? "" : "Reset zoom";
  };

  const search = (text) => {
    let pattern = null;
    try {
      pattern = new RegExp(text, text === text.toLowerCase() ? "i" : "");
    } catch {
      // Not a pattern, like "operator(": it is looked for as it stands.
    }
    const test = (name, index) => index > 0 && (name.includes(text) || !!pattern?.test(name));
    matches = text ? data.names.map(test) : null;
    // A match inside another match is not counted twice.
    let matched = 0, end = 0;
    for (const node of matches ? nodes : []) {
      if (matches[node.name] && node.start >= end) {
        matched += node.weight;
        end = node.start + node.weight;
      }
    }
    const share = (data.pruned ? "at least " : "") + percent(matched, root.weight);
    part(".matched").textContent = text ? `Matched: ${share}` : "";
    draw();
  };

  const zoom = (node) => {
    focus = node ?? focus;
    draw();
  };
  const holder = add(svg, "foreignObject", { x: 970, y: 7, width: 220, height: 28 });
  const attributes = { type: "search", placeholder: "Search (regular expression)", "aria-label": "Search" };
  const input = add(holder, "input", attributes, "http://www.w3.org/1999/xhtml");
  input.addEventListener("input", () => search(input.value));
  frames.addEventListener("click", (event) => zoom(drawn.get(event.target.parentNode)));
  frames.addEventListener("mouseover", (event) => {
    const node = drawn.get(event.target.parentNode);
    if (node) part(".details").textContent = fit(data.names[node.name], 110) + figures(node);
  });
  frames.addEventListener("mouseleave", () => (part(".details").textContent = hint));
  part(".reset").addEventListener("click", () => zoom(root));
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") {
      [focus, input.value] = [root, ""];
      search("");
    } else if (event.key === "f" && (event.ctrlKey || event.metaKey) && svg === document.documentElement) {
      event.preventDefault();
      input.focus();
    }
  });
  draw();
}
