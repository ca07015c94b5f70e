// Uses the framed report as a reader would, and leaves what it saw as one line of JSON.
"use strict";
addEventListener("load", () => {
  const page = document.querySelector("iframe").contentDocument, all = (name) => [...page.querySelectorAll(name)];
  const tid = all("th").find((heading) => heading.textContent === "tid");
  const firstTid = () => {
    tid.click();
    return tid.closest("table").tBodies[0].rows[0].cells[tid.cellIndex].textContent;
  };
  const seen = {
    table: "seen",
    findings: all(".findings li").map((card) => [".share b", ".kind"].map((name) => card.querySelector(name).textContent).join(" ")),
    parts: [".lanes", "svg.flame", "svg.heat"].map((name) => all(name).length),
    tids: [firstTid(), firstTid()],
    shows_names: ["td", ".findings p"].every((name) => all(name).some((part) => part.textContent.includes("<img src=x"))),
    harm: "owned" in page.defaultView || all("img, td b").length > 0,
  };
  document.body.textContent = `\n${JSON.stringify(seen)}\n`;
});
