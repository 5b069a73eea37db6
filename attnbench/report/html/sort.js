const UNITS = { k: 1e3, M: 1e6, G: 1e9, " MiB": 2 ** 20, " GiB": 2 ** 30 };

function sortValue(cell) {
  if (cell?.dataset.value) return Number(cell.dataset.value);
  const text = cell?.textContent.trim() ?? "";
  const number = text.replaceAll(",", "").match(/^(\d+\.?\d*)( [MG]iB|[kMG]\b)?/);
  return number ? Number(number[1]) * (UNITS[number[2]] ?? 1) : text;
}

function compare(a, b, sign) {
  if (a === "" || b === "") return (a === "") - (b === "");
  if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
  return sign * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const value = (row) => sortValue(row.cells[heading.cellIndex]);
    body.append(...[...body.rows].sort((a, b) => compare(value(a), value(b), sign)));
  });
}
