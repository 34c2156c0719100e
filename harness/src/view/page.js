// Filters the rows that page.rs stored, and draws one picture of them at a time. Text only ever goes in as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const stored = (id) => JSON.parse(byId(id).textContent);
const { geometry, classes, nodes, lanes, ends, texts } = stored("tables");
const numbers = stored("rows");
const controls = byId("filters").elements;
const chart = byId("chart");

// The places of a row's fields among `numbers`.
const [STEP, CLASS, FROM, TO, CAUSE, LABELS, DETAILS, PIECES] = Array(8).keys();
const starts = [];
const times = [];
for (let at = 0, time = 0; at < numbers.length; at += PIECES + numbers[at + LABELS] + numbers[at + DETAILS]) {
  starts.push(at);
  times.push((time += numbers[at + STEP]));
}

// The numbers of the rows that pass the filters, and of the one that was clicked.
let shown = [];
let chosen = -1;

function readRow(number) {
  const at = starts[number];
  const labels = numbers[at + LABELS];
  const pieces = numbers.slice(at + PIECES, at + PIECES + labels + numbers[at + DETAILS]).map((index) => texts[index]);
  return {
    number,
    kind: classes[numbers[at + CLASS]],
    time: `${(times[number] / 1e6).toFixed(6)} s`,
    from: ends[numbers[at + FROM]],
    to: ends[numbers[at + TO]],
    cause: texts[numbers[at + CAUSE]],
    label: pieces.slice(0, labels).join(" "),
    details: pieces.slice(labels),
  };
}

function filter() {
  const { node, qp } = controls;
  const wantsClass = classes.map((name) => controls[name].checked);
  const onNode = ends.map((end) => !node.value || end.node === Number(node.value));
  const onQp = ends.map((_, index) => !qp.value || index === Number(qp.value));
  const word = controls.text.value.trim().toLowerCase();
  const hasWord = word ? texts.map((text) => text.toLowerCase().includes(word)) : [];
  const passes = (at) => {
    const from = numbers[at + FROM];
    const to = numbers[at + TO];
    // A fault is on no node, and may concern any.
    const touches = (wanted) => from < 0 || wanted[from] || (to >= 0 && wanted[to]);
    if (!wantsClass[numbers[at + CLASS]] || !touches(onNode) || !touches(onQp)) return false;
    if (!word) return true;
    const end = at + PIECES + numbers[at + LABELS] + numbers[at + DETAILS];
    return hasWord[numbers[at + CAUSE]] || numbers.slice(at + PIECES, end).some((index) => hasWord[index]);
  };
  shown = [];
  starts.forEach((at, number) => passes(at) && shown.push(number));
  controls.page.max = Math.max(0, Math.ceil(shown.length / geometry.rows) - 1);
}

function element(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => made.setAttribute(key, value));
  made.append(...children);
  return made;
}

// The same elements as svg.rs writes for the first picture.
function draw(rows) {
  const { left, lane, head, line, letter } = geometry;
  const used = lanes.filter((node) => rows.some((row) => row.from?.node === node || row.to?.node === node));
  const place = (node) => left + lane * used.indexOf(node);
  let width = left + lane * used.length;
  let top = head;
  const groups = rows.map((row) => {
    const from = row.from ? place(row.from.node) : left;
    const to = row.to ? place(row.to.node) : from;
    const height = row.cause === undefined ? line : 2 * line;
    const x = Math.min(from, to) + 12;
    const write = (text, y) => {
      width = Math.max(width, x + letter * [...text].length);
      return element("text", { x, y }, text);
    };
    const group = element(
      "g",
      { class: row.kind, "data-row": row.number, transform: `translate(0 ${top})` },
      element("rect", { width: "100%", height }),
      element("text", { class: "time", x: left - 24, y: 17 }, row.time),
      from === to
        ? element("circle", { cx: from, cy: 13, r: 4 })
        : element("path", { d: `M${from} 18H${to}l${from < to ? -9 : 9} -4v8L${to} 18` }),
      write(row.label, from === to ? 17 : 14),
    );
    if (row.cause !== undefined) group.append(write(row.cause, line + 14));
    top += height;
    return group;
  });
  const lines = used.map((node) => element("path", { class: "lane", d: `M${place(node)} 0V${top + line}` }));
  const names = used.map((node) => element("text", { x: place(node), y: 19 }, nodes[node]));
  const band = element("g", { class: "head" }, element("rect", { width: "100%", height: head - 6 }), ...names);
  chart.replaceChildren(element("svg", { width, height: top + line }, ...lines, ...groups, band));
}

function tellPosition() {
  const page = Number(controls.page.value);
  const first = page * geometry.rows;
  const last = Math.min(first + geometry.rows, shown.length);
  controls.position.value = shown.length ? `rows ${first + 1} to ${last} of ${shown.length}` : "no row matches";
  controls.earlier.disabled = page === 0;
  controls.later.disabled = last === shown.length;
}

function turnTo(page) {
  controls.page.value = page;
  draw(shown.slice(page * geometry.rows, (page + 1) * geometry.rows).map(readRow));
  chart.scrollTop = 0;
  tellPosition();
}

function choose(number) {
  chosen = number;
  chart.querySelector(".chosen")?.classList.remove("chosen");
  chart.querySelector(`[data-row="${number}"]`).classList.add("chosen");
  const row = readRow(number);
  const route = [row.from, row.to].filter(Boolean).map((end) => end.qp ?? nodes[end.node]);
  const lines = [`${row.time}  ${route.join(" to ")}  ${row.label}`, row.cause, row.details.join(", ")];
  byId("details").textContent = lines.filter(Boolean).join("\n");
}

// Turns to a row and chooses it, or else to the next one that is shown.
function reveal(number) {
  const position = shown.findIndex((it) => it >= number);
  turnTo(position < 0 ? Number(controls.page.max) : Math.floor(position / geometry.rows));
  if (shown[position] !== number) return;
  choose(number);
  chart.querySelector(".chosen .time").scrollIntoView({ block: "center" });
}

function listQps() {
  const { node, qp } = controls;
  qp.length = 1;
  const listed = [...ends.entries()].filter(([, end]) => end.qp && (!node.value || end.node === Number(node.value)));
  const order = new Intl.Collator("en").compare;
  listed.sort(([, a], [, b]) => a.qp.length - b.qp.length || order(a.qp, b.qp));
  listed.forEach(([index, end]) => qp.add(new Option(end.qp, index)));
}

byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = ({ target }) => {
  if (target === controls.page) return turnTo(Number(target.value));
  if (target === controls.node) listQps();
  filter();
  reveal(shown.includes(chosen) ? chosen : -1);
};
controls.earlier.onclick = () => turnTo(Number(controls.page.value) - 1);
controls.later.onclick = () => turnTo(Number(controls.page.value) + 1);
controls.nextFailure.onclick = () => {
  const failures = shown.filter((number) => classes[numbers[starts[number] + CLASS]] === "failure");
  if (failures.length) reveal(failures.find((number) => number > chosen) ?? failures[0]);
};
controls.nextFailure.disabled = !byId("failures");
chart.onscroll = () => chart.querySelector(".head").setAttribute("transform", `translate(0 ${chart.scrollTop})`);
document.onclick = ({ target }) => {
  const marked = target.closest("[data-row]");
  if (!marked) return;
  const number = Number(marked.dataset.row);
  if (chart.contains(marked)) return choose(number);
  if (!shown.includes(number)) {
    byId("filters").reset();
    listQps();
    filter();
  }
  reveal(number);
};

lanes.forEach((node) => controls.node.add(new Option(nodes[node], node)));
listQps();
filter();
tellPosition();
