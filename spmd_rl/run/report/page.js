// Starts the page, and keeps it current under --watch.
const REREAD = "?reread=";
let runs = [],
  written;

function showWritten({ written, refresh }) {
  byId("written").textContent =
    `${Number(refresh) ? "watching, " : ""}as of ${new Date(1000 * written).toLocaleString()}`;
}

async function unpacked(base64) {
  const binary = atob(base64),
    bytes = new Uint8Array(binary.length);
  for (let n = 0; n < bytes.length; n++) bytes[n] = binary.charCodeAt(n);
  const stream = new DecompressionStream("gzip"),
    writer = stream.writable.getWriter();
  writer.write(bytes).then(() => writer.close());
  return new Response(stream.readable).json();
}

// Each metric's points are parsed at their first use.
function parsedOnUse(texts) {
  const metrics = {};
  for (const [name, text] of Object.entries(texts)) {
    let points;
    Object.defineProperty(metrics, name, { enumerable: true, get: () => (points ??= JSON.parse(text)) });
  }
  return metrics;
}

function load(loaded) {
  const before = view.run,
    chosen = Math.max(0, runs.indexOf(before));
  runs = loaded;
  runs.forEach((run, number) =>
    Object.assign(run, {
      metrics: parsedOnUse(run.metrics),
      name: nameOf(run),
      color: colorOf(number),
      groups: groupsOf(run),
      keptSteps: Object.keys(run.samples).map(Number),
    }),
  );
  view.run = runs[chosen] ?? runs[0];
  byId("from").placeholder = 0;
  byId("to").placeholder = Math.max(1, ...runs.map((run) => run.steps));
  fill(
    byId("metric-names"),
    metricNames().map((name) => [name, ""]),
  );
  [showRuns, showWarnings, showCurves, showSources, showSettings, fillChoices, showTasks].forEach((show) => show());
  // The newest samples replace those shown, unless the reader chose a step or has scrolled down to them.
  const isReading = byId("samples").getBoundingClientRect().top < innerHeight / 2;
  const isAtNewest = before && view.step === (before.keptSteps.at(-1) ?? null);
  if (!before || (isAtNewest && !isReading)) choose({ step: view.run.keptSteps.at(-1) ?? null });
  else {
    showFollowed();
    redrawCharts();
  }
}

// A page from a file may fetch nothing, but it may frame itself, and the frame hands over what it was loaded with.
function rereadLater(seconds) {
  if (!seconds) return;
  setTimeout(() => {
    const frame = element("iframe", { hidden: true, src: location.pathname + REREAD + Date.now() });
    const next = (refresh) => {
      clearTimeout(giveUp);
      frame.remove();
      rereadLater(refresh);
    };
    const giveUp = setTimeout(() => next(seconds), 30_000);
    onmessage = async ({ source, data }) => {
      if (source !== frame.contentWindow) return;
      next(Number(data.refresh));
      if (data.written !== written) load(await unpacked(data.text));
      written = data.written;
      showWritten(data);
    };
    document.body.append(frame);
  }, 1000 * seconds);
}

async function start(data) {
  byId("smoothing").value = 0;
  load(await unpacked(data.text));
  showWritten(data);
  written = data.written;
  if (runs.some((run) => run.steps > 200)) byId("smoothing").value = 0.9;
  byId("settings-box").open = runs.length > 1;
  byId("smoothing").oninput = byId("from").oninput = byId("to").oninput = redrawCharts;
  byId("metric").oninput = () => {
    showCurves();
    redrawCharts();
  };
  byId("source-figure").onchange = () => {
    showSources();
    redrawCharts();
  };
  byId("task-order").onchange = byId("task-search").oninput = () => showTasks();
  listenToFilters();
  rereadLater(Number(data.refresh));
}

const embedded = { ...byId("data").dataset, text: byId("data").textContent };
if (location.search.startsWith(REREAD))
  parent.postMessage(embedded, location.protocol === "file:" ? "*" : location.origin);
else start(embedded);
