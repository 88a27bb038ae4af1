// Line charts, drawn by uPlot. All share one cursor, one range of steps and one smoothing.
const CHART_HEIGHT = 140;
const AXIS = { stroke: "#888", font: "11px system-ui, sans-serif", ticks: { show: false }, gap: 3 };
const charts = new Map(); // by the element that holds the plot

// A run may have hundreds of sources, so a chart is drawn when it comes near the screen.
const whenNear = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) if (isIntersecting) charts.get(target)?.draw();
  },
  { rootMargin: "1000px" },
);
const whenResized = new ResizeObserver((entries) => {
  for (const { target } of entries)
    charts.get(target)?.plot?.setSize({ width: target.clientWidth, height: CHART_HEIGHT });
});

function stepRange() {
  const [from, to] = ["from", "to"].map((id) => Number(byId(id).value || byId(id).placeholder));
  return from < to ? [from, to] : [to - 1, from + 1];
}

function zoom(from, to) {
  byId("from").value = from;
  byId("to").value = to;
  redrawCharts();
}

// An exponential moving average, corrected for its start.
function smoothed(values, weight) {
  let sum = 0,
    count = 0;
  return values.map((value) => (sum = weight * sum + value) / (count = weight * count + 1));
}

function redrawCharts() {
  for (const [box, { plot, data }] of charts) {
    if (box.isConnected) plot?.setData(data());
    else {
      whenNear.unobserve(box);
      whenResized.unobserve(box);
      plot?.destroy();
      charts.delete(box);
    }
  }
}

function markStep(plot, step, color) {
  const { ctx, bbox } = plot,
    left = plot.valToPos(step, "x", true);
  ctx.save();
  ctx.fillStyle = color;
  if (left >= bbox.left && left <= bbox.left + bbox.width) ctx.fillRect(left - 1, bbox.top, 2, bbox.height);
  ctx.restore();
}

// Each line is there twice: faint as it was logged, and smoothed.
function plotOptions(lines, marks, describe) {
  const points = (stroke, count) => ({ show: count <= 40, size: 4, fill: stroke, stroke });
  const level = (value) => (value ? [value - Math.abs(value) / 10, value + Math.abs(value) / 10] : [0, 1]);
  return {
    height: CHART_HEIGHT,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    scales: {
      x: { time: false, range: stepRange },
      y: { range: (_, low, high) => (low === high ? level(low) : uPlot.rangeNum(low, high, 0.1, true)) },
    },
    axes: [
      {
        ...AXIS,
        size: 20,
        grid: { show: false },
        incrs: [1, 10, 100, 1e3, 1e4, 1e5].flatMap((n) => [n, 2 * n, 5 * n]),
      },
      { ...AXIS, size: 48, space: 24, grid: { stroke: "#8883", width: 1 }, values: (_, ticks) => ticks.map(shown) },
    ],
    series: [
      {},
      ...lines.flatMap(({ color, dash, steps }) => [
        { stroke: `${color}30`, dash, points: { show: false } },
        { stroke: color, dash, width: 1.6, points: points(color, steps.length) },
      ]),
    ],
    cursor: {
      y: false,
      points: { show: false },
      drag: { setScale: false, dist: 5, click: () => {} },
      sync: { key: "steps", filters: { pub: (type) => type === "mousemove" } },
    },
    hooks: {
      setCursor: [(plot) => describe(plot.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : Infinity)],
      draw: [
        (plot) => {
          marks.forEach((step) => markStep(plot, step, "#e69f00"));
          markStep(plot, view.step ?? NaN, "#8885");
        },
      ],
    },
  };
}

// A drag zooms, and a click opens a step, unless it turns out to be half of a double-click.
function listen(plot, lines) {
  let pending;
  const stepAt = (left) => plot.posToVal(left, "x");
  plot.hooks.setSelect = [
    ({ select: { left, width } }) => {
      if (width) zoom(Math.floor(stepAt(left)), Math.ceil(stepAt(left + width)));
      plot.setSelect({ width: 0, height: 0 }, false);
    },
  ];
  let pressedAt;
  plot.over.onmousedown = (event) => (pressedAt = event.clientX);
  plot.over.ondblclick = () => {
    clearTimeout(pending);
    zoom("", "");
  };
  plot.over.onclick = ({ clientX, offsetX, offsetY }) => {
    clearTimeout(pending);
    if (Math.abs(clientX - pressedAt) >= 5) return;
    const [line, index] =
      lines
        .filter((line) => !line.isHidden)
        .map((line) => {
          const index = nearest(line.steps, stepAt(offsetX));
          const across = plot.valToPos(line.steps[index], "x") - offsetX,
            up = plot.valToPos(line.smooth[index], "y") - offsetY;
          return [line, index, Math.hypot(4 * across, up)];
        })
        .sort((a, b) => a[2] - b[2])[0] ?? [];
    if (line) pending = setTimeout(() => openStep(line.run, line.steps[index]), 350);
  };
}

// The index of the closest of some rising steps.
function nearest(steps, wanted) {
  const after = steps.findIndex((step) => step >= wanted);
  if (after <= 0) return after < 0 ? steps.length - 1 : 0;
  return wanted - steps[after - 1] <= steps[after] - wanted ? after - 1 : after;
}

// Each series has a run, a label, a color and [step, value] points; `isExact` spares it the smoothing.
// The legend gives the logged values at the pointer, or the last ones.
function lineChart(title, series, marks = []) {
  const lines = series
    .map((one) => {
      const points = (one.points ?? []).filter(([, value]) => isNumber(value));
      return {
        ...one,
        steps: points.map(([step]) => step),
        values: points.map(([, value]) => value),
        readout: element("b"),
      };
    })
    .filter((line) => line.steps.length);
  if (!lines.length) return [];
  const box = element("div.plot", { role: "img", ariaLabel: title }),
    at = element("span.note.at");
  const describe = (wanted) => {
    const steps = lines
      .map((line) => {
        const index = nearest(line.steps, wanted);
        line.readout.textContent = shown(line.values[index]);
        return line.steps[index];
      })
      .sort((a, b) => a - b);
    at.textContent = wanted === Infinity ? "" : `step ${steps[nearest(steps, wanted)]}`;
  };
  const data = () =>
    uPlot.join(
      lines.map((line) => {
        line.smooth = smoothed(line.values, line.isExact ? 0 : byId("smoothing").valueAsNumber);
        return [line.steps, line.values, line.smooth];
      }),
    );
  const chart = {
    data,
    draw() {
      if (chart.plot) return;
      listen(
        (chart.plot = new uPlot({ ...plotOptions(lines, marks, describe), width: box.clientWidth }, data(), box)),
        lines,
      );
      whenResized.observe(box);
    },
  };
  const entries = lines.map((line, n) =>
    element(
      "span",
      {
        title: "Hide or show",
        onclick() {
          line.isHidden = this.classList.toggle("off");
          for (const index of [2 * n + 1, 2 * n + 2]) chart.plot.setSeries(index, { show: !line.isHidden });
        },
      },
      swatch(line.color),
      element("span.label", {}, line.label),
      line.readout,
    ),
  );
  charts.set(box, chart);
  whenNear.observe(box);
  describe(Infinity);
  return element("figure", {}, at, element("figcaption", { title }, title), box, element("div.legend", {}, entries));
}
