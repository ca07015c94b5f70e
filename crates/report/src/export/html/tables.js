// Sorts a table by the heading clicked, filters its rows, and folds a long one.
"use strict";
for (const table of document.querySelectorAll("table")) {
  const FOLDED = 25, body = table.tBodies[0], rows = [...body.rows];
  let unfolded = false, filter = "";
  const tools = document.createElement("p");
  const input = tools.appendChild(document.createElement("input"));
  const button = tools.appendChild(document.createElement("button"));
  const show = () => {
    const kept = rows.filter((row) => !filter || row.textContent.toLowerCase().includes(filter));
    body.replaceChildren(...(unfolded ? kept : kept.slice(0, FOLDED)));
    button.hidden = kept.length <= FOLDED;
    button.textContent = unfolded ? `Show ${FOLDED} rows` : `Show all ${kept.length.toLocaleString("en-US")} rows`;
  };
  if (rows.length > FOLDED) {
    Object.assign(input, { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
    input.addEventListener("input", () => {
      filter = input.value.toLowerCase();
      show();
    });
    button.addEventListener("click", () => {
      unfolded = !unfolded;
      show();
    });
    body.className = "managed";
    tools.className = "tools";
    table.parentNode.after(tools);
    show();
  }
  const headings = table.classList.contains("sortable") ? table.querySelectorAll("th") : [];
  for (const heading of headings) {
    const sort = () => {
      const numeric = heading.classList.contains("n");
      const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric;
      const key = (row) => {
        const cell = row.cells[heading.cellIndex];
        return numeric ? Number(cell.dataset.value ?? -Infinity) : cell.textContent;
      };
      const keys = new Map(rows.map((row) => [row, key(row)]));
      const order = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
      rows.sort((a, b) => order(keys.get(a), keys.get(b)) * (descending ? -1 : 1));
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = descending ? "descending" : "ascending";
      show();
    };
    heading.tabIndex = 0;
    heading.addEventListener("click", sort);
    heading.addEventListener("keydown", (event) => event.key === "Enter" && sort());
  }
}
