"use strict";

const page = JSON.parse(document.getElementById("data").textContent);
const { kernels, limits, boxWidth } = page;
const $ = (id) => document.getElementById(id);
const isTimed = page.measure === "time";
const OVERSCAN = 600; // pixels drawn beyond the window; the rest of a long graph is not in the document
const BUTTONS = 24; // for the repetitions around the chosen one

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
const decoded = (value) => (value === "infinite" ? Infinity : (value ?? -Infinity));
const valueOf = (at) => decoded(kernels[at].value);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const total = (members) => (isTimed ? sum : largest)(members.map(valueOf));
const worstOf = (members) => members.reduce((a, b) => (valueOf(b) > valueOf(a) ? b : a));
const everything = kernels.map((_, at) => at);
const whole = total(everything);

function seconds(x) {
  const [scale, unit] = x >= 1 ? [1, "s"] : x >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${rounded(x * scale)} ${unit}`;
}

const size = (bytes) => (bytes >= 1e6 ? `${rounded(bytes / 1e6)} MB` : `${rounded(bytes / 1e3)} kB`);

function figure(value) {
  if (isTimed) return `${seconds(value)} (${((100 * value) / whole || 0).toFixed(1)}%)`;
  return value < 0 ? "not compared" : value === Infinity ? "not finite, or another shape" : `error ${value.toExponential(1)}`;
}

function colour(value, most = hottest) {
  if (value < 0) return "#e6e9ee";
  const share = isTimed ? Math.sqrt(value / most) : (Math.log10(value) + 6) / 5;
  const heat = Math.min(Math.max(share || 0, 0), 1);
  return `hsl(${48 - 38 * heat} 100% ${100 - 32 * heat}%)`;
}

const label = (item) => (item.name ? `${item.name} = ${item.operation}` : item.operation);

// The graph

// A kernel in a loop runs many times in a call, and one in a branch perhaps never.
const repeats = ({ launches = 1 }) => (launches === 1 ? "" : `${counted(launches, "run")}: `);

function drawBox({ members, x, y, height }, found) {
  const shown = members.includes(chosen) ? chosen : members[0];
  const { kernel, operations } = kernels[shown];
  const lines = operations.map((item) => label({ ...item, name: item.short }));
  if (lines.length > page.listed) lines.splice(page.listed - 1, Infinity, `and ${lines.length - page.listed + 1} more`);
  const scope = members.length === 1 || total(members) < 0 ? "" : `, ${isTimed ? "sum" : "worst"} of ${members.length}`;
  const marks = [members.includes(chosen) && "chosen", members.some((at) => found.has(at)) && "match"];
  const style = `left:${x}px;top:${y}px;width:${boxWidth}px;height:${height}px;background:${colour(total(members))}`;
  return make(
    "button",
    { class: ["box", ...marks.filter(Boolean)].join(" "), style, click: () => choose(members.find((at) => found.has(at)) ?? worstOf(members)) },
    make("b", {}, `#${shown} · ${figure(total(members))}${scope}`),
    make("i", {}, repeats(kernels[shown]) + kernel),
    ...lines.map((line) => make("span", {}, line)),
  );
}

function drawBlock([first, length, times]) {
  const boxes = view.boxes.slice(first, first + length);
  const left = -largest(boxes.map((box) => -box.x)) - 10;
  const width = largest(boxes.map((box) => box.x)) + boxWidth + 30 + 10 * `${times}`.length - left;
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
  view = ($("collapse").checked && page.views.collapsed) || page.views.all;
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
  const { kernel, operations, functions, flops, bytes, value, errors } = kernels[at];
  const rate = (amount) => rounded(amount / value / 1e9 || 0);
  const { members } = boxOf(at);
  const first = Math.max(Math.min(members.indexOf(at) - BUTTONS / 2, members.length - BUTTONS), 0);
  const copies = members.slice(first, first + BUTTONS);
  const row = (item, number) =>
    make(
      "tr",
      {},
      make("td", {}, item.line ? `line ${item.line}` : ""),
      make("td", {}, `${label(item)}: ${item.type}`, make("br"), make("code", {}, item.source)),
      make("td", {}, errors ? figure(decoded(errors[number])) : ""),
    );
  const button = (other) => make("button", { "aria-pressed": other === at, click: () => choose(other) }, `#${other}`);
  $("detail").replaceChildren(
    make("h2", {}, `Kernel ${at}: ${figure(valueOf(at))}`),
    make("p", {}, repeats(kernels[at]) + kernel),
    make("p", {}, isTimed ? `${rate(flops)} GFLOP/s, ${rate(bytes)} GB/s` : ""),
    ...(copies.length > 1 ? [make("h2", {}, `In each of ${members.length} repetitions`), ...copies.map(button)] : []),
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
  const top = Math.ceil(Math.log10(Math.max(limits.gflops * 4, ...Object.values(limits.narrow).map((rate) => rate * 2))));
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
    const key = name === "cache" ? 22 : 36; // the corner above the roofs, where no dot can be
    parts.push(make("path", { class: `roof ${name}`, d: `M${corners.join("L")}M52,${key - 3}h20` }));
    parts.push(text([77, key], `${name} ${Math.round(limits[name])} GB/s`, "start"));
  }
  for (const [kind, rate] of Object.entries(limits.narrow)) {
    const level = y(rate);
    parts.push(make("path", { class: "roof", d: `M${x(limits.gflops / limits.memory)},${y(limits.gflops)}L${x(rate / limits.memory)},${level}H464` }));
    parts.push(text([462, level - 4], `${kind} ${Math.round(rate)} GOP/s`, "end"));
  }
  const slowest = everything.filter((at) => kernels[at].flops && kernels[at].value).sort((a, b) => valueOf(b) - valueOf(a));
  for (const at of slowest.slice(0, 500)) {
    const { flops, bytes, value, kernel } = kernels[at];
    const most = valueOf(slowest[0]);
    const shape = { cx: x(flops / bytes), cy: y(flops / value / 1e9), r: 2 + 5 * Math.sqrt(value / most), fill: colour(value, most) };
    parts.push(make("circle", { id: `dot${at}`, ...shape, click: () => choose(at, true) }, make("title", {}, `#${at}: ${kernel}`)));
  }
  $("roofline").replaceChildren(...parts);
}

// Start

document.title = $("title").textContent = page.title;
$("summary").textContent = isTimed
  ? `${counted(kernels.length, "kernel")}, ${seconds(whole)} a call on ${counted(page.threads, "thread")}. ` +
    `Arena ${size(page.arena)}. Measured peak ${Math.round(limits.gflops)} GFLOP/s.`
  : `${counted(kernels.length, "kernel")}, coloured by relative error from 1e-6 (white) to 1e-1 (red). Grey is not compared.`;
$("collapsing").hidden = !page.views.collapsed;
$("chart").hidden = !isTimed;
$("collapse").addEventListener("change", setView);
$("search").addEventListener("input", search);
$("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !matches.length) return;
  const at = matches.indexOf(chosen);
  showMatch(((event.shiftKey ? Math.max(at, 0) - 1 : at + 1) + matches.length) % matches.length);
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
