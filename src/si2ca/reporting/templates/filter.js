// Filters the episode list. It reads the page as text, and writes only attributes and textContent.
(() => {
  const viewer = document.querySelector(".viewer");
  const controls = document.querySelector(".filter");
  const [queryInput, resultSelect, armSelect] = controls.querySelectorAll("input, select");
  const entries = [...viewer.querySelectorAll(":scope > nav a")].map((link) => ({
    link,
    article: document.getElementById(link.hash.slice(1)),
  }));

  function applyFilter() {
    const query = queryInput.value.trim().toLowerCase();
    const matches = entries.filter((entry) => {
      const { result, arm } = entry.link.dataset;
      if (resultSelect.value && resultSelect.value !== result) return false;
      if (armSelect.value && armSelect.value !== arm) return false;
      return !query || (entry.text ??= entry.article.textContent.toLowerCase()).includes(query);
    });
    const isFiltered = matches.length < entries.length;
    const target = document.getElementById(location.hash.slice(1));
    const current = matches.find(({ article }) => article.contains(target)) ?? matches[0];
    for (const entry of entries) {
      entry.link.hidden = !matches.includes(entry);
      for (const element of [entry.link, entry.article]) {
        element.classList.toggle("current", isFiltered && entry === current);
      }
    }
    viewer.classList.toggle("filtered", isFiltered);
    controls.querySelector("output").textContent =
      `${matches.length} of ${entries.length} included episodes match`;
  }

  controls.addEventListener("input", applyFilter);
  addEventListener("hashchange", applyFilter);
  controls.hidden = false;
  applyFilter();
})();
