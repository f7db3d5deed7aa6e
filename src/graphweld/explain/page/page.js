"use strict";

const page = JSON.parse(document.getElementById("data").textContent);
const { kernels, limits, boxWidth } = page;
const $ = (id) => document.getElementById(id);
const isTimed = page.measure === "time";
const OVERSCAN = 600; // pixels drawn beyond the window; the rest of a long graph is not in the document

let view, hottest;
let chosen = null;
let matches = [];

// Strings from the model only ever become text nodes.
function make(tag, attributes = {}, ...children) {
  const isShape = ["path", "circle", "text", "title"].includes(tag);
  const element = isShape ? document.createElementNS($("edges").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

// Figures

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const rounded = (x) => Number(x.toPrecision(3)).toString();
const valueOf = (at) => (kernels[at].value === "infinite" ? Infinity : (kernels[at].value ?? -Infinity));
const total = (members) => (isTimed ? sum : largest)(members.map(valueOf));
const everything = kernels.map((_, at) => at);
const whole = total(everything);

function seconds(x) {
  const [scale, unit] = x >= 1 ? [1, "s"] : x >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${rounded(x * scale)} ${unit}`;
}

function figure(value) {
  if (isTimed) return `${seconds(value)} (${((100 * value) / whole || 0).toFixed(1)}%)`;
  return value < 0 ? "not compared" : value === Infinity ? "not finite, or another shape" : `error ${value.toExponential(1)}`;
}

function colour(value, most = hottest) {
  const share = isTimed ? Math.sqrt(value / most) : (Math.log10(value) + 6) / 5;
  const heat = Math.min(Math.max(share || 0, 0), 1);
  return `hsl(${48 - 38 * heat} 100% ${100 - 32 * heat}%)`;
}

const label = (item) => (item.name ? `${item.name} = ${item.operation}` : item.operation);

// A long name differs from its neighbours at its end.
const tail = (name) => (name?.length > 30 ? `…${name.slice(-29)}` : name);

// The graph

function drawBox({ members, x, y, height }, found) {
  const { kernel, operations } = kernels[members[0]];
  const lines = operations.map((item) => label({ ...item, name: tail(item.name) }));
  if (lines.length > page.listed) lines.splice(page.listed - 1, Infinity, `and ${lines.length - page.listed + 1} more`);
  const marks = [members.includes(chosen) && "chosen", members.some((at) => found.has(at)) && "match"];
  const style = `left:${x}px;top:${y}px;width:${boxWidth}px;height:${height}px;background:${colour(total(members))}`;
  return make(
    "button",
    { class: ["box", ...marks.filter(Boolean)].join(" "), style, click: () => choose(members[0]) },
    make("b", {}, `#${members[0]}  ${figure(total(members))}`),
    make("i", {}, kernel),
    ...lines.map((line) => make("span", {}, line)),
  );
}

function drawBlock([first, length, times]) {
  const boxes = view.boxes.slice(first, first + length);
  const left = -largest(boxes.map((box) => -box.x)) - 10;
  const width = largest(boxes.map((box) => box.x)) + boxWidth + 56 - left;
  const top = boxes[0].y - 10;
  const style = `left:${left}px;top:${top}px;width:${width}px;height:${bottom(boxes.at(-1)) + 10 - top}px`;
  return make("div", { class: "block", style }, `×${times}`);
}

const bottom = (box) => box.y + box.height;

function curve({ from, to, points }) {
  if (points.length) return `M${points[0]}C${points.slice(1).join(" ")}`;
  const [a, b] = [view.boxes[from], view.boxes[to]];
  const [x0, x1] = [a.x + boxWidth / 2, b.x + boxWidth / 2];
  return `M${x0},${bottom(a)}C${x0},${bottom(a) + 30} ${x1},${b.y - 30} ${x1},${b.y}`;
}

function draw() {
  const { scrollTop, clientHeight } = $("scroller");
  const isNear = (first, last) => bottom(last) > scrollTop - OVERSCAN && first.y < scrollTop + clientHeight + OVERSCAN;
  const { boxes } = view;
  const found = new Set(matches);
  $("boxes").replaceChildren(
    ...view.blocks.filter(([at, length]) => isNear(boxes[at], boxes[at + length - 1])).map(drawBlock),
    ...boxes.filter((box) => isNear(box, box)).map((box) => drawBox(box, found)),
  );
  const edges = view.edges.filter((edge) => isNear(boxes[edge.from], boxes[edge.to]));
  $("edges").replaceChildren(make("path", { d: edges.map(curve).join("") }));
  drawStrip(scrollTop, clientHeight);
}

function drawStrip(top, height) {
  const strip = $("strip");
  strip.height = height;
  const pen = strip.getContext("2d");
  const scale = height / view.height;
  for (const box of view.coolestFirst) {
    pen.fillStyle = box.colour;
    pen.fillRect(0, box.y * scale, strip.width, Math.max(box.height * scale, 2));
  }
  pen.strokeStyle = "#1660d1";
  pen.strokeRect(1, top * scale, strip.width - 2, Math.max(height * scale, 3));
}

function setView() {
  view = ($("fold").checked && page.views.folded) || page.views.all;
  hottest = largest(view.boxes.map((box) => total(box.members)));
  view.coolestFirst = view.boxes
    .map((box) => ({ ...box, value: total(box.members), colour: colour(total(box.members)) }))
    .sort((a, b) => a.value - b.value);
  Object.assign($("sheet").style, { width: `${view.width}px`, height: `${view.height}px` });
  if (chosen !== null) reveal(chosen);
  draw();
}

const boxOf = (at) => view.boxes.find((box) => box.members.includes(at));

function reveal(at) {
  const [box, scroller] = [boxOf(at), $("scroller")];
  scroller.scrollTo(box.x + (boxWidth - scroller.clientWidth) / 2, box.y + (box.height - scroller.clientHeight) / 2);
}

// The chosen kernel

function choose(at, shouldReveal = false) {
  chosen = at;
  if (shouldReveal) reveal(at);
  const { kernel, operations, functions, flops, bytes, value } = kernels[at];
  const rate = (amount) => rounded(amount / value / 1e9 || 0);
  const copies = boxOf(at).members;
  const row = (item) =>
    make(
      "tr",
      {},
      make("td", {}, item.line ? `line ${item.line}` : ""),
      make("td", {}, `${label(item)}: ${item.type}`, make("br"), make("code", {}, item.source)),
    );
  const button = (other) => make("button", { click: () => choose(other) }, `#${other}`);
  $("detail").replaceChildren(
    make("h2", {}, `Kernel ${at}: ${figure(valueOf(at))}`),
    make("p", {}, kernel),
    make("p", {}, isTimed ? `${rate(flops)} GFLOP/s, ${rate(bytes)} GB/s` : ""),
    ...(copies.length > 1 ? [make("h2", {}, "In each repetition"), ...copies.slice(0, 64).map(button)] : []),
    make("h2", {}, "Source"),
    make("table", { id: "source" }, ...operations.map(row)),
    make("h2", {}, "Loop IR"),
    make("pre", { id: "loops" }, functions.map((number) => page.functions[number]).join("\n\n")),
  );
  for (const dot of $("roofline").querySelectorAll("circle")) dot.classList.toggle("chosen", dot.id === `dot${at}`);
  draw();
}

// Search

const haystacks = kernels.map(({ kernel, operations }) =>
  [kernel, ...operations.map((item) => `${label(item)} line ${item.line}`)].join("\n").toLowerCase(),
);

function search() {
  const words = $("search").value.trim().toLowerCase();
  matches = words ? everything.filter((at) => haystacks[at].includes(words)) : [];
  $("matches").textContent = words && "no match";
  if (matches.length) showMatch(0);
  else draw();
}

function showMatch(number) {
  $("matches").textContent = `${number + 1} of ${matches.length}`;
  choose(matches[number], true);
}

// The roofline, on logarithmic axes

function drawRoofline() {
  const clamp = (value) => Math.min(Math.max(value, 0), 1);
  const top = Math.ceil(Math.log10(limits.gflops * 4));
  const x = (intensity) => 44 + 420 * clamp((Math.log10(intensity) + 2) / 5);
  const y = (gflops) => 206 - 196 * clamp((Math.log10(gflops) - top + 4) / 4);
  const text = (at, words, anchor) => make("text", { x: at[0], y: at[1], "text-anchor": anchor }, words);
  const parts = [text([257, 236], "GFLOP/s against operations per byte. Winograd counts as the direct method", "middle")];
  for (const tick of [0.01, 0.1, 1, 10, 100, 1000]) {
    parts.push(make("path", { d: `M${x(tick)},10V206` }), text([x(tick), 219], tick, "middle"));
  }
  for (const tick of [0, 1, 2, 3, 4].map((down) => 10 ** (top - down))) {
    parts.push(make("path", { d: `M44,${y(tick)}H464` }), text([39, y(tick) + 3], rounded(tick), "end"));
  }
  for (const name of ["memory", "cache"]) {
    const corners = [0.01, limits.gflops / limits[name], 1000].map((at) => [x(at), y(Math.min(at * limits[name], limits.gflops))]);
    const place = [x(0.1) + (name === "cache" ? -6 : 8), y(limits[name] / 10) + (name === "cache" ? -4 : 8)];
    parts.push(make("path", { class: "roof", d: `M${corners.join("L")}` }));
    parts.push(text(place, `${name} ${Math.round(limits[name])} GB/s`, name === "cache" ? "end" : "start"));
  }
  const slowest = everything.filter((at) => kernels[at].flops && kernels[at].value).sort((a, b) => valueOf(b) - valueOf(a));
  for (const at of slowest.slice(0, 500)) {
    const { flops, bytes, value, kernel } = kernels[at];
    const most = valueOf(slowest[0]);
    const shape = { cx: x(flops / bytes), cy: y(flops / value / 1e9), r: 2 + 5 * Math.sqrt(value / most), fill: colour(value, most) };
    parts.push(make("circle", { id: `dot${at}`, ...shape, click: () => choose(at, true) }, make("title", {}, kernel)));
  }
  $("roofline").replaceChildren(...parts);
}

// Start

document.title = $("title").textContent = page.title;
$("summary").textContent = isTimed
  ? `${kernels.length} kernels, ${seconds(whole)} a call on ${page.threads} thread(s). Arena ${rounded(page.arena / 1e6)} MB. ` +
    `Measured peak ${Math.round(limits.gflops)} GFLOP/s.`
  : `${kernels.length} kernels, coloured by relative error from 1e-6 (white) to 1e-1 (red).`;
$("folding").hidden = !page.views.folded;
$("chart").hidden = !isTimed;
$("fold").addEventListener("change", setView);
$("search").addEventListener("input", search);
$("search").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && matches.length) showMatch((matches.indexOf(chosen) + 1) % matches.length);
});
$("strip").addEventListener("click", (event) => {
  $("scroller").scrollTop = (event.offsetY / $("strip").height) * view.height - $("scroller").clientHeight / 2;
});
$("scroller").addEventListener("scroll", draw);
window.addEventListener("resize", draw);
setView();
if (isTimed) drawRoofline();
// The page opens on the slowest kernel, or on the first that is far off.
const worst = largest(everything.map(valueOf));
if (kernels.length) choose(everything.find((at) => valueOf(at) >= (isTimed ? worst : Math.min(worst, 1e-2))), true);
