// Draws a profile. Names come from the user's model, so they enter the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const layers = profile.layers;

const ROW = parseInt(getComputedStyle(document.body).getPropertyValue("--row"));
const SLOWEST_SHOWN = 12;
const COLOURS = ["#e0703a", "#3f88c5", "#45a181", "#a070c4", "#d9a930", "#d2608e", "#52b3c4"];
const OTHER_COLOUR = "#8d96a3";

// ---- Elements and numbers

function fill(element, { step, style, onclick, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  if (step !== undefined) {
    element.dataset.steps = step;
    element.style.setProperty("--colour", colourOf(layers[step]));
  }
  element.onclick = onclick ?? (step === undefined ? null : () => choose(step));
  element.append(...children);
  return element;
}

const html = (tag, options, ...children) => fill(document.createElement(tag), options, children);
const svg = (tag, options, ...children) =>
  fill(document.createElementNS(byId("arena").namespaceURI, tag), options, children);
const facts = (pairs) =>
  Object.entries(pairs)
    .filter(([, value]) => value.length)
    .map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, ...[value].flat())));

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), 0);
const milliseconds = (ms) => ms.toFixed(ms < 100 ? 3 : 1);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const speed = (gflops) => (gflops === null ? "" : gflops.toFixed(1));
// A long name wraps after its dots and underscores.
const breakable = (text) => text.split(/(?<=[._])/).flatMap((part) => [part, html("wbr", {})]);
const nameOf = (layer) => layer.module || profile.method;
const workOf = (layer) => layer.operators.join(" + ") || layer.kernel;

function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 4);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// ---- The kinds of kernel that take the most time get the colours

const kindOf = (layer) => (/^(?!line-buffered).*loops/.test(layer.kernel) ? "loops" : layer.kernel.split(" ")[0]);
const kindShares = new Map();
for (const layer of layers) kindShares.set(kindOf(layer), (kindShares.get(kindOf(layer)) ?? 0) + layer.share);
const kinds = [...kindShares.keys()].sort((a, b) => kindShares.get(b) - kindShares.get(a));
const colourOf = (layer) => COLOURS[kinds.indexOf(kindOf(layer))] ?? OTHER_COLOUR;

function drawHeader() {
  document.title = `${profile.title} · castiron profile`;
  byId("title").append(profile.title);
  const threads = `${profile.threads} thread${profile.threads === 1 ? "" : "s"}`;
  byId("subtitle").append([profile.method, profile.target, threads, `median of ${profile.runs}`].join(" · "));
  const totals = {
    "One call": `${milliseconds(profile.ms)} ms`,
    GFLOPS: speed(profile.gflops),
    Steps: `${layers.length}`,
    Weights: bytes(profile.weights_bytes),
    Arena: bytes(profile.arena_bytes),
  };
  byId("totals").append(...facts(totals));
  COLOURS.slice(0, kinds.length).forEach((colour, rank) => {
    const label = `${kinds[rank]} ${percent(kindShares.get(kinds[rank]))}`;
    byId("legend").append(html("li", { style: { "--colour": colour } }, label));
  });
}

// ---- One call, with each run of layers under its module

let zoomed = layers;

function drawTimeline(shown = layers) {
  zoomed = shown;
  const total = sum(shown, (layer) => layer.ms) || 1;
  const depth = most(layers, (layer) => pathOf(layer).length);
  const boxes = [];
  const box = (start, ms, row, options, label) => {
    const style = { left: percentage(start / total), width: percentage(ms / total), top: `${row * ROW}px` };
    boxes.push(html("div", { ...options, style }, html("span", {}, label)));
  };
  const addModules = (members, level, start) => {
    for (const run of runsOf(members, (layer) => pathOf(layer)[level])) {
      const path = pathOf(run[0]).slice(0, level + 1);
      const ms = sum(run, (layer) => layer.ms);
      if (path.length > level) {
        const title = `${path.join(".")}: ${milliseconds(ms)} ms, ${percent(sum(run, (layer) => layer.share))}`;
        box(start, ms, level + 1, { title, onclick: () => drawTimeline(run) }, path[level]);
        addModules(run, level + 1, start);
      }
      start += ms;
    }
  };
  const whole = shown === layers ? profile.method : `← all of ${profile.method}`;
  box(0, total, 0, { title: whole, onclick: () => drawTimeline() }, whole);
  addModules(shown, 0, 0);
  let start = 0;
  for (const layer of shown) {
    const title = `${nameOf(layer)}: ${workOf(layer)}, ${milliseconds(layer.ms)} ms`;
    box(start, layer.ms, depth + 1, { step: layer.step, title }, "");
    start += layer.ms;
  }
  byId("timeline").style.height = `${(depth + 2) * ROW}px`;
  byId("timeline").replaceChildren(...boxes);
  // A label is whole or absent. The tooltip has it, and zooming in makes room.
  const cramped = boxes.filter((each) => each.firstChild.offsetWidth > each.clientWidth);
  for (const each of cramped) each.firstChild.hidden = true;
}

const pathOf = (layer) => (layer.module ? layer.module.split(".") : []);
const percentage = (part) => `${100 * part}%`;

function runsOf(items, keyOf) {
  const runs = [];
  items.forEach((item, place) => {
    if (place === 0 || keyOf(item) !== keyOf(items[place - 1])) runs.push([]);
    runs.at(-1).push(item);
  });
  return runs;
}

// ---- Tables

const largestShare = most(layers, (layer) => layer.share) || 1;
const cell = (text, style = "") => html("td", { class: style }, text);
const nameCell = (layer) => html("td", { class: "module" }, ...breakable(nameOf(layer)));
const workCell = (layer) => html("td", {}, ...breakable(workOf(layer)));

// The usual type goes without saying.
function shapesCell({ inputs, outputs }) {
  const list = (shapes) => shapes.map((shape) => html("span", {}, shape.replace(/^float32/, "")));
  const [from, to] = [list(inputs), list(outputs)];
  to[0]?.prepend("→ ");
  return html("td", { class: "shapes" }, ...[...from, ...to].flatMap((shape) => [shape, " "]));
}

function row(layer, ...cells) {
  const bar = html("i", { style: { "--part": layer.share / largestShare } });
  const share = html("td", { class: "share" }, html("span", {}, percent(layer.share)), bar);
  const costs = [cell(milliseconds(layer.ms), "number ms"), cell(speed(layer.gflops), "number gflops"), share];
  return html("tr", { step: layer.step }, ...cells, ...costs);
}

function drawTables() {
  for (const layer of [...layers].sort((a, b) => b.ms - a.ms).slice(0, SLOWEST_SHOWN)) {
    byId("slowest").append(row(layer, nameCell(layer), workCell(layer)));
  }
  for (const layer of layers) {
    const named = [cell(`${layer.step}`, "number step quiet"), nameCell(layer), workCell(layer)];
    const made = [shapesCell(layer), cell(layer.kernel, "quiet"), cell(layer.source, "quiet")];
    byId("layers").append(row(layer, ...named, ...made));
  }
  byId("search").oninput = ({ target }) => {
    const misses = (each) => !each.textContent.toLowerCase().includes(target.value.toLowerCase());
    const rows = [...byId("layers").rows];
    for (const each of rows) each.classList.toggle("dimmed", misses(each));
  };
  byId("search").onchange = () => {
    const first = byId("layers").querySelector("tr:not(.dimmed)");
    if (first) goTo(first.sectionRowIndex);
  };
}

// ---- The graph: a result keeps its lane until its last reader, as a branch does in a commit log

const readers = layers.map(() => []);
profile.reads.forEach((sources, step) => sources.forEach((source) => readers[source].push(step)));

function drawGraph() {
  const busyUntil = [];
  const lanes = layers.map(({ step }) => {
    const free = busyUntil.findIndex((last) => last <= step);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = readers[step].at(-1) ?? step;
    return lane;
  });
  const pitch = Math.min(16, (0.15 * document.body.clientWidth) / busyUntil.length);
  const x = (step) => 10 + lanes[step] * pitch;
  const edges = byId("edges");
  edges.setAttribute("width", 20 + (busyUntil.length - 1) * pitch);
  edges.replaceChildren();
  // Rows are as high as their text needs, beside lanes of that width.
  const top = edges.getBoundingClientRect().top;
  const tops = [...byId("layers").rows].map((each) => each.getBoundingClientRect().top - top);
  const y = (step) => tops[step] + ROW / 2;
  edges.setAttribute("height", tops.at(-1) + ROW);
  readers.forEach((steps, from) => {
    for (const to of steps) {
      const bend = `C${x(from)} ${y(to) - 0.3 * ROW} ${x(to)} ${y(to) - 0.7 * ROW} ${x(to)} ${y(to)}`;
      edges.append(svg("path", { d: `M${x(from)} ${y(from)}V${y(to) - ROW}${bend}`, "data-steps": `${from} ${to}` }));
    }
  });
  for (const { step, share } of layers) {
    edges.append(svg("circle", { step, cx: x(step), cy: y(step), r: 4 + 4 * Math.sqrt(share / largestShare) }));
  }
}

// ---- The arena

function drawArena() {
  const arena = byId("arena");
  const { width, height } = arena.getBoundingClientRect();
  const [left, right, top, bottom] = [56, width - 18, 8, height - 22];
  arena.replaceChildren();
  if (!profile.buffers.length) {
    const reason = profile.arena_bytes ? "The file does not list its buffers." : "This method needs no arena.";
    arena.append(svg("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, reason));
    return;
  }
  const x = (step) => left + ((right - left) * step) / layers.length;
  const y = (offset) => bottom - ((bottom - top) * offset) / (profile.arena_bytes || 1);
  for (let quarter = 0; quarter <= 4; quarter++) {
    const offset = (profile.arena_bytes * quarter) / 4;
    const step = Math.round(((layers.length - 1) * quarter) / 4);
    arena.append(
      svg("line", { x1: left, x2: right, y1: y(offset), y2: y(offset) }),
      svg("text", { x: left - 6, y: y(offset) + 4, "text-anchor": "end" }, bytes(offset)),
      svg("text", { x: x(step + 0.5), y: height - 6, "text-anchor": "middle" }, quarter ? `${step}` : "step 0"),
    );
  }
  for (const { offset, bytes: size, first_step: first, last_step: last } of profile.buffers) {
    const place = { x: x(first), y: y(offset + size), width: x(last + 1) - x(first), height: y(offset) - y(offset + size) };
    const title = svg("title", {}, `${nameOf(layers[first])}: ${bytes(size)}, steps ${first} to ${last}`);
    arena.append(svg("rect", { step: first, ...place }, title));
  }
}

// ---- The chosen layer is marked in every view

let chosen;

function choose(step) {
  chosen = step;
  for (const element of document.querySelectorAll(".chosen")) element.classList.remove("chosen");
  for (const element of document.querySelectorAll(`[data-steps~="${step}"]`)) element.classList.add("chosen");
  const layer = layers[step];
  const links = (steps) => steps.map((other) => html("button", { onclick: () => goTo(other) }, `${other}`));
  const alive = profile.buffers.filter((buffer) => buffer.first_step <= step && step <= buffer.last_step);
  const shown = {
    Step: links([step]),
    Module: nameOf(layer),
    Source: layer.source,
    Operators: layer.operators.join(" + "),
    Inputs: layer.inputs.join(", "),
    Outputs: layer.outputs.join(", "),
    Kernel: layer.kernel,
    Time: `${milliseconds(layer.ms)} ms, ${percent(layer.share)}`,
    GFLOPS: speed(layer.gflops),
    "Arena in use": bytes(sum(alive, (buffer) => buffer.bytes)),
    Reads: links(profile.reads[step] ?? []),
    "Read by": links(readers[step]),
  };
  byId("details").replaceChildren(html("dl", {}, ...facts(shown)));
}

function goTo(step) {
  choose(step);
  byId("layers").rows[step].scrollIntoView({ block: "center" });
}

function drawToFit() {
  drawTimeline(zoomed);
  drawGraph();
  drawArena();
}

drawHeader();
drawTables();
drawToFit();
byId("slowest").rows[0].click();
addEventListener("resize", () => {
  drawToFit();
  choose(chosen);
});
