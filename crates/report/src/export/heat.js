// Shows a cell's figures at once, where the browser's own tooltip would make the reader wait.
"use strict";
for (const cells of document.querySelectorAll("svg.heat .cells")) {
  const details = cells.parentNode.querySelector(".details");
  cells.addEventListener("mouseover", (event) => (details.textContent = event.target.textContent));
  cells.addEventListener("mouseleave", () => (details.textContent = ""));
}
