// Which groups are shown: by run, step, task, search and filters.
const GROUPS_AT_A_TIME = 8;
const FILTERS = ["search", "source", "finish", "lowest", "highest"];
const view = { run: null, step: null, task: null, search: null }; // no step stands for all steps
const keyOf = (task) => JSON.stringify([task.data_source, task.row]);

// A sample that has `group` begins one.
function groupsOf(run) {
  const groups = [];
  for (const [step, samples] of Object.entries(run.samples)) {
    for (const sample of samples) {
      if (sample.group) groups.push({ ...sample.group, step: Number(step), samples: [] });
      groups.at(-1).samples.push(sample);
    }
  }
  return groups;
}

function fillChoices() {
  const { groups, keptSteps } = view.run,
    all = (label, values) => [
      ["", label],
      ...unique(values)
        .sort()
        .map((value) => [value, value]),
    ];
  fill(
    byId("run"),
    runs.map((run, number) => [number, run.name]),
  );
  fill(byId("step"), [["", "All steps"], ...keptSteps.map((step) => [step, `Step ${step}`])]);
  fill(
    byId("source"),
    all(
      "All sources",
      groups.flatMap((group) => group.data_source ?? []),
    ),
  );
  fill(
    byId("finish"),
    all(
      "Any finish reason",
      groups.flatMap((group) => group.samples.flatMap(endOf)),
    ),
  );
  Object.assign(byId("run"), { value: runs.indexOf(view.run), hidden: runs.length < 2 });
}

function matching(groups) {
  const [words, source, finish, lowest, highest] = FILTERS.map((id) => byId(id).value);
  view.search = words ? new RegExp(`(${words.replace(/[^\w\s]/g, "\\$&")})`, "i") : null;
  const has = (...parts) => !view.search || parts.flat().some(({ text }) => view.search.test(text));
  const isInRange = (score) =>
    !(lowest || highest) || (isNumber(score) && score >= (lowest || -Infinity) && score <= (highest || Infinity));
  return groups
    .filter((group) => !source || group.data_source === source)
    .map((group) => {
      const isInPrompt = has(group.prompt, { text: group.gts });
      return [
        group,
        group.samples.filter(
          (sample) =>
            isInRange(sample.score) &&
            (!finish || endOf(sample).includes(finish)) &&
            (isInPrompt || has(sample.turns, sample.rewards, sample.branches)),
        ),
      ];
    })
    .filter(([, samples]) => samples.length);
}

function appendGroups(found) {
  const rest = found.slice(GROUPS_AT_A_TIME);
  const more = element(
    "button",
    {
      onclick: () => {
        more.remove();
        appendGroups(rest);
      },
    },
    `Show more (${counted(rest.length, "group")} left)`,
  );
  byId("groups").append(...found.slice(0, GROUPS_AT_A_TIME).map((pair) => groupBox(...pair)), rest.length ? more : "");
}

function showSamples() {
  const { groups, keptSteps, sampled_steps } = view.run;
  const step = view.step === null ? null : (keptSteps[nearest(keptSteps, view.step)] ?? null);
  const among = groups.filter(
    (group) => (step === null || group.step === step) && (!view.task || keyOf(group) === keyOf(view.task)),
  );
  const found = matching(among),
    count = found.reduce((sum, [, samples]) => sum + samples.length, 0);
  const isFiltered = FILTERS.some((id) => byId(id).value);
  byId("step").value = step ?? "";
  byId("clear").hidden = !isFiltered && !view.task;
  byId("found").textContent = [
    step !== null && step !== view.step
      ? `This page has no samples of step ${view.step}; the nearest are of step ${step}.`
      : "",
    count
      ? `${counted(count, "sample")} in ${counted(found.length, "group")}.`
      : isFiltered
        ? "No samples match."
        : "No samples.",
    keptSteps.length < sampled_steps
      ? `The page holds ${keptSteps.length} of the folder's ${counted(sampled_steps, "step")} with samples; --samples FIRST-LAST picks others.`
      : "",
  ]
    .filter(Boolean)
    .join(" ");
  byId("groups").replaceChildren();
  appendGroups(found);
  [showFollowed, showTiming, redrawCharts].forEach((show) => show());
}

function choose(choices) {
  const before = view.run;
  Object.assign(view, choices);
  if (view.run !== before) {
    fillChoices();
    showTasks();
  }
  showSamples();
}

function openStep(run, step) {
  choose({
    run,
    step,
    task:
      view.task && run.groups.some((group) => group.step === step && keyOf(group) === keyOf(view.task))
        ? view.task
        : null,
  });
  byId("samples").scrollIntoView();
}

function listenToFilters() {
  const move = (by) => () => {
    const { keptSteps, steps } = view.run;
    choose({ step: keptSteps[nearest(keptSteps, view.step ?? steps) + (view.step === null ? 0 : by)] ?? view.step });
  };
  byId("earlier").onclick = move(-1);
  byId("later").onclick = move(1);
  byId("run").onchange = ({ target }) => choose({ run: runs[target.value] });
  byId("step").onchange = ({ target }) => choose({ step: target.value ? Number(target.value) : null });
  // The first filter widens the view to all steps. A step that is chosen after it stays.
  for (const id of FILTERS) byId(id).oninput = () => choose(byId("clear").hidden ? { step: null } : {});
  byId("clear").onclick = () => {
    for (const id of FILTERS) byId(id).value = "";
    choose({ task: null, step: view.step ?? view.run.keptSteps.at(-1) ?? null });
  };
}
