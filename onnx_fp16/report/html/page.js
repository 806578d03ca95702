"use strict";

const FIRST_ROWS = 12;
const MORE_ROWS = 200;
const FEWEST_LAYERS = 8;

const grouped = (number) => number.toLocaleString("en");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function makeSearchable(box) {
  const [input, count, more] = ["input", ".count", ".more"].map((selector) => box.querySelector(selector));
  const buttons = [...box.querySelectorAll(".rules button")];
  const rows = [...box.querySelector("tbody").rows];
  const texts = rows.map((row) =>
    [row.dataset.rule, ...[...row.cells].map((cell) => cell.textContent)].join(" ").toLowerCase(),
  );
  let limit = FIRST_ROWS;
  let pressed = null;

  function show() {
    const words = input.value.toLowerCase().split(/\s+/);
    let matching = 0;
    rows.forEach((row, at) => {
      const matches = (!pressed || row.dataset.rule === pressed.value) && words.every((word) => texts[at].includes(word));
      row.hidden = !matches || ++matching > limit;
    });
    const share = `${grouped(matching)} of ${grouped(rows.length)}`;
    count.textContent = matching < rows.length ? `${share} match` : "";
    more.hidden = matching <= limit;
    more.textContent = `Show more (${grouped(matching - limit)} left)`;
  }

  input.addEventListener("input", show);
  more.addEventListener("click", () => {
    limit += Math.max(MORE_ROWS, limit);
    show();
  });
  for (const button of buttons) {
    button.addEventListener("click", () => {
      pressed = pressed === button ? null : button;
      buttons.forEach((other) => other.setAttribute("aria-pressed", other === pressed));
      show();
    });
  }
  show();
}

// The two plots share their horizontal axis, and with it the zoom and the chosen layer.
function makeExplorable(section) {
  const { layers, heights } = JSON.parse(section.querySelector("script").textContent);
  const figures = [...section.querySelectorAll(".plot")];
  const reset = section.querySelector(".reset");
  let [from, to] = [0, layers.length];
  let chosen = null;
  let dragStart = null;

  const draw = (selector, path) =>
    figures.forEach((figure, plot) => figure.querySelector(selector).setAttribute("d", path(plot)));

  function zoom(start, end) {
    const width = clamp(Math.round(end - start), Math.min(FEWEST_LAYERS, layers.length), layers.length);
    from = clamp(Math.round((start + end - width) / 2), 0, layers.length - width);
    to = from + width;
    for (const figure of figures) {
      figure.querySelector(".dots").setAttribute("viewBox", `${from} 0 ${width} 100`);
      figure.querySelector(".from").textContent = `layer ${grouped(from + 1)}`;
      figure.querySelector(".to").textContent = grouped(to);
      figure.classList.toggle("crowded", width > 1500);
      figure.classList.toggle("sparse", width < 150);
    }
    reset.hidden = width === layers.length;
  }

  function choose(at, plot) {
    chosen = at;
    draw(".cursor", () => (at === null ? "" : `M${at + 0.5} 0v100`));
    draw(".chosen", (each) => (at === null || heights[each][at] === null ? "" : `M${at + 0.5} ${heights[each][at]}h0`));
    figures.forEach((figure, each) => (figure.querySelector(".readout").hidden = at === null || each !== plot));
    if (at === null) return;
    const [node, op, precision, peak, error] = layers[at];
    const readout = figures[plot].querySelector(".readout");
    const line = (className, textContent) => Object.assign(document.createElement("div"), { className, textContent });
    readout.replaceChildren(line("name", node), line("quiet", `${op} in ${precision} · peak ${peak} · error ${error}`));
    const { width, height } = figures[plot].querySelector(".frame").getBoundingClientRect();
    const [x, y] = [((at + 0.5 - from) / (to - from)) * width, ((heights[plot][at] ?? 50) / 100) * height];
    readout.style.left = `${clamp(x - readout.offsetWidth / 2, 0, width - readout.offsetWidth)}px`;
    readout.style.top = `${y < height / 2 ? y + 16 : y - 16 - readout.offsetHeight}px`;
  }

  figures.forEach((figure, plot) => {
    const frame = figure.querySelector(".frame");

    // In the plot's own units, with the pixels that each of those takes.
    function locate(event) {
      const box = frame.getBoundingClientRect();
      const [across, down] = [box.width / (to - from), box.height / 100];
      const x = clamp(from + (event.clientX - box.left) / across, from, to);
      return { x, y: (event.clientY - box.top) / down, across, down };
    }

    function nearest({ x, y, across, down }) {
      let [best, least] = [null, Infinity];
      for (let at = from; at < to; at++) {
        if (heights[plot][at] === null) continue;
        const distance = Math.hypot((at + 0.5 - x) * across, (heights[plot][at] - y) * down);
        if (distance < least) [best, least] = [at, distance];
      }
      return best;
    }

    function endDrag() {
      dragStart = null;
      draw(".brush", () => "");
    }

    frame.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      dragStart = locate(event).x;
      frame.setPointerCapture(event.pointerId);
    });
    frame.addEventListener("pointermove", (event) => {
      const place = locate(event);
      if (dragStart !== null) draw(".brush", () => `M${dragStart} 0H${place.x}v100H${dragStart}z`);
      choose(dragStart === null ? nearest(place) : null, plot);
    });
    frame.addEventListener("pointerup", (event) => {
      const { x, across } = locate(event);
      if (dragStart !== null && Math.abs(x - dragStart) * across > 8) zoom(Math.min(x, dragStart), Math.max(x, dragStart));
      endDrag();
      choose(nearest(locate(event)), plot);
    });
    frame.addEventListener("pointercancel", endDrag);
    frame.addEventListener("pointerleave", (event) => event.pointerType === "touch" || choose(null));
    frame.addEventListener("blur", () => choose(null));
    frame.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const scale = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
      if ((!step && !scale) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      const at = chosen === null ? from : clamp(chosen + (step ?? 0), 0, layers.length - 1);
      const half = ((to - from) * (scale ?? 1)) / 2;
      if (scale || at < from || at >= to) zoom(at + 0.5 - half, at + 0.5 + half);
      choose(at, plot);
    });
  });
  reset.addEventListener("click", () => zoom(0, layers.length));
}

document.querySelectorAll(".searchable:has(input)").forEach(makeSearchable);
document.querySelectorAll(".plots").forEach(makeExplorable);
document.documentElement.classList.add("scripted");
