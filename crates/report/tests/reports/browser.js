// Uses the three framed documents as a reader would, and leaves what it saw as one line of JSON.
"use strict";
const fire = (target, type, Kind = MouseEvent, more = {}) => target.dispatchEvent(new Kind(type, { bubbles: true, ...more }));
const type = (input, text) => {
  input.value = text;
  fire(input, "input", Event);
};

function useFlame(page) {
  const svg = page.querySelector("svg.flame"), text = (name) => svg.querySelector(name).textContent;
  const box = (name) => [...svg.querySelectorAll(".frames rect")].find((r) => r.previousSibling.textContent.startsWith(name + " ("));
  const width = () => Math.round((100 * box("parse").getBBox().width) / box("all").getBBox().width);
  fire(box("parse"), "mouseover");
  const hover = text(".details"), widths = [width()];
  fire(box("parse"), "click");
  widths.push(width());
  fire(page, "keydown", KeyboardEvent, { key: "Escape" });
  widths.push(width());
  const matched = ["^(main|parse)$", "[2J"].map((pattern) => {
    type(svg.querySelector("input"), pattern);
    return text(".matched");
  });
  return { hover, widths, matched };
}

function useHeatMap(page) {
  const cells = [...page.querySelectorAll(".cells rect")].sort((a, b) => a.getBBox().y - b.getBBox().y);
  fire(cells[0], "mouseover");
  const points = cells.reduce((sum, cell) => sum + parseInt(cell.textContent), 0);
  return { top: page.querySelector("svg.heat .details").textContent, points };
}

function usePage(page) {
  const [events, syscalls] = page.querySelectorAll("table");
  const count = [...syscalls.querySelectorAll("th")].find((heading) => heading.textContent === "count");
  const sorted = [0, 1].map(() => {
    count.click();
    return [...syscalls.tBodies[0].rows].map((row) => row.cells[count.cellIndex].textContent);
  });
  const shown = [events.tBodies[0].rows.length];
  page.querySelector(".tools button").click();
  shown.push(events.tBodies[0].rows.length);
  type(page.querySelector(".tools input"), "id=17 ");
  shown.push(events.tBodies[0].rows.length);
  const lanes = page.querySelector(".lanes"), corner = lanes.getBoundingClientRect();
  fire(lanes, "mousemove", page.defaultView.MouseEvent, { clientX: corner.left + 250, clientY: corner.top + 10 });
  const text = (name) => page.querySelector(name).textContent;
  return {
    sorted, events: shown, finding: text(".findings p"), warning: text(".bad"), timeline: text(".timeline .details"),
    flame: useFlame(page), heat: useHeatMap(page),
  };
}

addEventListener("load", () => {
  const pages = [...document.querySelectorAll("iframe")].map((frame) => frame.contentDocument);
  const seen = { table: "seen", flame: useFlame(pages[0]), heat: useHeatMap(pages[1]), page: usePage(pages[2]) };
  seen.harm = pages.map((page) => "owned" in page.defaultView || !!page.querySelector("img, parsererror"));
  const escape = (character) => "\\u00" + character.charCodeAt(0).toString(16);
  document.body.textContent = `\n${JSON.stringify(seen).replace(/[<>&]/g, escape)}\n`;
});
