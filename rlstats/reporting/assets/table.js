// The table of episodes. Only the rows in view exist, so that it stays quick with any number of them.

const ROW_HEIGHT = 36;
const SUBSETS = { all: () => true, suspects: isSuspect, marked: isMarked, plotted: (one) => one.isPlotted };
const hasReturns = episodes.some((episode) => episode.total !== null);
const scroller = byId("scroller");
let order = { by: "rank", sign: 1 };
let listed = [];

function listEpisodes() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const isInSubset = SUBSETS[document.querySelector("[name=subset]:checked").value];
  listed = episodes.filter((episode) => {
    const text = [episode.number, episode.name, ...episode.reasons].join(" ").toLowerCase();
    return isInSubset(episode) && words.every((word) => text.includes(word));
  });
  listed.sort((a, b) => order.sign * (a[order.by] - b[order.by]) || a.row - b.row);
  for (const button of document.querySelectorAll("[data-sort]")) {
    const direction = order.sign > 0 ? "ascending" : "descending";
    button.parentElement.ariaSort = button.dataset.sort === order.by ? direction : null;
  }
  byId("shown-count").textContent = `${grouped(listed.length)} of ${counted(episodes.length, "episode")}`;
  byId("table").ariaRowCount = listed.length + 1;
  scroller.scrollTop = 0;
  drawTable();
}

function newRow(episode) {
  const cell = (className, ...children) => element("td", { className }, ...children);
  const { row, number, name, reasons } = episode;
  const tick = element("input", {
    type: "checkbox", ariaLabel: `Drop episode ${number}`, tabIndex: -1,
    onchange: () => setDropped([episode], tick.checked),
  });
  // The end of a path tells episodes apart, and there is little room.
  const which = cell("which", element("b", {}, number), element("span", { className: "muted" }, name.split("/").pop()));
  const why = cell("why");
  if (reasons.length) why.append(element("span", { className: "chip warning" }, reasons[0]));
  if (reasons.length > 1) why.append(element("span", { className: "muted" }, ` +${reasons.length - 1}`));
  const made = element("tr", { title: [name, ...reasons].filter(Boolean).join(", ") });
  made.append(cell("tick", tick), which, cell("amount"), ...(hasReturns ? [cell("amount", short(episode.total))] : []), why);
  made.onclick = ({ target }) => {
    if (target !== tick) location.hash = `episodes/${number}`;
  };
  made.dataset.row = row;
  return made;
}

function tableRow(episode) {
  const made = (episode.tableRow ??= newRow(episode));
  const [start, stop] = keptSteps(episode);
  const [tick, , steps] = made.cells;
  made.ariaCurrent = episode === shown ? "true" : null;
  tick.firstChild.checked = made.classList.toggle("dropped", dropped.has(episode.row));
  steps.classList.toggle("trimmed", kept.has(episode.row));
  steps.textContent = grouped(stop - start);
  return made;
}

function drawTable() {
  const count = Math.ceil(innerHeight / ROW_HEIGHT) + 40;
  const first = clamp(Math.floor(scroller.scrollTop / ROW_HEIGHT) - 20, 0, Math.max(listed.length - count, 0));
  const some = listed.slice(first, first + count);
  const gap = (rows) => element("tr", { style: `height: ${rows * ROW_HEIGHT}px`, ariaHidden: "true" });
  byId("table").tBodies[0].replaceChildren(gap(first), ...some.map(tableRow), gap(listed.length - first - some.length));
  byId("drop-shown").hidden = !page.hasEpisodes || [0, episodes.length].includes(listed.length);
  byId("drop-shown").textContent = listed.every(({ row }) => dropped.has(row)) ? "Keep these" : "Drop these";
}

function scrollToShown() {
  const top = listed.indexOf(shown) * ROW_HEIGHT;
  if (top >= 0) scroller.scrollTop = clamp(scroller.scrollTop, top + 2 * ROW_HEIGHT - scroller.clientHeight, top);
  drawTable();
}

function moveInTable(rows) {
  const next = listed[clamp(listed.indexOf(shown) + rows, 0, listed.length - 1)];
  if (!next) return;
  history.replaceState(null, "", `#episodes/${next.number}`);
  route();
}

for (const button of document.querySelectorAll("[data-sort]")) {
  button.onclick = () => {
    order = { by: button.dataset.sort, sign: order.by === button.dataset.sort ? -order.sign : 1 };
    listEpisodes();
  };
}
document.querySelector(".filters").oninput = listEpisodes;
scroller.onscroll = drawTable;
byId("return-heading").hidden = !hasReturns;
byId("drop-shown").onclick = () => setDropped(listed, !listed.every(({ row }) => dropped.has(row)));
byId("previous").onclick = () => moveInTable(-1);
byId("next").onclick = () => moveInTable(1);
