// What the reader has marked, and the lists and the command that follow from it.

const recalled = recall(page.id) ?? { dropped: [], kept: [] };
const dropped = new Set(recalled.dropped); // The rows of episodes.
const kept = new Map(recalled.kept); // From a row to [start, stop].

const keptSteps = (episode) => kept.get(episode.row) ?? [episode.start, episode.stop];
const isMarked = (episode) => dropped.has(episode.row) || kept.has(episode.row);

function setDropped(some, isDropped) {
  for (const { row } of some) isDropped ? dropped.add(row) : dropped.delete(row);
  marksChanged();
}

/** Keep the steps from `start` up to but excluding `stop`. At least one step stays. */
function keep(episode, start, stop) {
  start = clamp(Math.round(start), episode.start, episode.stop - 1);
  stop = clamp(Math.round(stop), start + 1, episode.stop);
  if (stop - start === episode.length) kept.delete(episode.row);
  else kept.set(episode.row, [start, stop]);
  marksChanged();
}

function marksChanged() {
  remember(page.id, { dropped: [...dropped], kept: [...kept] });
  drawTable();
  drawMarks();
  drawCleanUp();
}

function listText(heading, some, entryOf) {
  if (!some.length) return "";
  const lines = some.map((episode) => {
    const remark = [episode.key === episode.name ? "" : episode.name, ...episode.reasons].filter(Boolean);
    return entryOf(episode) + (remark.length ? `  # ${remark.join(", ")}.` : "");
  });
  return [`# ${heading}`, ...page.cleanUp.preamble, ...lines, ""].join("\n");
}

/** Return a line of the steps to keep. An end that the reader has not moved stays as the report's options had it. */
function keepEntry(episode) {
  const [start, stop] = keptSteps(episode);
  const before = page.cleanUp.ranges[episode.row] ?? (page.cleanUp.trimsIdle ? [0, ""] : [start, stop]);
  return `${episode.key} ${start > episode.start ? start : before[0]}:${stop < episode.stop ? stop : before[1]}`;
}

function drawCleanUp() {
  if (!page.hasEpisodes) return;
  const staying = episodes.filter(({ row }) => !dropped.has(row));
  const leaving = episodes.filter(({ row }) => dropped.has(row));
  const trimmed = staying.filter(({ row }) => kept.has(row) || row in page.cleanUp.ranges);
  const steps = staying.map(keptSteps).reduce((sum, [start, stop]) => sum + stop - start, 0);
  const allSteps = episodes.reduce((sum, episode) => sum + episode.length, 0);
  byId("outcome").textContent = staying.length
    ? `The copy will have ${grouped(staying.length)} of the ${counted(episodes.length, "episode")} in this ` +
      `report, and ${grouped(steps)} of their ${counted(allSteps, "step")}.`
    : "Every episode is dropped, so there is nothing to copy.";

  byId("drop-list").textContent = listText("Episodes to drop", leaving, (episode) => episode.key);
  byId("keep-list").textContent = listText("Steps to keep. The end is excluded.", trimmed, keepEntry);
  byId("save-drop").disabled = !leaving.length;
  byId("save-keep").disabled = !trimmed.length;
  const { start, drop, keep, end } = page.cleanUp.command;
  byId("command").textContent = start + (leaving.length ? drop : "") + (trimmed.length ? keep : "") + end;

  const marked = episodes.filter(isMarked).length;
  Object.assign(byId("mark-count"), { textContent: grouped(marked), hidden: !marked });
  byId("clear-marks").disabled = !marked;
  byId("drop-suspects").disabled = !staying.some(isSuspect);
}

for (const list of ["drop", "keep"]) {
  const button = byId(`save-${list}`);
  button.textContent = `Save ${page.cleanUp.files[list]}`;
  button.onclick = () => {
    const href = URL.createObjectURL(new Blob([byId(`${list}-list`).textContent], { type: "text/plain" }));
    element("a", { href, download: page.cleanUp.files[list] }).click();
  };
}

byId("drop-suspects").onclick = () => setDropped(episodes.filter(isSuspect), true);

byId("clear-marks").onclick = () => {
  if (!confirm("Clear all your marks?")) return;
  kept.clear();
  setDropped(episodes, false);
};

byId("copy-command").onclick = async ({ target }) => {
  getSelection().selectAllChildren(byId("command"));
  await navigator.clipboard.writeText(byId("command").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
};
