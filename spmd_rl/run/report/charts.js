"use strict";
// Elements and line charts. Text enters the page only as text nodes.
const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#8b5fbf"];
const BOX = { width: 300, height: 160, left: 46, right: 288, top: 8, bottom: 142 };

function element(tag, attributes = {}, ...children) {
  const isDrawn = ["svg", "path", "line", "text", "circle"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const colorOf = (number) => COLORS[number % COLORS.length];
const swatch = (color) => element("span", { class: "swatch", style: `background: ${color}` });

function shown(value) {
  if (typeof value !== "number") return "-";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return String(Number(value.toPrecision(size < 1000 ? 4 : 6)));
}

// A linear axis over the values, with round ticks.
function axis(values, from, to, smallestTick = 0) {
  let low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const margin = high - low < 1e-3 * Math.abs(high) || high === low ? smallestTick || Math.abs(high) / 10 || 1 : 0;
  [low, high] = [low - margin, high + margin];
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const tick = Math.max(smallestTick, [1, 2, 5, 10].find((n) => n * power * 5 >= high - low) * power);
  const first = Math.ceil(low / tick);
  return {
    ticks: Array.from({ length: Math.floor(high / tick) - first + 1 }, (_, n) => (first + n) * tick),
    place: (value) => from + ((value - low) / (high - low)) * (to - from),
    valueAt: (place) => low + ((place - from) / (to - from)) * (high - low),
  };
}

function drawAxes(svg, x, y) {
  for (const tick of y.ticks) {
    svg.append(element("line", { x1: BOX.left, x2: BOX.right, y1: y.place(tick), y2: y.place(tick) }));
    svg.append(element("text", { x: BOX.left - 4, y: y.place(tick) + 3, "text-anchor": "end" }, shown(tick)));
  }
  for (const tick of x.ticks) {
    svg.append(element("text", { x: x.place(tick), y: BOX.height - 4, "text-anchor": "middle" }, shown(tick)));
  }
}

function drawLine(svg, { points, color }, x, y) {
  const places = points.map(([step, value]) => [x.place(step).toFixed(1), y.place(value).toFixed(1)]);
  svg.append(element("path", { d: `M${places.join("L")}`, fill: "none", stroke: color, "stroke-width": 1.4 }));
  if (places.length <= 20) svg.append(...places.map(([cx, cy]) => element("circle", { cx, cy, r: 2, fill: color })));
}

// Each series has a label, a color and [step, value] points. The legend gives the last values, or those at the pointer.
function lineChart(title, allSeries) {
  const series = allSeries
    .map((one) => ({ ...one, points: one.points.filter(([, value]) => typeof value === "number") }))
    .filter((one) => one.points.length);
  if (!series.length) return "";
  const points = series.flatMap((one) => one.points);
  const x = axis(points.map(([step]) => step), BOX.left, BOX.right, 1);
  const y = axis(points.map(([, value]) => value), BOX.bottom, BOX.top);
  const svg = element("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": title });
  const legend = element("div", { class: "legend" });
  const describe = (wanted) => legend.replaceChildren(...series.map(({ label, color, points }) => {
    const [step, value] = points.reduce((a, b) => (Math.abs(a[0] - wanted) < Math.abs(b[0] - wanted) ? a : b));
    return element("span", { title: `step ${step}` }, swatch(color), `${label}: ${shown(value)}`);
  }), element("span", {}, wanted === Infinity ? "" : `near step ${wanted}`));
  drawAxes(svg, x, y);
  series.forEach((one) => drawLine(svg, one, x, y));
  svg.onpointermove = (event) => describe(Math.round(x.valueAt((event.offsetX / svg.clientWidth) * BOX.width)));
  svg.onpointerleave = () => describe(Infinity);
  describe(Infinity);
  return element("figure", {}, element("figcaption", {}, title), svg, legend);
}
