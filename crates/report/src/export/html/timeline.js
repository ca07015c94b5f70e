// Draws each thread timeline on a canvas. Drag zooms in, and a double click or Esc zooms out.
"use strict";
for (const box of document.querySelectorAll(".timeline")) {
  const LEFT = 190, RIGHT = 24, ROW = 20, FONT = "12px system-ui, sans-serif";
  const data = JSON.parse(box.querySelector("script").textContent);
  const [axis, lanes, details] = [".axis", ".lanes", ".details"].map((name) => box.querySelector(name));
  const hint = "Drag to zoom in. Double-click to zoom out.";
  let from = 0, to = data.length, width = 0, dragStart = null;

  // The states of a thread keep their colours from one report to the next.
  const states = [
    [/queue|runnable|wait.*cpu|preempt|delay/i, "#f2b632"], [/throttl/i, "#8f5fd6"],
    [/^(io|d)$|disk|uninterr/i, "#d9463e"], [/lock/i, "#e2749f"], [/sleep|idle|^[si]$/i, "#d9dee6"],
    [/syscall|system call/i, "#4b8fe2"], [/fault/i, "#2aa7b8"], [/kernel/i, "#5661c9"], [/for a task/i, "#b4c0d0"],
    [/^(r|run|running|cpu|on.cpu|user|user code)$/i, "#3aa76d"],
  ];
  const others = ["#f08a3c", "#9a7b4f", "#94b83b", "#b8489b", "#66788f"];
  const taken = new Set();
  let next = 0;
  const colors = data.labels.map((label) => {
    const state = states.find(([pattern]) => pattern.test(label))?.[1];
    if (!state || taken.has(state)) return others[next++ % others.length];
    taken.add(state);
    return state;
  });
  data.labels.slice(0, 24).forEach((label, index) => {
    const entry = box.querySelector(".legend").appendChild(document.createElement("span"));
    entry.appendChild(document.createElement("i")).style.background = colors[index];
    entry.append(label);
  });
  const tallest = data.threads.reduce((most, thread) => Math.max(most, ...thread.heat), 1);

  const time = (ns, step = ns / 100) => {
    const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "us"]].find(([size]) => ns >= size) ?? [1, "ns"];
    const decimals = Math.min(9, Math.max(0, Math.ceil(Math.log10(size / Math.max(step, 1)) - 1e-9)));
    return `${(ns / size).toFixed(decimals)} ${unit}`;
  };
  const x = (ns) => LEFT + ((ns - from) / (to - from)) * (width - LEFT - RIGHT);
  const at = (px) => from + (Math.min(Math.max(px - LEFT, 0), width - LEFT - RIGHT) / (width - LEFT - RIGHT)) * (to - from);
  const context = (canvas, height) => {
    canvas.style.cssText = `width:${width}px;height:${height}px`;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = FONT;
    return pen;
  };

  const draw = (selection) => {
    width = lanes.parentNode.clientWidth;
    const height = data.threads.length * ROW, top = context(axis, 20), pen = context(lanes, height);
    const rough = Math.max((to - from) / 8, 1), power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((digit) => digit * power >= rough);
    [top.textAlign, top.fillStyle, pen.fillStyle] = ["center", "#5b6675", "#e9ecf1"];
    for (let tick = Math.ceil(from / step) * step; tick <= to; tick += step) {
      top.fillText(tick ? time(tick, step) : "0", x(tick), 13);
      pen.fillRect(Math.round(x(tick)), 0, 1, height);
    }
    data.threads.forEach(({ name, tid, spans, heat }, row) => {
      const y = row * ROW;
      const bar = (start, end, height, least) => {
        const left = x(Math.max(start, from)), right = x(Math.min(end, to));
        if (end >= from && start <= to) pen.fillRect(left, y + ROW - 2 - height, Math.max(right - left, least), height);
      };
      pen.fillStyle = "#1c2430";
      pen.fillText(`${name.slice(0, 20)} ${tid}`, 0, y + 14, LEFT - 10);
      // Spans narrower than a pixel share its column by time, so brief states are not overstated.
      const columns = [], pixel = (to - from) / (width - LEFT - RIGHT);
      for (let index = 0; index < spans.length; index += 4) {
        const start = spans[index], length = spans[index + 1], label = spans[index + 2];
        if (start + length < from || start > to) continue;
        if (length >= pixel) {
          pen.fillStyle = colors[label];
          bar(start, start + length, ROW - 4, 0);
          continue;
        }
        const column = (columns[Math.floor(x(Math.max(start, from)))] ??= []);
        column[label] = (column[label] ?? 0) + (length || pixel);
      }
      columns.forEach((times, left) => {
        const scale = (ROW - 4) / Math.max(pixel, times.reduce((sum, time) => sum + time));
        let bottom = y + ROW - 2;
        times.forEach((time, label) => {
          pen.fillStyle = colors[label];
          pen.fillRect(left, (bottom -= time * scale), 1, time * scale);
        });
      });
      pen.fillStyle = "#f08a3c";
      const column = data.length / heat.length;
      heat.forEach((weight, index) => {
        if (weight) bar(index * column, (index + 1) * column, Math.max(1, ((ROW - 4) * weight) / tallest), 1);
      });
    });
    if (selection) {
      pen.fillStyle = "#1d5fd133";
      pen.fillRect(selection[0], 0, selection[1] - selection[0], height);
    }
  };

  const describe = (event) => {
    const thread = data.threads[Math.floor(event.offsetY / ROW)], ns = at(event.offsetX);
    if (!thread) return hint;
    const pixel = (to - from) / width, { spans } = thread;
    let text = "";
    for (let index = 0; index < spans.length; index += 4) {
      const start = spans[index], length = spans[index + 1], reach = length ? 0 : 2 * pixel;
      if (ns >= start - reach && ns <= start + length + reach) {
        text = `: ${spans[index + 3] ? "mostly " : ""}${data.labels[spans[index + 2]]}`;
        if (length) text += ` for ${time(length)}`;
      }
    }
    return `${thread.name} ${thread.tid} at ${time(ns, pixel)}${text}`;
  };
  const reset = () => {
    [from, to] = [0, data.length];
    draw();
  };
  lanes.addEventListener("mousedown", (event) => (dragStart = event.offsetX));
  lanes.addEventListener("mousemove", (event) => {
    details.textContent = describe(event);
    if (dragStart !== null) draw([dragStart, event.offsetX]);
  });
  const release = (event) => {
    if (dragStart === null) return;
    const [start, end] = [at(dragStart), at(event.offsetX)].sort((a, b) => a - b);
    if (Math.abs(event.offsetX - dragStart) > 4 && end - start >= 10) [from, to] = [start, end];
    dragStart = null;
    draw();
  };
  lanes.addEventListener("mouseup", release);
  lanes.addEventListener("mouseleave", (event) => {
    release(event);
    details.textContent = hint;
  });
  lanes.addEventListener("dblclick", reset);
  document.addEventListener("keydown", (event) => event.key === "Escape" && reset());
  addEventListener("resize", () => draw());
  details.textContent = hint;
  draw();
}
