// Each task's pass rate, and following one task through training.
const TASKS_AT_A_TIME = 12;
const meanRate = (rates) => rates.reduce((sum, [, rate]) => sum + rate, 0) / rates.length;

function followTask(task) {
  for (const id of FILTERS) byId(id).value = "";
  choose({ task, step: null });
  byId("samples").scrollIntoView();
}

function showFollowed() {
  if (!view.task) return byId("followed").replaceChildren();
  const chart = (title, column) =>
    lineChart(
      title,
      runs.map((run) => {
        const rates = run.tasks.find((task) => keyOf(task) === keyOf(view.task))?.rates ?? [];
        return {
          run,
          label: run.name,
          color: run.color,
          points: rates.map((point) => [point[0], point[column]]),
          isExact: true,
        };
      }),
    );
  byId("followed").replaceChildren(
    element("b", {}, `Following task ${view.task.row} of ${view.task.data_source}`),
    element("div.charts", {}, chart("Pass rate", 1), chart("Mean score", 2)),
  );
}

// A bar for each draw, or for each twentieth of them.
function trend(rates) {
  const width = Math.ceil(rates.length / 20);
  const bars = Array.from({ length: Math.ceil(rates.length / width) }, (_, n) =>
    meanRate(rates.slice(n * width, (n + 1) * width)),
  );
  return element(
    "div.trend",
    {},
    bars.map((rate) => element("span", { style: `height: ${1 + 15 * rate}px` })),
  );
}

// The end of a prompt says most, since templates begin alike.
function gist({ prompt }) {
  const text = (prompt.at(-1)?.text ?? "")
    .replace(/<\|\w+\|>(system|user|assistant)?/g, " ")
    .replace(/\s+/g, " ")
    .trim();
  return text.length > 90 ? `…${text.slice(-90)}` : text;
}

function showTasks(count = TASKS_AT_A_TIME) {
  const { tasks, groups, has_all_tasks } = view.run,
    words = byId("task-search").value.toLowerCase();
  const kept = new Map(groups.map((group) => [keyOf(group), group]));
  const order = [(task) => task.late, (task) => task.late - task.early, (task) => task.early - task.late][
    byId("task-order").selectedIndex
  ];
  const found = tasks
    .filter((task) => task.rates.length)
    .map((task) => {
      const quarter = Math.ceil(task.rates.length / 4),
        group = kept.get(keyOf(task));
      return {
        ...task,
        group,
        early: meanRate(task.rates.slice(0, quarter)),
        late: meanRate(task.rates.slice(-quarter)),
      };
    })
    .filter(
      ({ row, data_source, group }) =>
        !words ||
        [row, data_source, ...(group?.prompt ?? []).map(({ text }) => text)].join(" ").toLowerCase().includes(words),
    )
    .sort((a, b) => (String(b.row) === words) - (String(a.row) === words) || order(a) - order(b) || b.draws - a.draws);
  byId("tasks").hidden = byId("to-tasks").hidden = !tasks.length;
  byId("task-note").replaceChildren(
    `${counted(found.length, "task")} of ${view.run.name}${has_all_tasks ? "" : ", those with samples in this page"}. `,
    found.length > count ? link("Show more", () => showTasks(count * 3)) : "",
  );
  byId("task-table").replaceChildren(
    row("th", "Task", "Source", "Draws", "Passed at first", "Lately", "Pass rate", "Prompt"),
    ...found.slice(0, count).map((task) =>
      row(
        "td",
        link(`task ${task.row}`, () => followTask(task)),
        task.data_source,
        task.draws,
        percent(task.early),
        percent(task.late),
        trend(task.rates),
        note(task.group ? gist(task.group) : "no samples here"),
      ),
    ),
  );
}
