// Sorts and filters the overview, and draws the chosen runs. The page can be read without it.
// Names only ever pass through textContent.
"use strict";

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const whole = number => number.toLocaleString("en-US");

function element(tag, className = "", text = "", style = {}) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  for (const [name, value] of Object.entries(style)) made.style.setProperty(name, value);
  return made;
}

// These two say what `size` and `hours` in standing.py say.
function size(bytes) {
  if (!bytes) return "-";
  for (const unit of ["B", "kB", "MB", "GB", "TB"]) {
    if (bytes < 999.5) return `${bytes.toFixed(unit === "B" || bytes >= 100 ? 0 : 1)} ${unit}`;
    bytes /= 1000;
  }
  return `${bytes.toFixed(1)} PB`;
}

function hours(value) {
  if (!value) return "none";
  if (value < 0.025) return `${(value * 3600).toFixed(0)} s`;
  if (value < 1.5) return `${(value * 60).toFixed(0)} min`;
  return value < 1000 ? `${value.toFixed(1)} h` : `${whole(Math.round(value))} h`;
}

const table = one(".runs"), body = table.tBodies[0], box = table.parentElement;
const filters = one("#filters"), curves = JSON.parse(one("#curves").textContent);
const runs = [...body.rows].map((row, index) => {
  const { state, user, ...numbers } = row.dataset;
  const name = one("bdi", row).textContent;
  const run = { row, index, state, user, name, check: one("input", row), link: one("a", row) };
  for (const [key, text] of Object.entries(numbers)) run[key] = text ? Number(text) : null;
  return Object.assign(run, { curves: curves.runs[index], unit: curves.units[index] });
});
const byRow = new Map(runs.map(run => [run.row, run]));
const shown = () => [...body.rows].filter(row => !row.hidden).map(row => byRow.get(row));

// The overview

function filter() {
  const { name, state, user, stored, disk, lost } = filters.elements;
  const words = name.value.toLowerCase().split(/\s+/);
  for (const run of runs) {
    run.row.hidden = !(
      words.every(word => run.name.toLowerCase().includes(word)) &&
      (state.value === "trouble" ? run.state !== "ok" : ["", run.state].includes(state.value)) &&
      (!user.selectedIndex || run.user === user.value) &&
      run.stored >= stored.value * 1e9 && run.disk >= disk.value * 1e9 && run.lost >= +lost.value
    );
  }
  const left = shown(), sum = (key, some = left) => some.reduce((n, run) => n + run[key], 0);
  const timed = left.filter(run => run.useful !== null);
  const useful = Math.max(1 - sum("lost", timed) / sum("elapsed", timed), 0);
  const totals = {
    count: `${left.length < runs.length ? `${whole(left.length)} of` : "All"} ${whole(runs.length)} runs`,
    stored: size(sum("stored")),
    disk: size(sum("disk")),
    unsafe: size(sum("unsafe")),
    lost: left.some(run => run.lost !== null) ? hours(sum("lost")) : "-",
    useful: timed.length ? `${useful < 1 ? Math.min(Math.round(useful * 100), 99) : 100}%` : "-",
  };
  for (const cell of all("[data-total]")) {
    cell.textContent = totals[cell.dataset.total];
    cell.classList.toggle("empty", cell.textContent === "-");
  }
  one("#none").hidden = left.length > 0;
  box.scrollTop = 0;
  makeCurrent(left[0]);
}

function sort(head) {
  const key = head.dataset.key, was = head.ariaSort;
  const isText = ["name", "user"].includes(key), collator = new Intl.Collator("en", { numeric: true });
  const rises = was ? was === "descending" : isText || ["index", "useful"].includes(key);
  for (const each of all("th", table)) each.ariaSort = null;
  head.ariaSort = rises ? "ascending" : "descending";
  const compare = isText ? collator.compare : (a, b) => a - b;
  const unknown = run => run[key] === null || (key === "user" && run.user === "unknown");
  const order = (a, b) => unknown(a) - unknown(b) || compare(a[key], b[key]) * (rises ? 1 : -1);
  body.append(...[...runs].sort(order).map(run => run.row));
  box.scrollTop = 0;
  makeCurrent(shown()[0]);
}

// Tab stops at one row only, or it would take hundreds of presses to get past the table.
function makeCurrent(current) {
  for (const run of runs)
    for (const control of [run.check, run.link]) if (control) control.tabIndex = run === current ? 0 : -1;
}

function move(event) {
  const by = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: 1e9, Home: -1e9 }[event.key];
  if (!by || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const left = shown(), at = left.indexOf(byRow.get(event.target.closest("tr")));
  const next = left[Math.max(Math.min(at + by, left.length - 1), 0)];
  ((event.target.matches("a") && next.link) || next.check).focus({ preventScroll: true });
  next.row.scrollIntoView({ block: "nearest" });
}

// Also when the top of the table has left the window. No row with the focus may lie under them.
function keepHeadsInView() {
  const above = Math.min(Math.max(-box.getBoundingClientRect().top - 2, 0), box.offsetHeight);
  table.tHead.style.top = `${above}px`;
  box.style.scrollPaddingTop = `${Math.min(above + table.tHead.offsetHeight, box.offsetHeight * 0.7)}px`;
}

// The chart

const COLOURS = 8, DASHES = ["", "7 4", "2 4"];
const chosen = new Map(); // each with the number of its line's style, which it keeps
const metric = one("#metric"), logarithmic = one("#log"), figure = one("#compare figure");
let wanted = null; // the metric that a person has picked

function choose(run, isChosen) {
  const taken = new Set(chosen.values());
  let style = 0;
  while (taken.has(style)) style++;
  isChosen ? chosen.set(run, style) : chosen.delete(run);
  run.check.checked = isChosen;
}

function chooseOnly(some) {
  for (const run of [...chosen.keys()]) choose(run, false);
  for (const run of some) choose(run, true);
  listMetrics();
}

const firstWithMetrics = () => shown().filter(run => Object.keys(run.curves).length).slice(0, COLOURS);

function listMetrics() {
  const counts = new Map();
  for (const run of chosen.keys())
    for (const key of Object.keys(run.curves)) counts.set(key, (counts.get(key) ?? 0) + 1);
  const keys = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a) || a - b);
  const share = key => (counts.get(key) < chosen.size ? ` (${counts.get(key)} of ${chosen.size})` : "");
  metric.replaceChildren(...keys.map(key => new Option(curves.metrics[key] + share(key), key)));
  if (counts.has(wanted)) metric.value = wanted;
  metric.disabled = !keys.length;
  if (!keys.length) metric.append(new Option("none"));
  draw();
}

function scale(values, { most, isLog = false, isWhole = false }) {
  const to = isLog ? Math.log10 : value => value;
  let [low, high] = [Math.min, Math.max].map(end => to(values.reduce((a, b) => end(a, b))));
  const ifFlat = isWhole ? Math.max(high * 1e-9, 1) : Math.abs(high) / 10 || 1;
  const margin = (high - low) * (isWhole ? 0.02 : 0.06) || ifFlat;
  low -= margin;
  high += margin;
  const at = value => (to(value) - low) / (high - low);
  const round = (from, until, least) => {
    const rough = Math.max((until - from) / most, least), power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough * 0.999);
    return Array.from({ length: most + 2 }, (_, n) => (Math.ceil(from / step) + n) * step);
  };
  let ticks = round(low, high, isWhole || isLog ? 1 : 0);
  if (isLog && high - low < 1) ticks = round(10 ** low, 10 ** high, 0);
  else if (isLog && high - low < 2.4)
    ticks = [-1, 0, 1, 2].flatMap(n => [1, 2, 5].map(each => each * 10 ** (Math.ceil(low) + n)));
  else if (isLog) ticks = ticks.map(power => 10 ** power);
  return { at, ticks: [...new Set(ticks)].filter(tick => at(tick) >= 0 && at(tick) <= 1) };
}

function short(value) {
  const large = Math.abs(value);
  if (value && (large >= 1e12 || large < 1e-3)) return Number(value.toPrecision(10)).toExponential();
  const [unit, letter] = [[1e9, "G"], [1e6, "M"], [1e3, "k"]].find(([n]) => large >= Math.max(n, 1e4)) ?? [1, ""];
  return Number((value / unit).toPrecision(10)) + letter;
}

function path(outline, colour, width, dashes = "") {
  const made = document.createElementNS(one("svg", figure).namespaceURI, "path");
  made.setAttribute("d", outline);
  made.style.cssText = `fill:none;stroke:var(--${colour});stroke-width:${width};stroke-dasharray:${dashes}`;
  return made;
}

function draw() {
  const isLog = logarithmic.checked, plot = one(".plot", figure), svg = one("svg", plot);
  const lines = [...chosen].map(([run, style]) => {
    const [steps, values, bad] = run.curves[metric.value] ?? [[], [], 0];
    const points = steps.map((step, n) => [step, values[n]]).filter(([, value]) => !isLog || value > 0);
    const dashes = DASHES[Math.floor(style / COLOURS) % DASHES.length];
    return { run, points, bad, below: steps.length - points.length, colour: `line-${style % COLOURS}`, dashes };
  });
  const points = lines.flatMap(line => line.points);
  const units = new Set(lines.filter(line => line.points.length).map(line => line.run.unit));
  one("#lines").replaceChildren(...lines.map(line => legend(line, units.size > 1)));
  one("#hint").hidden = chosen.size > 0;
  figure.hidden = !points.length;
  if (!points.length) return;

  one("b", figure).textContent = curves.metrics[metric.value];
  one("span", figure).textContent = `by ${[...units].join(" or ")}`;
  const y = scale(points.map(point => point[1]), { most: 6, isLog });
  const widest = ticks => Math.max(...ticks.map(tick => short(tick).length)) * 7.4;
  figure.style.setProperty("--gutter", `${Math.max(widest(y.ticks) + 8, 44)}px`);
  const across = most => scale(points.map(point => point[0]), { most, isWhole: true });
  const x = across(Math.max(Math.min(Math.floor(plot.clientWidth / (widest(across(8).ticks) + 24)), 8), 1));
  const place = ([step, value]) => `${(x.at(step) * 1000).toFixed(1)} ${((1 - y.at(value)) * 400).toFixed(1)}`;
  svg.replaceChildren(path(y.ticks.map(tick => `M0 ${(1 - y.at(tick)) * 400}h1000`).join(""), "grid", 1));
  for (const { points, colour, dashes } of lines.filter(line => line.points.length)) {
    const line = path(`M${points.map(place).join("L")}`, colour, 2, dashes);
    const dots = path((points.length > 30 ? points.slice(-1) : points).map(p => `M${place(p)}h0`).join(""), colour, 6);
    line.classList.add("curve");
    dots.style.strokeLinecap = "round";
    svg.append(line, dots);
  }
  const anchor = tick => (x.at(tick) > 0.9 ? "85%" : "50%");
  plot.replaceChildren(
    svg,
    ...y.ticks.map(tick => element("i", "y", short(tick), { bottom: `${y.at(tick) * 100}%` })),
    ...x.ticks.map(tick => element("i", "x", short(tick), { left: `${x.at(tick) * 100}%`, "--anchor": anchor(tick) })),
  );
}

function legend({ run, points, bad, below, colour, dashes }, saysItsUnit) {
  const style = { "--mark": `var(--${colour})`, "--dashes": ["solid", "dashed", "dotted"][DASHES.indexOf(dashes)] };
  const item = element("li", "", "", style), last = points.at(-1);
  const notes = [
    last && `last ${last[1]} at ${saysItsUnit ? `${run.unit} ` : ""}${whole(last[0])}`,
    bad && `${whole(bad)} bad or NaN left out`,
    below && `${whole(below)} at or below 0 left out`,
  ].filter(Boolean);
  const lack = metric.disabled ? "has no metrics" : "has no such metric on this page";
  item.append(element("bdi", "", run.name), element("small", "", notes.join("; ") || lack));
  return item;
}

document.body.classList.add("scripted");
for (const control of all("button:disabled")) control.disabled = false;
filters.addEventListener("input", filter);
filters.addEventListener("submit", event => event.preventDefault());
filters.addEventListener("reset", () => setTimeout(filter));
for (const head of all("th[data-key]")) one("button", head).addEventListener("click", () => sort(head));
body.addEventListener("keydown", move);
body.addEventListener("focusin", event => makeCurrent(byRow.get(event.target.closest("tr"))));
body.addEventListener("change", ({ target }) => {
  choose(byRow.get(target.closest("tr")), target.checked);
  listMetrics();
});
metric.addEventListener("change", () => ((wanted = metric.value), draw()));
logarithmic.addEventListener("change", draw);
one("#first").addEventListener("click", () => chooseOnly(firstWithMetrics()));
one("#clear").addEventListener("click", () => chooseOnly([]));
addEventListener("resize", draw);
addEventListener("scroll", keepHeadsInView);
new ResizeObserver(keepHeadsInView).observe(table.tHead);
filter();
chooseOnly(runs.length <= COLOURS ? firstWithMetrics() : []);
