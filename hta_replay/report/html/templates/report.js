"use strict";

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const cellOf = (row) => row.cells[heading.cellIndex];
  const numeric = [...body.rows].some((row) => cellOf(row).dataset.key);
  const order = heading.getAttribute("aria-sort");
  const descending = order ? order === "ascending" : !heading.classList.contains("text");
  const keyOf = (row) => (numeric ? parseFloat(cellOf(row).dataset.key) : cellOf(row).textContent);
  const compare = (a, b) => (numeric ? a - b : a.localeCompare(b));
  const known = [...body.rows].filter((row) => !Number.isNaN(keyOf(row)));
  known.sort((a, b) => compare(keyOf(a), keyOf(b)) * (descending ? -1 : 1));
  body.prepend(...known);
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

function durationText(us) {
  return us >= 1e6 ? `${us / 1e6} s` : us >= 1e3 ? `${us / 1e3} ms` : `${us} us`;
}

function setUpTimeline(timeline) {
  const names = JSON.parse(timeline.dataset.names);
  const canvas = timeline.querySelector(".canvas");
  const view = canvas.parentNode;
  const buttons = timeline.querySelectorAll(".zoom button");
  const factsOf = (mark) => mark.dataset.m.split(",").map(Number);

  function labelWideMarks() {
    const pixelsPerPercent = canvas.offsetWidth / 100;
    for (const mark of canvas.querySelectorAll("i")) {
      const pixels = parseFloat(mark.style.width) * pixelsPerPercent;
      const [name, count] = factsOf(mark);
      mark.classList.toggle("wide", pixels > 5);
      mark.textContent = pixels > 40 && count === 1 ? names[name] : "";
    }
  }

  function zoom(chosen) {
    const middle = (view.scrollLeft + view.clientWidth / 2) / canvas.offsetWidth;
    canvas.style.width = `${100 * chosen.value}%`;
    view.scrollLeft = middle * canvas.offsetWidth - view.clientWidth / 2;
    for (const button of buttons) button.setAttribute("aria-pressed", button === chosen);
    labelWideMarks();
  }

  canvas.addEventListener("mouseover", ({ target }) => {
    if (!target.dataset.m) return;
    const [name, count, us] = factsOf(target);
    const what = count > 1 ? `${count} events, the longest ${names[name]}` : names[name];
    target.title = `${what}\n${durationText(us)}`;
  });
  for (const button of buttons) button.addEventListener("click", () => zoom(button));
  labelWideMarks();
}

function nameHeatCell({ target, currentTarget: table }) {
  if (target.tagName !== "TD" || !target.textContent) return;
  const [rowKind, columnKind] = table.rows[0].cells[0].textContent.split(" \\ ");
  const row = target.parentNode.cells[0].textContent;
  const column = table.rows[0].cells[target.cellIndex].dataset.name;
  target.title = `${rowKind} ${row}, ${columnKind} ${column}: ${target.textContent}`;
}

function onEach(selector, type, handle) {
  for (const element of document.querySelectorAll(selector)) element.addEventListener(type, handle);
}

onEach(".rows th", "click", (event) => sortBy(event.currentTarget));
onEach(".rows td.name", "click", (event) => event.currentTarget.classList.toggle("open"));
onEach(".heat", "mouseover", nameHeatCell);
document.querySelectorAll(".timeline").forEach(setUpTimeline);
