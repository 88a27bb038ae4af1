// Elements, colors and numbers. Text enters the page only as text nodes.
const COLORS = [
  "#0072b2",
  "#d55e00",
  "#009e73",
  "#cc79a7",
  "#e69f00",
  "#56b4e9",
  "#8b5fbf",
  "#a6761d",
  "#b8b03a",
  "#c43c4e",
];
const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const isNumber = (value) => typeof value === "number";
const colorOf = (number) => COLORS[number % COLORS.length];
const percent = (share) => (isNumber(share) ? `${Math.round(100 * share)}%` : "-");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// `kind` is a tag with its classes, as "span.note".
function element(kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = Object.assign(document.createElement(tag), attributes);
  node.classList.add(...classes);
  node.append(...children.flat());
  return node;
}

const note = (text) => element("span.note", {}, text);
const link = (text, onclick) => element("button.link", { onclick }, text);
const swatch = (color) => element("span.swatch", { style: `background: ${color}` });
const row = (tag, ...cells) =>
  element(
    "tr",
    {},
    cells.map((cell) => element(tag, {}, cell)),
  );

// Gives a <select> its [value, label] options, and keeps its choice if that is still among them.
function fill(select, options) {
  const before = select.value;
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value, false, String(value) === before)));
}

function shown(value) {
  if (!isNumber(value)) return "-";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return String(Number(value.toPrecision(size < 1000 ? 4 : 6)));
}
